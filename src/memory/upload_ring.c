#include "memory/upload_ring.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/fork.h"
#include "base/pages.h"
#include "memory/pin.h"

enum {
    BLOCK_BYTES = 64 << 10,
    BLOCKS = 128,
    RING_BYTES = BLOCKS * BLOCK_BYTES,
    /* So much stays in a core's cache. Filling the rest can take three times as long. */
    CACHED_BLOCKS = 4,
};

/*
 * Neighbouring blocks that one stream uses. Successive leases fill a span, and the event of each
 * replaces that of the last. So a run of small copies asks about one event for each block.
 */
typedef struct ferry_ring_span {
    uint64_t stream_id;
    uint64_t sequence; /* a later span has a higher one */
    ferry_event event; /* NULL if no queued work reads the span */
    uint32_t blocks;   /* 0 if no span starts at this block */
    uint32_t used_bytes;
    bool is_leased; /* then only the thread that holds the lease touches `event` */
} span;

typedef struct ring {
    char *memory;
    span spans[BLOCKS]; /* by first block */
    uint64_t spans_made;
    size_t newest; /* the first block of the span that was made last */
    bool is_pinned;
} ring;

/* By GPU. A lock is not held while its thread waits for a stream, or queues work on one. */
static pthread_mutex_t locks[FERRY_MAX_GPUS];
static ring *rings[FERRY_MAX_GPUS];

/* A forked child inherits a ring's table, but neither its memory nor its events. */
static void clear_rings(void)
{
    for (int i = 0; i < FERRY_MAX_GPUS; i++) {
        pthread_mutex_init(&locks[i], NULL);
        free(rings[i]);
        rings[i] = NULL;
    }
}

FERRY_AT_LOAD set_up(void)
{
    clear_rings();
    ferry_fork_register(FERRY_FORK_UPLOAD_RINGS, NULL, clear_rings);
}

/* Having no memory to pin with is not a failure, and the next call tries again. */
static ferry_status open_ring(ferry_device *gpu, ferry_error *err)
{
    if (rings[gpu->index] == NULL) {
        void *memory = NULL;
        FERRY_TRY(ferry_pages_map(RING_BYTES, gpu->info.numa_node, &memory, err));
        madvise(memory, RING_BYTES, MADV_DONTFORK);
        ring *made = calloc(1, sizeof(ring));
        if (made == NULL) {
            ferry_pages_discard(NULL, memory, RING_BYTES);
            return ferry_fail(err, FERRY_E_NOMEM, "out of host memory for the upload ring");
        }
        made->memory = memory;
        rings[gpu->index] = made;
    }
    ring *r = rings[gpu->index];
    if (r->is_pinned)
        return FERRY_OK;
    ferry_error failure;
    const ferry_status status = ferry_pages_pin(gpu, r->memory, RING_BYTES, &failure);
    r->is_pinned = status == FERRY_OK;
    return status == FERRY_OK || status == FERRY_E_NOMEM ? FERRY_OK
                                                         : ferry_error_forward(err, &failure);
}

static bool is_available_to(const span *s, uint64_t stream_id)
{
    return s->blocks > 0 && !s->is_leased && s->stream_id == stream_id;
}

/* The stream's newest span, if it has room for `bytes` more. */
static span *find_room(ring *r, uint64_t stream_id, size_t bytes)
{
    for (size_t age = 0; age < BLOCKS; age++) {
        span *s = &r->spans[(r->newest + BLOCKS - age) % BLOCKS];
        if (is_available_to(s, stream_id))
            return s->used_bytes + bytes <= (size_t)s->blocks * BLOCK_BYTES ? s : NULL;
    }
    return NULL;
}

static span *find_oldest(ring *r, uint64_t stream_id)
{
    span *oldest = NULL;
    for (span *s = r->spans; s < r->spans + BLOCKS; s++) {
        if (is_available_to(s, stream_id) && (oldest == NULL || s->sequence < oldest->sequence))
            oldest = s;
    }
    return oldest;
}

static void free_span(ferry_device *gpu, span *s)
{
    if (s->event != NULL)
        gpu->backend->event_destroy(gpu, s->event);
    *s = (span){0};
}

/* Frees the span if nothing will read it any more. */
static ferry_status reclaim(ferry_device *gpu, span *s, ferry_error *err)
{
    if (s->blocks == 0 || s->is_leased)
        return FERRY_OK;
    bool has_happened = true;
    if (s->event != NULL && FERRY_WAITS(ring_reuse_for_copies))
        FERRY_TRY(gpu->backend->event_query(gpu, s->event, &has_happened, err));
    if (has_happened)
        free_span(gpu, s);
    return FERRY_OK;
}

/* Makes a span of the first `count` free blocks in a row from `at` on, if there are so many. */
static ferry_status make_span_from(ferry_device *gpu, ring *r, size_t at, uint32_t count,
                                   span **made, ferry_error *err)
{
    size_t first = at;
    while (at < BLOCKS && at - first < count) {
        span *s = &r->spans[at];
        FERRY_TRY(reclaim(gpu, s, err));
        if (s->blocks > 0)
            first = at += s->blocks;
        else
            at++;
    }
    if (at - first == count) {
        r->newest = first;
        *made = &r->spans[first];
        (*made)->blocks = count;
        (*made)->sequence = r->spans_made++;
    }
    return FERRY_OK;
}

