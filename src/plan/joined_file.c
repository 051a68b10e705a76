#include "plan/joined_file.h"

#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"

typedef struct joined_file {
    ferry_file file;
    ferry_source source;    /* its own, since the limits on its reads are those of the pieces */
    ferry_joined **tensors; /* by offset */
    size_t count;
    size_t capacity;
    char name[];
} joined_file;

static void destroy(ferry_file *file)
{
    joined_file *f = (joined_file *)file;
    for (size_t i = 0; i < f->count; i++) {
        for (size_t j = 0; j < f->tensors[i]->piece_count; j++)
            ferry_file_close(f->tensors[i]->pieces[j].file);
        ferry_free(f->tensors[i]);
    }
    ferry_free(f->tensors);
    ferry_free(f);
}

/* ---- Places in a tensor and in its pieces ---- */

/* The tensor that has the byte at `offset`, which is inside the file. */
static const ferry_joined *find_tensor(const ferry_file *file, uint64_t offset)
{
    const joined_file *f = (const joined_file *)file;
    size_t low = 0;
    for (size_t high = f->count; high - low > 1;) {
        const size_t middle = low + (high - low) / 2;
        *(f->tensors[middle]->offset <= offset ? &low : &high) = middle;
    }
    return f->tensors[low];
}

/* The first piece that has some of this index of the first axis. */
static const ferry_stored_piece *find_row(const ferry_joined *t, int64_t row)
{
    size_t low = 0;
    for (size_t high = t->piece_count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (t->pieces[middle].start[0] + t->pieces[middle].shape[0] <= row)
            low = middle + 1;
        else
            high = middle;
    }
    return &t->pieces[low];
}

static bool starts_before(const ferry_joined *t, const ferry_stored_piece *piece, int64_t row)
{
    return piece < t->pieces + t->piece_count && piece->start[0] < row;
}

static int64_t element_bytes(const ferry_joined *t)
{
    return ferry_dtype_bits(t->dtype) / 8;
}

static void dense_strides(int64_t element, int rank, const int64_t *shape, int64_t *strides)
{
    for (int axis = rank; axis-- > 0; element *= shape[axis])
        strides[axis] = element;
}

/* A piece, with the strides of its own bytes and of its tensor's. */
typedef struct geometry {
    const ferry_stored_piece *piece;
    int rank;
    int64_t own[FERRY_MAX_RANK];
    int64_t whole[FERRY_MAX_RANK];
    int64_t run_bytes; /* how many bytes at a time are contiguous in the tensor too */
} geometry;

static void measure(const ferry_joined *t, const ferry_stored_piece *piece, geometry *g)
{
    *g = (geometry){.piece = piece, .rank = t->rank};
    dense_strides(element_bytes(t), t->rank, piece->shape, g->own);
    dense_strides(element_bytes(t), t->rank, t->shape, g->whole);
    int axis = t->rank - 1;
    while (axis > 0 && piece->shape[axis] == t->shape[axis])
        axis--;
    g->run_bytes = piece->shape[axis] * g->own[axis];
}

/* How many of the piece's bytes come before the tensor's byte `position`. */
static int64_t count_before(const geometry *g, int64_t position)
{
    int64_t before = 0;
    for (int axis = 0; axis < g->rank; position %= g->whole[axis++]) {
        const int64_t index = position / g->whole[axis] - g->piece->start[axis];
        if (index < 0)
            return before;
        if (index >= g->piece->shape[axis])
            return before + g->piece->shape[axis] * g->own[axis];
        before += index * g->own[axis];
    }
    return before + position;
}

/* Where in the tensor the piece's byte `at` belongs. */
static int64_t position_of(const geometry *g, int64_t at)
{
    int64_t position = 0;
    for (int axis = 0; axis < g->rank; at %= g->own[axis++])
        position += (g->piece->start[axis] + at / g->own[axis]) * g->whole[axis];
    return position + at;
}

/* ---- Reading ---- */

