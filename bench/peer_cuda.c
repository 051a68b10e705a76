/* The peer on a GPU: the CUDA runtime, on non-blocking streams. */
#include "bench/suite.h"

#include <cuda_runtime_api.h>

#include "bench/compute.h"

#define CHECK(call) check((call), #call)

static cudaStream_t stream;
static cudaStream_t second_stream;
static int multiprocessors;

static void check(cudaError_t result, const char *call)
{
    if (result != cudaSuccess)
        bench_die("%s failed: %s", call, cudaGetErrorString(result));
}

static void start(int gpu)
{
    CHECK(cudaSetDevice(gpu));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&second_stream, cudaStreamNonBlocking));
    CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu));
}

static void *alloc(size_t bytes)
{
    void *memory = NULL;
    CHECK(cudaMalloc(&memory, bytes));
    return memory;
}

static void release(void *memory)
{
    CHECK(cudaFree(memory));
}

static void *alloc_pinned(size_t bytes)
{
    void *memory = NULL;
    CHECK(cudaMallocHost(&memory, bytes));
    return memory;
}

static void release_pinned(void *memory)
{
    CHECK(cudaFreeHost(memory));
}

static void fill(void *memory, int value, size_t bytes)
{
    CHECK(cudaMemsetAsync(memory, value, bytes, stream));
}

static void copy(void *dst, const void *src, size_t bytes)
{
    CHECK(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream));
}

#if CUDART_VERSION >= 12080
static void copy_batch(void **dsts, void **srcs, size_t *sizes, size_t count)
{
    /* The order that leaves the driver most freedom. */
    struct cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderAny};
    size_t first = 0;
#if CUDART_VERSION >= 13000
    CHECK(cudaMemcpyBatchAsync(dsts, (const void *const *)srcs, sizes, count, &attributes, &first,
                               1, stream));
#else
    size_t failed = 0;
    CHECK(cudaMemcpyBatchAsync(dsts, srcs, sizes, count, &attributes, &first, 1, &failed, stream));
#endif
}
#endif

static void synchronise(void)
{
    CHECK(cudaStreamSynchronize(stream));
}

static ferry_stream get_stream(void)
{
    return stream;
}

static void copy_beside(void *dst, const void *src, size_t bytes)
{
    CHECK(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, second_stream));
}

static void sync_both(void)
{
    synchronise();
    CHECK(cudaStreamSynchronize(second_stream));
}

static void compute(const void *data, size_t bytes, double seconds, uint64_t *sum)
{
    bench_launch_compute(stream, multiprocessors, data, bytes / sizeof(uint64_t),
                         (uint64_t)(seconds * 1e9), sum);
    CHECK(cudaGetLastError());
}

const bench_peer bench_cuda_peer = {
    .copy_name = "cudaMemcpyAsync",
    .start = start,
    .alloc = alloc,
    .free = release,
    .alloc_pinned = alloc_pinned,
    .free_pinned = release_pinned,
    .fill = fill,
    .copy = copy,
#if CUDART_VERSION >= 12080
    .copy_batch = copy_batch,
#endif
    .sync = synchronise,
    .stream = get_stream,
    .copy_beside = copy_beside,
    .sync_both = sync_both,
    .compute = compute,
};
