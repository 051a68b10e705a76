/* Views: a list of operands, with the streams that they are ready on. */
#ifndef NATIVE_VIEWS_H
#define NATIVE_VIEWS_H

#include "operand.h"

typedef struct views {
    PyObject ob_base;
    Py_ssize_t count;
    operand *items;
    PyObject *names;                    /* a tuple of strings, or NULL */
    PyObject *owner;                    /* what keeps their files or memory, if they do not */
    const ferry_checkpoint *checkpoint; /* if they are its stored tensors, or slices of those */
    stream_set streams;
    stream_ref pinned_stream; /* it counts only if one of them is in pinned memory */
} views;

/* With its operands still to be filled. `names` is a sequence, or None. */
views *views_create(Py_ssize_t count, PyObject *names);

/* NULL, with no exception, if it has none. */
const char *views_name(const views *v, Py_ssize_t index);

/* Adds `pinned_stream` if it counts. That takes time unless the set has it already. */
bool views_add_pinned_stream(const views *v, stream_set *streams);

/* ---- compare.c ---- */

PyObject *views_are_equal(PyObject *self, PyObject *dtype);

/*
 * Copies pairs whose sources are among `sources`, which may be NULL, and have their names. A cast
 * from a checkpoint applies its scales.
 */
static inline ferry_status views_copy(const views *sources, const ferry_pair *pairs, size_t count,
                                      blocking_call *call)
{
    return sources != NULL && sources->checkpoint != NULL
               ? ferry_checkpoint_copy_many(sources->checkpoint, pairs, count, &call->options,
                                            &call->err)
               : ferry_copy_many(pairs, count, &call->options, &call->err);
}

/* ---- kinds.c ---- */

PyObject *views_kinds(PyObject *self, PyObject *unused);
PyObject *views_aliases(PyObject *self, PyObject *unused);

#endif
