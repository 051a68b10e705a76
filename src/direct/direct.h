/*
 * The direct executor: work that the calling thread queues whole on one stream, or does itself.
 * It needs no staging and no other thread, and it keeps stream order: the caller's next kernel
 * follows the work without the host waiting. A job is made only if a ticket is asked for.
 *
 * copy.h and codec_pipeline.h have the two kinds of such work.
 */
#ifndef FERRY_DIRECT_DIRECT_H
#define FERRY_DIRECT_DIRECT_H

#include "engine/submit.h"

typedef struct ferry_direct_call ferry_direct_call;
struct ferry_direct_call {
    ferry_device *gpu; /* NULL if the calling thread does the work itself */
    /*
     * Queues the work so that all of it ends on `stream`, even if it fails part of the way. It may
     * change any of the fields below.
     */
    ferry_status (*queue)(ferry_direct_call *call, ferry_error *err);
    bool uses_engine_streams;
    ferry_stream stream; /* FERRY_STREAM_NONE until one is chosen */
    uint64_t bytes;      /* for the statistics */
    uint64_t routes;     /* likewise; a bit for each ferry_route */
    /* A job that the call's end also waits for, or NULL. The call releases it. */
    ferry_job *previous;
    /* Is called once the work is over, whatever happens. It may be NULL. */
    void (*release)(void *context);
    void *context;
};

/* With `ticket` NULL, or after any failure, it returns only when all that was queued has ended. */
ferry_status ferry_direct_run(ferry_direct_call *call, ferry_ticket **ticket, ferry_error *err);

#endif
