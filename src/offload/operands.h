/*
 * The tensors that an offload reads, or a restore writes. The planner checks and locates them.
 *
 * The packing loops and kernels work on dense, aligned memory of the stash's dtype. Any other
 * tensor passes through a window: such memory on the tensor's own device, which an ordinary copy
 * fills or empties. That is how files, strides and casts are handled.
 */
#ifndef FERRY_OFFLOAD_OPERANDS_H
#define FERRY_OFFLOAD_OPERANDS_H

#include "engine/submit.h"
#include "offload/stash.h"
#include "plan/planner.h"

typedef struct ferry_operand {
    ferry_device *gpu; /* NULL for host memory or a file */
    uint64_t address;  /* 0 if the tensor is empty, or passes through a window */
    /* Set only if the tensor passes through a window. It owns its shape and retains its file. */
    ferry_view view;
} ferry_operand;

typedef struct ferry_operands {
    ferry_stash *stash; /* retained */
    size_t first;       /* the first operand's index in the stash */
    size_t count;
    bool are_written;
    bool may_cast; /* an operand may have another dtype than its tensor in the stash */
    ferry_operand *items;
    uint64_t gpus;         /* a bit for each GPU that holds an operand */
    uint64_t pinning_gpus; /* a bit for each GPU that pinned an operand's host memory */
    bool are_any_on_host;
} ferry_operands;

/*
 * Starts with no items and room for `count`, and begins the planner. Free the operands even if this
 * fails. The planner's plan needs freeing only if the operands are written.
 */
ferry_status ferry_operands_init(ferry_operands *operands, ferry_stash *stash, size_t first,
                                 size_t count, bool are_written, ferry_planner *planner,
                                 ferry_error *err);

/* Adds the next operand, after checking it against its tensor in the stash. */
ferry_status ferry_operands_add(ferry_operands *operands, ferry_planner *planner,
                                const ferry_view *view, ferry_error *err);

void ferry_operands_free(ferry_operands *operands);

/* The GPUs whose default streams the call follows, as a copy would. */
static inline uint64_t ferry_operands_gpus(const ferry_operands *operands)
{
    return operands->gpus != 0 ? operands->gpus : operands->pinning_gpus;
}

/* The operand that a segment of the stash belongs to, if that is on `gpu`. Otherwise NULL. */
static inline const ferry_operand *ferry_operand_of(const ferry_operands *o,
                                                    const ferry_device *gpu, size_t segment)
{
    const size_t index = o->stash->owners[segment] - o->first; /* huge for an earlier tensor */
    return index < o->count && o->items[index].gpu == gpu ? &o->items[index] : NULL;
}

/* A walk over the segments of the operands on one device, a batch at a time. */
typedef struct ferry_segment_walk ferry_segment_walk;
struct ferry_segment_walk {
    const ferry_operands *operands;
    ferry_device *gpu; /* NULL for the host */
    /*
     * A restore to a GPU gives the stream that `code` queues on, and its window is emptied there
     * with no waiting. An offload gives FERRY_STREAM_NONE, and its window is full before `code` is
     * called.
     */
    ferry_stream stream;
    uint64_t most_bytes; /* in a batch that needs no window */
    /* Packs or unpacks the batch, which is not empty. */
    ferry_status (*code)(ferry_segment_walk *walk, ferry_error *err);
    void *context;

    /* The batch: copies of the stash's segments, whose `values` are real addresses. */
    ferry_segment *segments;
    size_t *indexes; /* of each in the stash */
    size_t count;
};

/* Defined in walk.c. */
ferry_status ferry_walk_segments(ferry_segment_walk *walk, ferry_error *err);

/* A batch of this size takes long enough to hide its cost, and can still be cancelled promptly. */
#define FERRY_BATCH_BYTES (1024 * FERRY_MIB)

#endif
