/* Saving named Views: at once, in the background, or as one rank's shard. */
#include "ticket.h"
#include "views.h"

typedef struct request {
    const char *path;
    const views *tensors;
    ferry_entry *entries;
    ferry_save_options options;
    ferry_stream stream;
} request;

static void request_free(request *r)
{
    PyMem_Free(r->entries);
    PyMem_Free((void *)r->options.metadata);
}

static bool join_streams(request *r)
{
    stream_set streams = {0};
    return views_add_streams(r->tensors, &streams) && streams_join(&streams, &r->stream);
}

static bool read_entries(request *r)
{
    const views *v = r->tensors;
    r->entries = allocate(v->count, sizeof(*r->entries));
    for (Py_ssize_t i = 0; r->entries != NULL && i < v->count; i++) {
        r->entries[i] = (ferry_entry){.name = views_name(v, i), .view = v->items[i].view};
        if (v->items[i].is_complex128) {
            fail(FERRY_E_UNSUPPORTED, "safetensors has no complex128");
            return blame(r->entries[i].name);
        }
    }
    return r->entries != NULL;
}

/* `items` is None or a tuple of pairs, which owns the text. */
static bool read_metadata(request *r, PyObject *items)
{
    if (items == Py_None)
        return true;
    const Py_ssize_t count = PyTuple_Size(items);
    r->options.flags |= FERRY_SAVE_EMPTY_METADATA;
    if (count <= 0)
        return count == 0;
    ferry_metadata_item *metadata = allocate(count, sizeof(*metadata));
    r->options.metadata = metadata;
    r->options.metadata_count = (size_t)count;
    for (Py_ssize_t i = 0; metadata != NULL && i < count; i++) {
        PyObject *key = NULL;
        PyObject *value = NULL;
        if (!PyArg_ParseTuple(PyTuple_GetItem(items, i), "OO", &key, &value) ||
            (metadata[i].key = text_of(key, "a metadata key")) == NULL ||
            (metadata[i].value = text_of(value, "a metadata value")) == NULL)
            return false;
    }
    return metadata != NULL;
}

static bool read_float_dtype(request *r, PyObject *name)
{
    element e;
    if (name == Py_None || !parse_element(name, &e))
        return name == Py_None;
    r->options.float_dtype = e.dtype;
    return (ferry_dtype_is_float(e.dtype) && !e.is_complex128) ||
           fail(FERRY_E_INVALID, "a save casts floats to floats, not to %U", name);
}

static PyObject *run(request *r, bool is_async)
{
    ticket *started = NULL;
    if (!ticket_prepare(is_async, &started))
        return NULL;
    const size_t count = (size_t)r->tensors->count;
    blocking_call call;
    blocking_begin(&call, r->stream);
    ferry_save_options options = r->options;
    options.copy = &call.options;
    const ferry_status status =
        is_async ? ferry_checkpoint_save_async(r->path, r->entries, count, &options, &started->save,
                                               &call.err)
                 : ferry_checkpoint_save(r->path, r->entries, count, &options, &call.err);
    return ticket_finish(started, blocking_end(&call, status), NULL);
}

static PyObject *save(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *metadata = NULL;
    PyObject *dtype = NULL;
    int is_durable = false;
    int is_one_file = false;
    int is_async = false;
    if (!PyArg_ParseTuple(arguments, "O!yOkOppp", views_type, &r.tensors, &r.path, &metadata,
                          &r.options.max_shard_bytes, &dtype, &is_durable, &is_one_file, &is_async))
        return NULL;
    r.options.flags =
        (is_durable ? 0U : FERRY_SAVE_NOT_DURABLE) | (is_one_file ? FERRY_SAVE_ONE_FILE : 0U);
    PyObject *result = read_float_dtype(&r, dtype) && read_metadata(&r, metadata) &&
                               read_entries(&r) && join_streams(&r)
                           ? run(&r, is_async)
                           : NULL;
    request_free(&r);
    return result;
}

DEFINE_RETRYING(save)

