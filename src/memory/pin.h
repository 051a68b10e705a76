/* Pinning host memory for a GPU. */
#ifndef FERRY_MEMORY_PIN_H
#define FERRY_MEMORY_PIN_H

#include "backend/device.h"

/* `gpu` must be open. Fresh pages pin faster after ferry_pages_populate(). */
ferry_status ferry_pages_pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err);

/* Unmaps memory from ferry_pages_map(), first unpinning it unless `pinned_by` is NULL. */
void ferry_pages_discard(ferry_device *pinned_by, void *memory, size_t bytes);

#endif
