/* Pinning pages that the library mapped itself. */
#ifndef FERRY_MEMORY_PIN_H
#define FERRY_MEMORY_PIN_H

#include "backend/device.h"

/* Pins memory from ferry_pages_map() for `gpu`, which is open. */
ferry_status ferry_pages_pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err);

/* Unmaps such memory, first unpinning it unless `pinned_by` is NULL. */
void ferry_pages_discard(ferry_device *pinned_by, void *memory, size_t bytes);

#endif
