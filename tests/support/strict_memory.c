/* The strict device's memory: addresses that fault, each backed by a shadow elsewhere. */
#include "support/strict.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/numbers.h"

#define ARENA_BYTES (UINT64_C(16) << 30)

enum {
    MOST_PINS = 1024
};

typedef struct range {
    uint64_t begin;
    uint64_t end;
    bool is_live;
    bool is_early;
} range;

/* Addresses are not reused while any allocation is live, so a late access to a freed one shows. */
typedef struct arena {
    uint64_t base;
    char *shadow;
    range *allocations;
    size_t count;
    size_t live;
} arena;

static arena arenas[STRICT_GPUS];
static range pins[MOST_PINS];
static size_t pin_count;

static void *reserve(int protection)
{
    void *memory = mmap(NULL, ARENA_BYTES + FERRY_GRANULE, protection,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    return ferry_pointer(ferry_align_up((uintptr_t)memory, FERRY_GRANULE));
}

/* Small allocations lie side by side, as the real driver's do. */
void *strict_alloc(int gpu, size_t bytes)
{
    arena *a = &arenas[gpu];
    if (a->base == 0)
        *a = (arena){.base = (uintptr_t)reserve(PROT_NONE),
                     .shadow = reserve(PROT_READ | PROT_WRITE)};
    if (a->live == 0)
        a->count = 0;
    const uint64_t begin = ferry_align_up(a->count > 0 ? a->allocations[a->count - 1].end : a->base,
                                          bytes >= FERRY_MIB ? FERRY_GRANULE : 512);
    if (bytes > a->base + ARENA_BYTES - begin)
        return NULL;
    if ((a->count & (a->count - 1)) == 0)
        a->allocations = reallocarray(a->allocations, 2 * a->count + 1, sizeof(range));
    a->allocations[a->count++] = (range){begin, begin + bytes, true, false};
    a->live++;
    memset(a->shadow + (begin - a->base), 0xcd, ferry_min(bytes, 64 * FERRY_MIB));
    return ferry_pointer(begin);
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
    range *found = a != NULL
                       ? bsearch(&address, a->allocations, a->count, sizeof(range), compare_address)
                       : NULL;
    return found != NULL && found->is_live ? found : NULL;
}

void strict_free(void *memory)
{
    range *found = find_allocation((uintptr_t)memory);
    if (found == NULL || found->begin != (uintptr_t)memory) {
        strict_require(false, "a free of a bad pointer");
        return;
    }
    arena *a = arena_of(found->begin);
    found->is_live = false;
    a->live--;
    madvise(a->shadow + (found->begin - a->base),
            ferry_align_down(found->end - found->begin, FERRY_GRANULE), MADV_DONTNEED);
}

void strict_set_early(uint64_t address, bool is_early)
{
    range *found = find_allocation(address);
    if (strict_require(found != NULL, "pool memory was freed before its stream had allocated it"))
        found->is_early = is_early;
}

bool strict_is_early(uint64_t address)
{
    const range *found = find_allocation(address);
    return found != NULL && found->is_early;
}

size_t strict_live_allocations(void)
{
    return arenas[0].live + arenas[1].live + arenas[2].live;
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
    pins[pin_count++] = (range){address, address + bytes, true, false};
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
