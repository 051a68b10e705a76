/* The engine's life: its settings, and starting its threads, engine_streams and staging on first
 * need. */
#ifndef FERRY_ENGINE_ENGINE_H
#define FERRY_ENGINE_ENGINE_H

#include "engine/job.h"
#include "engine/user_streams.h"

/* What a transfer needs to be there. */
typedef struct ferry_needs {
    uint64_t gpus;       /* open, with their engine_streams */
    uint64_t buffers[2]; /* GPUs, by whether the data comes from them */
    bool copiers;
    bool disk_threads;
    bool staging[2];          /* by ferry_slot_pool_id */
    ferry_device *pin_for[2]; /* NULL if that staging need not be pinned */
} ferry_needs;

/* Provides for the needs, and keeps the settings from changing until ferry_engine_leave(). */
ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err);
void ferry_engine_leave(void);

/* Opens the GPU's buffers. False only if it has no room: the transfer reports other failures. */
bool ferry_engine_has_convert_buffers(ferry_device *gpu, bool from_gpu);

/* Between entering and leaving: submits a job as it is. */
void ferry_engine_submit(ferry_job *job);

/*
 * Cuts the job's plan, makes it wait for those of the streams that are busy, and submits it. The
 * caller must then wait for the job, or call ferry_threads_wake_one(). `streams` may be NULL.
 */
ferry_status ferry_engine_start(ferry_job *job, const ferry_streams *streams, ferry_error *err);

/* Cuts a reusable plan for the settings in force, unless it is cut so already. */
ferry_status ferry_engine_cut_shared(ferry_copy_plan *shared, ferry_error *err);

/* Each fork starts a new one in the child. */
unsigned ferry_engine_generation(void);

/* Refuses `what` if it dates from an earlier generation, and so will never advance. */
ferry_status ferry_engine_check_generation(unsigned made_in, const char *what, ferry_error *err);

/* The same for a job, unless it is done. */
ferry_status ferry_engine_check_job(const ferry_job *job, ferry_error *err);

#endif
