#include "park/host_pages.h"

#include <sys/mman.h>

#include "base/alloc.h"
#include "base/machine.h"
#include "base/pages.h"
#include "engine/submit.h"

enum {
    PAGES_IN_MAPPING = 64
};

#define MAPPING_BYTES (PAGES_IN_MAPPING * FERRY_HUGE_PAGE)
/* Left for the rest of the process, which has yet to report the failure. */
#define SPARE_BYTES (64 * FERRY_MIB)

/* ---- Places ---- */

static void want(ferry_host_pages *pages, uint64_t place, size_t bytes)
{
    const uint64_t offset = place % MAPPING_BYTES;
    for (uint64_t page = offset / FERRY_HUGE_PAGE; page * FERRY_HUGE_PAGE < offset + bytes; page++)
        pages->mappings[place / MAPPING_BYTES].wanted |= UINT64_C(1) << page;
}

void ferry_host_pages_begin(ferry_host_pages *pages, const ferry_keyed *claims, size_t count)
{
    for (size_t i = 0; i < pages->count; i++)
        pages->mappings[i].wanted = 0;
    for (size_t i = 0; i < count; i++)
        want(pages, claims[i].key, claims[i].index);
    pages->claims = claims;
    pages->claim_count = count;
    pages->next = 0;
}

static ferry_status add_mapping(ferry_host_pages *pages, int node, ferry_error *err)
{
    void *memory = NULL;
    FERRY_TRY(FERRY_RESERVE(pages->mappings, pages->capacity, pages->count + 1, err));
    FERRY_TRY(ferry_pages_map(MAPPING_BYTES, node, &memory, err));
    /* After a fork, such as a data loader's, the next park would have to copy each page first. */
    madvise(memory, MAPPING_BYTES, MADV_DONTFORK);
    pages->mappings[pages->count++] = (ferry_host_mapping){.memory = memory};
    return FERRY_OK;
}

ferry_status ferry_host_pages_take(ferry_host_pages *pages, size_t bytes, int node, uint64_t *place,
                                   ferry_error *err)
{
    uint64_t at = pages->next;
    for (;; pages->claims++, pages->claim_count--) {
        if (at % MAPPING_BYTES + bytes > MAPPING_BYTES)
            at = ferry_align_up(at, MAPPING_BYTES);
        if (pages->claim_count == 0 || at + bytes <= pages->claims->key)
            break;
        at = ferry_max(
            at, ferry_align_up(pages->claims->key + pages->claims->index, FERRY_PLACE_ALIGNMENT));
    }
    if (at / MAPPING_BYTES == pages->count)
        FERRY_TRY(add_mapping(pages, node, err));
    want(pages, at, bytes);
    pages->next = ferry_align_up(at + bytes, FERRY_PLACE_ALIGNMENT);
    *place = at;
    return FERRY_OK;
}

uint64_t ferry_host_pages_address(const ferry_host_pages *pages, uint64_t place)
{
    return (uintptr_t)pages->mappings[place / MAPPING_BYTES].memory + place % MAPPING_BYTES;
}

/* ---- Pages ---- */

ferry_status ferry_check_host_room(uint64_t bytes, ferry_error *err)
{
    const uint64_t free_bytes = bytes > 0 ? ferry_free_memory_bytes() : 0;
    if (free_bytes == 0 || bytes + SPARE_BYTES <= free_bytes)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_NOMEM,
                      "out of host memory: parking needs at least %" PRIu64
                      " more bytes, and %" PRIu64 " are free",
                      bytes + SPARE_BYTES, free_bytes);
}

typedef struct page_list {
    char *pages[PAGES_IN_MAPPING];
    size_t count;
} page_list;

/* Faults run side by side better than MADV_POPULATE_WRITE does. Small pages are left to the copy.
 */
static void populate_one(void *list, size_t index)
{
    *(volatile char *)((page_list *)list)->pages[index] = 0;
}

/* Adds the `count` pages that follow the last of `pages` in their mapping. */
static uint64_t extend(uint64_t pages, uint64_t count)
{
    const uint64_t first = ferry_log2(pages) + 1;
    for (uint64_t page = first; page < ferry_min(first + count, PAGES_IN_MAPPING); page++)
        pages |= UINT64_C(1) << page;
    return pages;
}

/* A page is one thread's work. Left to the copy, several threads would each clear a page for it. */
ferry_status ferry_host_pages_populate(ferry_host_pages *pages, uint64_t bytes_to_come,
                                       ferry_error *err)
{
    for (size_t i = 0; i < pages->count; i++) {
        ferry_host_mapping *mapping = &pages->mappings[i];
        const uint64_t lacking = mapping->wanted & ~mapping->resident;
        if (lacking == 0)
            continue;
        const uint64_t fresh =
            extend(lacking, bytes_to_come / FERRY_HUGE_PAGE) & ~mapping->resident;
        page_list list;
        list.count = 0;
        for (uint64_t left = fresh; left != 0; left &= left - 1)
            list.pages[list.count++] =
                mapping->memory + (size_t)__builtin_ctzll(left) * FERRY_HUGE_PAGE;
        FERRY_TRY(ferry_check_host_room(list.count * FERRY_HUGE_PAGE, err));
        FERRY_TRY(ferry_engine_for_each(list.count, populate_one, &list, err));
        mapping->resident |= fresh;
    }
    return FERRY_OK;
}

static void drop_unwanted(void *mappings, size_t index)
{
    ferry_host_mapping *mapping = (ferry_host_mapping *)mappings + index;
    for (uint64_t idle = mapping->resident & ~mapping->wanted; idle != 0;) {
        const uint64_t run = idle & ~(idle + (idle & -idle)); /* the lowest adjacent bits */
        madvise(mapping->memory + (size_t)__builtin_ctzll(run) * FERRY_HUGE_PAGE,
                (size_t)__builtin_popcountll(run) * FERRY_HUGE_PAGE, MADV_DONTNEED);
        idle &= ~run;
    }
    mapping->resident &= mapping->wanted;
}

void ferry_host_pages_end(ferry_host_pages *pages)
{
    /* Threads can drop pages side by side, but would take turns to unmap them. */
    if (ferry_engine_for_each(pages->count, drop_unwanted, pages->mappings, NULL) != FERRY_OK) {
        for (size_t i = 0; i < pages->count; i++)
            drop_unwanted(pages->mappings, i);
    }
    while (pages->count > 0 && pages->mappings[pages->count - 1].wanted == 0)
        ferry_pages_unmap(pages->mappings[--pages->count].memory, MAPPING_BYTES);
    pages->claims = NULL;
    pages->claim_count = 0;
}

uint64_t ferry_host_pages_bytes(const ferry_host_pages *pages)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < pages->count; i++)
        bytes += (size_t)__builtin_popcountll(pages->mappings[i].resident) * FERRY_HUGE_PAGE;
    return bytes;
}

void ferry_host_pages_free(ferry_host_pages *pages, bool is_inherited)
{
    if (!is_inherited && pages->count > 0) {
        ferry_host_pages_begin(pages, NULL, 0);
        ferry_host_pages_end(pages);
    }
    ferry_free(pages->mappings);
    *pages = (ferry_host_pages){0};
}
