/*
 * Transposing in vectors. The file that includes this first defines `vector`, load_lanes(),
 * interleave() and store() for its instruction set. Each 16-byte lane transposes a square of its
 * own, by log2(side) perfect shuffles.
 */
#ifndef FERRY_KERNELS_TRANSPOSE_LOOP_H
#define FERRY_KERNELS_TRANSPOSE_LOOP_H

#include "kernels/element.h"
#include "kernels/loops.h"

enum {
    LANE_BYTES = 16
};

FERRY_INLINE void transpose_block(char *dst, int64_t dst_pitch, const char *src, int64_t src_pitch,
                                  int64_t element_bytes)
{
    const int64_t side = LANE_BYTES / element_bytes;
    vector rows[LANE_BYTES];
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++)
        rows[i] = load_lanes(src + i * src_pitch, side * src_pitch);
#pragma GCC unroll 4
    for (int64_t round = 1; round < side; round *= 2) {
        vector mixed[LANE_BYTES];
#pragma GCC unroll 16
        for (int64_t i = 0; i < side; i++)
            mixed[i] = interleave(rows[i / 2], rows[(i + side) / 2], element_bytes, i % 2);
#pragma GCC unroll 16
        for (int64_t i = 0; i < side; i++)
            rows[i] = mixed[i];
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++)
        store(dst + i * dst_pitch, rows[i]);
}

FERRY_INLINE void transpose_blocks(ferry_transposition t, int64_t element_bytes)
{
    const int64_t width = (int64_t)sizeof(vector) / element_bytes;
    for (int64_t column = 0; column < t.columns; column += width) {
        for (int64_t row = 0; row < t.rows; row += LANE_BYTES / element_bytes)
            transpose_block(t.dst + row * t.dst_pitch + column * element_bytes, t.dst_pitch,
                            t.src + column * t.src_pitch + row * element_bytes, t.src_pitch,
                            element_bytes);
    }
}

static void transpose(const ferry_transposition *t, int64_t element_bytes)
{
    if (element_bytes == 1)
        transpose_blocks(*t, 1);
    else if (element_bytes == 2)
        transpose_blocks(*t, 2);
    else if (element_bytes == 4)
        transpose_blocks(*t, 4);
    else
        transpose_blocks(*t, 8);
}

#endif