static bool save_in_memory(const request *r, char *data, size_t capacity, size_t *bytes)
{
    blocking_call call;
    blocking_begin(&call, r->stream);
    ferry_save_options options = r->options;
    options.copy = &call.options;
    return blocking_end(&call, ferry_checkpoint_save_memory(data, capacity, r->entries,
                                                            (size_t)r->tensors->count, &options,
                                                            bytes, &call.err));
}

static PyObject *serialize(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *metadata = NULL;
    PyObject *result = NULL;
    size_t bytes = 0;
    if (PyArg_ParseTuple(arguments, "O!O", views_type, &r.tensors, &metadata) &&
        read_metadata(&r, metadata) && read_entries(&r) && join_streams(&r) &&
        save_in_memory(&r, NULL, 0, &bytes))
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    if (result != NULL && !save_in_memory(&r, PyBytes_AsString(result), bytes, &bytes))
        Py_CLEAR(result);
    request_free(&r);
    return result;
}

/* ---- Snapshots ---- */

static void destroy_snapshot(PyObject *capsule)
{
    ferry_snapshot *taken = PyCapsule_GetPointer(capsule, "ferry_snapshot");
    PyThreadState *thread = PyEval_SaveThread(); /* what the pool had no room for is unmapped */
    ferry_snapshot_destroy(taken);
    PyEval_RestoreThread(thread);
}

static PyObject *list_copies(const ferry_snapshot *snapshot, Py_ssize_t count)
{
    PyObject *addresses = PyList_New(0);
    for (Py_ssize_t i = 0; addresses != NULL && i < count; i++) {
        if (!list_append(addresses, PyLong_FromVoidPtr(ferry_snapshot_data(snapshot, (size_t)i))))
            Py_CLEAR(addresses);
    }
    return addresses;
}

static PyObject *take_snapshot(const request *r)
{
    const Py_ssize_t count = r->tensors->count;
    ferry_snapshot *taken = NULL;
    blocking_call call;
    blocking_begin(&call, r->stream);
    const bool is_taken = blocking_end(
        &call, ferry_snapshot_create(r->entries, (size_t)count, &call.options, &taken, &call.err));
    PyObject *owner = is_taken ? PyCapsule_New(taken, "ferry_snapshot", destroy_snapshot) : NULL;
    if (owner != NULL)
        return Py_BuildValue("NN", owner, list_copies(taken, count));
    ferry_snapshot_destroy(taken);
    return NULL;
}

static PyObject *snapshot(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {0};
    const bool is_read = PyArg_ParseTuple(arguments, "O!", views_type, &r.tensors) &&
                         read_entries(&r) && join_streams(&r);
    PyObject *result = is_read ? take_snapshot(&r) : NULL;
    request_free(&r);
    return result;
}

DEFINE_RETRYING(snapshot)

/* ---- Saves by several ranks ---- */

static void release_sharded_save(PyObject *capsule)
{
    ferry_sharded_save *begun = PyCapsule_GetPointer(capsule, "ferry_sharded_save");
    PyThreadState *thread = PyEval_SaveThread(); /* a failed save's shards are removed */
    ferry_sharded_save_release(begun);
    PyEval_RestoreThread(thread);
}

static PyObject *begin_shards(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *path = NULL;
    int is_durable = false;
    if (!PyArg_ParseTuple(arguments, "yp", &path, &is_durable))
        return NULL;
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .flags = is_durable ? 0U : FERRY_SAVE_NOT_DURABLE};
    ferry_sharded_save *begun = NULL;
    blocking_call call;
    blocking_begin(&call, NULL);
    PyObject *owner =
        blocking_end(&call, ferry_sharded_save_begin(path, &options, &begun, &call.err))
            ? PyCapsule_New(begun, "ferry_sharded_save", release_sharded_save)
            : NULL;
    if (owner == NULL)
        ferry_sharded_save_release(begun);
    return owner;
}

typedef struct piece_place {
    dimensions whole;
    dimensions start;
} piece_place;

