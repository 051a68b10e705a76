#include "plan/encoded.h"

#include "base/alloc.h"
#include "base/numbers.h"
#include "kernels/decoder/block.h"

enum {
    SMALLEST_WINDOW_BYTES = 4 << 10
};

ferry_status ferry_stored_read(ferry_stored stored, uint64_t offset, void *memory, size_t bytes,
                               ferry_error *err)
{
    if (stored.file != NULL)
        return ferry_file_fetch(
            stored.file,
            &(ferry_file_range){.offset = stored.at + offset, .memory = memory, .bytes = bytes}, 1,
            err);
    memcpy(memory, ferry_pointer(stored.at + offset), bytes);
    return FERRY_OK;
}

/* ---- Finding scales ---- */

static int64_t count_scales(const ferry_scale_axis *axis)
{
    return ferry_divide_up(axis->size, axis->span);
}

/* The index of the first scale of the block's row, which is its run along the innermost axis. */
static int64_t find_row(const ferry_encoded *t, int64_t block)
{
    int64_t index = 0;
    int64_t stride = 1;
    for (const ferry_scale_axis *axis = t->axes + 1; axis < t->axes + t->rank; axis++) {
        block /= axis[-1].size;
        stride *= count_scales(&axis[-1]);
        index += block % axis->size / axis->span * stride;
    }
    return index;
}

static int64_t find_scale(const ferry_encoded *t, int64_t block)
{
    return find_row(t, block) + block % t->axes->size / t->axes->span;
}

/* Scales from `begin` to before `end`. */
typedef struct range {
    int64_t begin;
    int64_t end;
} range;

/* Where the scales between two blocks lie. Rows may share scales, so then it has whole rows. */
static range find_range(const ferry_encoded *t, int64_t first_block, int64_t last_block)
{
    if (first_block / t->axes->size == last_block / t->axes->size)
        return (range){find_scale(t, first_block), find_scale(t, last_block) + 1};
    const int64_t first_row = find_row(t, first_block);
    const int64_t last_row = find_row(t, last_block);
    const int64_t lowest = ferry_least(first_row, last_row);
    return (range){lowest, first_row + last_row - lowest + count_scales(t->axes)};
}

/* ---- Reading scales ---- */

/* The scales come through a window, so that the usual box costs one read, however many its rows. */
typedef struct window {
    const ferry_encoded *tensor;
    range wanted;
    range held;
    int64_t capacity;
    char *memory;
} window;

static ferry_status bring_in(window *w, range needed, ferry_error *err)
{
    if (needed.begin >= w->held.begin && needed.end <= w->held.end)
        return FERRY_OK;
    const bool is_wanted = needed.begin >= w->wanted.begin && needed.end <= w->wanted.end;
    w->held = needed;
    if (is_wanted && needed.end - w->wanted.begin <= w->capacity)
        w->held.begin = w->wanted.begin;
    if (is_wanted)
        w->held.end = ferry_least(w->wanted.end, w->held.begin + w->capacity);
    const int64_t bytes = w->tensor->scheme.scale_bytes;
    return ferry_stored_read(w->tensor->scales, (uint64_t)(w->held.begin * bytes), w->memory,
                             (size_t)((w->held.end - w->held.begin) * bytes), err);
}

/* Writes each scale `span` times, but the first `skipped` times fewer, until `count` are written.
 */
static void repeat_scales(char *to, const char *from, size_t bytes, int64_t count, int64_t span,
                          int64_t skipped)
{
    if (span == 1) {
        memcpy(to, from, (size_t)count * bytes);
        return;
    }
    for (int64_t left = span - skipped; count-- > 0; to += bytes) {
        if (bytes == sizeof(float)) /* the usual size, which then needs no call */
            memcpy(to, from, sizeof(float));
        else
            memcpy(to, from, bytes);
        if (--left == 0) {
            from += bytes;
            left = span;
        }
    }
}

