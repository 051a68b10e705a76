/*
 * The strict device: three pretend GPUs that take the real one's route through the engine.
 *
 *  - The host faults if it touches their memory.
 *  - Their streams run late and in any order that is legal, by a seeded schedule.
 *  - They note whatever the real driver would refuse, or get wrong in silence.
 *  - Any one call can be made to fail.
 *
 * GPUs 0 and 1 are peers. GPU 2 has no peers, no kernels, no memory pools and no virtual memory.
 */
#ifndef TESTS_STRICT_H
#define TESTS_STRICT_H

#include "backend/backend.h"

enum {
    STRICT_GPUS = 3
};

extern const ferry_backend strict_backend;

void strict_seed(uint64_t seed);

/* Each call that can fail first asks `refuse`, which may be NULL. */
void strict_set_hook(bool (*refuse)(void));

/* From now on every call fails, as after a kernel's fault. */
void strict_break(void);

/* Whether it refuses to pin more than RLIMIT_MEMLOCK at a time, as some systems' drivers do. */
void strict_heed_memlock(bool heeds);

/* While it is full, a GPU has no memory to allocate, to pin with, or for streams, kernels or peers.
 */
void strict_set_full(bool is_full);

/* The next `move`, `copy_rows` or `convert` finds the GPUs full, and they stay so. */
void strict_fill_at_next_launch(void);

/* Allocations and mappings fail if they would take the GPUs past this in all. 0 lifts the limit. */
void strict_set_capacity(uint64_t bytes);

uint64_t strict_used_bytes(void);

size_t strict_live_allocations(void);

/* A stream on any of the GPUs. The rig's other calls take it. */
ferry_stream strict_stream_on(int gpu);

/* ---- Between the device's own files. All below need the lock. ---- */

void strict_lock(void);
void strict_unlock(void);

/* Notes the first violation since the last audit, unless `condition` holds. Returns it. */
bool strict_require(bool condition, const char *violation);
const char *strict_take_violation(void);

/* strict_memory.c */
void *strict_alloc(int gpu, size_t bytes);
void strict_free(void *memory);
/* A reservation is an allocation that is GPU memory only while it is mapped. 0 if there is none. */
uint64_t strict_reserve(int gpu, size_t bytes);
void strict_unreserve(uint64_t address, size_t bytes);
bool strict_map(uint64_t address, size_t bytes);
void strict_unmap(uint64_t address, size_t bytes);
/* Pool memory has an address before its stream has reached the allocation, but no bytes. */
void strict_set_early(uint64_t address, bool is_early);
bool strict_is_early(uint64_t address);
/* Peer access does not cover memory that was ever early. */
bool strict_is_from_pool(uint64_t address);
bool strict_pin(uint64_t address, size_t bytes);
bool strict_unpin(uint64_t address);
void strict_locate(uint64_t address, ferry_region *region);
size_t strict_live_pins(void);
/* The real bytes of a range, or NULL unless it lies in one allocation or pinned range. */
void *strict_resolve(uint64_t address, size_t bytes, bool allow_pageable);

/* strict_queue.c */
typedef struct strict_event strict_event;

typedef struct strict_op {
    enum {
        STRICT_COPY,
        STRICT_MOVE,
        STRICT_ROWS,
        STRICT_CONVERT,
        STRICT_DECODE,
        STRICT_CODE,
        STRICT_SEGMENT,
        STRICT_HASH,
        STRICT_FILL,
        STRICT_ALLOC,
        STRICT_FREE,
        STRICT_RECORD,
        STRICT_WAIT,
        STRICT_STALL
    } kind;
    uint64_t dst;
    uint64_t src;             /* a fill's value; a move's table; a hash's key */
    size_t count;             /* of bytes, or of moves */
    ferry_box *box;           /* followed by its affines; the operation owns it */
    ferry_decoding *decoding; /* the operation owns it */
    ferry_columns columns;    /* with `count` bytes of workspace at `dst` */
    ferry_segment segment;    /* to code, with its step in `src`, or to hash */
    ferry_row_copy rows;
    void *staged; /* a copy's pageable source, as it was; the operation owns it */
    strict_event *event;
    struct strict_op *next;
} strict_op;

struct strict_event {
    int references;
    bool has_happened;
};

typedef struct strict_stream {
    int gpu;
    uint64_t id;       /* 0 for a default stream */
    bool is_capturing; /* its operations are then a graph's, and wait for the launch */
    strict_op *first;
    strict_op *last;
    struct strict_stream *next;
} strict_stream;

extern bool strict_is_stalled;

strict_stream *strict_stream_create(int gpu);
void strict_stream_destroy(strict_stream *stream);
/* NULL is the GPU's default stream. */
strict_stream *strict_stream_of(int gpu, ferry_stream handle);
void strict_push(strict_stream *stream, strict_op op);
/* Lets time pass: a few operations run, or none. */
void strict_tick(void);
/* Unlocks while the stream is stalled. */
void strict_drain(strict_stream *stream);
void strict_drain_all(int gpu);
void strict_await(const strict_event *event);
strict_event *strict_event_create(void);
void strict_event_release(strict_event *event);
/* Streams other than the default ones, events, and queued operations. */
size_t strict_live_handles(void);

#endif
