/* Stash: offloaded tensors. */
#include "elements.h"
#include "ticket.h"
#include "views.h"

typedef struct stash {
    PyObject ob_base;
    ferry_stash *handle;
} stash;

static void stash_dealloc(PyObject *self)
{
    ferry_stash_release(((stash *)self)->handle);
    object_free(self);
}

/*
 * Fails now if a GPU has no room for scratch memory. An asynchronous offload would find that out
 * only later, when the frameworks' caches can no longer be emptied for it.
 */
static bool check_scratch(const stream_set *streams)
{
    blocking_call call;
    blocking_begin(&call, NULL);
    ferry_status status = FERRY_OK;
    for (int i = 0; i < streams->count && status == FERRY_OK; i++) {
        const stream_ref on = streams->items[i];
        void *scratch = NULL;
        status = ferry_scratch_alloc(on.gpu, 1, on.stream, &scratch, &call.err);
        if (status == FERRY_OK)
            status = ferry_scratch_free(on.gpu, scratch, on.stream, &call.err);
    }
    return blocking_end(&call, status);
}

static PyObject *run_offload(stash *s, views *v, const ferry_entry *entries,
                             ferry_offload_options *options, bool is_async)
{
    ticket *started = NULL;
    if (!ticket_prepare(is_async, &started))
        return NULL;
    const size_t count = (size_t)v->count;
    blocking_call call;
    blocking_begin(&call, NULL);
    progress_follow(&call.progress, v->checkpoint);
    options->progress = call.options.progress;
    options->progress_context = call.options.progress_context;
    const ferry_status status =
        is_async
            ? ferry_offload_async(entries, count, options, &s->handle, &started->copy, &call.err)
            : ferry_offload(entries, count, options, &s->handle, &call.err);
    return ticket_finish(started, blocking_end(&call, status), (PyObject *)v);
}

/* The caller frees `options->dtypes`, also after a failure. */
static bool read_dtypes(PyObject *list, Py_ssize_t count, ferry_offload_options *options)
{
    ferry_dtype *dtypes = allocate(count, sizeof(*dtypes));
    options->dtypes = dtypes;
    for (Py_ssize_t i = 0; dtypes != NULL && i < count; i++) {
        PyObject *name = PyList_GetItem(list, i);
        element e;
        if (name == NULL || !parse_element(name, &e))
            return false;
        dtypes[i] = e.dtype;
    }
    return dtypes != NULL;
}

static PyObject *offload(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    views *v = NULL;
    PyObject *pin_for = NULL;
    PyObject *dtypes = NULL;
    int packs = false;
    int is_async = false;
    ferry_offload_options options = {.struct_size = sizeof(options)};
    if (!PyArg_ParseTuple(arguments, "O!pOp|O!", views_type, &v, &packs, &pin_for, &is_async,
                          &PyList_Type, &dtypes) ||
        (pin_for != Py_None && !parse_device(pin_for, &options.pin_for)))
        return NULL;
    options.flags = packs ? 0 : FERRY_OFFLOAD_RAW;
    stream_set streams = {0};
    if ((is_async && !check_scratch(&v->streams)) || !views_add_streams(v, &streams) ||
        !streams_join(&streams, &options.stream))
        return NULL;

    const bool is_read = dtypes == NULL || read_dtypes(dtypes, v->count, &options);
    ferry_entry *entries = is_read ? allocate(v->count, sizeof(*entries)) : NULL;
    stash *s = entries != NULL ? object_create(stash_type) : NULL;
    for (Py_ssize_t i = 0; s != NULL && i < v->count; i++)
        entries[i] = (ferry_entry){.name = views_nonempty_name(v, i), .view = v->items[i].view};
    PyObject *work = s != NULL ? run_offload(s, v, entries, &options, is_async) : NULL;
    PyObject *both = work != NULL ? PyTuple_Pack(2, s, work) : NULL;
    Py_XDECREF(work);
    Py_XDECREF((PyObject *)s);
    PyMem_Free(entries);
    PyMem_Free((void *)options.dtypes);
    return both;
}

static PyObject *stash_nbytes(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(ferry_stash_bytes(((stash *)self)->handle));
}

/* ---- Restoring ---- */

/* The destinations of one restore. A stored tensor may have several, or none. */
typedef struct targets {
    ferry_stash *stash;
    const ferry_view **firsts; /* for each stored tensor, its first destination or NULL */
    ferry_view *views;
    size_t *indexes; /* in the stash, of each of `views` */
    size_t count;
    stream_set streams;
} targets;

static void add_target(targets *to, size_t index, const ferry_view *view)
{
    to->views[to->count] = *view;
    to->indexes[to->count++] = index;
}

/* `indexes` has each destination's index in the stash, or -1 to leave that destination out. */
static bool read_group(targets *to, const views *v, PyObject *indexes)
{
    const Py_ssize_t stored = (Py_ssize_t)ferry_stash_count(to->stash);
    for (Py_ssize_t i = 0; i < v->count; i++) {
        PyObject *listed = PyList_GetItem(indexes, i);
        const Py_ssize_t index = listed != NULL ? PyLong_AsSsize_t(listed) : -1;
        if (PyErr_Occurred() || index >= stored)
            return !PyErr_Occurred() && fail(FERRY_E_INVALID, "there is no tensor %zd", index);
        if (!operand_check_writable(&v->items[i]))
            return blame(views_name(v, i));
        if (index < 0)
            continue;
        if (to->firsts[index] == NULL)
            to->firsts[index] = &v->items[i].view;
        else
            add_target(to, (size_t)index, &v->items[i].view);
    }
    return views_add_streams(v, &to->streams);
}

