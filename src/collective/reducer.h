/*
 * A reducer's state. This folder uses only the core's public calls, and a private copy of the few
 * helpers in base/ that it needs. Within it `err` is never NULL.
 */
#ifndef FERRY_COLLECTIVE_REDUCER_H
#define FERRY_COLLECTIVE_REDUCER_H

#include <pthread.h>

#include <tensorferry/reduce.h>
#include <tensorferry/tensor.h>

#include "base/bell.h"
#include "collective/transport.h"

/* The columns of one tensor that one rank sums. */
typedef struct ferry_stripe {
    int64_t first; /* value */
    int64_t count;
    int64_t packed_bytes;
    ferry_view residual;
} ferry_stripe;

/* What is kept about each tensor. */
typedef struct ferry_member {
    ferry_view like; /* with no memory */
    int64_t shape[FERRY_MAX_RANK];
    int64_t count;
    int64_t rows;
    int64_t packed_shape[2];
    char names[2][40];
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
    ferry_matrix *matrices; /* one for each stripe */
    ferry_matrix *sums;     /* one for each of this rank's */
    ferry_entry *residuals; /* two for each tensor */
    ferry_span *spans;

    /* By rank. A region has all of that rank's stripes, packed. */
    ferry_message *regions;
    ferry_message *arrivals;   /* that rank's share of this one's region */
    ferry_message *broadcasts; /* all this one's region */
    void *packed;              /* pinned: the regions, and then the arrivals */
    ferry_tensor *memory;      /* on the device: the residuals, and then the sums */
    int64_t residual_bytes;

    /* A step in the background: */
    bool is_busy;
    pthread_t thread;
    ferry_ticket *mark; /* of the caller's stream */
    atomic_bool has_ended;
    ferry_bell bell;
    ferry_error outcome;
};

/* Collective. It takes the transport over, and closes it on failure. `err` may be NULL. */
ferry_status ferry_reducer_open(const ferry_transport *transport, ferry_device *device,
                                const ferry_view *tensors, size_t count,
                                const ferry_reducer_options *options, ferry_reducer **reducer,
                                ferry_error *err);

/* Deals the columns out to the ranks, and allocates all that the steps need. */
ferry_status ferry_reducer_lay_out(ferry_reducer *r, ferry_error *err);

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
