/*
 * Lossless packing. A block of threads takes a block of values, and each thread 16 adjacent ones.
 */
#include "backend/cuda/packing.h"

#define DEVICE static __device__ __forceinline__

enum {
    THREADS = FERRY_PACKING_THREADS,
    WARPS = THREADS / 32,
    OWN = FERRY_SAMPLE_STEP,
    EXPONENTS = 256,
};

static_assert(OWN == 16 && (int)THREADS == (int)EXPONENTS &&
              (int)FERRY_MOST_BLOCKS <= (int)THREADS);

/* ---- Sums over the block. All threads call them. ---- */

struct sums {
    uint32_t before; /* of the threads before this one */
    uint32_t total;
};

DEVICE sums add_up(uint32_t own)
{
    __shared__ uint32_t of_warps[WARPS];
    uint32_t through = own;
#pragma unroll
    for (unsigned apart = 1; apart < 32; apart *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0U, through, apart);
        through += threadIdx.x % 32 >= apart ? earlier : 0;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 31)
        of_warps[threadIdx.x / 32] = through;
    __syncthreads();
    sums all = {through - own, 0};
#pragma unroll
    for (unsigned warp = 0; warp < WARPS; warp++) {
        all.before += warp < threadIdx.x / 32 ? of_warps[warp] : 0;
        all.total += of_warps[warp];
    }
    return all;
}

/* Quicker than add_up(), but a kernel may call it only once, and only thread 0 gets the total. */
DEVICE uint32_t total_of(uint32_t own)
{
    __shared__ uint32_t of_warps[WARPS];
#pragma unroll
    for (unsigned apart = 1; apart < 32; apart *= 2)
        own += __shfl_xor_sync(~0U, own, apart);
    if (threadIdx.x % 32 == 0)
        of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    for (unsigned warp = 1; threadIdx.x == 0 && warp < WARPS; warp++)
        own += of_warps[warp];
    return own;
}

DEVICE uint8_t choose_base(bool has_sample, uint32_t exponent)
{
    __shared__ uint32_t counts[EXPONENTS + FERRY_ESCAPE];
    __shared__ uint32_t best;
    counts[threadIdx.x] = 0;
    if (threadIdx.x < FERRY_ESCAPE)
        counts[EXPONENTS + threadIdx.x] = 0;
    if (threadIdx.x == 0)
        best = 0;
    __syncthreads();
    if (has_sample)
        atomicAdd(&counts[exponent], 1);
    __syncthreads();
    uint32_t covered = 0;
#pragma unroll
    for (int code = 0; code < FERRY_ESCAPE; code++)
        covered += counts[threadIdx.x + code];
    if (covered > 0)
        atomicMax(&best, covered << 8 | (EXPONENTS - 1 - threadIdx.x));
    __syncthreads();
    return (uint8_t)~best;
}

/* ---- A thread's values ---- */

template <typename T, int COUNT> struct alignas(16) row {
    T at[COUNT];

    __device__ void load(const void *from)
    {
#pragma unroll
        for (unsigned i = 0; i < sizeof(*this) / 16; i++) {
            const uint4 part = ((const uint4 *)from)[i];
            memcpy((char *)at + 16 * i, &part, 16);
        }
    }

    __device__ void store(void *to) const
    {
#pragma unroll
        for (unsigned i = 0; i < sizeof(*this) / 16; i++) {
            uint4 part;
            memcpy(&part, (const char *)at + 16 * i, 16);
            ((uint4 *)to)[i] = part;
        }
    }
};

template <ferry_dtype DTYPE> struct thread_part {
    static constexpr int HALVES = DTYPE == FERRY_F32 ? 2 : 1;
    static constexpr uint32_t SPARE_BITS = DTYPE == FERRY_F16 ? 3 : 0;
    static constexpr int PLANES = FERRY_CODE_PLANES + SPARE_BITS;

    uint32_t length; /* of the block */
    uint16_t *block_values;
    uint16_t *values;
    int count; /* of this thread's values: 0 or less if it has none */
    row<uint16_t, OWN * HALVES> halves;

    __device__ thread_part(const ferry_segment &segment, uint32_t block)
        : length(ferry_block_length(&segment, block)),
          block_values((uint16_t *)segment.values + block * FERRY_BLOCK_VALUES * HALVES),
          values(block_values + threadIdx.x * OWN * HALVES), count(length - threadIdx.x * OWN)
    {
    }

    __device__ uint16_t &high(int i)
    {
        return halves.at[HALVES * i + HALVES - 1];
    }

    __device__ bool is_whole_and_aligned() const
    {
        return count >= OWN && (uintptr_t)values % 16 == 0;
    }

    __device__ void load()
    {
        if (is_whole_and_aligned())
            return halves.load(values);
#pragma unroll
        for (int i = 0; i < OWN * HALVES; i++)
            halves.at[i] = i < count * HALVES ? values[i] : 0;
    }

    __device__ void store() const
    {
        if (is_whole_and_aligned())
            return halves.store(values);
#pragma unroll
        for (int i = 0; i < OWN * HALVES; i++) {
            if (i < count * HALVES)
                values[i] = halves.at[i];
        }
    }

    __device__ uint32_t code(int i, uint8_t base)
    {
        return i < count ? ferry_code_of(ferry_top_of(high(i)), base, SPARE_BITS) : 0;
    }
};

