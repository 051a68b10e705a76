/* One tensor of any framework: its view, and a hold on its memory. */
#ifndef NATIVE_OPERAND_H
#define NATIVE_OPERAND_H

#include "streams.h"

/* It starts as zeros, and must be cleared even after a failure. */
typedef struct operand {
    ferry_view view; /* its arrays and its layout are the operand's own */
    ferry_device *device;
    bool is_complex128;
    bool is_read_only;
    bool is_swapped; /* the view is of a little-endian copy of the tensor, and so is read-only */
    void (*release)(void *owner);
    void *owner;
} operand;

/*
 * Reads a DLPack object or capsule, a buffer, or a tuple of one of those, the dtype to take it for
 * and optionally whether each byte holds two such elements. It adds the stream on which the
 * tensor's values are ready.
 */
bool operand_read(operand *o, PyObject *object, stream_set *streams);

/* Gives it a new shape, and strides in bytes or NULL. They may be its own. */
bool operand_reshape(operand *o, int rank, const int64_t *shape, const int64_t *strides);

/* Narrows it to what `tensor[key]` means for slices, integers, None and an ellipsis. */
bool operand_index(operand *o, PyObject *key);

/* Takes the memory for a tensor of logical `shape`, stored in `layout`; see layout.c. */
bool operand_lay_out(operand *o, PyObject *layout, PyObject *shape);

/*
 * Says of a type that an object keeps its memory for as long as it lives. DLPack promises that of
 * an exported tensor only, but borrowing takes a fraction of the time.
 */
PyObject *allow_borrowing(PyObject *module, PyObject *type);

/* Whether the type has the buffer protocol, which Python code can ask only from 3.12. */
PyObject *exports_buffers(PyObject *module, PyObject *type);

void operand_clear(operand *o);

static inline element operand_element(const operand *o)
{
    return (element){o->view.dtype, o->is_complex128};
}

/* As Python sees it. */
static inline int operand_rank(const operand *o)
{
    return o->view.rank - o->is_complex128;
}

#endif
