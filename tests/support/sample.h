/* A tensor in a buffer, with a model that finds and converts its elements one at a time. */
#ifndef TESTS_SAMPLE_H
#define TESTS_SAMPLE_H

#include "support/arithmetic.h"
#include "support/buffer.h"

enum {
    MOST_AXES = 9
};

typedef struct dimensions {
    int rank;
    int64_t sizes[MOST_AXES];
} dimensions;

/* `view` points into it, so it lives on the heap. Guard bytes lie around its elements. */
typedef struct sample {
    buffer b;
    ferry_view view;
    dimensions shape;
    int64_t strides[MOST_AXES];
    ferry_layout layout;
} sample;

int64_t count_elements(const dimensions *shape);

/* Up to `most_rank` axes and about `most_elements`, often with sizes that suit vectors. */
dimensions random_shape(int most_rank, int64_t most_elements);

/* With `strides` NULL it is dense. */
sample *sample_create(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                      const int64_t *strides);

/* The axes in any order, some padded, reversed or unaligned, and for a source, some broadcast. */
sample *sample_with_random_strides(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                                   bool is_source);

sample *sample_with_layout(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                           const ferry_layout *layout);

/* `options` may be NULL, and needs no `struct_size`. */
ferry_layout named_layout(const char *name, ferry_dtype dtype, const dimensions *shape,
                          const ferry_layout_options *options);

/* Checks it one last time. */
void sample_destroy(sample *s);

/* Where the layout stores an element, by the rule in layout.h; and how many places it has. */
int64_t model_place(const ferry_layout *layout, const dimensions *shape, int64_t element,
                    int64_t *places);

/* The destination's model takes the conversion at once. `scaling` may be NULL. */
ferry_pair sample_pair(sample *dst, const sample *src, const ferry_scaling *scaling);

/* Converts, checks the result, and destroys both. */
void convert_and_destroy(sample *dst, sample *src, const ferry_scaling *scaling);

/* A tensor that the library allocated must hold what that conversion of `src` gives. */
void expect_converted(const ferry_view *view, const sample *src, const ferry_scaling *scaling);

#endif
