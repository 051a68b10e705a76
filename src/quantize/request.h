/* A sheaf: the matrices of one call to the quantizer, checked and located. */
#ifndef FERRY_QUANTIZE_REQUEST_H
#define FERRY_QUANTIZE_REQUEST_H

#include <tensorferry/quantize.h>

#include "backend/device.h"

/* How a GPU reaches a packed matrix. The host reaches all directly. */
typedef enum ferry_reach {
    FERRY_REACH_DIRECT,
    FERRY_REACH_BY_DMA,    /* pinned, or on the GPU but unaligned */
    FERRY_REACH_BY_STAGING /* pageable */
} ferry_reach;

typedef struct ferry_leaf {
    ferry_columns columns;
    ferry_reach reach;
} ferry_leaf;

typedef struct ferry_sheaf {
    ferry_quantize_options options;
    bool is_decoding;
    ferry_device *gpu;     /* NULL for the host */
    uint64_t pinning_gpus; /* of any of the memory */
    ferry_leaf *leaves;    /* for the matrices that are not empty; for ferry_free() */
    size_t count;
} ferry_sheaf;

ferry_status ferry_sheaf_read(ferry_sheaf *sheaf, const ferry_matrix *matrices, size_t count,
                              const ferry_quantize_options *options, bool is_decoding,
                              ferry_error *err);

static inline uint64_t ferry_packed_bytes(const ferry_columns *columns)
{
    return (uint64_t)(ferry_column_count(columns) * ferry_column_bytes(columns));
}

#endif
