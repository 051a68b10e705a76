/*
 * Moving a plain tree in one call: dicts, lists and tuples of ordinary PyTorch tensors, with no
 * conversion. Any other tree is declined, and `Move` in _move.py takes it.
 * Both ways give the same results.
 *
 * Here a function that fails without an exception has declined the tree.
 */
#include "stream_copy.h"
#include "views.h"

enum {
    MOST_LEVELS = 32, /* which also stops at a container that holds itself */
    /* From this size, a result on the host reuses pooled memory: SMALLEST_POOLED in base.py. */
    SMALLEST_POOLED = 1 << 20,
    /* `Move` searches the pool once for all the results of one size, which suits longer lists. */
    MOST_LEAVES_IF_POOLED = 8,
};

typedef struct plain_move {
    PyObject *tensor_type;
    PyObject *allocate; /* these two take a shape, strides and a dtype */
    PyObject *allocate_pooled;
    PyObject *hold;
    ferry_device *device;
    stream_ref current;
    bool is_copied;   /* even a tensor that is on the device already */
    bool may_queue;   /* the call need not wait */
    PyObject *leaves; /* the tensors in the order of a walk; later, their results */
    Py_ssize_t next;  /* the next of `leaves` that take_result() gives */
    views *sources;   /* one for each leaf */
} plain_move;

static struct {
    PyObject *copy_, *dtype, *is_neg, *requires_grad, *resizable, *untyped_storage;
} names;

