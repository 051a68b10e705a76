/* A request: the matrices of one call to the quantizer, checked and located. */
#ifndef FERRY_QUANTIZE_REQUEST_H
#define FERRY_QUANTIZE_REQUEST_H

#include <tensorferry/quantize.h>

#include "backend/device.h"

/* How a GPU's kernels get at a packed matrix. On the host it is always direct. */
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
    uint64_t pinning_gpus;      /* a bit for each GPU that pinned some of the memory */
    ferry_quantize_item *items; /* one for each matrix that is not empty */
    size_t count;
} ferry_quantize_request;

/* The caller passes `request->items` to ferry_free(), even if this fails. */
ferry_status ferry_quantize_request_read(ferry_quantize_request *request,
                                         const ferry_matrix *matrices, size_t count,
                                         const ferry_quantize_options *options, bool is_decoding,
                                         ferry_error *err);

/*
 * These two run a request that is not empty, and are defined in host.c and gpu.c. With `ticket`
 * NULL they return when the work is done. Either may take over `items`, and then sets it to NULL.
 */
ferry_status ferry_quantize_on_host(ferry_quantize_request *request, ferry_ticket **ticket,
                                    ferry_error *err);
ferry_status ferry_quantize_on_gpu(ferry_quantize_request *request, ferry_ticket **ticket,
                                   ferry_error *err);

static inline uint64_t ferry_packed_bytes(const ferry_columns *columns)
{
    return (uint64_t)(ferry_column_count(columns) * ferry_column_bytes(columns));
}

#endif
