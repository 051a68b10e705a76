/* The progress of a save, over all its waits and transfers. It is also how a save is cancelled. */
#ifndef FERRY_CHECKPOINT_SAVE_PROGRESS_H
#define FERRY_CHECKPOINT_SAVE_PROGRESS_H

#include <stdatomic.h>

#include "copy/copy.h"

typedef struct ferry_progress {
    ferry_copy_options copy; /* the caller's */
    uint64_t done;           /* by the transfers that have ended */
    uint64_t under_way; /* what the current transfer will add to `done`, or 0 if it counts alike */
    uint64_t total;
    bool is_cancelled;
    const atomic_bool *is_superseded; /* set if a later save to the same path has finished first */
} ferry_progress;

/*
 * A ferry_progress_fn for the transfer under way. It stops short of the total, since only the save
 * knows when all is done.
 */
static inline bool ferry_progress_report(void *context, uint64_t done, uint64_t total)
{
    ferry_progress *p = context;
    if (p->under_way > total && total > 0) /* a transfer that decodes counts the packed bytes */
        done = (uint64_t)((double)done / (double)total * (double)p->under_way);
    done = p->done + done < p->total ? p->done + done : p->total - (p->total > 0);
    p->is_cancelled =
        p->is_cancelled ||
        (p->copy.progress != NULL && !p->copy.progress(p->copy.progress_context, done, p->total));
    return !p->is_cancelled && !*p->is_superseded;
}

static inline ferry_copy_options ferry_progress_options(ferry_progress *p)
{
    return (ferry_copy_options){.struct_size = sizeof(ferry_copy_options),
                                .stream = p->copy.stream,
                                .progress = p->copy.progress != NULL ? ferry_progress_report : NULL,
                                .progress_context = p};
}

static inline ferry_status ferry_progress_check(ferry_progress *p, ferry_error *err)
{
    return ferry_progress_report(p, 0, 0)
               ? FERRY_OK
               : ferry_fail(err, FERRY_E_CANCELLED, "the save was cancelled");
}

/* A superseded save has succeeded: the path is as if it had been written and then replaced. */
static inline ferry_status ferry_unless_superseded(const ferry_progress *p, ferry_status status)
{
    return *p->is_superseded && !p->is_cancelled ? FERRY_OK : status;
}

#endif