static ferry_status gather_scales(window *w, const ferry_box *blocks, char *scales,
                                  ferry_error *err)
{
    const ferry_encoded *t = w->tensor;
    const ferry_scale_axis row = t->axes[0];
    const size_t bytes = (size_t)t->scheme.scale_bytes;
    ferry_cursor at;
    ferry_cursor_begin(&at, blocks);
    do {
        const int64_t end = at.offsets[FERRY_SRC] + blocks->axes->size;
        for (int64_t block = at.offsets[FERRY_SRC], count = 0; block < end; block += count) {
            const int64_t column = block % row.size;
            count = ferry_least(ferry_least(end - block, row.size - column), w->capacity);
            const int64_t start = find_row(t, block);
            const range needed = {start + column / row.span,
                                  start + (column + count - 1) / row.span + 1};
            FERRY_TRY(bring_in(w, needed, err));
            repeat_scales(scales, w->memory + (size_t)(needed.begin - w->held.begin) * bytes, bytes,
                          count, row.span, column % row.span);
            scales += (size_t)count * bytes;
        }
    } while (ferry_cursor_next(&at, blocks, 1));
    return FERRY_OK;
}

/* Threads that come first at the same time all read it, and store the same bits. */
static ferry_status read_global(ferry_encoded *t, ferry_error *err)
{
    if (t->global_use == FERRY_NO_GLOBAL_SCALE || t->has_read_global)
        return FERRY_OK;
    uint8_t stored[sizeof(double)];
    FERRY_TRY(ferry_stored_read(t->global, 0, stored, (size_t)ferry_dtype_bits(t->global_dtype) / 8,
                                err));
    t->global_bits = ferry_bits_of_float(ferry_scale_at(t->global_dtype, stored));
    t->has_read_global = true;
    return FERRY_OK;
}

ferry_status ferry_encoded_read_scales(ferry_encoded *tensor, const ferry_box *blocks, char *scales,
                                       ferry_error *err)
{
    if (tensor->rank == 0)
        return FERRY_OK;
    FERRY_TRY(read_global(tensor, err));
    uint64_t begin = 0;
    uint64_t end = 0;
    ferry_box_extent(blocks, FERRY_SRC, &begin, &end);
    window w = {.tensor = tensor, .wanted = find_range(tensor, (int64_t)begin, (int64_t)end - 1)};

    /* A sparse slice spans many scales that it does not need, so its codes bound the window. */
    const ferry_scheme *scheme = &tensor->scheme;
    const uint64_t most_bytes = ferry_max(
        (uint64_t)(ferry_box_elements(blocks) * ferry_scheme_bytes(scheme)), SMALLEST_WINDOW_BYTES);
    w.capacity = (int64_t)most_bytes / scheme->scale_bytes;
    w.capacity =
        ferry_least(w.capacity, (int64_t)ferry_max((uint64_t)(w.wanted.end - w.wanted.begin),
                                                   (uint64_t)blocks->axes->size));
    w.memory = ferry_malloc((size_t)w.capacity, (size_t)scheme->scale_bytes, err);
    if (w.memory == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = gather_scales(&w, blocks, scales, err);
    ferry_free(w.memory);
    return status;
}

ferry_scheme ferry_encoded_scheme(const ferry_encoded *tensor)
{
    ferry_scheme scheme = tensor->scheme;
    const float global = ferry_float_of(tensor->global_bits);
    scheme.multiplier = tensor->global_use == FERRY_GLOBAL_MULTIPLIES ? global : 1;
    scheme.divisor = tensor->global_use == FERRY_GLOBAL_DIVIDES ? global : 1;
    return scheme;
}

static bool is_cold(ferry_stored stored, range items, int item_bytes)
{
    const ferry_file *file = stored.file;
    return file != NULL && file->source->is_cached != NULL &&
           (file->read_mode == FERRY_READ_DIRECT ||
            !file->source->is_cached(file, stored.at + (uint64_t)(items.begin * item_bytes),
                                     (uint64_t)((items.end - items.begin) * item_bytes)));
}

bool ferry_encoded_is_cold(const ferry_encoded *tensor, int64_t first_block, int64_t last_block)
{
    const ferry_scheme *scheme = &tensor->scheme;
    return is_cold(tensor->codes, (range){first_block, last_block + 1}, scheme->code_bytes) ||
           (tensor->rank > 0 && is_cold(tensor->scales, find_range(tensor, first_block, last_block),
                                        scheme->scale_bytes));
}
