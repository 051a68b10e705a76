/* Telling a quantized weight's scheme from its dtypes, shapes and names. */
#ifndef FERRY_CHECKPOINT_SCHEMES_H
#define FERRY_CHECKPOINT_SCHEMES_H

#include "checkpoint/scales.h"
#include "plan/encoded.h"

/* What a weight decodes to, and how. */
typedef struct ferry_weight_form {
    ferry_scheme scheme;
    ferry_global_use global_use;
    int scale_rank;
    ferry_scale_axis scale_axes[FERRY_MAX_RANK];
    bool is_dense; /* the codes and the scale have no gaps, and their axes are in the same order */

    int name_length; /* of the start of the weight's name that its values go by */
    int rank;
    int64_t shape[FERRY_MAX_RANK];
    int64_t strides[FERRY_MAX_RANK]; /* in values, which are in the order of their codes */
} ferry_weight_form;

/* Fills in the form and gives NULL, or else gives the reason why the weight is not decoded. */
const char *ferry_weight_form_find(const ferry_quant_tensor *weight, ferry_weight_form *form);

/* Whether the dtype is one that weights are decoded to. */
static inline bool ferry_is_wide_float(ferry_dtype dtype)
{
    return ferry_dtype_is_float(dtype) && ferry_dtype_bits(dtype) > 8;
}

#endif
