/*
 * The host's loops, written for the compiler to vectorise. Each file that includes this names its
 * FERRY_WORD_BITS, its instruction set as LOOPS_ISA, and the table to define as LOOPS_NAME.
 */
#include "base/numbers.h"
#include "kernels/loops.h"
#include "kernels/quantizer/host.h"
#include "kernels/quantizer/range.h"

enum {
    STAGE_VALUES = (32 << 10) / sizeof(real), /* a column of up to this many is read only once */
    LANES = 128 / sizeof(real), /* partial sums; fixed, so that all ISAs give the same bits */
    RUN_WORDS = 1024,
    /* With fewer words, the rows that have the same place in their words do not fill a vector. */
    FEW_WORDS = 16,
    BURST_VALUES = 128, /* between prefetches */
};

_Static_assert((FEW_WORDS - 1) * FERRY_WORD_BITS <= RUN_WORDS, "a short column must fit one run");

typedef struct stage {
    _Alignas(FERRY_CACHE_LINE) real values[STAGE_VALUES];
} stage;

static real *reals_at(uint64_t address, int64_t index)
{
    return (real *)ferry_pointer(address) + index;
}

static char *values_at(const ferry_columns *c, int64_t row)
{
    return (char *)ferry_pointer(c->values) + row * ferry_value_bytes(c->dtype);
}

static bool has_halves(const ferry_columns *c)
{
    return FERRY_WORD_BITS == 32 && c->dtype != FERRY_F32;
}

/* A packed matrix may be unaligned. */
static char *words_at(const ferry_columns *column, int64_t index)
{
    return (char *)ferry_pointer(column->packed) + sizeof(range) + index * (int64_t)sizeof(word);
}

static range stored_range(const ferry_columns *column)
{
    range stored;
    memcpy(&stored, ferry_pointer(column->packed), sizeof(stored));
    return stored;
}

/* The values plus the residual. */
static void load(const ferry_columns *c, int64_t row, int64_t count, real *sums)
{
    const real *values = (const real *)values_at(c, row);
    if (has_halves(c)) {
        ferry_loops_for(LOOPS_ISA)->to_floats[c->dtype]((char *)sums, values_at(c, row),
                                                        (size_t)count);
        values = sums;
    }
    if (c->residual == 0) {
        for (int64_t i = 0; i < count; i++)
            sums[i] = values[i] + 0;
        return;
    }
    const real *residual = reals_at(c->residual, row);
    for (int64_t i = 0; i < count; i++)
        sums[i] = values[i] + residual[i];
}

/*
 * A column takes three passes: load, tally and encode. To keep memory busy, each pass prefetches a
 * part of the next column: half of its values, the other half, and its residual. The prefetches
 * alternate between four pages, because the hardware then runs ahead in each, and one core gets
 * more bandwidth. This must be inlined, or the compiler drops it as a function with no effect.
 */
FERRY_INLINE void prefetch(uint64_t address, int64_t reals)
{
    const uint64_t page = 4096;
    const uint64_t group = 4 * page;
    for (uint64_t at = 0; at < (uint64_t)reals * sizeof(real); at += FERRY_CACHE_LINE) {
        const uint64_t line = (address + at) % group / FERRY_CACHE_LINE;
        const uint64_t in_group = line % 4 * page + line / 4 * FERRY_CACHE_LINE;
        __builtin_prefetch(ferry_pointer(ferry_align_down(address + at, group) + group + in_group),
                           0, 1);
    }
}

static void load_stage(const ferry_columns *c, int64_t row, int64_t count, stage *staged)
{
    for (int64_t done = 0; done < count; done += BURST_VALUES) {
        const int64_t here = ferry_least(count - done, BURST_VALUES);
        prefetch((uintptr_t)values_at(c, row + count + done / 2), here / 2);
        load(c, row + done, here, staged->values + done);
    }
}

/* ---- Ranges ---- */

