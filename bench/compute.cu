#include "bench/compute.h"

namespace
{

constexpr int THREADS = 1024;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 2; // which leaves no room for another kernel

__device__ uint64_t now_ns()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void __launch_bounds__(THREADS)
    compute(const uint64_t *words, size_t count, uint64_t duration_ns, unsigned long long *sum)
{
    const uint64_t end = now_ns() + duration_ns;
    const size_t first = size_t{blockIdx.x} * THREADS + threadIdx.x;
    const size_t step = size_t{gridDim.x} * THREADS;
    unsigned long long part = 0;
    for (size_t i = first; i < count; i += step)
        part += words[i];
    for (int lanes = warpSize / 2; lanes > 0; lanes /= 2)
        part += __shfl_down_sync(~0U, part, lanes);
    if (threadIdx.x % warpSize == 0)
        atomicAdd(sum, part);

    for (size_t i = first % count; now_ns() < end; i = (i + step) % count)
        part = static_cast<const volatile uint64_t *>(words)[i];
}

} // namespace

void bench_launch_compute(ferry_stream stream, int multiprocessors, const uint64_t *words,
                          size_t count, uint64_t duration_ns, uint64_t *sum)
{
    compute<<<multiprocessors * BLOCKS_PER_MULTIPROCESSOR, THREADS, 0,
              static_cast<cudaStream_t>(stream)>>>(words, count, duration_ns,
                                                   reinterpret_cast<unsigned long long *>(sum));
}
