/* A matrix for the quantizer with all its memory, and a naive model of the format to judge it by.
 */
#ifndef TESTS_GRADIENT_H
#define TESTS_GRADIENT_H

#include "support/buffer.h"

typedef struct gradient_kind {
    ferry_dtype dtype;
    int bits;
    ferry_range_rule range;
    int64_t rows;
    int64_t count; /* of values; unless the rows divide it, the matrix is flat */
    ferry_place packed_in;
    enum {
        RESIDUAL_IN_PLACE,
        RESIDUAL_APART,
        RESIDUAL_ALONE, /* with no `new_residual`, so also in place */
        RESIDUAL_NONE,
    } residual;
    bool is_skewed; /* nothing is aligned more than it must be */
} gradient_kind;

/* Numbers in a buffer, between bytes that must not change. */
typedef struct numbers {
    buffer b;
    ferry_view view;
} numbers;

typedef struct gradient {
    gradient_kind kind;
    int64_t shape[2];
    int64_t packed_shape[2];
    numbers values, packed, residual, new_residual;
    ferry_matrix matrix;
    ferry_quantize_options options;
} gradient;

/* With random values and a small random residual. */
gradient *gradient_create(gradient_kind kind);

/* All its memory must equal the models. */
void gradient_destroy(gradient *g);

/* These two are on the model. */
double number_at(const numbers *n, int64_t index);
void set_number(numbers *n, int64_t index, double value);

/* From the model to the memory, and back. */
void publish(numbers *n);
void adopt(numbers *n);

/* Roughly normal. */
double random_number(void);

/* Fills and publishes the values. */
void gradient_fill(gradient *g, double mean, double spread);

/* An end of a column's range, in the model. */
double gradient_range(const gradient *g, int64_t column, bool is_upper);

uint64_t gradient_code(const gradient *g, int64_t index);

/* Adopts the ranges, which must be close to the exact ones, and models all else from them. */
void gradient_model_quantizing(gradient *g);

void gradient_model_unquantizing(gradient *g, bool adds, double scale);

/* Both make the call, and check all that it wrote. */
void gradient_quantize(gradient *g);
void gradient_unquantize(gradient *g, bool adds, double scale);

#endif