typedef struct lanes {
    real low[LANES];
    real high[LANES];
    real count[LANES];
} lanes;

FERRY_INLINE partial lane_get(const lanes *l, int64_t at)
{
    return (partial){l->low[at], l->high[at], l->count[at]};
}

FERRY_INLINE void lane_set(lanes *l, int64_t at, partial p)
{
    l->low[at] = p.low;
    l->high[at] = p.high;
    l->count[at] = p.count;
}

FERRY_INLINE void add_to_lanes(ferry_statistic statistic, lanes *restrict l,
                               const real *restrict values, int64_t count, real mean, real shrink)
{
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; i++)
        lane_set(l, i, partial_add(statistic, lane_get(l, i), values[i], mean, shrink));
}

FERRY_INLINE void fold_lanes(ferry_statistic statistic, lanes *l, int64_t half)
{
#pragma GCC unroll 1
    for (int64_t i = 0; i < half; i++)
        lane_set(l, i, partial_join(statistic, lane_get(l, i), lane_get(l, i + half)));
}

FERRY_INLINE partial gather_as(ferry_statistic statistic, const real *values, int64_t count,
                               real mean, real shrink, uint64_t next)
{
    lanes l;
    for (int64_t i = 0; i < LANES; i++)
        lane_set(&l, i, partial_of_none(statistic));
    int64_t done = 0;
    for (; done + LANES <= count; done += LANES) {
        prefetch(next + (uint64_t)done / 2 * sizeof(real), LANES / 2);
        add_to_lanes(statistic, &l, values + done, LANES, mean, shrink);
    }
    add_to_lanes(statistic, &l, values + done, count - done, mean, shrink);
#pragma GCC unroll 8
    for (int64_t half = LANES / 2; half > 0; half /= 2)
        fold_lanes(statistic, &l, half);
    return lane_get(&l, 0);
}

static partial gather(ferry_statistic statistic, const real *values, int64_t count, real mean,
                      real shrink, uint64_t next)
{
    switch (statistic) {
    case FERRY_SQUARES:
        return gather_as(FERRY_SQUARES, values, count, mean, shrink, next);
    case FERRY_SIDES:
        return gather_as(FERRY_SIDES, values, count, mean, shrink, next);
    case FERRY_SUM:
        return gather_as(FERRY_SUM, values, count, mean, shrink, next);
    case FERRY_DEVIATIONS:
        return gather_as(FERRY_DEVIATIONS, values, count, mean, shrink, next);
    default:
        return gather_as(FERRY_EXTREMES, values, count, mean, shrink, next);
    }
}

static real mean_for(const ferry_columns *column, ferry_statistic statistic)
{
    return statistic == FERRY_DEVIATIONS ? stored_range(column).lower : 0;
}

static ferry_tally tally_staged(const ferry_columns *column, ferry_statistic statistic,
                                const real *values, int64_t row, int64_t count)
{
    const real mean = mean_for(column, statistic);
    const uint64_t next = (uintptr_t)values_at(column, row + count + count / 2);
    const partial plain = gather(statistic, values, count, mean, 1, next);
    if (!may_have_overflowed(plain))
        return tally_of(statistic, plain, false);
    return tally_of(statistic, gather(statistic, values, count, mean, REAL_SHRINK, next), true);
}

static ferry_tally tally(const ferry_columns *column, ferry_statistic statistic, int64_t first_row,
                         int64_t end_row)
{
    stage staged;
    ferry_tally total = tally_of(statistic, partial_of_none(statistic), false);
    for (int64_t row = first_row; row < end_row; row += STAGE_VALUES) {
        const int64_t count = ferry_least(end_row - row, STAGE_VALUES);
        load_stage(column, row, count, &staged);
        total = ferry_tally_join(statistic, total,
                                 tally_staged(column, statistic, staged.values, row, count));
    }
    return total;
}

