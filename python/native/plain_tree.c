/*
 * Moving a plain tree in one call: dicts, lists and tuples of ordinary PyTorch tensors, with no
 * conversion. Any other tree is declined before a byte moves, and `Move` in _move.py takes it.
 * Both ways give the same results.
 *
 * Here a function that fails without an exception has declined the tree.
 */
#include "transfer.h"

enum {
    MOST_LEVELS = 32, /* which also stops at a container that holds itself */
    /* From this size, a result on the host reuses pooled memory: SMALLEST_POOLED in base.py. */
    SMALLEST_POOLED = 1 << 20,
};

typedef struct plain_move {
    PyObject *tensor_type;
    PyObject *allocate; /* takes a shape, strides and a dtype */
    ferry_device *device;
    bool is_copied;   /* even a tensor that is on the device already */
    PyObject *leaves; /* the tensors in the order of a walk; later, their results */
    Py_ssize_t next;  /* the next of `leaves` that take_result() gives */
} plain_move;

static struct {
    PyObject *detach, *dtype, *is_neg, *requires_grad;
} names;

bool plain_tree_set_up(void)
{
    return (names.detach = PyUnicode_InternFromString("detach")) != NULL &&
           (names.dtype = PyUnicode_InternFromString("dtype")) != NULL &&
           (names.is_neg = PyUnicode_InternFromString("is_neg")) != NULL &&
           (names.requires_grad = PyUnicode_InternFromString("requires_grad")) != NULL;
}

/* ---- Walking ---- */

/* Gives a new reference to what takes the tensor's place. */
typedef PyObject *(*visitor)(plain_move *m, PyObject *tensor);

// NOLINTBEGIN(misc-no-recursion): MOST_LEVELS bounds it
static PyObject *map_node(plain_move *m, PyObject *node, visitor visit, int level);

/* Each container is copied before it is read, since other threads may run during a visit. */
static PyObject *map_dict(plain_move *m, PyObject *dict, visitor visit, int level)
{
    PyObject *mapped = PyDict_Copy(dict);
    PyObject *key = NULL;
    PyObject *child = NULL;
    for (Py_ssize_t at = 0; mapped != NULL && PyDict_Next(mapped, &at, &key, &child);) {
        PyObject *result = map_node(m, child, visit, level);
        if (result == NULL || (result != child && PyDict_SetItem(mapped, key, result) != 0))
            Py_CLEAR(mapped);
        Py_XDECREF(result);
    }
    return mapped;
}

static PyObject *map_to_list(plain_move *m, PyObject *sequence, visitor visit, int level)
{
    PyObject *mapped = PySequence_List(sequence);
    for (Py_ssize_t i = 0; mapped != NULL && i < PyList_Size(mapped); i++) {
        PyObject *result = map_node(m, PyList_GetItem(mapped, i), visit, level);
        if (result == NULL || PyList_SetItem(mapped, i, result) != 0)
            Py_CLEAR(mapped);
    }
    return mapped;
}

/* A tuple whose children are unchanged is returned itself. */
static PyObject *map_tuple(plain_move *m, PyObject *tuple, visitor visit, int level)
{
    PyObject *children = map_to_list(m, tuple, visit, level);
    if (children == NULL)
        return NULL;
    bool is_same = true;
    for (Py_ssize_t i = 0; is_same && i < PyTuple_Size(tuple); i++)
        is_same = PyList_GetItem(children, i) == PyTuple_GetItem(tuple, i);
    PyObject *mapped = is_same ? Py_NewRef(tuple) : PyList_AsTuple(children);
    Py_DECREF(children);
    return mapped;
}

static bool is_plain_value(PyObject *node)
{
    return node == Py_None || PyBool_Check(node) || PyLong_CheckExact(node) ||
           PyFloat_CheckExact(node) || PyUnicode_CheckExact(node);
}

