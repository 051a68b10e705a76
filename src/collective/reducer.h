/*
 * A reducer's state. This folder uses only the core's public calls, and a private copy of the few
 * helpers in base/ that it needs. Within it `err` is never NULL.
 */
#ifndef FERRY_COLLECTIVE_REDUCER_H
#define FERRY_COLLECTIVE_REDUCER_H

#include <pthread.h>

#include <tensorferry/copy.h>
#include <tensorferry/reduce.h>
#include <tensorferry/tensor.h>

#include "base/eventcount.h"
#include "collective/transport.h"

enum {
    FERRY_RANGE_WORDS = 2 /* before the codes of a packed column */
};

/* The columns of one tensor that one rank sums. */
typedef struct ferry_stripe {
    int64_t first; /* value */
    int64_t count;
    int64_t offset; /* in its rank's region */
    int64_t bytes;
    ferry_view residual;
} ferry_stripe;

/* What is kept about each tensor. */
typedef struct ferry_member {
    ferry_view like; /* with no memory */
    int64_t shape[FERRY_MAX_RANK];
    int64_t count;
    int64_t rows;
    int64_t column_bytes;
    char names[2][40];
    void *values; /* of this step */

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
    ferry_matrix *sums;     /* one for each of this rank's */
    ferry_entry *residuals; /* two for each tensor */
    ferry_span *spans;
    ferry_matrix *plain_matrices; /* room for one for each tensor */
    ferry_pair *plain_pairs;      /* room for one for each stripe */

    /* By rank. A region has all of that rank's stripes, packed. */
    ferry_message *regions;
    ferry_message *arrivals;   /* that rank's share of this one's region */
    ferry_message *broadcasts; /* all this one's region */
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

/* Collective. It takes the transport over, and closes it on failure. `err` may be NULL. */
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

/* A step's stages for the plain tensors: into the regions, over the arrivals, and back out. */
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

static inline int64_t ferry_bytes_each(ferry_dtype dtype)
{
    return ferry_dtype_bits(dtype) / 8;
}

static inline ferry_view ferry_flat_view(void *data, int64_t offset, ferry_dtype dtype,
                                         const int64_t *count)
{
    return (ferry_view){
        .data = data, .offset = (uint64_t)offset, .shape = count, .rank = 1, .dtype = dtype};
}

static inline ferry_status ferry_reducer_check_idle(const ferry_reducer *r, ferry_error *err)
{
    return r->is_busy ? ferry_fail(err, FERRY_E_BUSY, "an all-reduce has yet to be waited for")
                      : FERRY_OK;
}

/* For a public call: hands on `failure`, if `status` is one, to an `err` that may be NULL. */
static inline ferry_status ferry_report(ferry_status status, const ferry_error *failure,
                                        ferry_error *err)
{
    if (status != FERRY_OK && err != NULL)
        *err = *failure;
    return status;
}

#endif
