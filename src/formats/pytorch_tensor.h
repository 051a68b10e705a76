/* How PyTorch pickles one tensor: as a call of a function in torch._utils, on a storage. */
#ifndef FERRY_FORMATS_PYTORCH_TENSOR_H
#define FERRY_FORMATS_PYTORCH_TENSOR_H

#include <tensorferry/view.h>

#include "formats/pickle.h"

typedef struct ferry_torch_storage {
    const char *key; /* by which the file finds its bytes */
    ferry_dtype dtype;
    ferry_pickled_id unreadable_type; /* absent, unless no dtype stands for the storage's type */
    uint64_t bytes;
    /* The part that is meant, which before PyTorch 0.4.1 could be less than the whole. */
    uint64_t part_offset;
    uint64_t part_bytes;
} ferry_torch_storage;

/* It must not be moved, since the view points to its arrays. */
typedef struct ferry_torch_tensor {
    ferry_torch_storage storage;
    ferry_view view; /* its offset is within the whole storage */
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK];
} ferry_torch_tensor;

bool ferry_torch_is_storage(const ferry_pickle *pickle, ferry_pickled_id id);

/* Whether it is a storage, or a tensor that has data, even of a kind that cannot be read. */
bool ferry_torch_is_tensor(const ferry_pickle *pickle, ferry_pickled_id id);

/* Whether torch.quantize_per_tensor() or its like made it. */
bool ferry_torch_is_quantized(const ferry_pickle *pickle, ferry_pickled_id id);

/* The Python attributes of such a tensor; usually absent. */
ferry_pickled_id ferry_torch_attributes(const ferry_pickle *pickle, ferry_pickled_id id);

/* As ferry_pickle_type_name(), but it also knows a tensor that has no data. */
ferry_short_name ferry_torch_type_name(const ferry_pickle *pickle, ferry_pickled_id id);

/*
 * The messages of both speak of "it". The second reads a storage as a vector, and gives
 * FERRY_E_UNSUPPORTED for a kind of tensor that cannot be read.
 */
ferry_status ferry_torch_read_storage(const ferry_pickle *pickle, ferry_pickled_id id,
                                      ferry_torch_storage *storage, ferry_error *err);
ferry_status ferry_torch_read_tensor(const ferry_pickle *pickle, ferry_pickled_id id,
                                     ferry_torch_tensor *tensor, ferry_error *err);

#endif
