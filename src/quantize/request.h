/* A request: the matrices of one call to the quantizer, checked and located. */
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

typedef struct ferry_quantize_item {
    ferry_columns columns;
    ferry_reach reach;
} ferry_quantize_item;

typedef struct ferry_quantize_request {
    ferry_quantize_options options;
    bool is_decoding;
    ferry_device *gpu;          /* NULL for the host */
    uint64_t pinning_gpus;      /* of any of the memory */
    ferry_quantize_item *items; /* for the matrices that are not empty; for ferry_free() */
    size_t count;
} ferry_quantize_request;

ferry_status ferry_quantize_request_read(ferry_quantize_request *request,
                                         const ferry_matrix *matrices, size_t count,
                                         const ferry_quantize_options *options, bool is_decoding,
                                         ferry_error *err);

static inline uint64_t ferry_packed_bytes(const ferry_columns *columns)
{
    return (uint64_t)(ferry_column_count(columns) * ferry_column_bytes(columns));
}

#endif