/* `item` is None, or the whole tensor's shape and the piece's start. */
static bool read_piece(PyObject *item, const ferry_entry *entry, piece_place *place,
                       ferry_piece *piece)
{
    *piece = (ferry_piece){.name = entry->name, .view = entry->view};
    if (item == Py_None)
        return true;
    if (item == NULL ||
        !PyArg_ParseTuple(item, "O&O&", parse_shape, &place->whole, parse_shape, &place->start))
        return false;
    if (place->whole.rank != entry->view.rank || place->start.rank != entry->view.rank)
        return fail(FERRY_E_INVALID, "the piece and the whole have different numbers of axes");
    piece->whole_shape = place->whole.sizes;
    piece->start = place->start.sizes;
    return true;
}

static PyObject *write_pieces(const request *r, PyObject *items)
{
    const Py_ssize_t count = r->tensors->count;
    ferry_piece *pieces = allocate(count, sizeof(*pieces));
    piece_place *places = pieces != NULL ? allocate(count, sizeof(*places)) : NULL;
    bool is_ok = places != NULL;
    for (Py_ssize_t i = 0; is_ok && i < count; i++)
        is_ok = read_piece(PyList_GetItem(items, i), &r->entries[i], &places[i], &pieces[i]) ||
                blame(r->entries[i].name);
    uint64_t shard = 0;
    if (is_ok) {
        blocking_call call;
        blocking_begin(&call, r->stream);
        ferry_save_options options = r->options;
        options.copy = &call.options;
        is_ok = blocking_end(&call, ferry_sharded_save_write(r->path, pieces, (size_t)count,
                                                             &options, &shard, &call.err));
    }
    PyMem_Free(places);
    PyMem_Free(pieces);
    return is_ok ? PyLong_FromUnsignedLongLong(shard) : NULL;
}

static PyObject *write_shard(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}, .stream = FERRY_STREAM_NONE};
    PyObject *places = NULL;
    int is_durable = false;
    int is_ready = false;
    if (!PyArg_ParseTuple(arguments, "O!O!ypp", views_type, &r.tensors, &PyList_Type, &places,
                          &r.path, &is_durable, &is_ready))
        return NULL;
    r.options.flags = is_durable ? 0U : FERRY_SAVE_NOT_DURABLE;
    PyObject *shard =
        read_entries(&r) && (is_ready || join_streams(&r)) ? write_pieces(&r, places) : NULL;
    request_free(&r);
    return shard;
}

DEFINE_RETRYING(write_shard)

static bool commit(ferry_sharded_save *begun, PyObject *numbers, ferry_save_options options)
{
    const Py_ssize_t count = PyList_Size(numbers);
    uint64_t *shards = allocate(count, sizeof(*shards));
    for (Py_ssize_t i = 0; !PyErr_Occurred() && i < count; i++)
        shards[i] = PyLong_AsUnsignedLongLong(PyList_GetItem(numbers, i));
    bool is_ok = !PyErr_Occurred();
    if (is_ok) {
        blocking_call call;
        blocking_begin(&call, NULL);
        options.copy = &call.options;
        is_ok = blocking_end(
            &call, ferry_sharded_save_commit(begun, shards, (size_t)count, &options, &call.err));
    }
    PyMem_Free(shards);
    return is_ok;
}

static PyObject *commit_shards(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *owner = NULL;
    PyObject *numbers = NULL;
    PyObject *metadata = NULL;
    int is_durable = false;
    if (!PyArg_ParseTuple(arguments, "OO!Op", &owner, &PyList_Type, &numbers, &metadata,
                          &is_durable))
        return NULL;
    ferry_sharded_save *begun = PyCapsule_GetPointer(owner, "ferry_sharded_save");
    const bool is_read = begun != NULL && read_metadata(&r, metadata);
    r.options.flags = is_durable ? 0U : FERRY_SAVE_NOT_DURABLE;
    const bool is_ok = is_read && commit(begun, numbers, r.options);
    request_free(&r);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef save_functions[] = {
    {"begin_shards", begin_shards, METH_VARARGS, NULL},
    {"commit_shards", commit_shards, METH_VARARGS, NULL},
    {"snapshot", snapshot_retrying, METH_VARARGS, NULL},
    {"write_shard", write_shard_retrying, METH_VARARGS, NULL},
    {"serialize", serialize, METH_VARARGS, NULL},
    {"save", save_retrying, METH_VARARGS, NULL},
    {0},
};