/* Lists the further destinations of tensors as given, and then the first ones in stored order. */
static bool read_targets(targets *to, PyObject *groups)
{
    const views *v = NULL;
    PyObject *indexes = NULL;
    Py_ssize_t most = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(groups); i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(groups, i), "O!O", views_type, &v, &indexes))
            return false;
        most += v->count;
    }
    const size_t stored = ferry_stash_count(to->stash);
    if ((to->firsts = allocate((Py_ssize_t)stored, sizeof(const ferry_view *))) == NULL ||
        (to->views = allocate(most, sizeof(*to->views))) == NULL ||
        (to->indexes = allocate(most, sizeof(*to->indexes))) == NULL)
        return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(groups); i++) {
        PyObject *group = PyTuple_GetItem(groups, i);
        if (!read_group(to, (views *)PyTuple_GetItem(group, 0), PyTuple_GetItem(group, 1)))
            return false;
    }
    for (size_t index = 0; index < stored; index++) {
        if (to->firsts[index] != NULL)
            add_target(to, index, to->firsts[index]);
    }
    return true;
}

/* One call of the library restores a range of consecutive tensors. This finds where one ends. */
static size_t end_of_range(const targets *to, size_t begin)
{
    size_t end = begin + 1;
    while (end < to->count && to->indexes[end] == to->indexes[end - 1] + 1)
        end++;
    return end;
}

/*
 * Each call checks only its own range. So before several calls, this finds any overlap or
 * impossible cast in the whole list, by planning a copy that would fill every destination.
 */
static bool check_together(const targets *to)
{
    static const int64_t no_strides[FERRY_MAX_RANK];
    ferry_pair *pairs = allocate((Py_ssize_t)to->count, sizeof(*pairs));
    uint64_t source_bytes = sizeof(double);
    for (size_t i = 0; pairs != NULL && i < to->count; i++) {
        const ferry_entry *entry = ferry_stash_entry(to->stash, to->indexes[i]);
        pairs[i] = (ferry_pair){.dst = to->views[i], .src = entry->view, .name = entry->name};
        if (ferry_dtype_bits(entry->view.dtype) < 8) /* packed elements cannot be repeated */
            source_bytes = Py_MAX(source_bytes, entry->bytes);
        else if (entry->view.rank > 0)
            pairs[i].src.strides = no_strides;
    }
    void *source = pairs != NULL ? allocate(1, source_bytes) : NULL;
    for (size_t i = 0; source != NULL && i < to->count; i++)
        pairs[i].src.data = source;
    ferry_copy_plan *plan = NULL;
    ferry_error err;
    const bool is_valid =
        source != NULL &&
        succeeded(ferry_copy_plan_create(pairs, to->count, NULL, &plan, &err), &err);
    ferry_copy_plan_release(plan);
    PyMem_Free(source);
    PyMem_Free(pairs);
    return is_valid;
}

/* Gives the range's ticket, or None if the call blocks. The ticket keeps `groups` alive. */
static PyObject *restore_range(const targets *to, size_t begin, size_t end,
                               ferry_restore_options options, bool is_async, PyObject *groups)
{
    ticket *started = NULL;
    if (!ticket_prepare(is_async, &started))
        return NULL;
    options.first = to->indexes[begin];
    const ferry_view *range = to->views + begin;
    blocking_call call;
    blocking_begin(&call, NULL);
    const ferry_status status =
        is_async ? ferry_restore_async(to->stash, range, end - begin, &options, &started->copy,
                                       &call.err)
                 : ferry_restore(to->stash, range, end - begin, &options, &call.err);
    return ticket_finish(started, blocking_end(&call, status), groups);
}

static PyObject *run_restore(targets *to, PyObject *arguments)
{
    PyObject *groups = NULL;
    int is_async = false;
    ferry_restore_options options = {.struct_size = sizeof(options), .flags = FERRY_RESTORE_CAST};
    if (!PyArg_ParseTuple(arguments, "O!p|(kkk)", &PyTuple_Type, &groups, &is_async,
                          &options.stream, &options.workspace, &options.workspace_bytes) ||
        !read_targets(to, groups) || (end_of_range(to, 0) < to->count && !check_together(to)) ||
        (options.stream == NULL && !streams_join(&to->streams, &options.stream)))
        return NULL;
    PyObject *tickets = PyList_New(0);
    for (size_t begin = 0, end = 0; tickets != NULL && begin < to->count; begin = end) {
        end = end_of_range(to, begin);
        PyObject *work = restore_range(to, begin, end, options, is_async, groups);
        if (work == NULL || (is_async && PyList_Append(tickets, work) != 0))
            Py_CLEAR(tickets);
        Py_XDECREF(work);
    }
    return tickets;
}

static PyObject *stash_restore(PyObject *self, PyObject *arguments)
{
    targets to = {.stash = ((stash *)self)->handle};
    PyObject *tickets = run_restore(&to, arguments);
    PyMem_Free(to.indexes);
    PyMem_Free(to.views);
    PyMem_Free(to.firsts);
    return tickets;
}

DEFINE_RETRYING(offload)
DEFINE_RETRYING(stash_restore)

PyMethodDef stash_functions[] = {
    {"offload", offload_retrying, METH_VARARGS, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"nbytes", stash_nbytes, METH_NOARGS, NULL},
    {"restore", stash_restore_retrying, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, stash_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec stash_spec = {"tensorferry._native.Stash", sizeof(stash), 0, OPAQUE_TYPE, slots};