/* What a piece has of a range of its tensor is contiguous in its file, so it takes one read. */
static ferry_status read_piece(const geometry *g, int64_t begin, int64_t end, char *memory,
                               ferry_error *err)
{
    const int64_t first = count_before(g, begin);
    const int64_t last = count_before(g, end);
    if (first == last)
        return FERRY_OK;
    ferry_file_range range = {.offset = g->piece->offset + (uint64_t)first,
                              .memory = memory + (position_of(g, first) - begin),
                              .bytes = (size_t)(last - first)};
    if (first / g->run_bytes == (last - 1) / g->run_bytes)
        return ferry_file_fetch(g->piece->file, &range, 1, err);

    char *runs = range.memory = ferry_malloc(1, range.bytes, err);
    if (runs == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = ferry_file_fetch(g->piece->file, &range, 1, err);
    for (int64_t at = first, step = 0; at < last && status == FERRY_OK; at += step) {
        step = ferry_least(last - at, g->run_bytes - at % g->run_bytes);
        memcpy(memory + (position_of(g, at) - begin), runs + (at - first), (size_t)step);
    }
    ferry_free(runs);
    return status;
}

static ferry_status read_tensor(const ferry_joined *t, int64_t begin, int64_t end, char *memory,
                                ferry_error *err)
{
    const int64_t row_bytes = (int64_t)t->bytes / t->shape[0];
    for (const ferry_stored_piece *piece = find_row(t, begin / row_bytes);
         starts_before(t, piece, ferry_divide_up(end, row_bytes)); piece++) {
        geometry g;
        measure(t, piece, &g);
        FERRY_TRY(read_piece(&g, begin, end, memory, err));
    }
    return FERRY_OK;
}

ferry_status ferry_joined_file_read(const ferry_file *file, uint64_t offset, void *memory,
                                    size_t bytes, ferry_error *err)
{
    if (offset > file->size || bytes > file->size - offset)
        return ferry_fail(err, FERRY_E_IO, "a read passes the end of the tensors of %s",
                          file->path);
    for (size_t done = 0, step = 0; done < bytes; done += step) {
        const ferry_joined *t = find_tensor(file, offset + done);
        const uint64_t begin = offset + done - t->offset;
        step = ferry_min(bytes - done, t->bytes - begin);
        FERRY_TRY(
            read_tensor(t, (int64_t)begin, (int64_t)(begin + step), (char *)memory + done, err));
    }
    return FERRY_OK;
}

/* A range is judged by the first piece of its first row. */
static bool is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    const ferry_joined *t = find_tensor(file, offset);
    const int64_t row =
        (int64_t)ferry_min(offset - t->offset, t->bytes - 1) / ((int64_t)t->bytes / t->shape[0]);
    geometry g;
    measure(t, find_row(t, row), &g);
    const ferry_file *stored = g.piece->file;
    const int64_t skipped = row - g.piece->start[0];
    const uint64_t left = (uint64_t)((g.piece->shape[0] - skipped) * g.own[0]);
    return !ferry_file_is_remote(file) &&
           (stored->source->is_cached == NULL ||
            stored->source->is_cached(stored, g.piece->offset + (uint64_t)(skipped * g.own[0]),
                                      ferry_min(bytes, left)));
}

/* ---- Making ---- */

