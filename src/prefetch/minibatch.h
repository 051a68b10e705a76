/*
 * A prefetcher's minibatch: its tensors, the memory that they go through, and the job that moves
 * them. All these are kept from one use to the next. One thread at a time may use a minibatch.
 */
#ifndef FERRY_PREFETCH_MINIBATCH_H
#define FERRY_PREFETCH_MINIBATCH_H

#include <tensorferry/prefetch.h>

#include "copy/lane.h"
#include "memory/arena.h"

typedef struct ferry_minibatch_tensor {
    const char *name;
    ferry_view src;  /* retains its file */
    ferry_view view; /* what the consumer gets */
    const ferry_scaling *scaling;
    uint64_t offset; /* in the block, if it needs room there */
    bool needs_room;
} ferry_minibatch_tensor;

struct ferry_minibatch {
    ferry_device *device;
    uint64_t most_bytes; /* 0 for no limit */
    const atomic_bool *is_stopped;

    ferry_minibatch_tensor *tensors;
    size_t count;
    size_t capacity;
    ferry_arena descriptions; /* names, shapes, strides and forms */
    ferry_arena host_memory;  /* what ferry_minibatch_alloc() gives */
    uint64_t bytes;           /* of the results */
    uint64_t padded_bytes;    /* what counts against `most_bytes` */
    uint64_t room_needed;     /* in `block` */
    bool reads_callers_memory;

    ferry_block *block;
    ferry_plan plan;   /* the last upload's, whose arrays the next one reuses */
    ferry_job *upload; /* between uploads, only storage for the next */
    bool is_uploading;
    ferry_event last_use;          /* the end of the consumer's latest use of the block, or NULL */
    ferry_event use_before_upload; /* what `last_use` was when the upload began to wait for it */
};

/* The minibatch must be zeroed beforehand, and must be freed even if this fails. */
ferry_status ferry_minibatch_init(ferry_minibatch *minibatch, ferry_device *device,
                                  uint64_t most_bytes, const atomic_bool *is_stopped,
                                  ferry_error *err);

/* Waits for the last upload. Unless that failed, empties the minibatch for the producer. */
ferry_status ferry_minibatch_clear(ferry_minibatch *minibatch, ferry_lane *lane, ferry_error *err);

/* Makes room for the tensors on the device, and queues their upload to follow the last use. */
ferry_status ferry_minibatch_upload(ferry_minibatch *minibatch, ferry_lane *lane, ferry_error *err);

uint64_t ferry_minibatch_device_bytes(const ferry_minibatch *minibatch);

/* Waits for the consumer's uses. The upload must be done, or belong to another process. */
void ferry_minibatch_free(ferry_minibatch *minibatch);

#endif
