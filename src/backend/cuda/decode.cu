// Decoding quantized blocks that have just crossed the link. Blocks have any alignment, so they are
// read a byte at a time: the caches serve those reads many times faster than the link brings them.
#include "backend/cuda/decode.h"
#include "kernels/decoder/block.h"

namespace
{

constexpr int strip = FERRY_DECODE_STRIP;
using Strip = float[strip];

// `first` counts the values of all the blocks.
template <ferry_ggml_type type, unsigned elements, unsigned bytes>
__device__ void decode_ggml(const uint8_t *blocks, uint32_t first, Strip &values)
{
    const uint8_t *block = blocks + first / elements * bytes;
    const int group = static_cast<int>(first % elements / FERRY_GROUP);
    const int start = static_cast<int>(first % FERRY_GROUP);
    const ferry_factors factors = ferry_ggml_factors(type, block, group);
#pragma unroll
    for (int i = 0; i < strip; i++) {
        const int8_t stored = ferry_ggml_code(type, block, group, start + i);
        const int8_t code = ferry_ggml_has_table(type) ? ferry_ggml_look_up(type, stored) : stored;
        values[i] = ferry_scale_float(code, factors.scale, factors.offset);
    }
}

template <ferry_dtype dtype>
__device__ void decode_floats(const ferry_decode_launch &l, const uint8_t *codes, uint32_t first,
                              Strip &values)
{
    const uint32_t block = first >> (__ffs(l.scheme.elements) - 1);
    const uint8_t *stored =
        reinterpret_cast<const uint8_t *>(l.scales) + block * l.scheme.scale_bytes;
    __builtin_assume(__isGlobal(stored));
    const float scale = ferry_whole_scale(&l.scheme, ferry_scale_at(l.scheme.scale_dtype, stored));
    codes += dtype == FERRY_F4_E2M1 ? first / 2 : first;
#pragma unroll
    for (int i = 0; i < strip; i++) {
        const float code = dtype == FERRY_F4_E2M1
                               ? ferry_float_from_e2m1(ferry_field(codes[i / 2], i % 2, 4))
                               : ferry_float_from(dtype, codes[i]);
        values[i] = ferry_scale_float(code, scale, FERRY_NO_OFFSET);
    }
}

__device__ void decode(const ferry_decode_launch &l, uint32_t first, Strip &values)
{
    const uint8_t *codes = reinterpret_cast<const uint8_t *>(l.codes);
    __builtin_assume(__isGlobal(codes));
    if (l.scheme.code_dtype == FERRY_F8_E4M3FN)
        return decode_floats<FERRY_F8_E4M3FN>(l, codes, first, values);
    if (l.scheme.code_dtype == FERRY_F8_E5M2)
        return decode_floats<FERRY_F8_E5M2>(l, codes, first, values);
    if (l.scheme.code_dtype == FERRY_F4_E2M1)
        return decode_floats<FERRY_F4_E2M1>(l, codes, first, values);
#define GGML_CASE(type, elements, bytes)                                                           \
    case type:                                                                                     \
        return decode_ggml<type, elements, bytes>(codes, first, values);
    switch (l.scheme.ggml_type) {
        FERRY_DECODED_GGML_TYPES(GGML_CASE)
    }
    __builtin_unreachable();
}

// `column` is the strip's place in its row of blocks.
template <ferry_dtype dtype, typename Bits>
__device__ void store(const ferry_decode_launch &l, uint64_t dst, uint32_t column,
                      const Strip &values)
{
    Bits bits[strip];
#pragma unroll
    for (int i = 0; i < strip; i++)
        bits[i] = static_cast<Bits>(dtype == FERRY_F64
                                        ? ferry_bits_of_double(ferry_double_from_float(values[i]))
                                        : ferry_float_to(dtype, values[i]));

    if (l.value_stride == sizeof(Bits) && dst % sizeof(uint4) == 0 && column >= l.first_kept &&
        column + strip <= l.end_kept) {
        uint4 words[sizeof(bits) / sizeof(uint4)];
        memcpy(words, bits, sizeof(bits));
#pragma unroll
        for (unsigned i = 0; i < sizeof(bits) / sizeof(uint4); i++)
            __stwb(reinterpret_cast<uint4 *>(dst) + i, words[i]);
        return;
    }
#pragma unroll
    for (int i = 0; i < strip; i++, dst += l.value_stride) {
        if (column + i < l.first_kept || column + i >= l.end_kept)
            continue;
        if (l.is_aligned)
            __stwb(reinterpret_cast<Bits *>(dst), bits[i]);
        else
            memcpy(reinterpret_cast<uint8_t *>(dst), &bits[i], sizeof(Bits));
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(FERRY_DECODE_THREADS)
    ferry_decode_blocks(const __grid_constant__ ferry_decode_launch l)
{
    uint32_t number = blockIdx.x * FERRY_DECODE_THREADS + threadIdx.x;
    if (number >= l.strip_count)
        return;
    uint64_t dst = l.dst;
    uint32_t first = 0;
    uint32_t column = 0;
#pragma unroll 1
    for (int i = 0; i < l.rank; i++) {
        const uint32_t index = ferry_take_digit(number, l.axes[i].size);
        dst += index * l.axes[i].dst_stride;
        first += index * l.axes[i].src_stride;
        column = i == l.row_axis ? index * strip : column;
    }

    Strip values;
    decode(l, first, values);
    if (l.dtype == FERRY_BF16)
        store<FERRY_BF16, uint16_t>(l, dst, column, values);
    else if (l.dtype == FERRY_F16)
        store<FERRY_F16, uint16_t>(l, dst, column, values);
    else if (l.dtype == FERRY_F32)
        store<FERRY_F32, uint32_t>(l, dst, column, values);
    else
        store<FERRY_F64, uint64_t>(l, dst, column, values);
}
