/* Sorting tensors into kinds, so that Python works once for each kind rather than each tensor. */
#include "views.h"

#include "elements.h"

static bool are_alike(const operand *a, const operand *b)
{
    const ferry_view *x = &a->view;
    const ferry_view *y = &b->view;
    bool is_alike = x->dtype == y->dtype && x->rank == y->rank && a->device == b->device &&
                    a->is_complex128 == b->is_complex128 && !x->strides == !y->strides;
    for (int axis = 0; axis < x->rank && is_alike; axis++)
        is_alike = x->shape[axis] == y->shape[axis] &&
                   (x->strides == NULL || x->strides[axis] == y->strides[axis]);
    return is_alike;
}

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uintptr_t address_of(const operand *o)
{
    return (uintptr_t)o->view.data + o->view.offset;
}

/*
 * For each tensor, gives the index of the first one with the same dtype, shape, strides and device.
 * With `by_address`, that one must also have the same address.
 */
static Py_ssize_t *find_firsts(const views *v, bool by_address)
{
    size_t slot_count = 2;
    while (slot_count < 2 * (size_t)v->count)
        slot_count *= 2;
    Py_ssize_t *firsts = allocate(v->count + (Py_ssize_t)slot_count, sizeof(*firsts));
    if (firsts == NULL)
        return NULL;
    Py_ssize_t *slots = firsts + v->count; /* a hash table of indexes plus 1; 0 is a free slot */
    for (Py_ssize_t i = 0; i < v->count; i++) {
        const operand *o = &v->items[i];
        firsts[i] = i;
        if (by_address && o->view.data == NULL)
            continue;
        uint64_t hash = mix(o->view.dtype, by_address ? address_of(o) : 0);
        for (int axis = 0; axis < o->view.rank; axis++)
            hash = mix(mix(hash, (uint64_t)o->view.shape[axis]),
                       o->view.strides != NULL ? (uint64_t)o->view.strides[axis] : 0);
        for (size_t at = hash & (slot_count - 1);; at = (at + 1) & (slot_count - 1)) {
            if (slots[at] == 0)
                slots[at] = i + 1;
            const operand *other = &v->items[slots[at] - 1];
            if (are_alike(o, other) && (!by_address || address_of(o) == address_of(other))) {
                firsts[i] = slots[at] - 1;
                break;
            }
        }
    }
    return firsts;
}

PyObject *operand_order(const operand *o)
{
    const ferry_view *view = &o->view;
    const int rank = operand_rank(o);
    const int64_t size = element_bits(operand_element(o)) / 8;
    int axes[FERRY_MAX_RANK]; /* those longer than 1, innermost first */
    int count = 0;
    if (view->strides == NULL || size == 0)
        Py_RETURN_NONE;
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (view->shape[axis] == 1)
            continue;
        if (view->shape[axis] == 0 || view->strides[axis] == 0)
            Py_RETURN_NONE;
        int at = count++;
        for (; at > 0 && llabs(view->strides[axes[at - 1]]) > llabs(view->strides[axis]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }

    int64_t row_major[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
    row_major_strides(view->shape, rank, 1, row_major);
    memcpy(strides, row_major, sizeof(strides));
    bool is_dense = true;
    int64_t step = 1;
    for (int i = 0; i < count; step *= view->shape[axes[i++]]) {
        strides[axes[i]] = step;
        is_dense &= view->strides[axes[i]] == step * size;
    }
    /* PyTorch tells channels_last by the strides of the axes of size 1 too. */
    for (int axis = 0; axis < rank && is_dense; axis++) {
        if (view->strides[axis] >= size && view->strides[axis] <= step * size)
            strides[axis] = view->strides[axis] / size;
    }
    return memcmp(strides, row_major, (size_t)rank * sizeof(*strides)) != 0
               ? tuple_of(strides, rank)
               : Py_NewRef(Py_None);
}

/*
 * `places` starts as the result of find_firsts(). When a kind's first tensor is added, its entry
 * becomes the kind's position in `kinds`.
 */
static bool add_to_kind(PyObject *kinds, const operand *o, Py_ssize_t index, Py_ssize_t *places)
{
    const Py_ssize_t first = places[index];
    if (first == index) {
        places[index] = PyList_Size(kinds);
        if (!list_append(kinds,
                         Py_BuildValue("[]sNNs", element_name(operand_element(o)),
                                       tuple_of(o->view.shape, operand_rank(o)), operand_order(o),
                                       ferry_device_describe(o->device)->name)))
            return false;
    }
    return list_append(PyTuple_GetItem(PyList_GetItem(kinds, places[first]), 0),
                       PyLong_FromSsize_t(index));
}

PyObject *views_kinds(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *v = (views *)self;
    Py_ssize_t *places = find_firsts(v, false);
    PyObject *kinds = places != NULL ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; kinds != NULL && i < v->count; i++) {
        if (!add_to_kind(kinds, &v->items[i], i, places))
            Py_CLEAR(kinds);
    }
    PyMem_Free(places);
    return kinds;
}

PyObject *views_aliases(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const views *v = (views *)self;
    Py_ssize_t *firsts = find_firsts(v, true);
    PyObject *aliases = firsts != NULL ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; aliases != NULL && i < v->count; i++) {
        if (firsts[i] != i && !list_append(aliases, Py_BuildValue("nn", i, firsts[i])))
            Py_CLEAR(aliases);
    }
    PyMem_Free(firsts);
    return aliases;
}