bool plain_tree_set_up(void)
{
    return (names.copy_ = PyUnicode_InternFromString("copy_")) != NULL &&
           (names.dtype = PyUnicode_InternFromString("dtype")) != NULL &&
           (names.is_neg = PyUnicode_InternFromString("is_neg")) != NULL &&
           (names.requires_grad = PyUnicode_InternFromString("requires_grad")) != NULL &&
           (names.resizable = PyUnicode_InternFromString("resizable")) != NULL &&
           (names.untyped_storage = PyUnicode_InternFromString("untyped_storage")) != NULL;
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

static bool is_pooled(const plain_move *m, const operand *source)
{
    uint64_t bytes = 0;
    return !ferry_device_describe(m->device)->is_gpu && !stays(m, source) &&
           ferry_view_bytes(&source->view, &bytes, NULL) == FERRY_OK && bytes >= SMALLEST_POOLED;
}

/* DLPack does not tell whether a complex tensor is conjugated, and PyTorch pairs float4. */
static bool is_plain(const plain_move *m, const operand *source)
{
    return !source->is_complex128 && source->view.dtype != FERRY_C64 &&
           ferry_dtype_bits(source->view.dtype) >= 8 &&
           (m->sources->count <= MOST_LEAVES_IF_POOLED || !is_pooled(m, source));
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

static bool read_sources(plain_move *m)
{
    views *sources = m->sources = views_create(PyList_Size(m->leaves), Py_None);
    bool is_read = sources != NULL;
    for (Py_ssize_t i = 0; is_read && i < sources->count; i++)
        is_read =
            operand_read(&sources->items[i], PyList_GetItem(m->leaves, i), &sources->streams) &&
            is_plain(m, &sources->items[i]);
    if (is_read && are_distinct(sources))
        return true;
    /* `Move` has PyTorch move a tensor that cannot be read, or says what is wrong with it. */
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return false;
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
    PyObject *function = is_pooled(m, source) ? m->allocate_pooled : m->allocate;
    PyObject *shape = tuple_of(source->view.shape, source->view.rank);
    PyObject *strides = shape != NULL ? result_strides(source) : NULL;
    PyObject *dtype = strides != NULL ? PyObject_GetAttr(tensor, names.dtype) : NULL;
    PyObject *result =
        dtype != NULL ? PyObject_CallFunctionObjArgs(function, shape, strides, dtype, NULL) : NULL;
    Py_XDECREF(dtype);
    Py_XDECREF(strides);
    Py_XDECREF(shape);
    return result;
}

/* ---- Copying ---- */

/* The copies that fill the results. */
typedef struct copies {
    views *results;
    ferry_pair *pairs;
    size_t count;
    PyObject *kept; /* the storages that the stream is to read in place; NULL if none */
} copies;

static bool has_same_strides(const ferry_view *a, const ferry_view *b)
{
    if (a->strides == NULL || b->strides == NULL)
        return a->strides == b->strides;
    return memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(*a->strides)) == 0;
}

/* A storage keeps the tensor's memory even after `tensor.data = ...`. */
static bool keep(copies *c, PyObject *storage)
{
    return (c->kept != NULL || (c->kept = PyList_New(0)) != NULL) &&
           PyList_Append(c->kept, storage) == 0;
}

/*
 * No reference of ours can keep the memory of a storage that is resized. But the allocator of
 * pinned memory keeps it for PyTorch's own copies, which are a bare DMA if the strides agree.
 */
static bool queue_by_pytorch(const ferry_pair *pair, PyObject *result, PyObject *tensor)
{
    if (!has_same_strides(&pair->dst, &pair->src))
        return false;
    PyObject *same = PyObject_CallMethodObjArgs(result, names.copy_, tensor, Py_True, NULL);
    Py_XDECREF(same);
    return same != NULL;
}

static bool add_copy(const plain_move *m, copies *c, Py_ssize_t index, PyObject *result,
                     PyObject *tensor)
{
    operand *target = &c->results->items[index];
    if (!operand_read(target, result, &m->sources->streams))
        return false;
    const ferry_pair pair = {.dst = target->view, .src = m->sources->items[index].view};
    const ferry_place place = m->may_queue ? source_place(&pair.src) : FERRY_PLACE_PAGEABLE;
    if (place == FERRY_PLACE_PAGEABLE) {
        c->pairs[c->count++] = pair;
        return true;
    }
    PyObject *storage = PyObject_CallMethodObjArgs(tensor, names.untyped_storage, NULL);
    if (storage == NULL)
        return false;
    bool is_ok = keep(c, storage);
    /* With more streams than the current one, the call will wait. */
    if (is_ok && place == FERRY_PLACE_PINNED && m->device == m->current.gpu &&
        m->sources->streams.count == 1 &&
        !is_false(PyObject_CallMethodObjArgs(storage, names.resizable, NULL)))
        is_ok = !PyErr_Occurred() && queue_by_pytorch(&pair, result, tensor);
    else
        c->pairs[c->count++] = pair;
    Py_DECREF(storage);
    return is_ok;
}

/* Puts a new tensor in the place of each leaf that moves. */
static bool place_results(plain_move *m, copies *c)
{
    bool is_ok = true;
    for (Py_ssize_t i = 0; is_ok && i < m->sources->count; i++) {
        if (stays(m, &m->sources->items[i]))
            continue;
        PyObject *tensor = PyList_GetItem(m->leaves, i);
        PyObject *result = allocate_like(m, tensor, &m->sources->items[i]);
        is_ok = result != NULL && add_copy(m, c, i, result, tensor);
        if (result != NULL)
            PyList_SetItem(m->leaves, i, result);
    }
    return is_ok;
}

static bool run_copies(const plain_move *m, const copies *c)
{
    if (c->count == 0 && c->kept == NULL)
        return true;
    stream_set *streams = &m->sources->streams;
    m->sources->pinned_stream = m->current;
    if (!views_add_pinned_stream(m->sources, streams))
        return false;
    if (streams->count == 1 && streams->items[0].gpu == m->device) {
        const stream_copy list = {.pairs = c->pairs, .count = c->count, .on = streams->items[0]};
        return m->may_queue ? stream_copy_queue(&list, c->kept, m->hold) : stream_copy_wait(&list);
    }
    ferry_stream stream = NULL;
    if (!streams_join(streams, &stream))
        return false;
    blocking_call call;
    blocking_begin(&call, stream);
    return blocking_end(&call, ferry_copy_many(c->pairs, c->count, &call.options, &call.err));
}

static bool fill_results(plain_move *m)
{
    copies c = {.results = views_create(m->sources->count, Py_None)};
    c.pairs = c.results != NULL ? allocate(m->sources->count, sizeof(*c.pairs)) : NULL;
    const bool is_ok = c.pairs != NULL && place_results(m, &c) && run_copies(m, &c);
    Py_XDECREF(c.kept);
    PyMem_Free(c.pairs);
    Py_XDECREF((PyObject *)c.results);
    return is_ok;
}

/* ---- The call ---- */

static PyObject *move_plain(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    plain_move m = {0};
    PyObject *tree = NULL;
    int gpu = 0;
    int current_gpu = 0;
    int is_copied = false;
    int is_non_blocking = false;
    if (!PyArg_ParseTuple(arguments, "O(OOOOii)kpp", &tree, &m.tensor_type, &m.allocate,
                          &m.allocate_pooled, &m.hold, &gpu, &current_gpu, &m.current.stream,
                          &is_copied, &is_non_blocking))
        return NULL;
    m.is_copied = is_copied;
    m.may_queue = is_non_blocking && gpu >= 0;
    if (current_gpu >= 0 && (m.current.gpu = device_at(current_gpu)) == NULL)
        PyErr_Clear(); /* a GPU that the library cannot use must not stop copies on the host */
    m.device = device_at(gpu);
    m.leaves = m.device != NULL ? PyList_New(0) : NULL;
    /* The copy of the tree keeps the sources while `leaves` gets their results. */
    PyObject *copied = m.leaves != NULL ? map_node(&m, tree, collect_tensor, 0) : NULL;
    PyObject *moved = copied != NULL && read_sources(&m) && fill_results(&m)
                          ? map_node(&m, copied, take_result, 0)
                          : NULL;
    Py_XDECREF((PyObject *)m.sources);
    Py_XDECREF(copied);
    Py_XDECREF(m.leaves);
    return moved != NULL || PyErr_Occurred() ? moved : Py_NewRef(Py_None);
}

DEFINE_RETRYING(move_plain)

PyMethodDef plain_tree_functions[] = {
    {"move_plain", move_plain_retrying, METH_VARARGS, NULL},
    {0},
};
