#include "memory/handle_slab.h"

#include <stdatomic.h>

#include "base/alloc.h"
#include "base/numbers.h"

enum {
    LARGEST_SLAB = 32 << 10
};

/*
 * The thread that makes a slab starts with this many references, more than all holders can need. It
 * passes them to holders with no atomic operation, and drops the rest when it closes the slabs.
 */
#define FIRST_REFERENCES (SIZE_MAX / 2)

struct ferry_handle_slab {
    atomic_size_t references;
    size_t unused_references;
    size_t bytes;
    ferry_handle_slab *older;
    uint64_t memory[];
};

static void count_holders(ferry_handle_slabs *slabs)
{
    if (slabs->newest != NULL)
        slabs->newest->unused_references -= slabs->holders;
    slabs->holders = 0;
}

/* Slabs double in size, so a lone tensor takes only what it needs. */
static bool add_slab(ferry_handle_slabs *slabs, size_t needed, ferry_error *err)
{
    const size_t doubled = slabs->newest != NULL ? 2 * slabs->newest->bytes : 0;
    const size_t bytes = ferry_max(needed, ferry_min(doubled, LARGEST_SLAB));
    ferry_handle_slab *slab = ferry_malloc(1, sizeof(*slab) + bytes, err);
    if (slab == NULL)
        return false;
    count_holders(slabs);
    atomic_init(&slab->references, FIRST_REFERENCES);
    slab->unused_references = FIRST_REFERENCES;
    slab->bytes = bytes;
    slab->older = slabs->newest;
    *slabs = (ferry_handle_slabs){.newest = slab, .next = (char *)slab->memory, .room = bytes};
    return true;
}

void *ferry_handle_slabs_take(ferry_handle_slabs *slabs, size_t bytes, ferry_error *err)
{
    bytes = ferry_align_up(bytes, sizeof(uint64_t));
    if (bytes > slabs->room && !add_slab(slabs, bytes, err))
        return NULL;
    void *memory = slabs->next;
    slabs->next += bytes;
    slabs->room -= bytes;
    return memory;
}

ferry_handle_slab *ferry_handle_slabs_hold(ferry_handle_slabs *slabs)
{
    slabs->holders++;
    return slabs->newest;
}

static void release(ferry_handle_slab *slab, size_t references)
{
    if (atomic_fetch_sub(&slab->references, references) == references)
        ferry_free(slab);
}

void ferry_handle_slab_release(ferry_handle_slab *slab)
{
    release(slab, 1);
}

void ferry_handle_slabs_close(ferry_handle_slabs *slabs)
{
    count_holders(slabs);
    for (ferry_handle_slab *slab = slabs->newest, *older; slab != NULL; slab = older) {
        older = slab->older;
        release(slab, slab->unused_references);
    }
    *slabs = (ferry_handle_slabs){0};
}
