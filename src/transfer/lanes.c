#include "transfer/lanes.h"

/* Each GPU's are created in order, so its last says whether it has them all. */
static ferry_stream streams[FERRY_MAX_GPUS][FERRY_LANE_COUNT];

bool ferry_lanes_are_open(const ferry_device *gpu)
{
    return streams[gpu->index][FERRY_LANE_COUNT - 1] != NULL;
}

ferry_status ferry_lanes_open(ferry_device *gpu, ferry_error *err)
{
    for (int lane = 0; lane < FERRY_LANE_COUNT; lane++) {
        if (streams[gpu->index][lane] == NULL)
            FERRY_TRY(gpu->backend->stream_create(gpu, &streams[gpu->index][lane], err));
    }
    return FERRY_OK;
}

void ferry_lanes_close_all(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        ferry_device *gpu = ferry_gpu(index);
        for (int lane = 0; lane < FERRY_LANE_COUNT; lane++) {
            if (streams[index][lane] != NULL && !ferry_device_is_lost(gpu))
                gpu->backend->stream_destroy(gpu, streams[index][lane]);
            streams[index][lane] = NULL;
        }
    }
}

ferry_stream ferry_lane_stream(const ferry_device *gpu, ferry_lane lane)
{
    return streams[gpu->index][lane];
}
