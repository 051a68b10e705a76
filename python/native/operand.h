/* One tensor of any framework: its view, and a hold on its memory. */
#ifndef NATIVE_OPERAND_H
#define NATIVE_OPERAND_H

#include "streams.h"

/* An operand starts as zeros, and needs operand_clear() even after a failure. */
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
 * Reads a DLPack object, a DLPack capsule or a buffer. `object` may also be a tuple of one of
 * those, the dtype to reinterpret it as, and optionally whether each byte holds two elements. Adds
 * to `streams` the stream on which the tensor's values are ready.
 */
bool operand_read(operand *o, PyObject *object, stream_set *streams);

/* Sets the shape and the strides, which are in bytes or NULL. They may be the operand's own. */
bool operand_reshape(operand *o, int rank, const int64_t *shape, const int64_t *strides);

/* Narrows the view to what `tensor[key]` means for slices, integers, None and an ellipsis. */
bool operand_index(operand *o, PyObject *key);

/* Reinterprets the memory as a tensor of logical `shape`, stored in `layout`; see layout.c. */
bool operand_lay_out(operand *o, PyObject *layout, PyObject *shape);

/*
 * Declares that an object of this type keeps its memory for as long as it lives, so that it can be
 * borrowed. DLPack promises that only of an exported tensor, but exporting is much slower.
 */
PyObject *allow_borrowing(PyObject *module, PyObject *type);

/* Whether the type has the buffer protocol, which Python code can ask only from 3.12. */
PyObject *exports_buffers(PyObject *module, PyObject *type);

/* Fails for an operand that cannot be a destination. */
bool operand_check_writable(const operand *o);

void operand_clear(operand *o);

static inline element operand_element(const operand *o)
{
    return (element){.dtype = o->view.dtype, .is_complex128 = o->is_complex128};
}

/* The rank that Python sees, which leaves out the extra axis of complex128. */
static inline int operand_rank(const operand *o)
{
    return o->view.rank - o->is_complex128;
}

#endif