/* ---- The steps ---- */

DEVICE void keep_raw(ferry_segment_step step, uint8_t *values, uint8_t *packed, uint32_t bytes)
{
    const uint32_t wide = (uintptr_t)values % 16 == 0 ? bytes / 16 : 0;
    const bool is_packing = step == FERRY_PACK;
    const uint8_t *from = is_packing ? values : packed;
    uint8_t *to = is_packing ? packed : values;
    for (uint32_t i = threadIdx.x; i < wide; i += THREADS)
        ((uint4 *)to)[i] = ((const uint4 *)from)[i];
    for (uint32_t i = 16 * wide + threadIdx.x; i < (is_packing ? ferry_pad(bytes) : bytes);
         i += THREADS)
        to[i] = i < bytes ? from[i] : 0;
}

template <ferry_dtype DTYPE> DEVICE void measure(const ferry_segment &segment, uint32_t block)
{
    thread_part<DTYPE> own(segment, block);
    const uint32_t sample = ferry_sample_at(threadIdx.x);
    const bool has_sample = sample < own.length;
    const uint16_t high = has_sample ? own.block_values[(sample + 1) * own.HALVES - 1] : 0;
    own.load();
    const uint8_t base = choose_base(has_sample, ferry_top_of(high) >> own.SPARE_BITS);
    uint32_t escapes = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        escapes += (uint8_t)((ferry_top_of(own.high(i)) >> own.SPARE_BITS) - base) >= FERRY_ESCAPE;
    if (own.count < OWN && (uint8_t)-base >= FERRY_ESCAPE) /* absent values were read as zeros */
        escapes -= OWN - max(own.count, 0);
    escapes = total_of(escapes);

    ferry_block_entry *directory = (ferry_block_entry *)segment.packed;
    const uint32_t entry = block + threadIdx.x;
    if (threadIdx.x == 0)
        directory[block] = ferry_entry_for(DTYPE, own.length, base, escapes);
    else if (block + 1 == ferry_block_count(&segment) &&
             entry < ferry_directory_bytes(&segment) / sizeof(*directory))
        directory[entry] = {};
}

template <ferry_dtype DTYPE>
DEVICE void pack(thread_part<DTYPE> &own, uint8_t *body, ferry_block_entry entry)
{
    const ferry_block_parts parts = ferry_parts_of(DTYPE, own.length);
    own.load();
    uint32_t planes[own.PLANES] = {};
    row<uint8_t, OWN> signs;
    row<uint16_t, OWN> lows;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        const uint32_t code = own.code(i, (uint8_t)entry.base);
#pragma unroll
        for (int plane = 0; plane < own.PLANES; plane++)
            planes[plane] |= (code >> plane & 1) << i;
        signs.at[i] = ferry_sign_byte_of(own.high(i));
        lows.at[i] = own.halves.at[own.HALVES * i];
    }
    if (2 * threadIdx.x < parts.plane_bytes) {
        if (DTYPE == FERRY_F32)
            lows.store(body + sizeof(lows) * threadIdx.x);
        signs.store(body + parts.signs + sizeof(signs) * threadIdx.x);
#pragma unroll
        for (int plane = 0; plane < own.PLANES; plane++)
            ((uint16_t *)(body + parts.planes + plane * parts.plane_bytes))[threadIdx.x] =
                (uint16_t)planes[plane];
    }

    const uint32_t escaped = planes[0] & planes[1] & planes[2];
    uint8_t *escapes = body + parts.escapes;
    uint32_t next = add_up(__popc(escaped)).before;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        if ((escaped >> i & 1) != 0 && next < entry.escapes)
            escapes[next++] = ferry_top_of(own.high(i)) >> own.SPARE_BITS;
    }
    if (entry.escapes + threadIdx.x < ferry_pad(entry.escapes))
        escapes[entry.escapes + threadIdx.x] = 0;
}

