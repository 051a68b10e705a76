/* Copies by the direct executor: DMAs and kernels on one GPU, and small copies by the caller. */
#ifndef FERRY_DIRECT_COPY_H
#define FERRY_DIRECT_COPY_H

#include "engine/submit.h"

/* How a call waits for its copy. */
typedef enum ferry_wait_style {
    FERRY_BY_TICKET,
    FERRY_BLOCKING,
    FERRY_BLOCKING_WITH_PROGRESS, /* so anything that takes long must be done in chunks */
} ferry_wait_style;

/* Whether the direct executor takes a plan that is not empty. If not, it is staged. */
bool ferry_direct_accepts(const ferry_plan *plan, const ferry_streams *streams,
                          ferry_wait_style style);

/* Runs work that was accepted. With `ticket` NULL it returns when the data has arrived. */
ferry_status ferry_direct_copy(const ferry_work *work, const ferry_streams *streams,
                               ferry_ticket **ticket, ferry_error *err);

/*
 * Queues a DMA or a kernel for each run, as part of some other direct work. With `gpu` NULL the
 * calling thread copies. The plan is needed only during the call.
 */
ferry_status ferry_direct_queue_runs(const ferry_work *work, ferry_device *gpu, ferry_stream stream,
                                     ferry_error *err);

#endif
