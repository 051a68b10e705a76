/* The strict device's memory: addresses that fault, each backed by a shadow elsewhere. */
#include "support/strict.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/numbers.h"
#include "base/pages.h"

#define ARENA_BYTES (UINT64_C(16) << 30)

enum {
    MOST_PINS = 1024
};

typedef struct range {
    uint64_t begin;
    uint64_t end;
    bool is_early;
    bool is_from_pool;
    bool is_unmapped;
} range;

/* Addresses go round the whole arena before one is reused, so a late access to a freed one shows.
 */
typedef struct arena {
    uint64_t base;
    uint64_t next;
    char *shadow;
    range *allocations; /* by address */
    size_t count;
    size_t capacity;
} arena;

static arena arenas[STRICT_GPUS];
static range pins[MOST_PINS];
static size_t pin_count;
static _Atomic uint64_t capacity_bytes;
static _Atomic uint64_t used_bytes;

static void *reserve(int protection)
{
    void *memory = mmap(NULL, ARENA_BYTES + FERRY_GRANULE, protection,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return ferry_pointer(ferry_align_up((uintptr_t)memory, FERRY_GRANULE));
}

/* The first free address from `begin` on, and the index of the allocation that follows it. */
static uint64_t find_gap(const arena *a, uint64_t begin, size_t bytes, size_t *index)
{
    /* Small allocations lie side by side, as the real driver's do. */
    const uint64_t alignment = bytes >= FERRY_MIB ? FERRY_GRANULE : 512;
    begin = ferry_align_up(begin, alignment);
    size_t at = a->count;
    while (at > 0 && a->allocations[at - 1].end > begin)
        at--;
    for (; at < a->count && a->allocations[at].begin < begin + bytes; at++)
        begin = ferry_align_up(a->allocations[at].end, alignment);
    *index = at;
    return begin;
}

void strict_set_capacity(uint64_t bytes)
{
    capacity_bytes = bytes;
}

uint64_t strict_used_bytes(void)
{
    return used_bytes;
}

uint64_t strict_reserve(int gpu, size_t bytes)
{
    arena *a = &arenas[gpu];
    if (bytes > ARENA_BYTES)
        return 0;
    if (a->base == 0)
        *a = (arena){.base = (uintptr_t)reserve(PROT_NONE),
                     .shadow = reserve(PROT_READ | PROT_WRITE)};
    size_t at = 0;
    uint64_t begin = find_gap(a, a->count > 0 ? a->next : a->base, bytes, &at);
    if (begin + bytes > a->base + ARENA_BYTES)
        begin = find_gap(a, a->base, bytes, &at);
    if (begin + bytes > a->base + ARENA_BYTES)
        return 0;
    if (a->count == a->capacity)
        a->allocations =
            reallocarray(a->allocations, a->capacity = 2 * a->count + 1, sizeof(range));
    memmove(a->allocations + at + 1, a->allocations + at, (a->count++ - at) * sizeof(range));
    a->allocations[at] = (range){.begin = begin, .end = begin + bytes, .is_unmapped = true};
    a->next = begin + bytes;
    return begin;
}

static arena *arena_of(uint64_t address)
{
    for (arena *a = arenas; a < arenas + STRICT_GPUS; a++) {
        if (a->base != 0 && address - a->base < ARENA_BYTES)
            return a;
    }
    return NULL;
}

static int compare_address(const void *key, const void *item)
{
    const uint64_t address = *(const uint64_t *)key;
    return (address >= ((const range *)item)->end) - (address < ((const range *)item)->begin);
}

static range *find_allocation(uint64_t address)
{
    const arena *a = arena_of(address);
    return a != NULL ? bsearch(&address, a->allocations, a->count, sizeof(range), compare_address)
                     : NULL;
}

static range *find_whole(uint64_t address, size_t bytes, bool is_unmapped)
{
    range *found = find_allocation(address);
    const bool is_right = found != NULL && found->begin == address &&
                          found->end == address + bytes && found->is_unmapped == is_unmapped;
    return strict_require(is_right, "a bad range was mapped, unmapped or freed") ? found : NULL;
}

bool strict_map(uint64_t address, size_t bytes)
{
    range *found = find_whole(address, bytes, true);
    if (found == NULL || (capacity_bytes != 0 && used_bytes + bytes > capacity_bytes))
        return false;
    const arena *a = arena_of(address);
    memset(a->shadow + (address - a->base), 0xcd, ferry_min(bytes, 64 * FERRY_MIB));
    found->is_unmapped = false;
    used_bytes += bytes;
    return true;
}

void strict_unmap(uint64_t address, size_t bytes)
{
    range *found = find_whole(address, bytes, false);
    if (found == NULL)
        return;
    const arena *a = arena_of(address);
    const range *last = a->allocations + a->count - 1;
    const uint64_t page = ferry_page_size();
    const uint64_t begin =
        ferry_max(ferry_align_down(found->begin, page),
                  found > a->allocations ? ferry_align_up(found[-1].end, page) : 0);
    const uint64_t end =
        ferry_min(ferry_align_up(found->end, page),
                  found < last ? ferry_align_down(found[1].begin, page) : UINT64_MAX);
    if (begin < end) /* the pages that it shared with no other */
        madvise(a->shadow + (begin - a->base), end - begin, MADV_DONTNEED);
    found->is_unmapped = true;
    used_bytes -= bytes;
}

void strict_unreserve(uint64_t address, size_t bytes)
{
    range *found = find_whole(address, bytes, true);
    if (found == NULL)
        return;
    arena *a = arena_of(address);
    memmove(found, found + 1, (size_t)(a->allocations + --a->count - found) * sizeof(range));
}

void *strict_alloc(int gpu, size_t bytes)
{
    const uint64_t address = strict_reserve(gpu, bytes);
    if (address == 0 || strict_map(address, bytes))
        return ferry_pointer(address);
    strict_unreserve(address, bytes);
    return NULL;
}

void strict_free(void *memory)
{
    const range *found = find_allocation((uintptr_t)memory);
    const size_t bytes = found != NULL ? found->end - found->begin : 0;
    strict_unmap((uintptr_t)memory, bytes);
    strict_unreserve((uintptr_t)memory, bytes);
}

void strict_set_early(uint64_t address, bool is_early)
{
    range *found = find_allocation(address);
    strict_require(found != NULL, "pool memory was freed before its stream had allocated it");
    if (found != NULL) {
        found->is_early = is_early;
        found->is_from_pool = true;
    }
}

bool strict_is_early(uint64_t address)
{
    const range *found = find_allocation(address);
    return found != NULL && found->is_early;
}

bool strict_is_from_pool(uint64_t address)
{
    const range *found = find_allocation(address);
    return found != NULL && found->is_from_pool;
}

size_t strict_live_allocations(void)
{
    return arenas[0].count + arenas[1].count + arenas[2].count;
}

static range *find_pin(uint64_t begin, uint64_t end)
{
    for (range *pin = pins; pin < pins + pin_count; pin++) {
        if (pin->begin < end && begin < pin->end)
            return pin;
    }
    return NULL;
}

bool strict_pin(uint64_t address, size_t bytes)
{
    if (pin_count == MOST_PINS || find_pin(address, address + bytes) != NULL)
        return false;
    pins[pin_count++] = (range){.begin = address, .end = address + bytes};
    return true;
}

bool strict_unpin(uint64_t address)
{
    range *pin = find_pin(address, address + 1);
    if (pin == NULL || pin->begin != address)
        return false;
    *pin = pins[--pin_count];
    return true;
}

size_t strict_live_pins(void)
{
    return pin_count;
}

void strict_locate(uint64_t address, ferry_region *region)
{
    const range *allocation = find_allocation(address);
    if (allocation != NULL && allocation->is_unmapped)
        allocation = NULL; /* the driver does not know such an address */
    const range *found = allocation != NULL ? allocation : find_pin(address, address + 1);
    *region = (ferry_region){.place = FERRY_PLACE_PAGEABLE};
    if (found != NULL)
        *region = (ferry_region){
            .place = allocation != NULL ? FERRY_PLACE_DEVICE : FERRY_PLACE_PINNED,
            .gpu = allocation != NULL ? (int)(arena_of(address) - arenas) : 0,
            .begin = found->begin,
            .end = found->end,
            .mapped_begin = ferry_align_down(found->begin, FERRY_GRANULE),
            .mapped_end = ferry_align_up(found->end, FERRY_GRANULE),
        };
}

void *strict_resolve(uint64_t address, size_t bytes, bool allow_pageable)
{
    ferry_region region;
    strict_locate(address, &region);
    const arena *a = arena_of(address);
    if (region.place == FERRY_PLACE_PAGEABLE)
        return allow_pageable && a == NULL ? ferry_pointer(address) : NULL;
    if (address + bytes > region.end)
        return NULL;
    return a != NULL ? a->shadow + (address - a->base) : ferry_pointer(address);
}