static void settle(const ferry_columns *column, ferry_statistic statistic, ferry_tally whole)
{
    const range chosen =
        range_of(statistic, column->bits, whole, column->count, mean_for(column, statistic));
    memcpy(ferry_pointer(column->packed), &chosen, sizeof(chosen));
}

/* ---- Runs: consecutive rows, whose codes have the same place in consecutive words ---- */

FERRY_INLINE void encode_as(coding how, coder k, const real *restrict sums, int64_t count,
                            word *restrict codes, int shift, real *restrict residual)
{
    for (int64_t i = 0; i < count; i++)
        codes[i] |= encode(&k, how, sums[i], &residual[i]) << shift;
}

static void keep_residual(const ferry_columns *c, int64_t row, int64_t count, real *kept)
{
    for (int64_t i = 0; i < count; i++)
        kept[i] = c->residual != 0 ? finite_or_zero(*reals_at(c->residual, row + i)) : 0;
}

/* `staged` has the whole column, or is NULL. */
static void encode_run(const ferry_columns *c, const coder *k, const real *staged, int64_t row,
                       int64_t count, word *codes, int shift)
{
    const coding how = coding_of(c->bits);
    real loaded[BURST_VALUES];
    real unwanted[BURST_VALUES];
    for (const int64_t end = row + count; row < end; row += BURST_VALUES, codes += BURST_VALUES) {
        const int64_t here = ferry_least(end - row, BURST_VALUES);
        if (staged == NULL)
            load(c, row, here, loaded);
        else if (c->residual != 0)
            prefetch(c->residual + (uint64_t)(row + c->rows) * sizeof(real), here);
        const real *sums = staged != NULL ? staged + row : loaded;
        real *residual = c->new_residual != 0 ? reals_at(c->new_residual, row) : unwanted;
        if (has_non_finite(k, how))
            keep_residual(c, row, here, residual);
        else if (how == CODING_SIGN)
            encode_as(CODING_SIGN, *k, sums, here, codes, shift, residual);
        else if (how == CODING_LEVELS)
            encode_as(CODING_LEVELS, *k, sums, here, codes, shift, residual);
        else
            encode_as(CODING_RAW, *k, sums, here, codes, shift, residual);
    }
}

FERRY_INLINE void decode_as(coding how, bool is_float16, const ferry_columns *c, coder k,
                            const word *restrict codes, int shift, int64_t count,
                            real *restrict values)
{
    const word mask = top_code(c->bits);
    const real scale = (real)c->scale;
    const bool saturates = c->saturates;
    if (c->adds) {
        for (int64_t i = 0; i < count; i++)
            values[i] +=
                decode_scaled(&k, how, codes[i] >> shift & mask, scale, is_float16, saturates);
    } else {
        for (int64_t i = 0; i < count; i++)
            values[i] =
                decode_scaled(&k, how, codes[i] >> shift & mask, scale, is_float16, saturates);
    }
}

static void decode_run(const ferry_columns *c, const coder *k, int64_t row, int64_t count,
                       const word *codes, int shift)
{
    real widened[RUN_WORDS];
    char *stored = values_at(c, row);
    real *values = has_halves(c) ? widened : (real *)stored;
    if (has_halves(c) && c->adds)
        ferry_loops_for(LOOPS_ISA)->to_floats[c->dtype]((char *)widened, stored, (size_t)count);
    if (coding_of(c->bits) == CODING_RAW && c->saturates)
        decode_as(CODING_RAW, true, c, *k, codes, shift, count, values);
    else if (coding_of(c->bits) == CODING_RAW)
        decode_as(CODING_RAW, false, c, *k, codes, shift, count, values);
    else if (c->dtype == FERRY_F16)
        decode_as(CODING_LEVELS, true, c, *k, codes, shift, count, values);
    else
        decode_as(CODING_LEVELS, false, c, *k, codes, shift, count, values);
    if (has_halves(c))
        ferry_loops_for(LOOPS_ISA)->from_floats[c->dtype](stored, (char *)widened, (size_t)count);
}

