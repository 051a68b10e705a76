#include "memory/tensor.h"

#include <string.h>

#include "base/alloc.h"
#include "tensor/view.h"

ferry_status ferry_placeholder_create(ferry_handle_slabs *slabs, ferry_device *device,
                                      const ferry_view *like, const char *name,
                                      ferry_tensor **tensor, ferry_error *err)
{
    const size_t name_bytes = name != NULL ? strlen(name) + 1 : 0;
    ferry_tensor *t = ferry_handle_slabs_take(
        slabs, sizeof(*t) + (size_t)like->rank * sizeof(int64_t) + name_bytes, err);
    if (t == NULL)
        return FERRY_E_NOMEM;

    int64_t *shape = (int64_t *)(t + 1);
    for (int axis = 0; axis < like->rank; axis++)
        shape[axis] = like->shape[axis];
    atomic_init(&t->references, 1);
    t->slab = ferry_handle_slabs_hold(slabs);
    t->device = device;
    t->name = name != NULL ? memcpy(shape + like->rank, name, name_bytes) : NULL;
    t->view = ferry_view_of_shape(like->dtype, like->rank, shape);
    ferry_placeholder_unbind(t);
    *tensor = t;
    return FERRY_OK;
}

ferry_status ferry_lone_placeholder_create(ferry_device *device, const ferry_view *like,
                                           ferry_tensor **tensor, ferry_error *err)
{
    ferry_handle_slabs slabs = {0};
    const ferry_status status = ferry_placeholder_create(&slabs, device, like, NULL, tensor, err);
    ferry_handle_slabs_close(&slabs);
    return status;
}

ferry_status ferry_placeholder_reform(ferry_tensor *tensor, ferry_dtype dtype,
                                      const ferry_layout *layout, ferry_error *err)
{
    ferry_layout *copy = NULL;
    if (layout != NULL) {
        copy = ferry_malloc(1, sizeof(*copy), err);
        if (copy == NULL)
            return FERRY_E_NOMEM;
        *copy = *layout;
    }
    ferry_free((void *)tensor->view.layout);
    tensor->view.layout = copy;
    tensor->view.dtype = dtype;
    return FERRY_OK;
}

ferry_status ferry_tensor_create(ferry_device *device, ferry_dtype dtype, int rank,
                                 const int64_t *shape, ferry_tensor **tensor, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(tensor, err);
    const ferry_view like = ferry_view_of_shape(dtype, rank, shape);
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(&like, &bytes, err));
    ferry_block *block = NULL;
    if (bytes > 0)
        FERRY_TRY(ferry_block_create(device, NULL, bytes, FERRY_DEVICE_ALIGNMENT, &block, err));

    const ferry_status status = ferry_lone_placeholder_create(device, &like, tensor, err);
    if (status == FERRY_OK)
        ferry_placeholder_bind(*tensor, block, 0);
    else
        ferry_block_release(block);
    return status;
}

const ferry_view *ferry_tensor_view(const ferry_tensor *tensor)
{
    return tensor != NULL ? &tensor->view : NULL;
}

const char *ferry_tensor_name(const ferry_tensor *tensor)
{
    return tensor != NULL ? tensor->name : NULL;
}

ferry_device *ferry_tensor_device(const ferry_tensor *tensor)
{
    return tensor != NULL ? tensor->device : NULL;
}

bool ferry_tensor_is_bound(const ferry_tensor *tensor)
{
    return tensor != NULL && tensor->is_bound;
}

ferry_tensor *ferry_tensor_retain(ferry_tensor *tensor)
{
    if (tensor != NULL)
        atomic_fetch_add_explicit(&tensor->references, 1, memory_order_relaxed);
    return tensor;
}

void ferry_tensor_release(ferry_tensor *tensor)
{
    if (tensor == NULL || atomic_fetch_sub(&tensor->references, 1) != 1)
        return;
    ferry_block_release(tensor->block);
    ferry_free((void *)tensor->view.layout);
    ferry_handle_slab_release(tensor->slab);
}
