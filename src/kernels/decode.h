/* Decoding a box of blocks in host memory, on the calling thread. */
#ifndef FERRY_KERNELS_DECODE_H
#define FERRY_KERNELS_DECODE_H

#include "base/error.h"
#include "base/isa.h"
#include "tensor/decoding.h"

/* The blocks become floats a tile at a time, which an ordinary conversion then stores. */
typedef struct ferry_decoder {
    ferry_isa isa;
    float *tile;
    int64_t tile_elements; /* at least those of one block */
    /* Converts a box whose source is in the tile, and whose destination is the decoding's. */
    ferry_status (*store)(void *context, const ferry_box *values, ferry_error *err);
    void *context;
} ferry_decoder;

/* Fails only if `store` does. */
ferry_status ferry_host_decode(const ferry_decoder *decoder, const ferry_decoding *d,
                               ferry_error *err);

/* The same into memory, with ordinary stores and a small tile of its own. */
void ferry_host_decode_to_memory(ferry_isa isa, const ferry_decoding *d);

#endif
