/* The engine's life: its settings, and starting its threads, lanes and staging on first need. */
#ifndef FERRY_TRANSFER_ENGINE_H
#define FERRY_TRANSFER_ENGINE_H

#include "transfer/job.h"

/* What a transfer needs to be there. */
typedef struct ferry_needs {
    uint64_t gpus; /* their lanes; each is open */
    bool copiers;
    bool disk_team;
    bool staging[2];          /* by ferry_fleet_id */
    ferry_device *pin_for[2]; /* NULL if that staging need not be pinned */
} ferry_needs;

/* Everything that the plan's chunks may need. */
ferry_needs ferry_plan_needs(const ferry_plan *plan);

/* Provides for the needs, and keeps the settings from changing until ferry_engine_leave(). */
ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err);
void ferry_engine_leave(void);

/* These two are for use between entering and leaving. */
size_t ferry_engine_slot_bytes(void);
void ferry_engine_submit(ferry_job *job);

/* Whether the job was submitted before this process was forked, and so will never advance. */
bool ferry_engine_has_lost(const ferry_job *job);

#endif
