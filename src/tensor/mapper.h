/* The walk over a layout's digits, which mapper.c takes for elements and padding.c for the rest.
 */
#ifndef FERRY_TENSOR_MAPPER_H
#define FERRY_TENSOR_MAPPER_H

#include "tensor/box.h"
#include "tensor/layout.h"

enum {
    /* After the roles: for each view, how far its diagonal shifts the index across. */
    SHIFT = FERRY_ROLES,
    TRACKS = SHIFT + 2,
    MOST_DIGITS = FERRY_MAX_LEVELS + FERRY_LAYOUT_AXES,
};

typedef struct digit {
    int64_t step;
    int64_t stride;
    int64_t size; /* in a layout */
    bool is_last;
    bool is_rigid; /* a box must keep to one value of it */
} digit;

/* The digits of one offset, axis after axis. */
typedef struct track {
    digit digits[MOST_DIGITS];
    int count;
    int firsts[FERRY_LAYOUT_AXES + 1];
} track;

/* For each track: the first digit that is not settled, the index that it divides, and the sum. */
typedef struct position {
    const digit *digits[TRACKS];
    int64_t indexes[TRACKS];
    int64_t offsets[TRACKS];
} position;

typedef struct mapper mapper;
typedef ferry_status sequel(mapper *m, int axis, const position *at);

struct mapper {
    const ferry_mapping *mapping;
    const ferry_geometry *geometries[2]; /* NULL for a view with no layout */
    uint32_t merged_axes;
    int axis_count;
    track tracks[TRACKS];
    ferry_box box; /* whose axes are a stack, outermost first */
    size_t box_count;
    ferry_error *err;
};

/* Makes the one box of two views that have no layouts and no blocks of scales. */
ferry_status ferry_map_strides(const ferry_mapping *mapping, ferry_error *err);

/* Sets up `m`, which keeps its geometries in `geometries`, and makes the boxes of the elements. */
ferry_status ferry_mapper_map_elements(mapper *m, const ferry_mapping *mapping,
                                       ferry_geometry geometries[2], ferry_error *err);

int64_t ferry_mapper_size(const mapper *m, int axis);

/* NULL if that view has none. */
const ferry_diagonal *ferry_mapper_diagonal(const mapper *m, int role);

void ferry_mapper_lay_tracks(mapper *m);

/* Adds an axis to the box. The caller restores the rank. */
ferry_status ferry_mapper_push(mapper *m, ferry_axis axis);

/* Hands the box over as it stands, at an offset for each role. */
ferry_status ferry_mapper_emit(mapper *m, const int64_t *offsets);

/* The position at the first index of an axis. */
position ferry_mapper_enter(const mapper *m, int axis, const position *at);

/* Cuts `count` indexes into even ranges, and for each, goes on to the next axis with `then`. */
ferry_status ferry_mapper_split(mapper *m, int axis, position at, int64_t count, sequel *then);

/* After the elements, for a destination that has a layout. */
ferry_status ferry_mapper_fill_padding(mapper *m);

#endif
