// Scatter and gather: each block copies one row of a table, between any two alignments.
//
// Either side may be host memory, where only wide aligned accesses reach the link's speed. So the
// bytes pass through shared memory: in as the source is aligned, out as the destination is.
#include "backend/move.h"

namespace
{

constexpr unsigned vector_bytes = sizeof(uint4);
constexpr unsigned vectors_per_thread = FERRY_MOVE_MAX_BYTES / vector_bytes / FERRY_MOVE_THREADS;

// A range as its unaligned head, its aligned vectors and its tail. Nothing outside it is touched.
struct Split {
    unsigned head;
    unsigned vectors;
    unsigned tail_begin;

    __device__ Split(uint64_t address, unsigned bytes)
        : head(min(bytes, static_cast<unsigned>(-address % vector_bytes))),
          vectors((bytes - head) / vector_bytes), tail_begin(head + vectors * vector_bytes)
    {
    }

    // The head or tail byte that this thread copies, which may be past the end.
    __device__ unsigned edge_byte() const
    {
        return threadIdx.x < head ? threadIdx.x : tail_begin + threadIdx.x - head;
    }
};

__device__ uint4 load_unaligned(const uint4 *tile, unsigned offset)
{
    if (offset % vector_bytes == 0)
        return tile[offset / vector_bytes];
    const unsigned *words = reinterpret_cast<const unsigned *>(tile) + offset / 4;
    const unsigned shift = offset % 4 * 8;
    return make_uint4(
        __funnelshift_r(words[0], words[1], shift), __funnelshift_r(words[1], words[2], shift),
        __funnelshift_r(words[2], words[3], shift), __funnelshift_r(words[3], words[4], shift));
}

} // namespace

extern "C" __global__ void __launch_bounds__(FERRY_MOVE_THREADS)
    ferry_move_rows(const ferry_move *table)
{
    __shared__ uint4 tile[FERRY_MOVE_MAX_BYTES / vector_bytes + 2];
    __shared__ ferry_move row;

    // One read of the row across the link, not one for each warp.
    if (threadIdx.x < sizeof(row) / sizeof(uint64_t))
        reinterpret_cast<uint64_t *>(&row)[threadIdx.x] =
            reinterpret_cast<const uint64_t *>(table + blockIdx.x)[threadIdx.x];
    __syncthreads();

    const unsigned bytes = static_cast<unsigned>(row.bytes);
    const unsigned skew = row.src % vector_bytes;
    char *const staged = reinterpret_cast<char *>(tile) + skew;
    const char *const src = reinterpret_cast<const char *>(row.src);
    char *const dst = reinterpret_cast<char *>(row.dst);

    // All of a thread's loads are issued before it uses any, to hide the link's latency.
    const Split in(row.src, bytes);
    uint4 loaded[vectors_per_thread];
#pragma unroll
    for (unsigned i = 0; i < vectors_per_thread; i++) {
        const unsigned vector = threadIdx.x + i * FERRY_MOVE_THREADS;
        if (vector < in.vectors)
            loaded[i] = reinterpret_cast<const uint4 *>(src + in.head)[vector];
    }
    if (in.edge_byte() < bytes)
        staged[in.edge_byte()] = src[in.edge_byte()];
#pragma unroll
    for (unsigned i = 0; i < vectors_per_thread; i++) {
        const unsigned vector = threadIdx.x + i * FERRY_MOVE_THREADS;
        if (vector < in.vectors)
            reinterpret_cast<uint4 *>(staged + in.head)[vector] = loaded[i];
    }
    __syncthreads();

    const Split out(row.dst, bytes);
    for (unsigned vector = threadIdx.x; vector < out.vectors; vector += FERRY_MOVE_THREADS)
        reinterpret_cast<uint4 *>(dst + out.head)[vector] =
            load_unaligned(tile, skew + out.head + vector * vector_bytes);
    if (out.edge_byte() < bytes)
        dst[out.edge_byte()] = staged[out.edge_byte()];
}
