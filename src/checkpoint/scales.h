/*
 * Telling quantized weights and their "companions" by their names and dtypes. A companion is a
 * tensor that belongs to a weight's quantization, such as a scale or a zero point.
 */
#ifndef FERRY_CHECKPOINT_SCALES_H
#define FERRY_CHECKPOINT_SCALES_H

#include <jansson.h>

#include <tensorferry/view.h>

#include "base/error.h"
#include "tensor/block_types.h"

/* A tensor's part in a quantization scheme. A weight's `scale` is its first companion here. */
typedef enum ferry_quant_role {
    FERRY_QUANT_NONE,
    FERRY_QUANT_WEIGHT,      /* codes, which are not the values that they stand for */
    FERRY_QUANT_MULTIPLIER,  /* a scale by which the codes are to be multiplied */
    FERRY_QUANT_GROUP_SCALE, /* the same, under a name that only schemes of packed codes use */
    FERRY_QUANT_SCALE,       /* a scale that is used in some other way */
    FERRY_QUANT_GLOBAL_MULTIPLIER, /* one number by which a weight's scales are multiplied... */
    FERRY_QUANT_GLOBAL_DIVISOR,    /* ...or divided */
    FERRY_QUANT_PARAMETER,         /* a zero point, a code book or a group index */
    FERRY_QUANT_GUESS, /* an unknown name with "scale" in it, beside codes that have no other */
    FERRY_QUANT_ACTIVATION, /* a scale of a layer's input or output, or of its key-value cache */
} ferry_quant_role;

typedef struct ferry_quant_tensor ferry_quant_tensor;
struct ferry_quant_tensor {
    const ferry_entry *entry;
    ferry_quant_role role;
    ferry_quant_tensor *weight; /* of a companion; NULL if the list does not have it */
    const ferry_quant_tensor
        *scale; /* of a weight: its main companion, unless it is ggml's blocks */
    const ferry_quant_tensor *extra; /* of a weight: another that its values depend on, or NULL */
    const char *scheme;              /* of a weight: the name that its users know, or NULL */
    const ferry_block_type *block_type; /* of a weight that is ggml's blocks */
    bool has_more_extras;
    /* decoded.c sets these for a weight: */
    const char *obstacle; /* why it cannot be cast, or NULL */
    ferry_entry *decoded; /* its true values, in one allocation; or NULL */
};

/* The roles in one list of tensors. Zero is a list that has no scales. */
typedef struct ferry_scales {
    ferry_quant_tensor *tensors;
    size_t count;
    ferry_file *decoded_file; /* which the `decoded` entries are views of; or NULL */
    json_t *indexes;          /* each tensor's index, by name */
    bool has_weights;
} ferry_scales;

/*
 * The entries need not be checked, and must outlast `scales`. `block_types` is NULL, or has each
 * entry's type or NULL. The caller frees `scales`, also after a failure.
 */
ferry_status ferry_scales_find(ferry_scales *scales, const ferry_entry *entries,
                               const ferry_block_type *const *block_types, size_t count,
                               ferry_error *err);

void ferry_scales_free(ferry_scales *scales);

/* NULL for a name that is NULL or unknown, and for an ordinary tensor. */
const ferry_quant_tensor *ferry_scales_get(const ferry_scales *scales, const char *name);

#endif
