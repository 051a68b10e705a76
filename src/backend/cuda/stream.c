/* Streams, and copies on them. */
#include "backend/cuda/operations.h"
#include "base/exit.h"

ferry_status ferry_cuda_stream_create(ferry_device *device, ferry_stream *stream, ferry_error *err)
{
    /* At the highest priority, our short kernels get in between the blocks of a long one. */
    int lowest = 0;
    int highest = 0;
    CUstream created = NULL;
    FERRY_TRY(FERRY_CUDA(device, err, CtxGetStreamPriorityRange, &lowest, &highest));
    FERRY_TRY(FERRY_CUDA(device, err, StreamCreateWithPriority, &created, CU_STREAM_NON_BLOCKING,
                         highest));
    *stream = created;
    return FERRY_OK;
}

void ferry_cuda_stream_destroy(ferry_device *device, ferry_stream stream)
{
    FERRY_CUDA_CALL(device, StreamDestroy, stream);
}

static CUresult ask_owner(ferry_stream stream, int *gpu)
{
    CUcontext context = NULL;
    CUresult result = ferry_cu.StreamGetCtx(stream, &context);
    if (result != CUDA_SUCCESS || (*gpu = ferry_cuda_primary_owner(context)) >= 0)
        return result;
    result = ferry_cu.CtxPushCurrent(context);
    if (result == CUDA_SUCCESS) {
        result = ferry_cu.CtxGetDevice(gpu); /* a device's handle is its ordinal */
        ferry_cu.CtxPopCurrent(&context);
    }
    return result;
}

ferry_status ferry_cuda_stream_owner(ferry_stream stream, int *gpu, ferry_error *err)
{
    *gpu = -1;
    if (stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return FERRY_OK;
    CUresult result = CUDA_ERROR_DEINITIALIZED;
    if (ferry_driver_enter()) {
        result = ask_owner(stream, gpu);
        ferry_driver_leave();
    }
    return result == CUDA_SUCCESS ? FERRY_OK
                                  : ferry_cuda_fail(err, "the stream", "StreamGetCtx", result);
}

ferry_status ferry_cuda_stream_identify(ferry_device *device, ferry_stream stream, uint64_t *id,
                                        ferry_error *err)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    unsigned long long number = 0;
    ferry_cuda_scope scope;
    ferry_cuda_enter(&scope, device);
    if (scope.is_entered)
        scope.result = ferry_cu.StreamIsCapturing(stream, &capture);
    const bool is_captured = scope.result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
                             capture != CU_STREAM_CAPTURE_STATUS_NONE;
    const bool asks_id = scope.result == CUDA_SUCCESS && !is_captured && id != NULL;
    if (asks_id) {
        scope.result = ferry_cu.StreamGetId(stream, &number);
        *id = number;
    }
    const CUresult result = ferry_cuda_leave(&scope);
    if (is_captured)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s: the stream is part of a CUDA graph capture, which cannot hold a "
                          "transfer, a mark or scratch memory",
                          device->info.name);
    return ferry_cuda_check(device, asks_id ? "StreamGetId" : "StreamIsCapturing", result, err);
}

ferry_status ferry_cuda_stream_check(ferry_device *device, ferry_stream stream, ferry_error *err)
{
    return ferry_cuda_stream_identify(device, stream, NULL, err);
}

bool ferry_cuda_stream_is_idle(ferry_device *device, ferry_stream stream)
{
    return FERRY_CUDA_CALL(device, StreamQuery, stream) == CUDA_SUCCESS;
}

ferry_status ferry_cuda_stream_sync(ferry_device *device, ferry_stream stream, ferry_error *err)
{
    return FERRY_CUDA(device, err, StreamSynchronize, stream);
}

ferry_status ferry_cuda_copy(ferry_device *device, ferry_stream stream, uint64_t dst, uint64_t src,
                             size_t bytes, ferry_error *err)
{
    return FERRY_CUDA(device, err, MemcpyAsync, dst, src, bytes, stream);
}

/* cuMemcpyAsync relies on peer access, which does not cover memory from a pool or from cuMemMap. */
ferry_status ferry_cuda_copy_to_peer(ferry_device *device, ferry_stream stream, ferry_device *peer,
                                     uint64_t dst, uint64_t src, size_t bytes, ferry_error *err)
{
    CUcontext to = NULL;
    CUcontext from = NULL;
    CUresult result = ferry_cuda_context(peer->index, &to);
    if (result == CUDA_SUCCESS)
        result = ferry_cuda_context(device->index, &from);
    FERRY_TRY(ferry_cuda_check(device, "DevicePrimaryCtxRetain", result, err));
    return FERRY_CUDA(device, err, MemcpyPeerAsync, dst, to, src, from, bytes, stream);
}
