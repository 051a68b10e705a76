/* What the quantizer's kernels share: moving four values at once, and joining threads' sums. */
#include "backend/cuda/quantize_launch.h"
#include "kernels/quantizer/range.h"

#define DEVICE static __device__ __forceinline__
#define EACH_OF_QUAD(i) _Pragma("unroll") for (int i = 0; i < FERRY_QUAD; i++)

/* f16 and bf16 share kernels, in which they are stored as this. */
typedef uint16_t half_bits;

DEVICE real widen(real value, ferry_dtype)
{
    return value;
}

DEVICE real widen(half_bits bits, ferry_dtype dtype)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return dtype == FERRY_F16 ? value : __uint_as_float((uint32_t)bits << 16);
}

DEVICE void narrow(real &stored, real value, ferry_dtype)
{
    stored = value;
}

DEVICE void narrow(half_bits &stored, real value, ferry_dtype dtype)
{
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"((float)value));
    stored = dtype == FERRY_F16 ? stored : (half_bits)ferry_float_to(FERRY_BF16, (float)value);
}

template <typename T> struct alignas(sizeof(T) * FERRY_QUAD < 16 ? 8 : 16) quad {
    T at[FERRY_QUAD];
};

/*
 * A thread's four places in an array. They are neighbours if the array is aligned, and otherwise
 * `step` apart, so that a warp's accesses are side by side either way. Those from `end` on are
 * absent, and read as zeros.
 */
template <bool IS_ALIGNED, typename index> struct places {
    index first;
    index step;
    index end;

    __device__ static places of(index thread, index threads, index end)
    {
        return {IS_ALIGNED ? FERRY_QUAD * thread : thread, threads, end};
    }

    __device__ places moved(index by) const
    {
        return {first + by, step, end};
    }

    __device__ index operator[](int i) const
    {
        return first + i * (IS_ALIGNED ? 1 : step);
    }

    __device__ bool has(int i) const
    {
        return (*this)[IS_ALIGNED ? 0 : i] < end;
    }

    template <typename T> __device__ quad<T> load(uint64_t array) const
    {
        const T *items = (const T *)array;
        quad<T> q = {};
        if (IS_ALIGNED && has(0))
            q = *(const quad<T> *)(items + first);
        EACH_OF_QUAD(i)
        {
            if (!IS_ALIGNED && has(i))
                q.at[i] = items[(*this)[i]];
        }
        return q;
    }

    template <typename T> __device__ void store(uint64_t array, const quad<T> &q) const
    {
        T *items = (T *)array;
        if (IS_ALIGNED && has(0))
            *(quad<T> *)(items + first) = q;
        EACH_OF_QUAD(i)
        {
            if (!IS_ALIGNED && has(i))
                items[(*this)[i]] = q.at[i];
        }
    }
};

/*
 * Four values and their residuals. Loading is apart from adding, to keep several loads in flight.
 */
template <typename stored> struct inputs {
    quad<stored> values;
    quad<real> residual;

    template <typename P> __device__ void load(const ferry_columns &c, const P &where)
    {
        values = where.template load<stored>(c.values);
        residual = c.residual != 0 ? where.template load<real>(c.residual) : quad<real>{};
    }

    __device__ real sum(const ferry_columns &c, int i) const
    {
        return widen(values.at[i], c.dtype) + residual.at[i];
    }
};

/* Four results. The old values, if they are added to, are loaded early for the same reason. */
template <typename stored> struct outputs {
    quad<stored> values;

    template <typename P> __device__ void load(const ferry_columns &c, const P &where)
    {
        values = c.adds ? where.template load<stored>(c.values) : quad<stored>{};
    }

    __device__ void put(const ferry_columns &c, int i, real decoded)
    {
        narrow(values.at[i], c.adds ? decoded + widen(values.at[i], c.dtype) : decoded, c.dtype);
    }
};

/* Decodes the code in the low bits of `codes`. */
template <typename stored>
DEVICE real decode_low(const ferry_columns &c, const coder &k, word codes)
{
    return decode_scaled(&k, coding_of(c.bits), codes & top_code(c.bits), (real)c.scale,
                         sizeof(stored) == 2 && c.dtype == FERRY_F16, c.saturates);
}

DEVICE word *column_at(const ferry_columns &c, int64_t column)
{
    return (word *)c.packed + column * (FERRY_HEADER_WORDS + c.words);
}

DEVICE coder stored_coder(const ferry_columns &c, const word *column)
{
    return coder_of(&c, real_of(column[0]), real_of(column[1]));
}

DEVICE void store_range(word *column, range chosen)
{
    column[0] = bits_of(chosen.lower);
    column[1] = bits_of(chosen.upper);
}

DEVICE partial join_lanes(ferry_statistic statistic, partial mine, unsigned lanes)
{
    for (unsigned apart = 1; apart < lanes; apart *= 2) {
        const partial theirs = {__shfl_xor_sync(~0U, mine.low, apart),
                                __shfl_xor_sync(~0U, mine.high, apart),
                                __shfl_xor_sync(~0U, mine.count, apart)};
        mine = partial_join(statistic, mine, theirs);
    }
    return mine;
}

/*
 * Every thread of the block must call this. Each of `threads` neighbours gets their joined partial.
 */
DEVICE partial join_threads(ferry_statistic statistic, partial mine, unsigned threads)
{
    __shared__ partial of_warps[FERRY_TILE_MOST_THREADS / 32];
    mine = join_lanes(statistic, mine, min(threads, 32U));
    if (threads <= 32)
        return mine;
    const unsigned warp = threadIdx.x / 32;
    const unsigned warps = threads / 32;
    if (threadIdx.x % 32 == 0)
        of_warps[warp] = mine;
    __syncthreads();
    return join_lanes(statistic, of_warps[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))],
                      warps);
}

/*
 * `gather(shrink)` gives this thread's partial. Every thread must call this, and it is a barrier.
 */
template <typename F>
DEVICE ferry_tally tally_threads(ferry_statistic statistic, unsigned threads, F gather)
{
    partial all = partial_of_none(statistic);
    bool is_shrunk = false;
#pragma unroll 1
    for (int tries = 0; tries < 2; tries++) {
        all = join_threads(statistic, gather(is_shrunk ? REAL_SHRINK : 1), threads);
        const bool must_shrink = tries == 0 && may_have_overflowed(all);
        is_shrunk |= must_shrink;
        if (!__syncthreads_or(must_shrink))
            break;
    }
    return tally_of(statistic, all, is_shrunk);
}

/* These two call `f` with a constant in place of the value, so that its loops have no branches. */
template <typename F> DEVICE auto with_statistic(ferry_statistic statistic, F f)
{
    switch (statistic) {
    case FERRY_SQUARES:
        return f(FERRY_SQUARES);
    case FERRY_SIDES:
        return f(FERRY_SIDES);
    case FERRY_SUM:
        return f(FERRY_SUM);
    case FERRY_DEVIATIONS:
        return f(FERRY_DEVIATIONS);
    default:
        return f(FERRY_EXTREMES);
    }
}

template <typename F> DEVICE auto with_coding(coding how, F f)
{
    return how == CODING_SIGN     ? f(CODING_SIGN)
           : how == CODING_LEVELS ? f(CODING_LEVELS)
                                  : f(CODING_RAW);
}
