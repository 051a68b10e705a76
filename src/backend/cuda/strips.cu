// Converts any box: it casts, scales, fills and packs, at any alignment. Every choice is the same
// for the whole launch, and is made once for a strip, so one kernel serves every pair of dtypes.
#include "backend/cuda/strips.h"

#define EACH(k) _Pragma("unroll") for (int k = 0; k < length; k++)

namespace
{

constexpr int length = FERRY_STRIP_ELEMENTS;

// Where the elements of a strip are at one end.
struct Span {
    const ferry_strip_end &end;
    int64_t offset;
    int64_t stride;
    int count;

    __device__ char *byte(int k) const
    {
        const int64_t at = offset + k * stride;
        return reinterpret_cast<char *>(end.base + (end.packed_bits != 0 ? at >> 3 : at));
    }

    __device__ unsigned shift(int k) const
    {
        return (offset + k * stride) & 7;
    }

    template <typename Vector> __device__ bool is_whole() const
    {
        return count == length && stride * length == sizeof(Vector) &&
               (end.base + offset) % alignof(Vector) == 0;
    }
};

template <typename Element> struct alignas(sizeof(Element) == 1 ? 8 : 16) Vector {
    Element elements[length];
};

template <typename Element, typename Bits> __device__ void load(const Span &s, Bits (&bits)[length])
{
    const char *first = reinterpret_cast<const char *>(s.end.base + s.offset);
    if (s.is_whole<Vector<Element>>()) {
        const auto vector = *reinterpret_cast<const Vector<Element> *>(first);
        EACH (k)
            bits[k] = vector.elements[k];
    } else {
        EACH (k)
            bits[k] = k < s.count ? *reinterpret_cast<const Element *>(first + k * s.stride) : 0;
    }
}

template <typename Element, typename Bits>
__device__ void store(const Span &s, const Bits (&bits)[length])
{
    char *first = reinterpret_cast<char *>(s.end.base + s.offset);
    Vector<Element> vector;
    EACH (k)
        vector.elements[k] = static_cast<Element>(bits[k]);
    if (s.is_whole<Vector<Element>>()) {
        *reinterpret_cast<Vector<Element> *>(first) = vector;
        return;
    }
    EACH (k) {
        if (k < s.count)
            *reinterpret_cast<Element *>(first + k * s.stride) = vector.elements[k];
    }
}

template <typename Bits> __device__ void load_by_bytes(const Span &s, Bits (&bits)[length])
{
    EACH (k)
        bits[k] = 0;
#pragma unroll 1
    for (int i = s.end.bytes - 1; i >= 0; i--) {
        EACH (k) {
            if (k < s.count)
                bits[k] = bits[k] << 8 | static_cast<uint8_t>(s.byte(k)[i]);
        }
    }
    if (s.end.packed_bits != 0)
        EACH (k)
            bits[k] = ferry_unpack(s.end.dtype, bits[k], s.shift(k), s.end.packed_bits);
}

template <typename Bits> __device__ void store_by_bytes(const Span &s, const Bits (&bits)[length])
{
#pragma unroll 1
    for (int i = 0; i < s.end.bytes; i++) {
        EACH (k) {
            if (k < s.count)
                s.byte(k)[i] = static_cast<char>(bits[k] >> 8 * i);
        }
    }
}

template <typename Bits> __device__ void store_packed(const Span &s, const Bits (&bits)[length])
{
    const int width = s.end.packed_bits;
    uint32_t fields = 0;
    EACH (k)
        fields |= ferry_pack(s.end.dtype, static_cast<uint8_t>(bits[k]), width, s.end.saturates)
                  << k * width;

    const int bytes = s.stride == width && s.shift(0) == 0 ? s.count * width / 8 : 0;
#pragma unroll 1
    for (int i = 0; i < bytes; i++)
        s.byte(0)[i] = static_cast<char>(fields >> 8 * i);
#pragma unroll 1
    for (int k = bytes * 8 / width; k < s.count; k++) {
        // Another thread may be writing this byte's other elements.
        const uint64_t address = reinterpret_cast<uint64_t>(s.byte(k));
        unsigned *word = reinterpret_cast<unsigned *>(address - address % 4);
        const unsigned shift = address % 4 * 8 + s.shift(k);
        const unsigned mask = (1U << width) - 1;
        atomicAnd(word, ~(mask << shift));
        atomicOr(word, (fields >> k * width & mask) << shift);
    }
}

template <typename Bits> __device__ void read(const Span &s, Bits (&bits)[length])
{
    if (s.end.packed_bits != 0 || !s.end.is_aligned)
        load_by_bytes(s, bits);
    else if (s.end.bytes == 1)
        load<uint8_t>(s, bits);
    else if (s.end.bytes == 2)
        load<uint16_t>(s, bits);
    else if (s.end.bytes == sizeof(Bits))
        load<Bits>(s, bits);
    else
        load<uint32_t>(s, bits);
}

template <typename Bits> __device__ void write(const Span &s, const Bits (&bits)[length])
{
    if (s.end.packed_bits != 0)
        store_packed(s, bits);
    else if (!s.end.is_aligned)
        store_by_bytes(s, bits);
    else if (s.end.bytes == 1)
        store<uint8_t>(s, bits);
    else if (s.end.bytes == 2)
        store<uint16_t>(s, bits);
    else if (s.end.bytes == sizeof(Bits))
        store<Bits>(s, bits);
    else
        store<uint32_t>(s, bits);
}

// ---- Casting. Between the steps, `bits` holds the intermediate values. ----

#define CASE(dtype, result)                                                                        \
    case dtype:                                                                                    \
        EACH (k)                                                                                   \
            bits[k] = result;                                                                      \
        break;
#define TO_FLOAT(dtype, Type) CASE(dtype, ferry_bits_of_float(ferry_float_from(dtype, bits[k])))
#define FROM_FLOAT(dtype, Type) CASE(dtype, ferry_float_to(dtype, ferry_float_of(bits[k])))
#define TO_DOUBLE(dtype, Type)                                                                     \
    CASE(dtype, ferry_bits_of_double(ferry_double_from(dtype, bits[k], to_odd)))
#define FROM_DOUBLE(dtype, Type) CASE(dtype, ferry_double_to(dtype, ferry_double_of(bits[k])))
#define TO_INTEGER(dtype, Type) CASE(dtype, ferry_integer_from(dtype, bits[k]))
#define SWITCH(dtype, dtypes, step)                                                                \
    switch (dtype) {                                                                               \
        dtypes(step) default : break;                                                              \
    }

struct Channels {
    const ferry_affine *first;
    int32_t stride;
    int count;

