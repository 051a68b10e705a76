/* The quantizer on one host thread, which must round to nearest, and keep subnormals. */
#ifndef FERRY_KERNELS_QUANTIZER_HOST_H
#define FERRY_KERNELS_QUANTIZER_HOST_H

#include "base/isa.h"
#include "kernels/quantizer/columns.h"

/* Every instruction set gives the same bits. */
typedef struct ferry_column_loops {
    /* Quantizes or unquantizes any number of columns. */
    void (*code)(const ferry_columns *columns);

    /* The steps of `code`, so that threads can share one tall column: */
    ferry_tally (*tally)(const ferry_columns *column, ferry_statistic statistic, int64_t first_row,
                         int64_t end_row);
    /* Stores the range, or the mean that the next tally needs. */
    void (*settle)(const ferry_columns *column, ferry_statistic statistic, ferry_tally whole);
    void (*code_words)(const ferry_columns *column, int64_t first_word, int64_t end_word);
} ferry_column_loops;

extern const ferry_column_loops ferry_portable_columns_32, ferry_portable_columns_64,
    ferry_avx2_columns_32, ferry_avx2_columns_64, ferry_avx512_columns_32, ferry_avx512_columns_64;

static inline const ferry_column_loops *ferry_column_loops_for(ferry_isa isa, ferry_dtype dtype)
{
    const bool is_wide = dtype == FERRY_F64;
#ifdef __x86_64__
    if (isa == FERRY_ISA_AVX512)
        return is_wide ? &ferry_avx512_columns_64 : &ferry_avx512_columns_32;
    if (isa == FERRY_ISA_AVX2)
        return is_wide ? &ferry_avx2_columns_64 : &ferry_avx2_columns_32;
#endif
    (void)isa;
    return is_wide ? &ferry_portable_columns_64 : &ferry_portable_columns_32;
}

#endif
