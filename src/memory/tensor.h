/* The inside of a tensor handle. */
#ifndef FERRY_MEMORY_TENSOR_H
#define FERRY_MEMORY_TENSOR_H

#include <tensorferry/layout.h>
#include <tensorferry/tensor.h>

#include "memory/block.h"
#include "memory/handle_slab.h"

struct ferry_tensor {
    atomic_uint references;
    bool is_bound;
    ferry_handle_slab *slab; /* which holds this handle, its shape and its name */
    ferry_device *device;
    ferry_block *block; /* NULL for a placeholder, an alias and an empty tensor */
    const char *name;
    ferry_view view; /* which owns its layout */
};

/* Makes a handle with no memory yet. It copies the dtype and shape of `like`, a checked view. */
ferry_status ferry_placeholder_create(ferry_handle_slabs *slabs, ferry_device *device,
                                      const ferry_view *like, const char *name,
                                      ferry_tensor **tensor, ferry_error *err);

/* The same on a slab of its own, with no name. */
ferry_status ferry_lone_placeholder_create(ferry_device *device, const ferry_view *like,
                                           ferry_tensor **tensor, ferry_error *err);

/*
 * Changes the dtype and layout. `layout` is copied, and is NULL or has this version's full size. A
 * failure changes nothing.
 */
ferry_status ferry_placeholder_reform(ferry_tensor *tensor, ferry_dtype dtype,
                                      const ferry_layout *layout, ferry_error *err);

/* Gives the handle its memory. The caller must add the tensor's reference to `block`. */
static inline void ferry_placeholder_bind(ferry_tensor *tensor, ferry_block *block, uint64_t offset)
{
    tensor->block = block;
    tensor->view.data = block != NULL ? block->data + offset : NULL;
    tensor->is_bound = true;
}

static inline void ferry_placeholder_unbind(ferry_tensor *tensor)
{
    ferry_placeholder_bind(tensor, NULL, 0);
    tensor->is_bound = false;
}

#endif
