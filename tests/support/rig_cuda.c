/* A real GPU, driven through the CUDA runtime as a user's program would. */
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <unistd.h>

#include "backend/cuda/driver.h"
#include "support/harness.h"
#include "support/lockstep.h"

#define CUDA(call) assert_int_equal(IN_LOCKSTEP(call), cudaSuccess)

static cudaStream_t own_stream;
static atomic_bool is_stalled;
static atomic_bool stall_ran_out;

static void *alloc(size_t bytes)
{
    void *memory = NULL;
    CUDA(cudaMalloc(&memory, bytes));
    return memory;
}

static void release(void *memory)
{
    CUDA(cudaFree(memory));
}

static void queue_copy(ferry_stream stream, void *dst, const void *src, size_t bytes)
{
    CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream));
}

static void queue_fill(ferry_stream stream, void *on_device, int value, size_t bytes)
{
    CUDA(cudaMemsetAsync(on_device, value, bytes, stream));
}

static void stream_sync(ferry_stream stream)
{
    CUDA(cudaStreamSynchronize(stream));
}

static void copy(void *dst, const void *src, size_t bytes)
{
    queue_copy(own_stream, dst, src, bytes);
    stream_sync(own_stream);
}

static ferry_stream stream_create(void)
{
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void stream_destroy(ferry_stream stream)
{
    CUDA(cudaStreamDestroy(stream));
}

/* It gives up in the end, so that a wrong wait fails its test instead of hanging. */
static void hold_stream(void *unused)
{
    (void)unused;
    for (int naps = 0; is_stalled && !stall_ran_out; naps++) {
        usleep(100);
        stall_ran_out = naps > 30000;
    }
}

static void stall(ferry_stream stream)
{
    is_stalled = true;
    CUDA(cudaLaunchHostFunc(stream, hold_stream, NULL));
}

static void resume(void)
{
    is_stalled = false;
}

static void capture_begin(ferry_stream stream)
{
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

static void capture_end(ferry_stream stream)
{
    cudaGraph_t graph = NULL;
    size_t nodes = 1;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphGetNodes(graph, NULL, &nodes));
    assert_int_equal(nodes, 0);
    CUDA(cudaGraphDestroy(graph));
}

static void capture_launch(ferry_stream stream)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t ready = NULL;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    CUDA(cudaGraphLaunch(ready, stream));
    CUDA(cudaGraphExecDestroy(ready));
    CUDA(cudaGraphDestroy(graph));
}

/* As a failed assertion in somebody's kernel does. */
static void stall_and_fail(ferry_stream stream)
{
    static const char trap[] =
        ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry fail() { trap; }\n";
    CUmodule module = NULL;
    CUfunction kernel = NULL;
    assert_int_equal(ferry_cu.ModuleLoadData(&module, trap), CUDA_SUCCESS);
    assert_int_equal(ferry_cu.ModuleGetFunction(&kernel, module, "fail"), CUDA_SUCCESS);
    stall(stream);
    assert_int_equal(ferry_cu.LaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL),
                     CUDA_SUCCESS);
}

static const char *audit(void)
{
    const cudaError_t result = cudaDeviceSynchronize();
    if (atomic_exchange(&stall_ran_out, false))
        return "something waited for a stalled stream";
    return result != cudaSuccess ? cudaGetErrorString(result) : NULL;
}

static bool start(void)
{
    if (getenv("FERRY_LOCKSTEP") != NULL && !lockstep_start())
        return false;
    return cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking) == cudaSuccess;
}

const test_rig cuda_rig = {
    .name = "cuda",
    .is_gpu = true,
    .start = start,
    .alloc = alloc,
    .free = release,
    .copy = copy,
    .audit = audit,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_sync = stream_sync,
    .stall = stall,
    .resume = resume,
    .queue_fill = queue_fill,
    .queue_copy = queue_copy,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .capture_launch = capture_launch,
    .stall_and_fail = stall_and_fail,
};
