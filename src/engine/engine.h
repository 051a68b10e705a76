/*
 * The engine's settings and resources. Threads, streams and staging memory are made when a transfer
 * first needs them, and kept until ferry_configure().
 */
#ifndef FERRY_ENGINE_ENGINE_H
#define FERRY_ENGINE_ENGINE_H

#include "plan/shared.h"

typedef struct ferry_needs {
    uint64_t gpus; /* a bit for each GPU whose engine streams are needed */
    bool copiers;
    /* If not NULL, its plan is cut into chunks, and all that those need is provided. */
    const ferry_work *work;
} ferry_needs;

/* Provides for the needs, and keeps the settings from changing until ferry_engine_leave(). */
ferry_status ferry_engine_enter(const ferry_needs *needs, ferry_error *err);
void ferry_engine_leave(void);

/*
 * The index of the staging memory that serves a GPU, or the host if `gpu` is NULL. GPUs on one NUMA
 * node have the same. Call it after entering with work for that GPU.
 */
size_t ferry_engine_node_of(const ferry_device *gpu);

/* Cuts a reusable plan for the settings in force, unless it is cut for them already. */
ferry_status ferry_engine_cut_shared(ferry_copy_plan *shared, ferry_error *err);

#endif
