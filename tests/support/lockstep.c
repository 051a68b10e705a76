#include "support/lockstep.h"

#include <pthread.h>

#include "backend/cuda/driver.h"

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static bool has_started;
static ferry_cuda_driver real;

void lockstep_enter(void)
{
    if (has_started)
        pthread_mutex_lock(&turn);
}

int lockstep_leave(int result)
{
    if (has_started)
        pthread_mutex_unlock(&turn);
    return result;
}

#define CALLS(X)                                                                                   \
    X(EventQuery, (CUevent event), (event))                                                        \
    X(EventSynchronize, (CUevent event), (event))                                                  \
    X(MemAlloc, (CUdeviceptr * address, size_t bytes), (address, bytes))                           \
    X(MemFree, (CUdeviceptr address), (address))                                                   \
    X(MemcpyAsync, (CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream),              \
      (dst, src, bytes, stream))                                                                   \
    X(StreamDestroy, (CUstream stream), (stream))                                                  \
    X(StreamQuery, (CUstream stream), (stream))                                                    \
    X(StreamSynchronize, (CUstream stream), (stream))

#define DEFINE(name, parameters, arguments)                                                        \
    static CUresult in_turn_##name parameters                                                      \
    {                                                                                              \
        return (CUresult)IN_LOCKSTEP(real.name arguments);                                         \
    }
CALLS(DEFINE)

static CUresult launch_and_wait(CUfunction kernel, unsigned blocks_x, unsigned blocks_y,
                                unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                                unsigned threads_z, unsigned shared_bytes, CUstream stream,
                                void **arguments, void **extra)
{
    lockstep_enter();
    const CUresult result =
        real.LaunchKernel(kernel, blocks_x, blocks_y, blocks_z, threads_x, threads_y, threads_z,
                          shared_bytes, stream, arguments, extra);
    return (CUresult)lockstep_leave(
        (int)(result == CUDA_SUCCESS ? real.StreamSynchronize(stream) : result));
}

bool lockstep_start(void)
{
    if (ferry_cuda_load(NULL) != FERRY_OK)
        return false;
    real = ferry_cu;
#define REPLACE(name, parameters, arguments) ferry_cu.name = in_turn_##name;
    CALLS(REPLACE)
    ferry_cu.LaunchKernel = launch_and_wait;
    has_started = true;
    return true;
}
