/*
 * A reducer's state. This folder is a library of its own. It uses only the core's public calls,
 * inline helpers, and a private copy of a few files of base/. Within it `err` is never NULL.
 */
#ifndef FERRY_COLLECTIVE_REDUCER_H
#define FERRY_COLLECTIVE_REDUCER_H

#include <pthread.h>

#include <tensorferry/copy.h>
#include <tensorferry/reduce.h>
#include <tensorferry/tensor.h>

#include "base/eventcount.h"
#include "collective/transport.h"
#include "kernels/quantizer/columns.h"

/* The columns of one tensor that one rank sums. */
typedef struct ferry_stripe {
    int64_t first; /* the index of its first value */
    int64_t count;
    int64_t offset; /* in its rank's region */
    int64_t bytes;
    ferry_view residual;
} ferry_stripe;

/* What is kept about each tensor that is reduced. */
typedef struct ferry_member {
    ferry_view like; /* its dtype and shape, with no memory */
    int64_t shape[FERRY_MAX_RANK];
    int64_t count;
    int64_t rows;
    int64_t column_bytes;
    char names[2][40]; /* of its residual, and of the residual of this rank's sum */
    void *values;      /* its memory in the current step */

    /* A plain tensor is sent in its own dtype, as columns of one value: */
    bool is_plain;
    char *staged; /* pinned: the values plus the residual, as one column of whole words */
    int64_t staged_bytes;
    ferry_view flat_residual;
} ferry_member;

/* A tensor's memory in one step. */
typedef struct ferry_span {
    uint64_t begin;
    uint64_t end;
    size_t member;
} ferry_span;

struct ferry_reducer {
    ferry_transport transport;
    ferry_device *device;
    ferry_reducer_options options;
    ferry_reducer_stats stats;

    size_t count;
    ferry_member *members;
    ferry_stripe *stripes;  /* by rank, and then by tensor */
    ferry_matrix *matrices; /* one for each stripe; empty for a plain tensor's */
    ferry_matrix *sums;     /* one for each of this rank's stripes */
    ferry_entry *residuals; /* two for each tensor */
    ferry_span *spans;
    ferry_matrix *plain_matrices; /* room for one for each tensor */
    ferry_pair *plain_pairs;      /* room for one for each stripe */

    /* Arrays by rank. A rank's region has all of its stripes, packed. */
    ferry_message *regions;
    ferry_message *arrivals;   /* what each rank sends for this rank's region */
    ferry_message *broadcasts; /* each entry is this rank's region */
    void *packed;              /* pinned: the regions, the arrivals and the staged tensors */
    ferry_tensor *memory;      /* on the device: the residuals, and then the sums */
    int64_t residual_bytes;

    /* A step in the background: */
    bool is_busy;
    pthread_t thread;
    ferry_ticket *mark; /* of the caller's stream */
    atomic_bool has_ended;
    ferry_eventcount wakeup;
    ferry_error outcome;
};

/* Collective. Takes ownership of the transport, and closes it on failure. `err` may be NULL. */
ferry_status ferry_reducer_open(const ferry_transport *transport, ferry_device *device,
                                const ferry_view *tensors, size_t count,
                                const ferry_reducer_options *options, ferry_reducer **reducer,
                                ferry_error *err);

/* The height of a tensor's columns if no block size is given. */
int64_t ferry_default_rows(const ferry_member *m, bool follows_last_axis);

/* Gives the `first` and `count` of the stripe that `rank` would sum if the columns had `rows`. */
ferry_stripe ferry_stripe_of(const ferry_member *m, int64_t rows, int rank, int ranks);

/* Deals the columns out to the ranks, and allocates all that the steps need. */
ferry_status ferry_reducer_lay_out(ferry_reducer *r, ferry_error *err);

/*
 * The three stages of a step for plain tensors: copy them into the regions, add up the arrivals,
 * and copy the sums back.
 */
ferry_status ferry_plain_fetch(ferry_reducer *r, ferry_error *err);
void ferry_plain_sum(ferry_reducer *r);
ferry_status ferry_plain_store(ferry_reducer *r, ferry_error *err);

static inline ferry_stripe *ferry_stripe_at(const ferry_reducer *r, int rank, size_t index)
{
    return &r->stripes[(size_t)rank * r->count + index];
}

/* The dtype of a tensor's residuals and sums. */
static inline ferry_dtype ferry_real_dtype(const ferry_member *m)
{
    return m->like.dtype == FERRY_F64 ? FERRY_F64 : FERRY_F32;
}

static inline ferry_view ferry_flat_view(void *data, int64_t offset, ferry_dtype dtype,
                                         const int64_t *count)
{
    return (ferry_view){
        .data = data, .offset = (uint64_t)offset, .shape = count, .rank = 1, .dtype = dtype};
}

/* Options for a quantizer call that waits for no stream. */
static inline ferry_quantize_options ferry_coding(int bits, ferry_range_rule range, unsigned flags)
{
    return (ferry_quantize_options){.struct_size = sizeof(ferry_quantize_options),
                                    .bits = bits,
                                    .range = range,
                                    .stream = FERRY_STREAM_NONE,
                                    .flags = flags};
}

static inline ferry_status ferry_reducer_check_idle(const ferry_reducer *r, ferry_error *err)
{
    return r->is_busy
               ? ferry_fail(
                     err, FERRY_E_BUSY,
                     "an all-reduce has yet to be waited for: call ferry_allreduce_wait() first")
               : FERRY_OK;
}

/* Returns `status`. If that is a failure, names tensor `index` in the message. */
static inline ferry_status ferry_blame_index(ferry_status status, size_t index, ferry_error *err)
{
    if (status != FERRY_OK)
        ferry_error_blame_tensor(err, NULL, index);
    return status;
}

/* For a public call: if `status` is a failure, copies `failure` to `err`, which may be NULL. */
static inline ferry_status ferry_report(ferry_status status, const ferry_error *failure,
                                        ferry_error *err)
{
    if (status != FERRY_OK && err != NULL)
        *err = *failure;
    return status;
}

#endif