ferry_status ferry_joined_file_create(const char *name, ferry_file **file, ferry_error *err)
{
    const size_t name_bytes = strlen(name) + 1;
    joined_file *made = ferry_calloc(1, sizeof(*made) + name_bytes, err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->source = (ferry_source){.destroy = destroy,
                                  .is_derived = true,
                                  .read = ferry_joined_file_read,
                                  .is_cached = is_cached};
    made->file = (ferry_file){.source = &made->source,
                              .references = 1,
                              .path = memcpy(made->name, name, name_bytes),
                              .identity = {(uintptr_t)made}};
    *file = &made->file;
    return FERRY_OK;
}

ferry_joined *ferry_joined_create(int rank, size_t piece_count, ferry_error *err)
{
    const size_t axes = (size_t)rank * (1 + 2 * piece_count);
    ferry_joined *t = ferry_calloc(
        1, sizeof(*t) + piece_count * sizeof(*t->pieces) + axes * sizeof(int64_t), err);
    if (t == NULL)
        return NULL;
    t->rank = rank;
    t->piece_count = piece_count;
    int64_t *next = t->shape = (int64_t *)(t->pieces + piece_count);
    for (size_t i = 0; i < piece_count; i++) {
        t->pieces[i].start = next += rank;
        t->pieces[i].shape = next += rank;
    }
    return t;
}

static ferry_status make_room(joined_file *f, const ferry_joined *tensor, ferry_error *err)
{
    if (tensor->bytes > INT64_MAX - f->file.size)
        return ferry_fail(err, FERRY_E_FORMAT, "the size of the tensors overflows");
    if (f->count < f->capacity)
        return FERRY_OK;
    return ferry_grow(&f->tensors, &f->capacity, f->count + 1, sizeof(ferry_joined *), err);
}

ferry_status ferry_joined_file_add(ferry_file *file, ferry_joined *tensor, ferry_error *err)
{
    joined_file *f = (joined_file *)file;
    const ferry_status status = make_room(f, tensor, err);
    if (status != FERRY_OK) {
        ferry_free(tensor);
        return status;
    }
    for (size_t i = 0; i < tensor->piece_count; i++)
        ferry_file_retain(tensor->pieces[i].file);
    const ferry_source *stored = tensor->pieces->file->source; /* one folder has one source */
    f->source.cold_read_bytes = stored->cold_read_bytes;
    f->source.cold_gap_bytes = stored->cold_gap_bytes;
    f->source.depth = stored->depth;
    tensor->offset = file->size;
    file->size += tensor->bytes;
    f->tensors[f->count++] = tensor;
    return FERRY_OK;
}

/* ---- Splitting a pair ---- */

static bool is_cut_only_into_rows(const ferry_joined *t)
{
    for (size_t i = 1; i < t->piece_count; i++) {
        if (t->pieces[i].start[0] == t->pieces[i - 1].start[0])
            return false;
    }
    return true;
}

/* Extends the part along the tensor's axis that has this stride. -1 if none has room. */
static int extend(ferry_joined_part *part, const int64_t *strides, int64_t stride, int64_t size)
{
    for (int axis = 0; axis < part->tensor->rank; axis++) {
        const int64_t start = part->start[axis];
        if (strides[axis] == stride && part->stop[axis] == start + 1 &&
            size <= part->tensor->shape[axis] - start) {
            part->stop[axis] = start + size;
            return axis;
        }
    }
    return -1;
}

bool ferry_joined_find_part(const ferry_view *dst, const ferry_view *src, ferry_joined_part *part)
{
    if (src->layout != NULL || dst->layout != NULL || ferry_dtype_bits(dst->dtype) < 8)
        return false;
    const ferry_joined *t = part->tensor = find_tensor(src->file, src->offset);
    /* A file is best written in order, and columns would reach it in short runs. */
    if (src->dtype != t->dtype || (dst->file != NULL && !is_cut_only_into_rows(t)))
        return false;

    int64_t strides[FERRY_MAX_RANK];
    dense_strides(element_bytes(t), t->rank, t->shape, strides);
    int64_t position = (int64_t)(src->offset - t->offset);
    for (int axis = 0; axis < t->rank; position %= strides[axis++]) {
        part->start[axis] = position / strides[axis];
        part->stop[axis] = part->start[axis] + 1;
    }
    int64_t dense = element_bytes(t);
    for (int axis = src->rank; axis-- > 0; dense *= src->shape[axis]) {
        const int64_t stride = src->strides != NULL ? src->strides[axis] : dense;
        const int64_t size = src->shape[axis];
        part->axes[axis] = size > 1 ? extend(part, strides, stride, size) : -1;
        if (size > 1 && part->axes[axis] < 0)
            return false;
    }
    return position == 0;
}

static ferry_status visit_piece(const ferry_joined_part *part, const geometry *g,
                                const ferry_view *dst, ferry_pair_visitor *visit, void *context,
                                ferry_error *err)
{
    const ferry_stored_piece *piece = g->piece;
    ferry_slice shared[FERRY_MAX_RANK]; /* counted from the start of the part */
    uint64_t offset = piece->offset;
    for (int axis = 0; axis < g->rank; axis++) {
        const int64_t origin = part->start[axis];
        const int64_t start = origin > piece->start[axis] ? origin : piece->start[axis];
        const int64_t stop = ferry_least(part->stop[axis], piece->start[axis] + piece->shape[axis]);
        if (start >= stop)
            return FERRY_OK;
        shared[axis] = (ferry_slice){.start = start - origin, .stop = stop - origin};
        offset += (uint64_t)((start - piece->start[axis]) * g->own[axis]);
    }

    int64_t shape[FERRY_MAX_RANK];
    int64_t dst_strides[FERRY_MAX_RANK];
    int64_t src_strides[FERRY_MAX_RANK] = {0};
    ferry_view to = *dst;
    for (int axis = 0; axis < dst->rank; axis++) {
        if (part->axes[axis] < 0)
            continue;
        ferry_slice slice = shared[part->axes[axis]];
        slice.axis = axis;
        FERRY_TRY(ferry_view_slice(&to, &slice, shape, dst_strides, &to, err));
        src_strides[axis] = g->own[part->axes[axis]];
    }
    const ferry_view from = {.file = piece->file,
                             .offset = offset,
                             .shape = to.shape,
                             .strides = to.rank > 0 ? src_strides : NULL,
                             .rank = to.rank,
                             .dtype = part->tensor->dtype};
    return visit(context, &to, &from, err);
}

ferry_status ferry_joined_split(const ferry_joined_part *part, const ferry_view *dst,
                                ferry_pair_visitor *visit, void *context, ferry_error *err)
{
    const ferry_joined *t = part->tensor;
    for (const ferry_stored_piece *piece = find_row(t, part->start[0]);
         starts_before(t, piece, part->stop[0]); piece++) {
        geometry g;
        measure(t, piece, &g);
        FERRY_TRY(visit_piece(part, &g, dst, visit, context, err));
    }
    return FERRY_OK;
}