/* ---- Columns ---- */

static coder stored_coder(const ferry_columns *column)
{
    const range stored = stored_range(column);
    return coder_of(column, stored.lower, stored.upper);
}

static void code_runs(const ferry_columns *column, const real *staged, int64_t first_word,
                      int64_t end_word)
{
    const coder k = stored_coder(column);
    _Alignas(FERRY_CACHE_LINE) word words[RUN_WORDS];
    for (int64_t at = first_word; at < end_word; at += RUN_WORDS) {
        const int64_t length = ferry_least(end_word - at, RUN_WORDS);
        const size_t bytes = (size_t)length * sizeof(word);
        if (column->is_decoding)
            memcpy(words, words_at(column, at), bytes);
        else
            memset(words, 0, bytes);
        int shift = 0;
        for (int64_t row = at; row < column->count; row += column->words, shift += column->bits) {
            const int64_t count = ferry_least(column->count - row, length);
            if (column->is_decoding)
                decode_run(column, &k, row, count, words, shift);
            else
                encode_run(column, &k, staged, row, count, words, shift);
        }
        if (!column->is_decoding)
            memcpy(words_at(column, at), words, bytes);
    }
}

static void code_words(const ferry_columns *column, int64_t first_word, int64_t end_word)
{
    code_runs(column, NULL, first_word, end_word);
}

/* A short column is coded as one run, with a word for each row. */
static void encode_short(const ferry_columns *column, const real *staged)
{
    const coder k = stored_coder(column);
    word codes[RUN_WORDS];
    memset(codes, 0, (size_t)column->count * sizeof(word));
    encode_run(column, &k, staged, 0, column->count, codes, 0);
    for (int64_t at = 0; at < column->words; at++) {
        word packed = 0;
        int shift = 0;
        for (int64_t row = at; row < column->count; row += column->words, shift += column->bits)
            packed |= codes[row] << shift;
        memcpy(words_at(column, at), &packed, sizeof(packed));
    }
}

static void decode_short(const ferry_columns *column)
{
    const coder k = stored_coder(column);
    word codes[RUN_WORDS];
    for (int64_t row = 0, at = 0, shift = 0; row < column->count; row++) {
        memcpy(&codes[row], words_at(column, at), sizeof(word));
        codes[row] >>= shift;
        at = at + 1 < column->words ? at + 1 : 0;
        shift += at == 0 ? column->bits : 0;
    }
    decode_run(column, &k, 0, column->count, codes, 0);
}

static void tally_and_settle(const ferry_columns *column, ferry_statistic statistic,
                             const real *staged)
{
    settle(column, statistic,
           staged != NULL ? tally_staged(column, statistic, staged, 0, column->count)
                          : tally(column, statistic, 0, column->count));
}

static void quantize(const ferry_columns *column, stage *room)
{
    real *staged = column->count <= STAGE_VALUES ? room->values : NULL;
    if (staged != NULL)
        load_stage(column, 0, column->count, room);
    if (column->statistic == FERRY_DEVIATIONS)
        tally_and_settle(column, FERRY_SUM, staged);
    tally_and_settle(column, column->statistic, staged);
    if (column->words < FEW_WORDS)
        encode_short(column, staged);
    else
        code_runs(column, staged, 0, column->words);
}

static void code(const ferry_columns *columns)
{
    stage room;
    for (int64_t at = 0, count = ferry_column_count(columns); at < count; at++) {
        const ferry_columns column = ferry_columns_slice(columns, at, 1);
        if (!column.is_decoding)
            quantize(&column, &room);
        else if (column.words < FEW_WORDS)
            decode_short(&column);
        else
            code_words(&column, 0, column.words);
    }
}

const ferry_column_loops LOOPS_NAME = {
    .code = code, .tally = tally, .settle = settle, .code_words = code_words};
