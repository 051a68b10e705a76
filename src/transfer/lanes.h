/*
 * The engine's own streams on each GPU. Nothing on them ever waits for the caller's work, so what
 * is queued there always finishes, and gives its staging back.
 */
#ifndef FERRY_TRANSFER_LANES_H
#define FERRY_TRANSFER_LANES_H

#include "backend/device.h"

typedef enum ferry_lane {
    FERRY_LANE_UP,
    FERRY_LANE_DOWN,
    FERRY_LANE_ACROSS,
    /* Kernels may wait for busy multiprocessors, so they keep out of the DMAs' way. */
    FERRY_LANE_KERNEL,
    FERRY_LANE_KERNEL_2, /* used in turn, so that one kernel starts while the last one ends */
    FERRY_LANE_COUNT,
} ferry_lane;

/* The lane for a DMA, given which of its ends are on a GPU. */
static inline ferry_lane ferry_dma_lane(bool to_gpu, bool from_gpu)
{
    if (to_gpu && from_gpu)
        return FERRY_LANE_ACROSS;
    return to_gpu ? FERRY_LANE_UP : FERRY_LANE_DOWN;
}

/* The engine serialises these three. */
bool ferry_lanes_are_open(const ferry_device *gpu);
ferry_status ferry_lanes_open(ferry_device *gpu, ferry_error *err);
void ferry_lanes_close_all(void);

ferry_stream ferry_lane_stream(const ferry_device *gpu, ferry_lane lane);

#endif