static ferry_status make_span(ferry_device *gpu, ring *r, size_t bytes, span **made,
                              ferry_error *err)
{
    const uint32_t count = (uint32_t)(ferry_align_up(bytes, BLOCK_BYTES) / BLOCK_BYTES);
    size_t next = r->newest + r->spans[r->newest].blocks;
    if (next >= CACHED_BLOCKS && r->newest > 0) {
        FERRY_TRY(reclaim(gpu, &r->spans[0], err));
        next = r->spans[0].blocks == 0 ? 0 : next;
    }
    FERRY_TRY(make_span_from(gpu, r, next, count, made, err));
    return *made == NULL ? make_span_from(gpu, r, 0, count, made, err) : FERRY_OK;
}

/* Gives up the lock while it waits. The lease keeps other threads from the span and the ring. */
static void wait_and_free(ferry_device *gpu, span *s)
{
    s->is_leased = true;
    pthread_mutex_unlock(&locks[gpu->index]);
    if (s->event != NULL && FERRY_WAITS(full_ring_for_copies))
        gpu->backend->event_sync(gpu, s->event);
    pthread_mutex_lock(&locks[gpu->index]);
    free_span(gpu, s);
}

static ferry_status acquire_locked(ferry_ring_lease *lease, uint64_t stream_id, size_t bytes,
                                   ferry_error *err)
{
    ferry_device *gpu = lease->gpu;
    FERRY_TRY(open_ring(gpu, err));
    ring *r = rings[gpu->index];
    if (!r->is_pinned)
        return FERRY_OK;
    span *s = find_room(r, stream_id, bytes);
    while (s == NULL) {
        FERRY_TRY(make_span(gpu, r, bytes, &s, err));
        if (s != NULL)
            break;
        span *oldest = find_oldest(r, stream_id);
        if (oldest == NULL)
            return FERRY_OK;
        wait_and_free(gpu, oldest);
    }
    lease->span = s;
    lease->memory = r->memory + (s - r->spans) * BLOCK_BYTES + s->used_bytes;
    s->stream_id = stream_id;
    s->used_bytes += (uint32_t)ferry_align_up(bytes, FERRY_RING_ALIGNMENT);
    s->is_leased = true;
    return FERRY_OK;
}

ferry_status ferry_ring_acquire(ferry_device *gpu, ferry_stream stream, size_t bytes,
                                ferry_ring_lease *lease, ferry_error *err)
{
    *lease = (ferry_ring_lease){.gpu = gpu, .stream = stream};
    uint64_t stream_id = 0;
    FERRY_TRY(gpu->backend->stream_identify(gpu, stream, &stream_id, err));
    if (bytes > RING_BYTES)
        return FERRY_OK;
    pthread_mutex_lock(&locks[gpu->index]);
    const ferry_status status = acquire_locked(lease, stream_id, bytes, err);
    pthread_mutex_unlock(&locks[gpu->index]);
    return status;
}

ferry_status ferry_ring_release(const ferry_ring_lease *lease, ferry_error *err)
{
    ferry_device *gpu = lease->gpu;
    span *s = lease->span;
    ferry_event event = NULL;
    const ferry_status status = gpu->backend->event_record(gpu, lease->stream, &event, err);
    if (status != FERRY_OK)
        (void)gpu->backend->stream_sync(gpu, lease->stream, NULL);
    if (s->event != NULL)
        gpu->backend->event_destroy(gpu, s->event);
    pthread_mutex_lock(&locks[gpu->index]);
    s->event = event;
    s->is_leased = false;
    pthread_mutex_unlock(&locks[gpu->index]);
    return status;
}

/* Takes the GPU's ring out of use, unless it has a lease. */
static ring *detach_ring(int index)
{
    pthread_mutex_lock(&locks[index]);
    ring *r = rings[index];
    for (size_t i = 0; r != NULL && i < BLOCKS; i++) {
        if (r->spans[i].is_leased)
            r = NULL;
    }
    if (r != NULL)
        rings[index] = NULL;
    pthread_mutex_unlock(&locks[index]);
    return r;
}

void ferry_rings_free(void)
{
    for (int index = 0; index < FERRY_MAX_GPUS; index++) {
        ring *r = detach_ring(index);
        if (r == NULL)
            continue;
        ferry_device *gpu = ferry_gpu(index);
        for (span *s = r->spans; s < r->spans + BLOCKS; s++) {
            if (s->event != NULL && FERRY_WAITS(ring_free_for_copies))
                gpu->backend->event_sync(gpu, s->event);
            free_span(gpu, s);
        }
        ferry_pages_discard(r->is_pinned ? gpu : NULL, r->memory, RING_BYTES);
        free(r);
    }
}
