/* Views: a list of operands, with the streams that they are ready on. */
#ifndef NATIVE_VIEWS_H
#define NATIVE_VIEWS_H

#include "operand.h"

typedef struct views {
    PyObject ob_base;
    Py_ssize_t count;
    operand *items;
    PyObject *names;                    /* a tuple of strings, or NULL */
    PyObject *owner;                    /* keeps the files or memory that the operands do not own */
    const ferry_checkpoint *checkpoint; /* set for its stored tensors, or slices of them */
    stream_set streams;
    stream_ref pinned_stream; /* followed only if an operand is in pinned memory */
} views;

/* The caller fills in the operands. `names` is a sequence, or None. */
views *views_create(Py_ssize_t count, PyObject *names);

/* NULL, with no exception, if the operands have no names. */
const char *views_name(const views *v, Py_ssize_t index);

/* The same, but also NULL for "", which is the name of a tensor that is not in a tree. */
const char *views_nonempty_name(const views *v, Py_ssize_t index);

/*
 * Adds `pinned_stream` if an operand is in pinned memory. That asks the driver about each operand,
 * unless the set has the stream already.
 */
bool views_add_pinned_stream(const views *v, stream_set *streams);

/* Adds every stream that a call on these operands must follow. */
static inline bool views_add_streams(const views *v, stream_set *streams)
{
    return streams_add_all(streams, &v->streams) && views_add_pinned_stream(v, streams);
}

/* ---- compare.c ---- */

PyObject *views_are_equal(PyObject *self, PyObject *dtype);

/*
 * Copies the pairs. If `sources` is not NULL, the pairs' sources are among them and carry their
 * names, so that a cast from a checkpoint can find and apply a weight's scales.
 */
static inline ferry_status views_copy(const views *sources, const ferry_pair *pairs, size_t count,
                                      blocking_call *call)
{
    progress_follow(&call->progress, sources != NULL ? sources->checkpoint : NULL);
    return sources != NULL && sources->checkpoint != NULL
               ? ferry_checkpoint_copy_many(sources->checkpoint, pairs, count, &call->options,
                                            &call->err)
               : ferry_copy_many(pairs, count, &call->options, &call->err);
}

/* ---- kinds.c ---- */

/* The element strides of a dense tensor with its axes in this one's order; None if row-major. */
PyObject *operand_order(const operand *o);

PyObject *views_kinds(PyObject *self, PyObject *unused);
PyObject *views_aliases(PyObject *self, PyObject *unused);

/* ---- overlaps.c ---- */

PyObject *views_merge_overlaps(PyObject *self, PyObject *arguments);

#endif
