/* The bytes that a strided view touches, and whether two such sets share one. */
#ifndef FERRY_TENSOR_STRIDED_RANGE_H
#define FERRY_TENSOR_STRIDED_RANGE_H

#include "tensor/view.h"

/* The multiples of a positive stride, from 0 to `most` times. */
typedef struct ferry_term {
    int64_t stride;
    int64_t most;
} ferry_term;

/* `unit_bytes` at `begin` plus each sum of one value from every term. */
typedef struct ferry_lattice {
    uint64_t begin;
    uint64_t end;
    uint64_t unit_bytes;
    const ferry_term *terms; /* shortest stride first */
    int term_count;
} ferry_lattice;

typedef enum ferry_verdict {
    FERRY_APART,
    FERRY_MEETING,
    FERRY_UNDECIDED, /* the question is hard in general, so the search is bounded */
} ferry_verdict;

/* A layout counts as all its bytes. `terms` receives those of the result. */
ferry_lattice ferry_lattice_of(const ferry_view *view, const ferry_extent *extent,
                               ferry_term terms[FERRY_MAX_RANK]);

ferry_verdict ferry_lattices_meet(const ferry_lattice *a, const ferry_lattice *b);

/* Whether two elements share a byte, in a view that has passed ferry_view_extent(). */
ferry_verdict ferry_view_meets_itself(const ferry_view *view);

#endif
