/* Running what has been planned, for the public calls that make plans in other ways. */
#ifndef FERRY_COPY_COPY_H
#define FERRY_COPY_COPY_H

#include "base/clock.h"
#include "engine/submit.h"
#include "plan/planner.h"

#define FERRY_PROGRESS_INTERVAL_NS (50 * FERRY_MILLISECOND)

/*
 * Chooses the executor and runs the work. With `ticket` NULL, returns when the data has arrived. A
 * plan that is not shared may be taken over and left empty. The caller frees the plan either way.
 */
ferry_status ferry_work_run(const ferry_work *work, const ferry_copy_options *options,
                            ferry_ticket **ticket, ferry_error *err);

/* Waits for a staged job while reporting its progress, and then releases the ticket. */
ferry_status ferry_wait_with_progress(ferry_ticket *ticket, const ferry_copy_options *options,
                                      uint64_t total, ferry_error *err);

#endif
