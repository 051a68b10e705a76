/* Events. Making one costs twice as much as recording it, so they are used again. */
#include <pthread.h>

#include "backend/cuda/operations.h"

enum {
    MOST_SPARES = 128
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    size_t count;
    CUevent events[MOST_SPARES];
} spares[FERRY_MAX_GPUS];

static CUevent take_spare(int gpu)
{
    pthread_mutex_lock(&lock);
    CUevent spare = spares[gpu].count > 0 ? spares[gpu].events[--spares[gpu].count] : NULL;
    pthread_mutex_unlock(&lock);
    return spare;
}

/* It need not have happened: a wait that is already queued keeps to the earlier record. */
static bool keep_spare(int gpu, CUevent event)
{
    pthread_mutex_lock(&lock);
    const bool has_room = spares[gpu].count < MOST_SPARES;
    if (has_room)
        spares[gpu].events[spares[gpu].count++] = event;
    pthread_mutex_unlock(&lock);
    return has_room;
}

ferry_status ferry_cuda_event_record(ferry_device *device, ferry_stream stream, ferry_event *event,
                                     ferry_error *err)
{
    CUevent taken = take_spare(device->index);
    if (taken == NULL)
        FERRY_TRY(FERRY_CUDA(device, err, EventCreate, &taken, CU_EVENT_DISABLE_TIMING));
    const ferry_status status = FERRY_CUDA(device, err, EventRecord, taken, stream);
    if (status == FERRY_OK)
        *event = taken;
    else
        FERRY_CUDA_CALL(device, EventDestroy, taken);
    return status;
}

ferry_status ferry_cuda_event_query(ferry_device *device, ferry_event event, bool *has_happened,
                                    ferry_error *err)
{
    const CUresult result = FERRY_CUDA_CALL(device, EventQuery, event);
    *has_happened = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? FERRY_OK
                                          : ferry_cuda_check(device, "EventQuery", result, err);
}

void ferry_cuda_event_sync(ferry_device *device, ferry_event event)
{
    FERRY_CUDA_CALL(device, EventSynchronize, event);
}

void ferry_cuda_event_destroy(ferry_device *device, ferry_event event)
{
    if (!keep_spare(device->index, event))
        FERRY_CUDA_CALL(device, EventDestroy, event);
}
