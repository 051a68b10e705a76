/* Where the codes and scales of one quantized tensor lie, and reading the scales of some blocks. */
#ifndef FERRY_PLAN_ENCODED_H
#define FERRY_PLAN_ENCODED_H

#include "io/file.h"
#include "tensor/decoding.h"

/* The start of a dense array: an offset in a file, or with no file an address in host memory. */
typedef struct ferry_stored {
    ferry_file *file;
    uint64_t at;
} ferry_stored;

/* Along one axis of a tensor's blocks, each `span` consecutive indexes share a scale. */
typedef struct ferry_scale_axis {
    int64_t size;
    int64_t span;
} ferry_scale_axis;

/* What a scheme does with one more scale, which is for the whole tensor. */
typedef enum ferry_global_use {
    FERRY_NO_GLOBAL_SCALE,
    FERRY_GLOBAL_MULTIPLIES,
    FERRY_GLOBAL_DIVIDES,
} ferry_global_use;

typedef struct ferry_encoded {
    ferry_scheme scheme; /* without the global scale, which ferry_encoded_scheme() adds */
    int64_t block_count;
    ferry_stored codes;
    ferry_stored scales;
    ferry_stored global;
    ferry_dtype global_dtype;
    ferry_global_use global_use;
    /* The global scale as a float's bits. It is read with the first scales that are needed. */
    _Atomic uint32_t global_bits;
    atomic_bool has_read_global;
    uint64_t offset;         /* of its values in its decoded file */
    int rank;                /* 0 if its blocks hold their own scales */
    ferry_scale_axis axes[]; /* innermost first */
} ferry_encoded;

ferry_status ferry_stored_read(ferry_stored stored, uint64_t offset, void *memory, size_t bytes,
                               ferry_error *err);

/*
 * Gives each block of a decoding of the tensor its scale as stored, in the order of the
 * axes. It may block, and does nothing if the blocks hold their own scales.
 */
ferry_status ferry_encoded_read_scales(ferry_encoded *tensor, const ferry_box *blocks, char *scales,
                                       ferry_error *err);

/* The whole scheme. Some of the tensor's scales must have been read. */
ferry_scheme ferry_encoded_scheme(const ferry_encoded *tensor);

/* Whether any of the codes or scales of these blocks would be slow to read. It may block. */
bool ferry_encoded_is_cold(const ferry_encoded *tensor, int64_t first_block, int64_t last_block);

#endif
