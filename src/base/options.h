/* Public structs that start with `struct_size`, and may be older or newer than the library. */
#ifndef FERRY_BASE_OPTIONS_H
#define FERRY_BASE_OPTIONS_H

#include "base/error.h"

#define FERRY_FIRST_SIZE(type) FERRY_FIRST_SIZE_OF_##type

/*
 * The size of each struct when it was first released, which never changes. A struct of all zeros
 * does not tell its size, so this much is all that the library may read of it.
 */
enum {
    FERRY_FIRST_SIZE(ferry_allocator) = 32,
    FERRY_FIRST_SIZE(ferry_batch_options) = 32,
    FERRY_FIRST_SIZE(ferry_checkpoint_options) = 16,
    FERRY_FIRST_SIZE(ferry_config) = 32,
    FERRY_FIRST_SIZE(ferry_copy_options) = 32,
    FERRY_FIRST_SIZE(ferry_copy_plan_options) = 24,
    FERRY_FIRST_SIZE(ferry_file_options) = 16,
    FERRY_FIRST_SIZE(ferry_file_reader) = 56,
    FERRY_FIRST_SIZE(ferry_form) = 32,
    FERRY_FIRST_SIZE(ferry_gpu_region_park_options) = 48,
    FERRY_FIRST_SIZE(ferry_layout) = 824,
    FERRY_FIRST_SIZE(ferry_layout_options) = 56,
    FERRY_FIRST_SIZE(ferry_load_options) = 40,
    FERRY_FIRST_SIZE(ferry_offload_options) = 48,
    FERRY_FIRST_SIZE(ferry_park_options) = 48,
    FERRY_FIRST_SIZE(ferry_park_stats) = 56,
    FERRY_FIRST_SIZE(ferry_pinned_stats) = 56,
    FERRY_FIRST_SIZE(ferry_placement_options) = 24,
    FERRY_FIRST_SIZE(ferry_prefetch_options) = 24,
    FERRY_FIRST_SIZE(ferry_prefetch_stats) = 64,
    FERRY_FIRST_SIZE(ferry_quantize_options) = 40,
    FERRY_FIRST_SIZE(ferry_reducer_options) = 32,
    FERRY_FIRST_SIZE(ferry_reducer_stats) = 24,
    FERRY_FIRST_SIZE(ferry_restore_options) = 40,
    FERRY_FIRST_SIZE(ferry_resume_options) = 56,
    FERRY_FIRST_SIZE(ferry_route_stats) = 40,
    FERRY_FIRST_SIZE(ferry_save_options) = 48,
    FERRY_FIRST_SIZE(ferry_scaling) = 48,
    FERRY_FIRST_SIZE(ferry_scratch_stats) = 56,
    FERRY_FIRST_SIZE(ferry_stats) = 56,
    FERRY_FIRST_SIZE(ferry_sync_request) = 112,
    FERRY_FIRST_SIZE(ferry_ticket_stats) = 56,
};

/* Copies the caller's options, which may be NULL, into `*ours`. Missing fields become zero. */
#define FERRY_READ_OPTIONS(type, ours, theirs, err)                                                \
    ferry_options_read((ours), sizeof(type), FERRY_FIRST_SIZE(type), (theirs), #type, (err))

/* Copies as much of `*ours` as the caller has room for. */
#define FERRY_WRITE_RESULT(type, theirs, ours, err)                                                \
    ferry_result_write((theirs), (ours), sizeof(type), #type, (err))

/* Refuses unknown flags and a nonzero reserved field, which a later version may give a meaning. */
#define FERRY_CHECK_FLAGS(type, flags, known, reserved, err)                                       \
    ferry_flags_check((flags), (known), (reserved), #type, (err))

/* For the macros above. */
ferry_status ferry_options_read(void *ours, size_t our_size, size_t first_size, const void *theirs,
                                const char *type, ferry_error *err);
ferry_status ferry_result_write(void *theirs, const void *ours, size_t our_size, const char *type,
                                ferry_error *err);
ferry_status ferry_flags_check(unsigned flags, unsigned known, int reserved, const char *type,
                               ferry_error *err);

#endif
