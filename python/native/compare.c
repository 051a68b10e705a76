/* Comparing two tensors a few rows at a time, so that neither has to be in memory whole. */
#include "views.h"

enum {
    CHUNK_BYTES = 32 << 20,
    PACKED_ROWS = 4 /* any multiple of this many packed elements fills whole bytes */
};

typedef struct comparison {
    const views *both;
    ferry_view cast; /* the shape that both have, and the dtype in which they are compared */
    const char *names[2];
    char *chunks[2];
    bool is_equal;
} comparison;

static bool have_same_shape(const ferry_view *a, const ferry_view *b)
{
    bool is_same = a->rank == b->rank;
    for (int axis = 0; axis < a->rank && is_same; axis++)
        is_same = a->shape[axis] == b->shape[axis];
    return is_same;
}

static ferry_status compare_rows(comparison *c, int64_t start, int64_t stop, blocking_call *call)
{
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[2][FERRY_MAX_RANK];
    ferry_pair pairs[2];
    ferry_status status = FERRY_OK;
    for (int i = 0; i < 2 && status == FERRY_OK; i++) {
        pairs[i] = (ferry_pair){.dst = c->cast, .src = c->both->items[i].view, .name = c->names[i]};
        pairs[i].dst.data = c->chunks[i];
        if (c->cast.rank == 0)
            continue;
        pairs[i].dst.shape = shape;
        status = ferry_view_slice(&pairs[i].src, &(ferry_slice){0, start, stop}, shape, strides[i],
                                  &pairs[i].src, &call->err);
    }
    uint64_t bytes = 0;
    if (status == FERRY_OK)
        status = ferry_view_bytes(&pairs[0].dst, &bytes, &call->err);
    if (status == FERRY_OK)
        status = views_copy(c->both, pairs, 2, call);
    c->is_equal = status == FERRY_OK && memcmp(c->chunks[0], c->chunks[1], bytes) == 0;
    return status;
}

static bool compare(comparison *c, uint64_t bytes)
{
    const int64_t rows = c->cast.rank > 0 ? c->cast.shape[0] : 1;
    const uint64_t row_bytes = (bytes + (uint64_t)rows - 1) / (uint64_t)rows;
    const int64_t step = (int64_t)(CHUNK_BYTES / row_bytes / PACKED_ROWS + 1) * PACKED_ROWS;
    const Py_ssize_t chunk_rows = Py_MIN(step, rows);
    char *memory = allocate(2 * chunk_rows, row_bytes);
    if (memory == NULL)
        return false;
    c->chunks[0] = memory;
    c->chunks[1] = memory + (uint64_t)chunk_rows * row_bytes;

    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = FERRY_OK;
    for (int64_t start = 0; start < rows && c->is_equal; start += step)
        status = compare_rows(c, start, Py_MIN(start + step, rows), &call);
    const bool is_done = blocking_end(&call, status);
    PyMem_Free(memory);
    return is_done;
}

PyObject *views_are_equal(PyObject *self, PyObject *dtype)
{
    const views *v = (views *)self;
    element e;
    if (!parse_element(dtype, &e))
        return NULL;
    if (v->count != 2)
        return PyErr_Format(PyExc_ValueError, "a comparison takes two tensors");
    const ferry_view *first = &v->items[0].view;
    comparison c = {.both = v,
                    .names = {views_name(v, 0), views_name(v, 1)},
                    .cast = {.dtype = e.dtype, .rank = first->rank, .shape = first->shape},
                    .is_equal = have_same_shape(first, &v->items[1].view)};
    uint64_t bytes = 0;
    ferry_error err;
    if (!succeeded(ferry_view_bytes(&c.cast, &bytes, &err), &err) ||
        (c.is_equal && bytes > 0 && !compare(&c, bytes)))
        return NULL;
    return PyBool_FromLong(c.is_equal);
}
