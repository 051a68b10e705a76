#include "kernels/loops.h"

#include <immintrin.h>

#include "kernels/element.h"

typedef __m256i vector;

static size_t widen_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps((void *)(dst + 4 * i),
                         _mm256_cvtph_ps(_mm_loadu_si128((const void *)(src + 2 * i))));
    return i;
}

static size_t round_to_halves(char *dst, const char *src, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(dst + 2 * i),
                         _mm256_cvtps_ph(_mm256_loadu_ps((const void *)(src + 4 * i)),
                                         _MM_FROUND_TO_NEAREST_INT));
    return i;
}

FERRY_INLINE vector load_lanes(const char *first, int64_t pitch)
{
    return _mm256_loadu2_m128i((const void *)(first + pitch), (const void *)first);
}

FERRY_INLINE vector interleave(vector a, vector b, int64_t element_bytes, bool is_high)
{
    switch (element_bytes) {
    case 1:
        return is_high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
    case 2:
        return is_high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
    case 4:
        return is_high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
    default:
        return is_high ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
    }
}

FERRY_INLINE void store(char *dst, vector value)
{
    _mm256_storeu_si256((void *)dst, value);
}

#include "kernels/cast_loops.h"
#include "kernels/transpose_loop.h"

const ferry_loops ferry_avx2_loops = {CAST_ENTRIES, .vector_bytes = sizeof(vector),
                                      .transpose = transpose};
