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

/* Stands for an event that has happened, when the GPU is too full to create a real one. */
static char past;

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
    const CUresult created =
        taken != NULL ? CUDA_SUCCESS
                      : FERRY_CUDA_CALL(device, EventCreate, &taken, CU_EVENT_DISABLE_TIMING);
    if (created == CUDA_ERROR_OUT_OF_MEMORY) {
        FERRY_TRY(ferry_cuda_stream_sync(device, stream, err));
        *event = &past;
        return FERRY_OK;
    }
    FERRY_TRY(ferry_cuda_check(device, "EventCreate", created, err));
    const ferry_status status = FERRY_CUDA(device, err, EventRecord, taken, stream);
    if (status == FERRY_OK)
        *event = taken;
    else
        FERRY_CUDA_CALL(device, EventDestroy, taken);
    return status;
}

ferry_status ferry_cuda_stream_wait(ferry_device *device, ferry_stream stream, ferry_event event,
                                    ferry_error *err)
{
    return event == &past ? FERRY_OK : FERRY_CUDA(device, err, StreamWaitEvent, stream, event, 0);
}

ferry_status ferry_cuda_event_query(ferry_device *device, ferry_event event, bool *has_happened,
                                    ferry_error *err)
{
    const CUresult result =
        event == &past ? CUDA_SUCCESS : FERRY_CUDA_CALL(device, EventQuery, event);
    *has_happened = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? FERRY_OK
                                          : ferry_cuda_check(device, "EventQuery", result, err);
}

void ferry_cuda_event_sync(ferry_device *device, ferry_event event)
{
    if (event != &past)
        FERRY_CUDA_CALL(device, EventSynchronize, event);
}

void ferry_cuda_event_destroy(ferry_device *device, ferry_event event)
{
    if (event != &past && !keep_spare(device->index, event))
        FERRY_CUDA_CALL(device, EventDestroy, event);
}