    __device__ const ferry_affine &operator[](int k) const
    {
        return first[k < count ? k * stride : 0];
    }
};

template <typename Bits>
__device__ void scale_floats(const Channels &channels, Bits (&bits)[length])
{
    float scale = 0;
    float bias = 0;
    EACH (k) {
        if (k == 0 || channels.stride != 0) {
            scale = static_cast<float>(channels[k].scale);
            bias = static_cast<float>(channels[k].bias);
        }
        bits[k] = ferry_bits_of_float(ferry_scale_float(ferry_float_of(bits[k]), scale, bias));
    }
}

// A narrow dtype comes in, or goes out, as a float.
__device__ void cast_through_doubles(const ferry_strips &s, const Channels &channels,
                                     uint64_t (&bits)[length])
{
    const bool to_odd = !s.scales && s.dst.dtype != FERRY_F64;
    if (!ferry_is_wide(s.src.dtype))
        EACH (k)
            bits[k] = ferry_bits_of_double(ferry_double_from_float(ferry_float_of(bits[k])));
    SWITCH(s.src.dtype, FERRY_WIDE_DTYPES, TO_DOUBLE)
    if (s.scales)
        EACH (k)
            bits[k] = ferry_bits_of_double(
                ferry_scale_double(ferry_double_of(bits[k]), channels[k].scale, channels[k].bias));
    SWITCH(s.dst.dtype, FERRY_WIDE_DTYPES, FROM_DOUBLE)
    if (!ferry_is_wide(s.dst.dtype))
        EACH (k)
            bits[k] = ferry_bits_of_float(
                ferry_double_to_float(ferry_double_of(bits[k]), s.dst.dtype != FERRY_F32));
}

template <typename Bits>
__device__ void cast(const ferry_strips &s, const Channels &channels, Bits (&bits)[length])
{
    if (s.via == FERRY_VIA_INTEGER) {
        SWITCH(s.src.dtype, FERRY_INTEGRAL_DTYPES, TO_INTEGER)
        EACH (k)
            bits[k] = ferry_integer_to(s.dst.dtype, bits[k]);
        return;
    }
    SWITCH(s.src.dtype, FERRY_NARROW_DTYPES, TO_FLOAT)
    if constexpr (sizeof(Bits) == sizeof(double))
        cast_through_doubles(s, channels, bits);
    else if (s.scales)
        scale_floats(channels, bits);
    SWITCH(s.dst.dtype, FERRY_NARROW_DTYPES, FROM_FLOAT)
}

template <typename Bits> __device__ void convert(const ferry_strips &s)
{
    uint32_t left = blockIdx.x * FERRY_STRIP_THREADS + threadIdx.x;
    if (left >= s.strip_count)
        return;
    int64_t dst = s.dst.offset;
    int64_t src = s.src.offset;
    int32_t channel = s.channel;
    uint32_t start = 0;
#pragma unroll 1
    for (int i = 0; i < s.rank; i++) {
        const ferry_strip_axis &axis = s.axes[i];
        uint32_t index = ferry_take_digit(left, axis.size);
        if (i == s.row_axis) {
            const uint32_t lane = index & (s.spacing - 1);
            start = index = (index - lane) * length + lane;
        }
        dst += index * axis.dst_stride;
        src += index * axis.src_stride;
        channel += static_cast<int32_t>(index) * axis.channel_stride;
    }
    if (start >= s.row_length)
        return;
    const int count = min((s.row_length - start - 1 >> __ffs(s.spacing) - 1) + 1, length);

    Bits bits[length];
    if (s.is_fill)
        EACH (k)
            bits[k] = static_cast<Bits>(s.fill);
    else
        read(Span{s.src, src, s.src.stride * s.spacing, count}, bits);
    if (s.via != FERRY_VIA_NONE)
        cast(s, {s.affines + channel, s.channel_stride * static_cast<int32_t>(s.spacing), count},
             bits);
    write(Span{s.dst, dst, s.dst.stride * s.spacing, count}, bits);
}

} // namespace

extern "C" __global__ void __launch_bounds__(FERRY_STRIP_THREADS)
    ferry_narrow_strips(const __grid_constant__ ferry_strips strips)
{
    convert<uint32_t>(strips);
}

// For elements of 8 bytes, and for casts via doubles.
extern "C" __global__ void __launch_bounds__(FERRY_STRIP_THREADS)
    ferry_wide_strips(const __grid_constant__ ferry_strips strips)
{
    convert<uint64_t>(strips);
}
