/*
 * Loading stored tensors that overlap, or that have strides, as views of one vector. Their results
 * then share memory and have strides as the saved tensors did, and shared bytes are read once.
 */
#include "views.h"

/* The bytes from a stored tensor's first element to the end of its last. */
typedef struct span {
    const ferry_view *view;
    Py_ssize_t index;
    uint64_t end;
    uint64_t dense_bytes;
} span;

static int64_t size_of(const ferry_view *view)
{
    return ferry_dtype_bits(view->dtype) / 8;
}

/* A cast of 8-bit codes may need their scales, which are found by their places in the tensor. */
static bool measure(const ferry_view *view, const char *cast, span *s)
{
    const int64_t size = size_of(view);
    const bool is_cast = cast != NULL && strcmp(cast, ferry_dtype_name(view->dtype)) != 0;
    if (size == 0 || (size == 1 && is_cast) ||
        ferry_view_bytes(view, &s->dense_bytes, NULL) != FERRY_OK || s->dense_bytes == 0)
        return false;
    s->view = view;
    s->end = view->offset + (view->strides == NULL ? s->dense_bytes : (uint64_t)size);
    for (int axis = 0; view->strides != NULL && axis < view->rank; axis++)
        s->end += (uint64_t)(view->strides[axis] * (view->shape[axis] - 1));
    return true;
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_vectors(const ferry_view *a, const ferry_view *b)
{
    return a->file != b->file ? COMPARE((uintptr_t)a->file, (uintptr_t)b->file)
                              : COMPARE(a->dtype, b->dtype);
}

static int compare_spans(const void *left, const void *right)
{
    const ferry_view *a = ((const span *)left)->view;
    const ferry_view *b = ((const span *)right)->view;
    return compare_vectors(a, b) != 0 ? compare_vectors(a, b) : COMPARE(a->offset, b->offset);
}

static PyObject *describe_part(const span *part, const span *first)
{
    const ferry_view *view = part->view;
    int64_t strides[FERRY_MAX_RANK];
    row_major_strides(view->shape, view->rank, 1, strides);
    for (int axis = 0; view->strides != NULL && axis < view->rank; axis++)
        strides[axis] = view->strides[axis] / size_of(view);
    return Py_BuildValue("nnNNL", part->index, first->index, tuple_of(view->shape, view->rank),
                         tuple_of(strides, view->rank),
                         (long long)(view->offset - first->view->offset) / size_of(view));
}

/* The first tensor becomes the vector, and the others become empty. */
static bool merge(views *v, const span *first, const span *after, uint64_t end, PyObject *parts)
{
    const int64_t length = (int64_t)(end - first->view->offset) / size_of(first->view);
    for (const span *s = first; s < after; s++) {
        if (!list_append(parts, describe_part(s, first)) ||
            !operand_reshape(&v->items[s->index], 1, &(int64_t){s == first ? length : 0}, NULL))
            return false;
    }
    return true;
}

static bool merge_all(views *v, const span *spans, size_t count, PyObject *parts)
{
    for (const span *first = spans, *after = spans; first < spans + count; first = after) {
        const ferry_view *view = first->view;
        uint64_t end = first->end;
        uint64_t dense_bytes = 0;
        for (; after < spans + count && compare_vectors(after->view, view) == 0 &&
               after->view->offset < end &&
               (after->view->offset - view->offset) % (uint64_t)size_of(view) == 0;
             after++) {
            end = after->end > end ? after->end : end;
            if (__builtin_add_overflow(dense_bytes, after->dense_bytes, &dense_bytes))
                dense_bytes = UINT64_MAX;
        }
        /* A column of a large matrix is copied instead, so that the rest is not read. */
        const bool is_plain = after == first + 1 && view->strides == NULL;
        if (!is_plain && end - view->offset <= dense_bytes && !merge(v, first, after, end, parts))
            return false;
    }
    return true;
}

PyObject *views_merge_overlaps(PyObject *self, PyObject *arguments)
{
    views *v = (views *)self;
    PyObject *sliced = NULL;
    const char *cast = NULL;
    if (!PyArg_ParseTuple(arguments, "Oz", &sliced, &cast))
        return NULL;
    span *spans = allocate(v->count, sizeof(*spans));
    PyObject *parts = spans != NULL ? PyList_New(0) : NULL;
    size_t count = 0;
    for (Py_ssize_t i = 0; parts != NULL && v->checkpoint != NULL && i < v->count; i++) {
        const int is_sliced = PySequence_Contains(sliced, PyTuple_GetItem(v->names, i));
        if (is_sliced < 0)
            Py_CLEAR(parts);
        else if (!is_sliced && measure(&v->items[i].view, cast, &spans[count]))
            spans[count++].index = i;
    }
    if (parts != NULL) {
        qsort(spans, count, sizeof(*spans), compare_spans);
        if (!merge_all(v, spans, count, parts))
            Py_CLEAR(parts);
    }
    PyMem_Free(spans);
    return parts;
}
