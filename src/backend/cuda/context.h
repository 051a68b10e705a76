/* Calling the driver inside a GPU's primary context, and leaving the thread as it was found. */
#ifndef FERRY_BACKEND_CUDA_CONTEXT_H
#define FERRY_BACKEND_CUDA_CONTEXT_H

#include "backend/backend.h"
#include "backend/cuda/driver.h"

/*
 * Retains the primary context on first use, and never releases it: the last release would reset the
 * context for the whole process.
 */
CUresult ferry_cuda_context(int gpu, CUcontext *context);

/* The GPU whose retained primary context is `context`, or -1. `context` must not be NULL. */
int ferry_cuda_primary_owner(CUcontext context);

CUresult ferry_cuda_attribute(const ferry_device *device, CUdevice_attribute attribute, int *value);

/* What a thread must restore when it leaves a context. */
typedef struct ferry_cuda_scope {
    CUresult result; /* of entering, and then of the call */
    bool is_entered;
    bool has_pushed;
    CUstreamCaptureMode capture_mode;
} ferry_cuda_scope;

/* Makes the context current, and relaxes the capture mode. Always call ferry_cuda_leave() after. */
void ferry_cuda_enter(ferry_cuda_scope *scope, const ferry_device *device);

/* Restores the thread's context and capture mode, and returns `scope->result`. */
CUresult ferry_cuda_leave(ferry_cuda_scope *scope);

/* The CUresult of one driver call made in the device's context. */
#define FERRY_CUDA_CALL(device, call, ...)                                                         \
    __extension__({                                                                                \
        ferry_cuda_scope scope_;                                                                   \
        ferry_cuda_enter(&scope_, (device));                                                       \
        if (scope_.is_entered)                                                                     \
            scope_.result = ferry_cu.call(__VA_ARGS__);                                            \
        ferry_cuda_leave(&scope_);                                                                 \
    })

static inline ferry_status ferry_cuda_check(const ferry_device *device, const char *call,
                                            CUresult result, ferry_error *err)
{
    return result == CUDA_SUCCESS ? FERRY_OK
                                  : ferry_cuda_fail(err, device->info.name, call, result);
}

/* Like FERRY_CUDA_CALL, but gives a ferry_status, and names the call in `err`. */
#define FERRY_CUDA(device, err, call, ...)                                                         \
    ferry_cuda_check((device), #call, FERRY_CUDA_CALL((device), call, __VA_ARGS__), (err))

#endif
