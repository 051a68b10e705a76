/* Checking the memory that a codec reads and writes, all of which is dense. */
#ifndef FERRY_QUANTIZE_DENSE_H
#define FERRY_QUANTIZE_DENSE_H

#include "backend/device.h"
#include "tensor/view.h"

/* For a view that is not empty. Its elements must be aligned. */
ferry_status ferry_dense_locate(const ferry_view *view, ferry_extent *extent, ferry_region *region,
                                ferry_error *err);

/* NULL for host memory. */
static inline ferry_device *ferry_region_gpu(const ferry_region *region)
{
    return region->place == FERRY_PLACE_DEVICE ? ferry_gpu(region->gpu) : NULL;
}

typedef struct ferry_use {
    ferry_extent extent; /* empty if the call does not touch it */
    bool is_written;
} ferry_use;

/* Gives two uses that share a byte which either writes, or the same index twice if none do. */
ferry_status ferry_find_clash(const ferry_use *uses, size_t count, size_t clash[2],
                              ferry_error *err);

#endif
