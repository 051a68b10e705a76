/*
 * Launching the chunks of jobs in turn as flights, and moving each flight from stage to stage.
 * Flights come in fleets that do not borrow from each other, so no direction starves another.
 *
 * All but the first two functions need the scheduler's lock.
 */
#ifndef FERRY_ENGINE_DISPATCH_H
#define FERRY_ENGINE_DISPATCH_H

#include "engine/job.h"
#include "memory/staging.h"

typedef enum ferry_fleet_id {
    FERRY_FLEET_UP,
    FERRY_FLEET_DOWN,
    FERRY_FLEET_UNSTAGED,
    FERRY_FLEET_COUNT,
} ferry_fleet_id;

/* The fleet that carries a leg's chunks, given whether they come from a cold file. */
ferry_fleet_id ferry_fleet_for(const ferry_leg *leg, bool is_cold);

/* Whether a flight has come back from a team, and waits to be collected. */
bool ferry_fleets_have_returns(void);

/* The thread that brings a flight back calls `take_turn`. */
void ferry_fleets_init(bool (*take_turn)(void));

void ferry_fleet_equip(ferry_fleet_id id, const ferry_staging *staging);
void ferry_fleets_unequip(void);

/* Puts the job at the back of the line for its next chunk, if it has one. */
void ferry_fleets_line_up(ferry_job *job);

/* Both return whether anything advanced. */
bool ferry_fleets_collect(void);
bool ferry_fleets_launch(void);

/* Makes the stream wait for what the job has in the queues of GPUs. */
ferry_status ferry_fleets_order(const ferry_job *job, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err);

#endif
