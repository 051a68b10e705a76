/* The quantizer, on matrices that are each given as four Views of one tensor. */
#include "ticket.h"
#include "views.h"

enum {
    VALUES,
    PACKED,
    RESIDUAL,
    NEW_RESIDUAL,
    ROLES
};

typedef struct part {
    const operand *given; /* NULL if the matrix has none in this role */
    ferry_tensor *stand_in;
} part;

typedef struct request {
    size_t count;
    ferry_matrix *matrices;
    part (*parts)[ROLES];
    int64_t block_size;
    int is_decoding;
    ferry_quantize_options options;
} request;

static bool is_written(const request *r, int role)
{
    return r->is_decoding ? role == VALUES : role == PACKED || role == NEW_RESIDUAL;
}

static bool read_matrix(request *r, size_t index, PyObject *roles, stream_set *streams)
{
    ferry_matrix *m = &r->matrices[index];
    part *parts = r->parts[index];
    for (int role = 0; role < ROLES; role++) {
        PyObject *item = PyTuple_GetItem(roles, role);
        const views *v = (views *)item;
        if (item == Py_None && role >= RESIDUAL)
            continue;
        if (item == NULL || Py_TYPE(item) != views_type || v->count != 1)
            return fail(FERRY_E_INVALID, "a matrix is four Views of one tensor each");
        if (role == VALUES)
            m->name = views_nonempty_name(v, 0);
        parts[role].given = v->items;
        if (v->items->is_complex128) {
            fail(FERRY_E_INVALID, "the quantizer takes no complex128");
            return blame(m->name);
        }
        if (is_written(r, role) && !operand_check_writable(v->items))
            return blame(m->name);
        if (!views_add_streams(v, streams))
            return false;
    }
    return true;
}

static const ferry_view *view_of(const part *p)
{
    return p->stand_in != NULL ? ferry_tensor_view(p->stand_in)
           : p->given != NULL  ? &p->given->view
                               : NULL;
}

static void describe_matrices(const request *r)
{
    for (size_t i = 0; i < r->count; i++) {
        const part *parts = r->parts[i];
        r->matrices[i] = (ferry_matrix){.values = *view_of(&parts[VALUES]),
                                        .packed = *view_of(&parts[PACKED]),
                                        .residual = view_of(&parts[RESIDUAL]),
                                        .new_residual = view_of(&parts[NEW_RESIDUAL]),
                                        .block_size = r->block_size,
                                        .name = r->matrices[i].name};
    }
}

/*
 * A part's stand-in is an alias if the library can take the part as it is, and otherwise a dense
 * copy. A packed matrix that is not on the device of its values goes through the host.
 */
static ferry_status find_stand_ins(const request *r, part *parts, ferry_error *err)
{
    const ferry_placement_options options = {.struct_size = sizeof(options),
                                             .flags = FERRY_PLACEMENT_TEMPORARY,
                                             .stream = r->options.stream};
    const ferry_device *values_device = parts[VALUES].given->device;
    for (int role = 0; role < ROLES; role++) {
        const operand *o = parts[role].given;
        if (o == NULL)
            continue;
        const bool is_elsewhere = role == PACKED && o->device != values_device;
        const ferry_status status =
            ferry_ensure_on_device(is_elsewhere ? device_at(-1) : o->device, &o->view, &options,
                                   &parts[role].stand_in, err);
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

static ferry_status run(const request *r, ferry_error *err)
{
    const ferry_copy_options copying = {.struct_size = sizeof(copying),
                                        .stream = r->options.stream};
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < r->count && status == FERRY_OK; i++)
        status = find_stand_ins(r, r->parts[i], err);
    describe_matrices(r);
    if (status == FERRY_OK)
        status = (r->is_decoding ? ferry_unquantize : ferry_quantize)(r->matrices, r->count,
                                                                      &r->options, err);
    for (size_t at = 0; at < ROLES * r->count; at++) {
        const part *p = &r->parts[at / ROLES][at % ROLES];
        if (status == FERRY_OK && p->given != NULL && is_written(r, (int)(at % ROLES)))
            status = ferry_copy_out(&p->given->view, p->stand_in, &copying, err);
        ferry_tensor_release(p->stand_in);
    }
    return status;
}

static PyObject *run_or_start(request *r, PyObject *matrices, bool is_async)
{
    stream_set streams = {0};
    for (size_t i = 0; i < r->count; i++) {
        if (!read_matrix(r, i, PyTuple_GetItem(matrices, (Py_ssize_t)i), &streams))
            return NULL;
    }
    ticket *started = NULL;
    if (!streams_join(&streams, &r->options.stream) || !ticket_prepare(is_async, &started))
        return NULL;

    blocking_call call;
    blocking_begin(&call, NULL);
    if (!is_async)
        return blocking_end(&call, run(r, &call.err)) ? Py_NewRef(Py_None) : NULL;
    describe_matrices(r);
    const ferry_status status = (r->is_decoding ? ferry_unquantize_async : ferry_quantize_async)(
        r->matrices, r->count, &r->options, &started->copy, &call.err);
    return ticket_finish(started, blocking_end(&call, status), matrices);
}

static PyObject *code_matrices(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    request r = {.options = {.struct_size = sizeof(r.options)}};
    PyObject *matrices = NULL;
    int adds = false;
    int is_async = false;
    if (!PyArg_ParseTuple(arguments, "O!p(iilpd)p", &PyTuple_Type, &matrices, &r.is_decoding,
                          &r.options.bits, &r.options.range, &r.block_size, &adds, &r.options.scale,
                          &is_async))
        return NULL;
    r.options.flags = adds ? FERRY_QUANTIZE_ADD : 0;
    r.count = (size_t)PyTuple_Size(matrices);
    r.matrices = allocate((Py_ssize_t)r.count, sizeof(*r.matrices));
    r.parts = r.matrices != NULL ? allocate((Py_ssize_t)r.count, sizeof(*r.parts)) : NULL;
    PyObject *result = r.parts != NULL ? run_or_start(&r, matrices, is_async) : NULL;
    PyMem_Free(r.parts);
    PyMem_Free(r.matrices);
    return result;
}

static PyObject *packed_shape(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    element e;
    dimensions shape;
    int bits = 0;
    int64_t block_size = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&il", parse_element, &e, parse_shape, &shape, &bits,
                          &block_size))
        return NULL;
    const ferry_view values = view_of_shape(e.dtype, &shape);
    int64_t packed[2];
    ferry_error err;
    return succeeded(ferry_packed_shape(&values, bits, block_size, packed, &err), &err)
               ? tuple_of(packed, 2)
               : NULL;
}

DEFINE_RETRYING(code_matrices)

PyMethodDef quantize_functions[] = {
    {"code_matrices", code_matrices_retrying, METH_VARARGS, NULL},
    {"packed_shape", packed_shape, METH_VARARGS, NULL},
    {0},
};
