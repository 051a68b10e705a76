#include "backend/cuda/context.h"

static _Atomic(CUcontext) contexts[FERRY_MAX_GPUS];

CUresult ferry_cuda_context(int gpu, CUcontext *context)
{
    if (gpu < 0 || gpu >= FERRY_MAX_GPUS)
        return CUDA_ERROR_INVALID_DEVICE;
    *context = atomic_load(&contexts[gpu]);
    if (*context != NULL)
        return CUDA_SUCCESS;

    /* Threads that race here get the same context, and an extra reference does no harm. */
    CUdevice handle = 0;
    CUresult result = ferry_cu.DeviceGet(&handle, gpu);
    if (result == CUDA_SUCCESS)
        result = ferry_cu.DevicePrimaryCtxRetain(context, handle);
    if (result == CUDA_SUCCESS)
        atomic_store(&contexts[gpu], *context);
    return result;
}

void ferry_cuda_enter(ferry_cuda_scope *scope, const ferry_device *device)
{
    CUcontext context = NULL;
    scope->result = ferry_cuda_context(device->index, &context);
    if (scope->result == CUDA_SUCCESS)
        scope->result = ferry_cu.CtxPushCurrent(context);
    scope->is_entered = scope->result == CUDA_SUCCESS;
    /* In the default mode, our calls would break a graph capture on any other thread. */
    scope->capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (scope->is_entered)
        ferry_cu.ThreadExchangeStreamCaptureMode(&scope->capture_mode);
}

CUresult ferry_cuda_leave(ferry_cuda_scope *scope)
{
    CUcontext popped = NULL;
    if (scope->is_entered) {
        ferry_cu.ThreadExchangeStreamCaptureMode(&scope->capture_mode);
        ferry_cu.CtxPopCurrent(&popped);
    }
    return scope->result;
}
