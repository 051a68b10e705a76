/*
 * The scheduler takes jobs through their gates, launches their chunks in turn as flights, and moves
 * each flight from stage to stage.
 *
 * It has no thread. It advances in short turns that never block, under one lock, on whichever
 * thread has just finished a stage or has nothing to do. So one thread at a time calls the driver,
 * and no CPU is set aside for that.
 */
#ifndef FERRY_TRANSFER_SCHEDULER_H
#define FERRY_TRANSFER_SCHEDULER_H

#include "memory/staging.h"
#include "transfer/job.h"
#include "transfer/streams.h"

/* Flights come in fleets that do not borrow from each other, so no direction starves another. */
typedef enum ferry_fleet_id {
    FERRY_FLEET_UP,
    FERRY_FLEET_DOWN,
    FERRY_FLEET_UNSTAGED,
    FERRY_FLEET_COUNT,
} ferry_fleet_id;

/* The fleet that carries a leg's chunks, given whether they come from a cold file. */
ferry_fleet_id ferry_fleet_for(const ferry_leg *leg, bool is_cold);

/* Forgets everything. For the start, and for a forked child. */
void ferry_scheduler_init(void);

/* Gives a staged fleet one flight for each slot. It must have none. */
void ferry_scheduler_equip(ferry_fleet_id id, const ferry_staging *staging);

/* Takes the staged fleets' flights away, and forgets their timings. No job may be unfinished. */
void ferry_scheduler_unequip(void);

/*
 * Adds a job, with a reference of its own. The caller must then wait for the job, or
 * call ferry_team_rouse().
 */
void ferry_scheduler_submit(ferry_job *job);

/* Takes a turn unless another thread is doing so. Returns whether anything advanced. */
bool ferry_scheduler_turn(void);

/* The jobs that have been submitted and are not done. */
size_t ferry_scheduler_job_count(void);

/* Makes the streams wait for what is left of a job that has reached FERRY_QUEUED. */
ferry_status ferry_scheduler_order(ferry_job *job, const ferry_streams *streams, ferry_error *err);

#endif
