/* The quantizer's unit of work, as the host's loops and the CUDA kernels both take it. */
#ifndef FERRY_KERNELS_QUANTIZER_COLUMNS_H
#define FERRY_KERNELS_QUANTIZER_COLUMNS_H

#include "kernels/element.h"

/* What a pass over a column gathers. All but the sum decide a range. */
typedef enum ferry_statistic {
    FERRY_SQUARES,
    FERRY_SIDES, /* the sums below and above zero */
    FERRY_SUM,
    FERRY_DEVIATIONS, /* from the mean, so it follows a pass for the sum */
    FERRY_EXTREMES,
} ferry_statistic;

/* Consecutive columns of one matrix. Addresses are numbers, as in a plan. */
typedef struct ferry_columns {
    uint64_t values;
    uint64_t residual; /* this and `new_residual` are 0 if absent */
    uint64_t new_residual;
    uint64_t packed;
    int64_t count; /* of values. Only the last column may be short */
    int64_t rows;
    int64_t words; /* of codes in each column */
    double scale;  /* of decoded values */
    ferry_dtype dtype;
    ferry_statistic statistic;
    int bits;
    bool is_decoding;
    bool adds;
    bool saturates; /* whether float16 results are clamped to the finite range */
} ferry_columns;

/* A statistic of some of a column's rows, in a form that cannot overflow; see range.h. */
typedef struct ferry_tally {
    double low;
    double high;
    double count;
} ferry_tally;

enum {
    FERRY_HEADER_WORDS = 2 /* a column begins with its range */
};

/* The size of a word of codes, of an end of the range, and of a residual. */
FERRY_INLINE int64_t ferry_word_bytes(ferry_dtype dtype)
{
    return dtype == FERRY_F64 ? 8 : 4;
}

FERRY_INLINE int64_t ferry_value_bytes(ferry_dtype dtype)
{
    return dtype == FERRY_F16 || dtype == FERRY_BF16 ? 2 : ferry_word_bytes(dtype);
}

FERRY_INLINE int64_t ferry_column_bytes(const ferry_columns *c)
{
    return (FERRY_HEADER_WORDS + c->words) * ferry_word_bytes(c->dtype);
}

FERRY_INLINE int64_t ferry_column_count(const ferry_columns *c)
{
    return c->count > 0 ? (c->count - 1) / c->rows + 1 : 0;
}

/* Up to `most` columns, from column `first`, which must exist. */
FERRY_INLINE ferry_columns ferry_columns_slice(const ferry_columns *c, int64_t first, int64_t most)
{
    const int64_t skipped = first * c->rows;
    const uint64_t residual_bytes = (uint64_t)(skipped * ferry_word_bytes(c->dtype));
    ferry_columns slice = *c;
    slice.values += (uint64_t)(skipped * ferry_value_bytes(c->dtype));
    slice.residual += c->residual != 0 ? residual_bytes : 0;
    slice.new_residual += c->new_residual != 0 ? residual_bytes : 0;
    slice.packed += (uint64_t)(first * ferry_column_bytes(c));
    slice.count = c->count - skipped < most * c->rows ? c->count - skipped : most * c->rows;
    return slice;
}

FERRY_INLINE ferry_statistic ferry_first_statistic(const ferry_columns *c)
{
    return c->statistic == FERRY_DEVIATIONS ? FERRY_SUM : c->statistic;
}

FERRY_INLINE ferry_tally ferry_tally_join(ferry_statistic statistic, ferry_tally a, ferry_tally b)
{
    const bool is_sum = statistic != FERRY_EXTREMES;
    const double least = a.low < b.low ? a.low : b.low;
    const double most = a.high > b.high ? a.high : b.high;
    const ferry_tally both = {is_sum ? a.low + b.low : least, is_sum ? a.high + b.high : most,
                              a.count + b.count};
    return both;
}

#endif
