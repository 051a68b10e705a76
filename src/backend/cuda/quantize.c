/* Choosing and launching the quantizer's kernels. */
#include "backend/cuda/quantize_launch.h"

#include "backend/cuda/kernels.h"
#include "base/numbers.h"

enum {
    VALUES_PER_THREAD = 16, /* in a tile */
    LEAST_TILE_THREADS = FERRY_TILE_MOST_COLUMNS,
    /* With fewer words in a column, each warp of the word kernel would write too few bytes. */
    FEW_WORDS = 32,
    TALLEST_DECODED_TILE = 4096,
};

static ferry_kernel kernel_for(ferry_column_kernel kernel, const ferry_column_launch *l)
{
    const int variant = 2 * ((int)ferry_log2((uint64_t)ferry_value_bytes(l->columns.dtype)) - 1);
    return (ferry_kernel)(FERRY_KERNEL_COLUMNS + (variant + l->is_aligned) * FERRY_COLUMN_KERNELS +
                          (int)kernel);
}

/* `pitch` is the number of values between the starts of a thread's accesses. */
static bool is_aligned(const ferry_columns *c, int64_t pitch)
{
    const uint64_t value_quad = FERRY_QUAD * (uint64_t)ferry_value_bytes(c->dtype);
    return c->dtype != FERRY_F64 && (pitch | c->count) % FERRY_QUAD == 0 &&
           c->values % value_quad == 0 &&
           (c->residual | c->new_residual) % (FERRY_QUAD * sizeof(float)) == 0;
}

static int64_t tile_bytes(const ferry_columns *c, int64_t values)
{
    return (ferry_tile_place((uint32_t)values) + 1) * ferry_word_bytes(c->dtype);
}

static bool fits_on_chip(const ferry_device *device, const ferry_columns *c)
{
    return c->rows < INT32_MAX && tile_bytes(c, c->rows) <= ferry_cuda_most_tile_bytes(device);
}

static ferry_status launch_tiles(ferry_device *device, ferry_stream stream, const ferry_columns *c,
                                 ferry_error *err)
{
    ferry_column_launch l = {
        .columns = *c, .column_threads = 1, .words = ferry_divisor_of(c->words)};
    while (l.column_threads * VALUES_PER_THREAD < c->rows &&
           l.column_threads < FERRY_TILE_MOST_THREADS)
        l.column_threads *= 2;
    const unsigned threads = (unsigned)ferry_max(l.column_threads, LEAST_TILE_THREADS);
    l.tile_columns = threads / l.column_threads;
    l.is_aligned = is_aligned(c, l.tile_columns * c->rows);
    const ferry_kernel kernel =
        kernel_for(c->is_decoding ? FERRY_UNQUANTIZE_TILE : FERRY_QUANTIZE_TILE, &l);
    return ferry_cuda_launch(device, stream, kernel,
                             (unsigned)ferry_divide_up(ferry_column_count(c), l.tile_columns),
                             threads, (unsigned)tile_bytes(c, l.tile_columns * c->rows), &l, err);
}

static ferry_column_launch split_by_words(const ferry_columns *c)
{
    const int64_t quads = ferry_divide_up(c->words, FERRY_QUAD);
    return (ferry_column_launch){
        .columns = *c,
        .is_aligned = is_aligned(c, c->rows | c->words),
        .quads = quads,
        .column_blocks = (uint32_t)ferry_divide_up(quads, FERRY_TALL_THREADS),
    };
}

static ferry_status launch_words(ferry_device *device, ferry_stream stream,
                                 ferry_column_kernel kernel, int64_t blocks, ferry_column_launch *l,
                                 ferry_error *err)
{
    return ferry_cuda_launch(device, stream, kernel_for(kernel, l), (unsigned)blocks,
                             FERRY_TALL_THREADS, 0, l, err);
}

static ferry_status quantize_tall(ferry_device *device, ferry_stream stream, const ferry_columns *c,
                                  uint64_t tallies, ferry_error *err)
{
    const int64_t columns = ferry_column_count(c);
    ferry_column_launch l = split_by_words(c);
    const int64_t blocks = columns * l.column_blocks;
    l.tallies = tallies;
    for (l.statistic = ferry_first_statistic(c);; l.statistic = c->statistic) {
        FERRY_TRY(launch_words(device, stream, FERRY_TALLY_WORDS, blocks, &l, err));
        FERRY_TRY(launch_words(device, stream, FERRY_SETTLE_COLUMN, columns, &l, err));
        if (l.statistic == c->statistic)
            return launch_words(device, stream, FERRY_ENCODE_WORDS, blocks, &l, err);
    }
}

static ferry_status launch(ferry_device *device, ferry_stream stream, const ferry_columns *c,
                           uint64_t workspace, ferry_error *err)
{
    if (!c->is_decoding)
        return fits_on_chip(device, c) ? launch_tiles(device, stream, c, err)
                                       : quantize_tall(device, stream, c, workspace, err);
    ferry_column_launch l = split_by_words(c);
    if (c->rows <= TALLEST_DECODED_TILE && (c->words < FEW_WORDS || !l.is_aligned || c->bits == 1))
        return launch_tiles(device, stream, c, err);
    return launch_words(device, stream, FERRY_DECODE_WORDS,
                        ferry_divide_up(ferry_column_count(c) * l.quads, FERRY_TALL_THREADS), &l,
                        err);
}

size_t ferry_cuda_columns_workspace(ferry_device *device, const ferry_columns *columns)
{
    if (columns->is_decoding || fits_on_chip(device, columns))
        return 0;
    return (size_t)ferry_column_count(columns) * split_by_words(columns).column_blocks *
           sizeof(ferry_tally);
}

ferry_status ferry_cuda_code_columns(ferry_device *device, ferry_stream stream,
                                     const ferry_columns *columns, uint64_t workspace,
                                     ferry_error *err)
{
    /* A short last column is launched separately, so that the others can use aligned accesses. */
    const int64_t whole = columns->count / columns->rows;
    if (whole == 0 || columns->count % FERRY_QUAD == 0 || columns->rows % FERRY_QUAD != 0)
        return launch(device, stream, columns, workspace, err);
    const ferry_columns parts[] = {ferry_columns_slice(columns, 0, whole),
                                   ferry_columns_slice(columns, whole, 1)};
    FERRY_TRY(launch(device, stream, &parts[0], workspace, err));
    return launch(device, stream, &parts[1], workspace, err);
}
