/**
 * Tensors: reference-counted, and dense row-major unless their view has a layout. Except for an
 * alias, the library owns their memory.
 */
#ifndef TENSORFERRY_TENSOR_H
#define TENSORFERRY_TENSOR_H

#include <tensorferry/device.h>
#include <tensorferry/view.h>

FERRY_BEGIN_DECLS

typedef struct ferry_tensor ferry_tensor;

/**
 * Makes a tensor with memory of its own, 256-byte aligned and uninitialised.
 * Blocking: as cudaMalloc().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_tensor_create(ferry_device *device, ferry_dtype dtype,
                                                           int rank, const int64_t *shape,
                                                           ferry_tensor **tensor, ferry_error *err);

/** Valid as long as the tensor. `data` is NULL while it is a placeholder, and if it is empty. */
FERRY_API const ferry_view *ferry_tensor_view(const ferry_tensor *tensor);

/** The name that it was added to a batch or loaded under, or NULL. */
FERRY_API const char *ferry_tensor_name(const ferry_tensor *tensor);

FERRY_API ferry_device *ferry_tensor_device(const ferry_tensor *tensor);

/** False for a placeholder whose batch has not been applied. */
FERRY_API bool ferry_tensor_is_bound(const ferry_tensor *tensor);

/** Adds a reference, and returns `tensor`. */
FERRY_API ferry_tensor *ferry_tensor_retain(ferry_tensor *tensor);

/**
 * Drops a reference. Memory is freed with the last tensor that shares it, and no transfer may then
 * be using it.
 *
 * Blocking: freeing lasting GPU memory waits for that GPU's kernels, as cudaFree() does.
 */
FERRY_API void ferry_tensor_release(ferry_tensor *tensor);

FERRY_END_DECLS

#endif