template <ferry_dtype DTYPE>
DEVICE void unpack(thread_part<DTYPE> &own, const uint8_t *body, ferry_block_entry entry)
{
    const ferry_block_parts parts = ferry_parts_of(DTYPE, own.length);
    uint32_t planes[own.PLANES] = {};
    row<uint8_t, OWN> signs = {};
    row<uint16_t, OWN> lows = {};
    if (own.count > 0) {
        if (DTYPE == FERRY_F32)
            lows.load(body + sizeof(lows) * threadIdx.x);
        signs.load(body + parts.signs + sizeof(signs) * threadIdx.x);
#pragma unroll
        for (int plane = 0; plane < own.PLANES; plane++)
            planes[plane] =
                ((const uint16_t *)(body + parts.planes + plane * parts.plane_bytes))[threadIdx.x];
    }
    uint32_t next = add_up(__popc(planes[0] & planes[1] & planes[2])).before;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
        uint32_t code = 0;
#pragma unroll
        for (int plane = 0; plane < own.PLANES; plane++)
            code |= (planes[plane] >> i & 1) << plane;
        uint8_t exponent = (uint8_t)(entry.base + (code & FERRY_ESCAPE));
        if ((code & FERRY_ESCAPE) == FERRY_ESCAPE && next < entry.escapes)
            exponent = body[parts.escapes + next++];
        own.halves.at[own.HALVES * i] = lows.at[i];
        own.high(i) = ferry_high_half_of(exponent, (uint8_t)code, signs.at[i], own.SPARE_BITS);
    }
    own.store();
}

template <ferry_segment_step STEP, ferry_dtype DTYPE>
DEVICE void code_block(const ferry_segment &segment, uint32_t block)
{
    if (block >= ferry_block_count(&segment))
        return;
    if (STEP == FERRY_MEASURE)
        return measure<DTYPE>(segment, block);

    const ferry_block_entry *directory = (const ferry_block_entry *)segment.packed;
    const ferry_block_entry entry = directory[block];
    const uint32_t earlier = threadIdx.x < block ? ferry_block_bytes(DTYPE, FERRY_BLOCK_VALUES,
                                                                     directory[threadIdx.x].escapes)
                                                 : 0;
    const uint32_t offset = ferry_directory_bytes(&segment) + add_up(earlier).total;
    thread_part<DTYPE> own(segment, block);
    uint8_t *body = (uint8_t *)segment.packed + offset;
    if (offset + ferry_block_bytes(DTYPE, own.length, entry.escapes) > segment.packed_bytes)
        return;
    if (entry.escapes == FERRY_RAW_BLOCK)
        keep_raw(STEP, (uint8_t *)own.block_values, body, own.length * ferry_packed_width(DTYPE));
    else if (STEP == FERRY_PACK)
        pack(own, body, entry);
    else
        unpack(own, body, entry);
}

template <ferry_segment_step STEP> DEVICE void code_segments(const ferry_segment_launch &launch)
{
    constexpr uint32_t RAW_BYTES = FERRY_SEGMENT_BYTES / FERRY_MOST_BLOCKS;
    const ferry_segment &segment = launch.segments[blockIdx.x / FERRY_MOST_BLOCKS];
    const uint32_t block = blockIdx.x % FERRY_MOST_BLOCKS;
    const uint32_t skipped = block * RAW_BYTES;
    if (segment.dtype == FERRY_BF16)
        code_block<STEP, FERRY_BF16>(segment, block);
    else if (segment.dtype == FERRY_F16)
        code_block<STEP, FERRY_F16>(segment, block);
    else if (segment.dtype == FERRY_F32)
        code_block<STEP, FERRY_F32>(segment, block);
    else if (STEP != FERRY_MEASURE && skipped < segment.bytes)
        keep_raw(STEP, (uint8_t *)segment.values + skipped, (uint8_t *)segment.packed + skipped,
                 min(segment.bytes - skipped, RAW_BYTES));
}

#define KERNEL(name, step)                                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS)                                          \
        name(const __grid_constant__ ferry_segment_launch launch)                                  \
    {                                                                                              \
        code_segments<step>(launch);                                                               \
    }

KERNEL(ferry_measure_segments, FERRY_MEASURE)
KERNEL(ferry_pack_segments, FERRY_PACK)
KERNEL(ferry_unpack_segments, FERRY_UNPACK)
