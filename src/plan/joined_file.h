/*
 * A joined file holds, end to end, tensors that are stored in pieces in other files. It stores
 * nothing itself. So a view of it is a source for every call that takes a view.
 *
 * The planner knows the file, and reads a rectangular part of a tensor straight from its pieces.
 * For any other use it is an ordinary source, whose reads gather on the calling thread.
 */
#ifndef FERRY_PLAN_JOINED_FILE_H
#define FERRY_PLAN_JOINED_FILE_H

#include <tensorferry/view.h>

#include "io/file.h"

/* A rectangular part of a tensor, stored densely. It is not empty. */
typedef struct ferry_stored_piece {
    ferry_file *file;
    uint64_t offset;
    int64_t *start;
    int64_t *shape;
} ferry_stored_piece;

/*
 * One allocation, with all that it points to. The pieces are in row-major order of their starts,
 * and tile the tensor. Those that share an index of the first axis share all their indexes of it.
 */
typedef struct ferry_joined {
    uint64_t offset; /* in the joined file */
    uint64_t bytes;
    ferry_dtype dtype; /* of a byte or more */
    int rank;          /* at least 1 */
    int64_t *shape;
    size_t piece_count;
    ferry_stored_piece pieces[];
} ferry_joined;

/* Makes an empty one, which the caller closes. `name` is copied, for messages. */
ferry_status ferry_joined_file_create(const char *name, ferry_file **file, ferry_error *err);

/* Gives a tensor with room for its pieces and their axes, or NULL for lack of memory. */
ferry_joined *ferry_joined_create(int rank, size_t piece_count, ferry_error *err);

/*
 * Appends a tensor, and sets its offset. The file takes over that allocation, also on failure, and
 * retains the pieces' files. No other thread may use the file meanwhile.
 */
ferry_status ferry_joined_file_add(ferry_file *file, ferry_joined *tensor, ferry_error *err);

/* The `read` of every joined file's source. */
ferry_read_fn ferry_joined_file_read;

static inline bool ferry_file_is_joined(const ferry_file *file)
{
    return file != NULL && file->source->read == ferry_joined_file_read;
}

/* The rectangular part of a joined tensor that a view stands for. */
typedef struct ferry_joined_part {
    const ferry_joined *tensor;
    int64_t start[FERRY_MAX_RANK];
    int64_t stop[FERRY_MAX_RANK];
    int axes[FERRY_MAX_RANK]; /* the tensor's axis for each of the view's; -1 for one of size 1 */
} ferry_joined_part;

/* Whether a checked pair, whose source is in a joined file, is better copied piece by piece. */
bool ferry_joined_find_part(const ferry_view *dst, const ferry_view *src, ferry_joined_part *part);

typedef ferry_status ferry_pair_visitor(void *context, const ferry_view *dst, const ferry_view *src,
                                        ferry_error *err);

/* Visits a pair for each piece that has some of the part. Together they fill `dst`. */
ferry_status ferry_joined_split(const ferry_joined_part *part, const ferry_view *dst,
                                ferry_pair_visitor *visit, void *context, ferry_error *err);

#endif
