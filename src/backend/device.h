/* The process's devices. */
#ifndef FERRY_BACKEND_DEVICE_H
#define FERRY_BACKEND_DEVICE_H

#include "backend/backend.h"

ferry_device *ferry_cpu(void);

/* The handle of a GPU that ferry_device_get() or ferry_find_region() has reported. */
ferry_device *ferry_gpu(int index);

#define FERRY_CPU_NUMBER FERRY_MAX_GPUS

/* An index for tables of FERRY_MAX_DEVICES rows: a GPU's own index, or FERRY_CPU_NUMBER. */
size_t ferry_device_number(const ferry_device *device);

/*
 * Must succeed before the device's back end is called. A GPU that is too full for the kernels opens
 * without them, and later calls try to load them again.
 */
ferry_status ferry_device_open(ferry_device *device, ferry_error *err);

/* True for a GPU in a forked child, where the driver must not be called even to clean up. */
bool ferry_device_is_lost(const ferry_device *device);

/* Whether the two GPUs can copy to each other directly. The first call sets that up. */
bool ferry_are_peers(ferry_device *a, ferry_device *b);

/*
 * Whether the GPU's kernels are loaded. This opens the GPU. If that fails the answer is true, so
 * that the transfer goes on to report the failure.
 */
bool ferry_has_kernels(ferry_device *gpu);

/* For a back end whose launch ran out of memory: plans do without kernels until they load again. */
void ferry_suspend_kernels(ferry_device *gpu);

/* Says why a GPU cannot do `what`: it has no kernels, or no room for them to work in. */
ferry_status ferry_fail_for_kernels(const ferry_device *gpu, const char *what, ferry_error *err);

/* Says whether an address is in pageable, pinned or GPU memory. */
ferry_status ferry_find_region(uint64_t address, ferry_region *region, ferry_error *err);

/* The GPU of one of the caller's streams, or NULL if the handle stands for one on every GPU. */
ferry_status ferry_stream_device(ferry_stream stream, ferry_device **device, ferry_error *err);

/* Opens the GPU, and refuses a stream that belongs to another GPU or is being captured. */
ferry_status ferry_stream_check(ferry_device *gpu, ferry_stream stream, ferry_error *err);

/* Refuses a stream handle that was kept, if it is being captured or no longer has this `id`. */
ferry_status ferry_stream_recognise(ferry_device *gpu, ferry_stream stream, uint64_t id,
                                    ferry_error *err);

/* Makes later work on `stream` wait for the work now on `other`. Both streams are this GPU's. */
ferry_status ferry_stream_follow(ferry_device *gpu, ferry_stream stream, ferry_stream other,
                                 ferry_error *err);

/* For tests: `backend` replaces CUDA, and NULL leaves no GPUs. Call this before anything else. */
void ferry_use_gpu_backend(const ferry_backend *backend);

#endif
