#include "bench/scalar_quantizer.h"

#include <math.h>
#include <stdint.h>

typedef struct column {
    float lower;
    float upper;
    uint32_t words[];
} column;

/* Signs are as good as random, so nothing branches on one. */
static void range_of_sides(const float *values, const float *residual, size_t rows, column *c)
{
    float below = 0;
    float above = 0;
    size_t low_count = 0;
    for (size_t i = 0; i < rows; i++) {
        const float value = values[i] + residual[i];
        below += 0.5F * (value - fabsf(value));
        above += 0.5F * (value + fabsf(value));
        low_count += value < 0;
    }
    below /= (float)(low_count > 0 ? low_count : 1);
    above /= (float)(low_count < rows ? rows - low_count : 1);
    const float centre = 0.5F * (below + above);
    c->lower = centre - 2 * (above - centre);
    c->upper = centre + 2 * (above - centre);
}

static void range_of_squares(const float *values, const float *residual, size_t rows, column *c)
{
    float squares = 0;
    for (size_t i = 0; i < rows; i++)
        squares += (values[i] + residual[i]) * (values[i] + residual[i]);
    c->upper = 4 * sqrtf(squares / (float)rows);
    c->lower = 0 - c->upper;
}

static void encode(const float *values, float *residual, size_t rows, size_t words, unsigned bits,
                   column *c)
{
    const uint32_t top = (1U << bits) - 1;
    const float lower = c->lower;
    const float upper = c->upper;
    const float steps = bits == 1 ? 2 : (float)top;
    const float scale = upper - lower < 1e-36F ? 0 : steps / (upper - lower);
    const float step = upper - lower < 1e-36F ? 0 : (upper - lower) / steps;
    for (size_t k = 0; k < words; k++) {
        uint32_t word = 0;
        for (size_t i = k, shift = 0; i < rows; i += words, shift += bits) {
            const float value = values[i] + residual[i];
            const uint32_t code = bits == 1        ? value >= 0
                                  : value <= lower ? 0
                                  : value >= upper ? top
                                                   : (uint32_t)((value - lower) * scale);
            residual[i] = value - (((float)code + 0.5F) * step + lower);
            word |= code << shift;
        }
        c->words[k] = word;
    }
}

void bench_scalar_quantize(const float *values, float *residual, void *packed, size_t rows,
                           size_t columns, unsigned bits)
{
    const size_t words = (rows * bits + 31) / 32;
    for (size_t j = 0; j < columns; j++, values += rows, residual += rows) {
        column *c = (column *)((uint32_t *)packed + j * (2 + words));
        (bits == 1 ? range_of_sides : range_of_squares)(values, residual, rows, c);
        encode(values, residual, rows, words, bits, c);
    }
}
