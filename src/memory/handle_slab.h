/*
 * Slabs: small heap allocations that many handles share. With an allocation for each, making the
 * handles of 10,000 tensors takes longer than uploading them.
 */
#ifndef FERRY_MEMORY_HANDLE_SLAB_H
#define FERRY_MEMORY_HANDLE_SLAB_H

#include "base/error.h"

typedef struct ferry_handle_slab ferry_handle_slab;

/* The slabs that one thread is taking memory from. Zero is empty. */
typedef struct ferry_handle_slabs {
    ferry_handle_slab *newest;
    char *next;
    size_t room;
    size_t holders; /* references to the newest slab that are not yet accounted for */
} ferry_handle_slabs;

/* Uninitialised memory, aligned to 8 bytes, that lasts until the slabs are closed. */
void *ferry_handle_slabs_take(ferry_handle_slabs *slabs, size_t bytes, ferry_error *err);

/*
 * Adds a reference to the slab of the memory that was taken last, so that it outlives the close.
 * Any thread may drop that reference, with ferry_handle_slab_release().
 */
ferry_handle_slab *ferry_handle_slabs_hold(ferry_handle_slabs *slabs);

void ferry_handle_slab_release(ferry_handle_slab *slab);

void ferry_handle_slabs_close(ferry_handle_slabs *slabs);

#endif