/* Gives the same tree in new containers, with each tensor replaced by `visit`. */
static PyObject *map_node(plain_move *m, PyObject *node, visitor visit, int level)
{
    if ((PyObject *)Py_TYPE(node) == m->tensor_type)
        return visit(m, node);
    if (level == MOST_LEVELS)
        return NULL;
    if (PyDict_CheckExact(node))
        return map_dict(m, node, visit, level + 1);
    if (PyList_CheckExact(node))
        return map_to_list(m, node, visit, level + 1);
    if (PyTuple_CheckExact(node))
        return map_tuple(m, node, visit, level + 1);
    return is_plain_value(node) ? Py_NewRef(node) : NULL;
}
// NOLINTEND(misc-no-recursion)

/* Takes over the reference to `answer`. */
static bool is_false(PyObject *answer)
{
    const bool is_no = answer == Py_False;
    Py_XDECREF(answer);
    return is_no;
}

static PyObject *collect_tensor(plain_move *m, PyObject *tensor)
{
    return is_false(PyObject_GetAttr(tensor, names.requires_grad)) &&
                   is_false(PyObject_CallMethodObjArgs(tensor, names.is_neg, NULL)) &&
                   PyList_Append(m->leaves, tensor) == 0
               ? Py_NewRef(tensor)
               : NULL;
}

static PyObject *take_result(plain_move *m, PyObject *Py_UNUSED(tensor))
{
    return Py_XNewRef(PyList_GetItem(m->leaves, m->next++));
}

/* ---- Sources ---- */

static bool stays(const plain_move *m, const operand *source)
{
    return source->device == m->device && !m->is_copied;
}

/* DLPack does not tell whether a complex tensor is conjugated, and PyTorch pairs float4. */
static bool is_plain(const plain_move *m, const operand *source)
{
    uint64_t bytes = 0;
    if (source->is_complex128 || source->view.dtype == FERRY_C64 ||
        ferry_dtype_bits(source->view.dtype) < 8 ||
        ferry_view_bytes(&source->view, &bytes, NULL) != FERRY_OK)
        return false;
    return bytes < SMALLEST_POOLED || ferry_device_describe(m->device)->is_gpu || stays(m, source);
}

static bool are_distinct(views *sources)
{
    if (sources->count < 2)
        return true;
    PyObject *aliases = views_aliases((PyObject *)sources, NULL);
    const bool has_none = aliases != NULL && PyList_Size(aliases) == 0;
    Py_XDECREF(aliases);
    return has_none;
}

