/* Hashing. A block of threads takes a segment, and all blocks read the key from the cache. */
#include "backend/cuda/packing.h"
#include "kernels/hash.h"

enum {
    THREADS = FERRY_HASH_THREADS,
    WARPS = THREADS / 32,
};

static_assert(WARPS == 32, "one warp adds up the sums of all");

static __device__ __forceinline__ void add_over_warp(ferry_digest &digest)
{
#pragma unroll
    for (int pass = 0; pass < FERRY_HASH_PASSES; pass++) {
#pragma unroll
        for (unsigned apart = 1; apart < 32; apart *= 2)
            digest.sums[pass] += __shfl_xor_sync(~0U, digest.sums[pass], apart);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    ferry_hash_segments(const __grid_constant__ ferry_segment_launch launch)
{
    const ferry_segment &segment = launch.segments[blockIdx.x];
    const uint32_t pairs = segment.values % 16 == 0 ? segment.bytes / 16 : 0;
    ferry_digest digest = {};
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < pairs; i += THREADS) {
        const ulonglong2 words = __ldcs((const ulonglong2 *)segment.values + i);
        const ulonglong2 *near = (const ulonglong2 *)launch.key + i;
        const ulonglong2 first = __ldg(near);
        const ulonglong2 second = __ldg(near + 1);
        const uint64_t key[FERRY_HASH_PASSES + 1] = {first.x, first.y, second.x, second.y,
                                                     __ldg(&near[2].x)};
        ferry_hash_word(&digest, words.x, key);
        ferry_hash_word(&digest, words.y, key + 1);
    }
    for (uint32_t i = 2 * pairs + threadIdx.x; 8 * i < segment.bytes; i += THREADS)
        ferry_hash_word(&digest,
                        ferry_padded_word((const uint8_t *)segment.values, segment.bytes, i),
                        (const uint64_t *)launch.key + i);

    __shared__ ferry_digest of_warps[WARPS];
    add_over_warp(digest);
    if (threadIdx.x % 32 == 0)
        of_warps[threadIdx.x / 32] = digest;
    __syncthreads();
    if (threadIdx.x >= 32)
        return;
    digest = of_warps[threadIdx.x];
    add_over_warp(digest);
    if (threadIdx.x == 0)
        *(ferry_digest *)segment.packed = digest;
}
