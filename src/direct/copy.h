/* Transfers that need neither staging nor the team, and so are made by the calling thread. */
#ifndef FERRY_DIRECT_COPY_H
#define FERRY_DIRECT_COPY_H

#include "engine/job.h"
#include "engine/user_streams.h"

bool ferry_direct_applies(const ferry_plan *plan, const ferry_streams *streams, bool may_block);

/* Returns when the data has arrived. */
ferry_status ferry_direct_run(const ferry_work *work, const ferry_streams *streams,
                              ferry_error *err);

/* Queues the job's copies, and submits it with nothing left to do but wait for them. */
ferry_status ferry_direct_start(ferry_job *job, const ferry_streams *streams, ferry_error *err);

/* Whether it would be over too soon for anyone to follow or cancel it. */
bool ferry_direct_is_brief(const ferry_plan *plan, const ferry_streams *streams);

#endif
