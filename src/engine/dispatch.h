/*
 * The staged executor's sharing of slots: which chunk is launched next.
 *
 * A slot pool has one chunk op for each of its slots, and lines of links that wait for one. Each
 * direction on each NUMA node has a pool, and chunks that need no staging have another. Remote
 * files have pools of both sorts to themselves. Pools never borrow from each other, so none can
 * starve another. Everything here needs the scheduler's lock.
 */
#ifndef FERRY_ENGINE_DISPATCH_H
#define FERRY_ENGINE_DISPATCH_H

#include "engine/job.h"
#include "memory/staging.h"

/* Leaves only the pools that have no staging, and forgets the tuner's timings. */
void ferry_dispatch_init(void);

/* Adds the staging's slots to a pool. Only a remote pool takes more than one staging. */
void ferry_dispatch_attach_staging(size_t node, ferry_slot_kind kind, const ferry_staging *staging);

/* Puts the links of a job whose waits are over in line for slots. */
void ferry_dispatch_start(ferry_job *job);

/* Launches chunks while there are slots for them. Returns whether anything advanced. */
bool ferry_dispatch_launch(void);

#endif
