#include "backend/cuda/context.h"

#include "base/exit.h"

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

int ferry_cuda_primary_owner(CUcontext context)
{
    for (int gpu = 0; gpu < FERRY_MAX_GPUS; gpu++) {
        if (context == atomic_load(&contexts[gpu]))
            return gpu;
    }
    return -1;
}

CUresult ferry_cuda_attribute(const ferry_device *device, CUdevice_attribute attribute, int *value)
{
    CUdevice handle = 0;
    const CUresult result = ferry_cu.DeviceGet(&handle, device->index);
    return result == CUDA_SUCCESS ? ferry_cu.DeviceGetAttribute(value, attribute, handle) : result;
}

static CUresult make_current(ferry_cuda_scope *scope, int gpu)
{
    CUcontext wanted = NULL;
    CUcontext current = NULL;
    CUresult result = ferry_cuda_context(gpu, &wanted);
    if (result == CUDA_SUCCESS)
        result = ferry_cu.CtxGetCurrent(&current);
    scope->has_pushed = current != wanted;
    return result == CUDA_SUCCESS && scope->has_pushed ? ferry_cu.CtxPushCurrent(wanted) : result;
}

void ferry_cuda_enter(ferry_cuda_scope *scope, const ferry_device *device)
{
    /* In the default mode, our calls would break a graph capture on any other thread. */
    *scope = (ferry_cuda_scope){.result = CUDA_ERROR_DEINITIALIZED,
                                .capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    if (!ferry_driver_enter())
        return;
    scope->result = make_current(scope, device->index);
    scope->is_entered = scope->result == CUDA_SUCCESS;
    if (scope->is_entered)
        ferry_cu.ThreadExchangeStreamCaptureMode(&scope->capture_mode);
    else
        ferry_driver_leave();
}

CUresult ferry_cuda_leave(ferry_cuda_scope *scope)
{
    CUcontext popped = NULL;
    if (scope->is_entered) {
        ferry_cu.ThreadExchangeStreamCaptureMode(&scope->capture_mode);
        if (scope->has_pushed)
            ferry_cu.CtxPopCurrent(&popped);
        ferry_driver_leave();
    }
    return scope->result;
}
