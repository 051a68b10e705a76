/* Gather and scatter. */
#include "views.h"

enum {
    DST,
    DST_INDEX,
    SRC,
    SRC_INDEX,
    ARGUMENTS
};

/* Each argument is a Views of one tensor. An index may be None. */
static bool read_argument(PyObject *given, bool is_index, const operand **found,
                          stream_set *streams)
{
    if (is_index && given == Py_None)
        return true;
    const views *v = (const views *)given;
    if (!PyObject_TypeCheck(given, views_type) || v->count != 1) {
        PyErr_SetString(PyExc_TypeError, "copy_rows takes Views of one tensor each");
        return false;
    }
    *found = v->items;
    return views_add_streams(v, streams);
}

/* The library sees complex128 as float64 with one more axis, so it cannot make these checks. */
static bool check_elements(const operand *dst, const operand *src)
{
    if (operand_rank(dst) == 0 || operand_rank(src) == 0)
        return fail(FERRY_E_INVALID, "a scalar has no rows");
    return dst->is_complex128 == src->is_complex128 ||
           fail(FERRY_E_UNSUPPORTED, "cannot cast %s to %s", element_name(operand_element(src)),
                element_name(operand_element(dst)));
}

static PyObject *copy_rows(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given[ARGUMENTS];
    if (!PyArg_UnpackTuple(arguments, "copy_rows", ARGUMENTS, ARGUMENTS, &given[DST],
                           &given[DST_INDEX], &given[SRC], &given[SRC_INDEX]))
        return NULL;
    const operand *operands[ARGUMENTS] = {NULL};
    const ferry_view *v[ARGUMENTS] = {NULL};
    stream_set streams = {0};
    for (int i = 0; i < ARGUMENTS; i++) {
        if (!read_argument(given[i], i == DST_INDEX || i == SRC_INDEX, &operands[i], &streams))
            return NULL;
        v[i] = operands[i] != NULL ? &operands[i]->view : NULL;
    }
    ferry_stream stream = NULL;
    if (!operand_check_writable(operands[DST]) || !check_elements(operands[DST], operands[SRC]) ||
        !streams_join(&streams, &stream))
        return NULL;

    blocking_call call;
    blocking_begin(&call, stream);
    const ferry_status status =
        ferry_copy_rows(v[DST], v[DST_INDEX], v[SRC], v[SRC_INDEX], &call.options, &call.err);
    return blocking_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}

DEFINE_RETRYING(copy_rows)

PyMethodDef rows_functions[] = {
    {"copy_rows", copy_rows_retrying, METH_VARARGS, NULL},
    {0},
};