static views *read_sources(const plain_move *m)
{
    views *sources = views_create(PyList_Size(m->leaves), Py_None);
    for (Py_ssize_t i = 0; sources != NULL && i < sources->count; i++) {
        operand *source = &sources->items[i];
        if (!operand_read(source, PyList_GetItem(m->leaves, i), &sources->streams) ||
            !is_plain(m, source))
            Py_CLEAR(sources);
    }
    if (sources != NULL && !are_distinct(sources))
        Py_CLEAR(sources);
    /* `Move` has PyTorch move a tensor that cannot be read, or says what is wrong with it. */
    if (sources == NULL && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return sources;
}

/* Gives an alias of each source, which keeps its memory even after `tensor.data = ...`. */
static PyObject *detach_sources(views *sources)
{
    PyObject *aliases = PyList_New(0);
    for (Py_ssize_t i = 0; aliases != NULL && i < sources->count; i++) {
        PyObject *tensor = PyTuple_GetItem(sources->owner, i);
        if (!list_append(aliases, PyObject_CallMethodObjArgs(tensor, names.detach, NULL)))
            Py_CLEAR(aliases);
    }
    return aliases;
}

/* ---- Results ---- */

static PyObject *result_strides(const operand *source)
{
    PyObject *strides = operand_order(source);
    if (strides != Py_None)
        return strides;
    Py_DECREF(strides);
    int64_t row_major[FERRY_MAX_RANK];
    row_major_strides(source->view.shape, source->view.rank, 1, row_major);
    return tuple_of(row_major, source->view.rank);
}

static PyObject *allocate_like(const plain_move *m, PyObject *tensor, const operand *source)
{
    PyObject *shape = tuple_of(source->view.shape, source->view.rank);
    PyObject *strides = shape != NULL ? result_strides(source) : NULL;
    PyObject *dtype = strides != NULL ? PyObject_GetAttr(tensor, names.dtype) : NULL;
    PyObject *result = dtype != NULL
                           ? PyObject_CallFunctionObjArgs(m->allocate, shape, strides, dtype, NULL)
                           : NULL;
    Py_XDECREF(dtype);
    Py_XDECREF(strides);
    Py_XDECREF(shape);
    return result;
}

/* Puts a new tensor in the place of each leaf that moves, and gives the Transfer that fills them.
 */
static PyObject *place_results(plain_move *m, views *sources)
{
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < sources->count; i++)
        count += !stays(m, &sources->items[i]);
    views *results = views_create(count, Py_None);
    PyObject *order = results != NULL ? PyList_New(0) : NULL;
    for (Py_ssize_t from = 0, to = 0; order != NULL && from < sources->count; from++) {
        if (stays(m, &sources->items[from]))
            continue;
        PyObject *result =
            allocate_like(m, PyTuple_GetItem(sources->owner, from), &sources->items[from]);
        if (result == NULL || PyList_SetItem(m->leaves, from, result) != 0 ||
            !operand_read(&results->items[to++], result, &results->streams) ||
            !list_append(order, PyLong_FromSsize_t(from)))
            Py_CLEAR(order);
    }
    PyObject *transfer = order != NULL ? transfer_between(results, sources, order) : NULL;
    Py_XDECREF(order);
    Py_XDECREF((PyObject *)results);
    return transfer;
}

/* ---- The call ---- */

/* `tree` is the copy that collect_tensor() was mapped over. */
static PyObject *move_collected(plain_move *m, PyObject *tree, stream_ref current, PyObject *hold)
{
    views *sources = read_sources(m);
    if (sources == NULL)
        return NULL;
    sources->pinned_stream = current;
    sources->owner = PyList_AsTuple(m->leaves);
    PyObject *transfer = sources->owner != NULL ? place_results(m, sources) : NULL;
    PyObject *moved = transfer != NULL ? map_node(m, tree, take_result, 0) : NULL;
    if (moved != NULL && !(hold != Py_None ? transfer_queue(transfer, detach_sources, hold)
                                           : transfer_wait_briefly(transfer)))
        Py_CLEAR(moved);
    Py_XDECREF(transfer);
    Py_DECREF(sources);
    return moved;
}

static PyObject *move_plain(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    plain_move m = {0};
    PyObject *tree = NULL;
    PyObject *hold = NULL;
    int gpu = 0;
    int is_copied = false;
    int current_gpu = 0;
    stream_ref current = {0};
    if (!PyArg_ParseTuple(arguments, "OOOipikO", &tree, &m.tensor_type, &m.allocate, &gpu,
                          &is_copied, &current_gpu, &current.stream, &hold))
        return NULL;
    m.is_copied = is_copied;
    if (current_gpu >= 0 && (current.gpu = device_at(current_gpu)) == NULL)
        PyErr_Clear(); /* a GPU that the library cannot use must not stop copies on the host */
    m.device = device_at(gpu);
    m.leaves = m.device != NULL ? PyList_New(0) : NULL;
    PyObject *copied = m.leaves != NULL ? map_node(&m, tree, collect_tensor, 0) : NULL;
    PyObject *moved = copied != NULL ? move_collected(&m, copied, current, hold) : NULL;
    Py_XDECREF(copied);
    Py_XDECREF(m.leaves);
    return moved != NULL || PyErr_Occurred() ? moved : Py_NewRef(Py_None);
}

PyMethodDef plain_tree_functions[] = {
    {"move_plain", move_plain, METH_VARARGS, NULL},
    {0},
};
