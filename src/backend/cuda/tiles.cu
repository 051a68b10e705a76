// Permutes elements without changing them. A block reads a tile in the source's order and writes it
// in the destination's. All tiles have one shape, so each thread works out its places in it once.
#include "backend/cuda/tiles.h"

namespace
{

struct Origin {
    char *dst;
    const char *src;
};

__device__ Origin find_tile(const ferry_tiles &t, uint32_t tile)
{
    Origin origin{reinterpret_cast<char *>(t.dst), reinterpret_cast<const char *>(t.src)};
#pragma unroll 1
    for (int i = 0; i < t.grid_rank; i++) {
        const ferry_grid_axis &axis = t.grid[i];
        const uint32_t start =
            min(ferry_take_digit(tile, axis.count) * axis.extent, axis.last_start);
        origin.dst += start * axis.dst_stride;
        origin.src += start * axis.src_stride;
    }
    return origin;
}

// Takes `count` consecutive elements of a tile. Returns the offset in global memory of the `first`,
// and sets `places` to the offsets of all in shared memory.
template <int count>
__device__ int32_t find_elements(const ferry_tile_axis *axes, int rank, uint32_t first,
                                 uint32_t (&places)[count])
{
    int32_t offset = 0;
    uint32_t left[count];
#pragma unroll
    for (int k = 0; k < count; k++) {
        left[k] = first + k;
        places[k] = 0;
    }
#pragma unroll 1
    for (int i = 0; i < rank; i++) {
        const ferry_tile_axis axis = axes[i];
#pragma unroll
        for (int k = 0; k < count; k++) {
            const uint32_t index = ferry_take_digit(left[k], axis.extent);
            places[k] += index * axis.place;
            offset += k == 0 ? static_cast<int32_t>(index) * axis.stride : 0;
        }
    }
    return offset;
}

template <typename Element, typename Access> __device__ void permute(const ferry_tiles &t)
{
    constexpr int width = sizeof(Access) / sizeof(Element);
    constexpr int accesses =
        FERRY_TILE_ACCESSES(sizeof(Element), sizeof(Access) == FERRY_TILE_VECTOR_BYTES);
    __shared__ __align__(128) char shared[accesses * FERRY_TILE_THREADS * sizeof(Access)];

    int32_t reads[accesses];
    int32_t writes[accesses];
    uint32_t places[accesses][(width + 1) / 2] = {}; // two to a register
    const auto access_of = [](int a) { return threadIdx.x + a * FERRY_TILE_THREADS; };
    const auto is_inside = [&](int a) { return access_of(a) * width < t.tile_elements; };

    Origin origin = find_tile(t, blockIdx.x);
    Access loaded[accesses];
    const auto load = [&] {
#pragma unroll
        for (int a = 0; a < accesses; a++) {
            if (is_inside(a))
                loaded[a] = *reinterpret_cast<const Access *>(origin.src + reads[a]);
        }
    };
#pragma unroll
    for (int a = 0; a < accesses; a++) {
        uint32_t unused[1];
        reads[a] = find_elements(t.reads, t.tile_rank, access_of(a) * width, unused);
    }
    load();
#pragma unroll
    for (int a = 0; a < accesses; a++) {
        uint32_t found[width];
        writes[a] = find_elements(t.writes, t.tile_rank, access_of(a) * width, found);
#pragma unroll
        for (int k = 0; k < width; k++)
            places[a][k / 2] |= FERRY_SWIZZLE(found[k], t.swizzle) << k % 2 * 16;
    }

    for (uint32_t tile = blockIdx.x; tile < t.tile_count;) {
#pragma unroll
        for (int a = 0; a < accesses; a++) {
            const uint32_t place = access_of(a) * sizeof(Access);
            if (is_inside(a))
                *reinterpret_cast<Access *>(shared + FERRY_SWIZZLE(place, t.swizzle)) = loaded[a];
        }
        __syncthreads();

        // The next tile is on its way while this one is written.
        char *const dst = origin.dst;
        tile += gridDim.x;
        if (tile < t.tile_count) {
            origin = find_tile(t, tile);
            load();
        }
#pragma unroll
        for (int a = 0; a < accesses; a++) {
            if (!is_inside(a))
                continue;
            union {
                Access whole;
                Element elements[width];
            } gathered;
#pragma unroll
            for (int k = 0; k < width; k++)
                gathered.elements[k] = *reinterpret_cast<const Element *>(
                    shared + (places[a][k / 2] >> k % 2 * 16 & 0xffff));
            *reinterpret_cast<Access *>(dst + writes[a]) = gathered.whole;
        }
        __syncthreads();
    }
}

} // namespace

#define KERNEL(name, Element, Access)                                                              \
    extern "C" __global__ void __launch_bounds__(FERRY_TILE_THREADS, 3)                            \
        name(const __grid_constant__ ferry_tiles tiles)                                            \
    {                                                                                              \
        permute<Element, Access>(tiles);                                                           \
    }

KERNEL(ferry_tiles_1, uint8_t, uint8_t)
KERNEL(ferry_tiles_2, uint16_t, uint16_t)
KERNEL(ferry_tiles_4, uint32_t, uint32_t)
KERNEL(ferry_tiles_8, uint2, uint2)
KERNEL(ferry_vector_tiles_1, uint8_t, uint4)
KERNEL(ferry_vector_tiles_2, uint16_t, uint4)
KERNEL(ferry_vector_tiles_4, uint32_t, uint4)
KERNEL(ferry_vector_tiles_8, uint2, uint4)
KERNEL(ferry_vector_tiles_16, uint4, uint4)
