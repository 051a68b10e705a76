/* The CUDA driver, opened at run time so that one binary serves machines with and without it. */
#ifndef FERRY_BACKEND_CUDA_DRIVER_H
#define FERRY_BACKEND_CUDA_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "base/error.h"

/* Each call without its "cu", and the API version that selects the signature that we use. */
#define FERRY_CUDA_CALLS(X)                                                                        \
    X(CtxEnablePeerAccess, 4000)                                                                   \
    X(CtxGetCurrent, 4000)                                                                         \
    X(CtxGetDevice, 2000)                                                                          \
    X(CtxGetStreamPriorityRange, 5050)                                                             \
    X(CtxPopCurrent, 4000)                                                                         \
    X(CtxPushCurrent, 4000)                                                                        \
    X(CtxSynchronize, 2000)                                                                        \
    X(DeviceCanAccessPeer, 4000)                                                                   \
    X(DeviceGet, 2000)                                                                             \
    X(DeviceGetAttribute, 2000)                                                                    \
    X(DeviceGetCount, 2000)                                                                        \
    X(DeviceGetName, 2000)                                                                         \
    X(DeviceGetPCIBusId, 4010)                                                                     \
    X(DevicePrimaryCtxRetain, 7000)                                                                \
    X(DeviceTotalMem, 3020)                                                                        \
    X(EventCreate, 2000)                                                                           \
    X(EventDestroy, 4000)                                                                          \
    X(EventQuery, 2000)                                                                            \
    X(EventRecord, 2000)                                                                           \
    X(EventSynchronize, 2000)                                                                      \
    X(FuncSetAttribute, 9000)                                                                      \
    X(GetErrorName, 6000)                                                                          \
    X(GetErrorString, 6000)                                                                        \
    X(Init, 2000)                                                                                  \
    X(LaunchKernel, 4000)                                                                          \
    X(MemAddressFree, 10020)                                                                       \
    X(MemAddressReserve, 10020)                                                                    \
    X(MemAlloc, 3020)                                                                              \
    X(MemAllocAsync, 11020)                                                                        \
    X(MemAllocFromPoolAsync, 11020)                                                                \
    X(MemCreate, 10020)                                                                            \
    X(MemFree, 3020)                                                                               \
    X(MemFreeAsync, 11020)                                                                         \
    X(MemGetInfo, 3020)                                                                            \
    X(MemHostRegister, 6050)                                                                       \
    X(MemHostUnregister, 4000)                                                                     \
    X(MemMap, 10020)                                                                               \
    X(MemPoolCreate, 11020)                                                                        \
    X(MemPoolDestroy, 11020)                                                                       \
    X(MemPoolSetAttribute, 11020)                                                                  \
    X(MemPoolTrimTo, 11020)                                                                        \
    X(MemRelease, 10020)                                                                           \
    X(MemSetAccess, 10020)                                                                         \
    X(MemUnmap, 10020)                                                                             \
    X(MemcpyAsync, 4000)                                                                           \
    X(MemcpyPeerAsync, 4000)                                                                       \
    X(MemsetD8Async, 3020)                                                                         \
    X(ModuleGetFunction, 2000)                                                                     \
    X(ModuleLoadData, 2000)                                                                        \
    X(ModuleUnload, 2000)                                                                          \
    X(PointerGetAttributes, 7000)                                                                  \
    X(StreamCreateWithPriority, 5050)                                                              \
    X(StreamDestroy, 4000)                                                                         \
    X(StreamGetCtx, 9020)                                                                          \
    X(StreamGetId, 12000)                                                                          \
    X(StreamIsCapturing, 10000)                                                                    \
    X(StreamQuery, 2000)                                                                           \
    X(StreamSynchronize, 2000)                                                                     \
    X(StreamWaitEvent, 3020)                                                                       \
    X(ThreadExchangeStreamCaptureMode, 10010)

typedef struct ferry_cuda_driver {
#define FERRY_CUDA_FIELD(name, version) PFN_cu##name##_v##version name;
    FERRY_CUDA_CALLS(FERRY_CUDA_FIELD)
#undef FERRY_CUDA_FIELD
} ferry_cuda_driver;

/* Usable once ferry_cuda_load() has succeeded. */
extern ferry_cuda_driver ferry_cu;

/* Opens the driver without initialising it. */
ferry_status ferry_cuda_load(ferry_error *err);

/* Fills `err` for a call that gave `result`, which is not success. `who` is a device's name. */
ferry_status ferry_cuda_fail(ferry_error *err, const char *who, const char *call, CUresult result);

/* Like ferry_cuda_fail(), but the status is always FERRY_E_UNAVAILABLE. */
ferry_status ferry_cuda_fail_as_unavailable(ferry_error *err, const char *who, const char *call,
                                            CUresult result);

#endif
