/* Passes a ring of minibatches from the producer's thread, through a lane, to the consumer. */
#include <tensorferry/prefetch.h>

#include "base/alloc.h"
#include "base/eventcount.h"
#include "base/fork.h"
#include "base/options.h"
#include "base/thread.h"
#include "base/trace.h"
#include "copy/lane.h"
#include "prefetch/minibatch.h"

enum {
    DEFAULT_DEPTH = 2,
    GREATEST_DEPTH = 1024,
};

typedef struct ring_entry {
    ferry_minibatch minibatch; /* first, so that the consumer's pointer is the entry's */
    enum {
        ENTRY_FREE,
        ENTRY_FILLING,
        ENTRY_SENT,
        ENTRY_TAKEN,
    } state;
    uint64_t sequence;   /* its place in the order of sending or, if it is free, of giving back */
    ferry_stream stream; /* the stream that the consumer took the minibatch for */
    uint64_t stream_id;
    uint64_t device_bytes;
    uint64_t host_bytes;
} ring_entry;

struct ferry_prefetcher {
    ferry_device *device;
    ferry_produce_fn produce;
    void *context;
    pthread_t thread;
    ferry_lane lane;
    atomic_bool is_stopped;

    pthread_mutex_t lock; /* guards all below, except a minibatch: its state says who may use it */
    ferry_eventcount producer_wakeup;
    ferry_eventcount consumer_wakeup;
    uint64_t sent;
    uint64_t released;
    ferry_error ending; /* why no more minibatches will be sent; FERRY_OK until then */
    ferry_prefetch_stats totals;
    size_t ring_size;
    ring_entry ring[];
};

static const ferry_error stopped = {.status = FERRY_E_CANCELLED,
                                    .message = "the prefetcher was stopped"};

/* The entry in that state with the earliest sequence, or NULL. Needs the lock. */
static ring_entry *find_entry(ferry_prefetcher *p, unsigned state)
{
    ring_entry *found = NULL;
    for (ring_entry *entry = p->ring; entry < p->ring + p->ring_size; entry++) {
        if (entry->state == state && (found == NULL || entry->sequence < found->sequence))
            found = entry;
    }
    return found;
}

static void count_time(ferry_prefetcher *p, uint64_t *total, uint64_t elapsed_ns)
{
    pthread_mutex_lock(&p->lock);
    *total += elapsed_ns;
    pthread_mutex_unlock(&p->lock);
}

/* ---- The producer's thread ---- */

/* Returns NULL once the prefetcher has been stopped. */
static ring_entry *claim_free_entry(ferry_prefetcher *p)
{
    ring_entry *entry = NULL;
    pthread_mutex_lock(&p->lock);
    while (!p->is_stopped && (entry = find_entry(p, ENTRY_FREE)) == NULL) {
        const uint64_t began = ferry_now_ns();
        ferry_eventcount_wait(&p->producer_wakeup, &p->lock, FERRY_FOREVER);
        p->totals.producer_wait_ns += ferry_now_ns() - began;
    }
    if (entry != NULL)
        entry->state = ENTRY_FILLING;
    pthread_mutex_unlock(&p->lock);
    return entry;
}

static ferry_status call_producer(ferry_prefetcher *p, ferry_minibatch *minibatch, ferry_error *err)
{
    err->message[0] = '\0';
    const ferry_trace_span span = ferry_trace_begin("producer", 0);
    const uint64_t began = ferry_now_ns();
    const ferry_status status = p->produce(p->context, minibatch, err);
    count_time(p, &p->totals.produce_ns, ferry_now_ns() - began);
    ferry_trace_end(span);

    if (status == FERRY_OK)
        return FERRY_OK;
    if (status == FERRY_END)
        return ferry_fail(err, FERRY_END, "there is no more data");
    /* A timeout or "busy" would tell the consumer to try again. */
    err->status = status == FERRY_E_TIMEOUT || status == FERRY_E_BUSY ? FERRY_E_IO : status;
    err->message[sizeof(err->message) - 1] = '\0';
    if (err->message[0] == '\0')
        ferry_error_set(err, err->status, "it returned %s", ferry_status_name(status));
    ferry_error_prefix(err, "the producer failed");
    return err->status;
}

static ferry_status send_minibatch(ferry_prefetcher *p, ring_entry *entry, ferry_error *err)
{
    ferry_minibatch *minibatch = &entry->minibatch;
    FERRY_TRY(ferry_minibatch_upload(minibatch, &p->lane, err));
    pthread_mutex_lock(&p->lock);
    entry->state = ENTRY_SENT;
    entry->sequence = p->sent++;
    entry->device_bytes = ferry_minibatch_device_bytes(minibatch);
    entry->host_bytes = minibatch->host_memory.held_bytes;
    pthread_mutex_unlock(&p->lock);
    ferry_eventcount_notify(&p->consumer_wakeup, FERRY_EVERYONE);
    if (p->is_stopped) /* the stop may have cancelled the lane just before this upload joined it */
        ferry_lane_cancel(&p->lane);
    return FERRY_OK;
}

/* The producer may change its own memory as soon as it is called again. */
static void await_sources(ferry_prefetcher *p, ferry_job *upload)
{
    const uint64_t began = ferry_now_ns();
    ferry_job_await(upload, FERRY_SOURCE_FREE);
    count_time(p, &p->totals.producer_wait_ns,
               ferry_max(ferry_job_started_ns(upload), began) - began);
}

static ferry_status produce_one(ferry_prefetcher *p, ferry_error *err)
{
    ring_entry *entry = claim_free_entry(p);
    if (entry == NULL)
        return ferry_error_forward(err, &stopped);
    FERRY_TRY(ferry_minibatch_clear(&entry->minibatch, &p->lane, err));
    FERRY_TRY(call_producer(p, &entry->minibatch, err));
    if (p->is_stopped)
        return ferry_error_forward(err, &stopped);
    FERRY_TRY(send_minibatch(p, entry, err));
    if (entry->minibatch.reads_callers_memory && FERRY_WAITS(producer_for_sources))
        await_sources(p, entry->minibatch.upload);
    return FERRY_OK;
}

static void *run_producer(void *prefetcher)
{
    ferry_prefetcher *p = prefetcher;
    ferry_error ending;
    while (produce_one(p, &ending) == FERRY_OK) {
    }
    pthread_mutex_lock(&p->lock);
    p->ending = ending;
    pthread_mutex_unlock(&p->lock);
    ferry_eventcount_notify(&p->consumer_wakeup, FERRY_EVERYONE);
    return NULL;
}

/* ---- The consumer ---- */

static ferry_status check_owner(const ferry_prefetcher *p, ferry_error *err)
{
    return ferry_fork_check(p->lane.fork_count, "prefetcher", err);
}

/* Needs the lock. */
static ferry_status await_sent(ferry_prefetcher *p, uint64_t deadline_ns, ring_entry **sent,
                               ferry_error *err)
{
    for (;; ferry_eventcount_wait(&p->consumer_wakeup, &p->lock, deadline_ns)) {
        if (p->is_stopped)
            return ferry_error_forward(err, &stopped);
        *sent = find_entry(p, ENTRY_SENT);
        if (*sent != NULL)
            return FERRY_OK;
        FERRY_TRY(ferry_error_forward(err, &p->ending));
        if (find_entry(p, ENTRY_FREE) == NULL && find_entry(p, ENTRY_FILLING) == NULL)
            return ferry_fail(err, FERRY_E_BUSY,
                              "all %zu minibatches are taken: release one, or raise the depth",
                              p->ring_size);
        if (ferry_now_ns() >= deadline_ns)
            return ferry_fail(err, FERRY_E_TIMEOUT, "the producer has not filled a minibatch yet");
    }
}

/* An entry whose upload has failed stays first in line, so every later call meets that failure. */
static ferry_status take(ferry_prefetcher *p, ferry_stream stream, uint64_t deadline_ns,
                         ferry_minibatch **minibatch, ferry_error *err)
{
    uint64_t stream_id = 0;
    if (stream != FERRY_STREAM_NONE) {
        FERRY_TRY(ferry_stream_check(p->device, stream, err));
        FERRY_TRY(p->device->backend->stream_identify(p->device, stream, &stream_id, err));
    }
    ring_entry *entry = NULL;
    pthread_mutex_lock(&p->lock);
    const ferry_status status = await_sent(p, deadline_ns, &entry, err);
    pthread_mutex_unlock(&p->lock);
    FERRY_TRY(status);

    ferry_job *upload = entry->minibatch.upload;
    const ferry_moment moment = stream != FERRY_STREAM_NONE ? FERRY_QUEUED : FERRY_DONE;
    FERRY_TRY(ferry_ticket_wait(upload, moment, ferry_time_until(deadline_ns), err));
    FERRY_TRY(FERRY_WAIT(consumer_for_upload, ferry_ticket_order_stream(upload, stream, err)));

    pthread_mutex_lock(&p->lock);
    entry->state = ENTRY_TAKEN;
    entry->stream = stream;
    entry->stream_id = stream_id;
    p->totals.minibatches++;
    p->totals.bytes += entry->minibatch.bytes;
    pthread_mutex_unlock(&p->lock);
    *minibatch = &entry->minibatch;
    return FERRY_OK;
}

ferry_status ferry_prefetcher_next(ferry_prefetcher *prefetcher, ferry_stream stream,
                                   uint64_t timeout_ns, ferry_minibatch **minibatch,
                                   ferry_error *err)
{
    FERRY_REQUIRE(prefetcher, err);
    FERRY_REQUIRE(minibatch, err);
    FERRY_TRY(check_owner(prefetcher, err));
    if (!prefetcher->device->info.is_gpu)
        stream = FERRY_STREAM_NONE;

    const ferry_trace_span span = ferry_trace_begin("waiting for a minibatch", 0);
    const uint64_t began = ferry_now_ns();
    const ferry_status status =
        take(prefetcher, stream, ferry_deadline(timeout_ns), minibatch, err);
    count_time(prefetcher, &prefetcher->totals.consumer_wait_ns, ferry_now_ns() - began);
    ferry_trace_end(span);
    return status;
}

/* Needs the lock. */
static ferry_status give_back(ferry_prefetcher *p, const ferry_minibatch *minibatch,
                              ferry_error *err)
{
    ring_entry *entry = p->ring;
    while (entry < p->ring + p->ring_size && &entry->minibatch != minibatch)
        entry++;
    if (entry == p->ring + p->ring_size || entry->state != ENTRY_TAKEN)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the minibatch is not this prefetcher's, or was given back before: give "
                          "each back once, to its own prefetcher");
    if (entry->stream != FERRY_STREAM_NONE) {
        FERRY_TRY(ferry_stream_recognise(p->device, entry->stream, entry->stream_id, err));
        FERRY_TRY(p->device->backend->event_record(p->device, entry->stream,
                                                   &entry->minibatch.last_use, err));
    }
    entry->state = ENTRY_FREE;
    entry->sequence = ++p->released;
    ferry_eventcount_notify(&p->producer_wakeup, 1);
    return FERRY_OK;
}

ferry_status ferry_prefetcher_give_back(ferry_prefetcher *prefetcher, ferry_minibatch *minibatch,
                                        ferry_error *err)
{
    if (minibatch == NULL)
        return FERRY_OK;
    FERRY_REQUIRE(prefetcher, err);
    if (check_owner(prefetcher, NULL) != FERRY_OK)
        return FERRY_OK;
    pthread_mutex_lock(&prefetcher->lock);
    const ferry_status status = give_back(prefetcher, minibatch, err);
    pthread_mutex_unlock(&prefetcher->lock);
    return status;
}

ferry_status ferry_prefetcher_get_stats(ferry_prefetcher *prefetcher, ferry_prefetch_stats *stats,
                                        ferry_error *err)
{
    FERRY_REQUIRE(prefetcher, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(check_owner(prefetcher, err));
    pthread_mutex_lock(&prefetcher->lock);
    ferry_prefetch_stats now = prefetcher->totals;
    for (size_t i = 0; i < prefetcher->ring_size; i++) {
        now.device_bytes += prefetcher->ring[i].device_bytes;
        now.host_bytes += prefetcher->ring[i].host_bytes;
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return FERRY_WRITE_RESULT(ferry_prefetch_stats, stats, &now, err);
}

/* ---- Starting and ending ---- */

/* The producer's thread must not be running. */
static void free_prefetcher(ferry_prefetcher *p)
{
    const bool is_ours = check_owner(p, NULL) == FERRY_OK;
    ferry_lane_close(&p->lane);
    for (ring_entry *entry = p->ring; entry < p->ring + p->ring_size; entry++) {
        if (is_ours && entry->state == ENTRY_TAKEN && entry->stream != FERRY_STREAM_NONE)
            (void)FERRY_WAIT(prefetcher_for_consumer,
                             p->device->backend->stream_sync(p->device, entry->stream, NULL));
        /* A fork may have caught the minibatch that was being filled half changed. */
        if (is_ours || entry->state != ENTRY_FILLING)
            ferry_minibatch_free(&entry->minibatch);
    }
    if (is_ours)
        pthread_mutex_destroy(&p->lock);
    ferry_free(p);
}

static ferry_status start(ferry_prefetcher *p, uint64_t most_bytes, ferry_error *err)
{
    for (ring_entry *entry = p->ring; entry < p->ring + p->ring_size; entry++) {
        FERRY_TRY(
            ferry_minibatch_init(&entry->minibatch, p->device, most_bytes, &p->is_stopped, err));
        entry->device_bytes = ferry_minibatch_device_bytes(&entry->minibatch);
    }
    return ferry_thread_start(&p->thread, "ferry-prefetch", run_producer, p, err);
}

ferry_status ferry_prefetcher_create(ferry_device *device, ferry_produce_fn produce, void *context,
                                     const ferry_prefetch_options *options,
                                     ferry_prefetcher **prefetcher, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(produce, err);
    FERRY_REQUIRE(prefetcher, err);
    ferry_prefetch_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_prefetch_options, &chosen, options, err));
    if (chosen.depth > GREATEST_DEPTH)
        return ferry_fail(err, FERRY_E_INVALID, "the depth is %zu; the most is %d", chosen.depth,
                          GREATEST_DEPTH);
    if (chosen.max_minibatch_bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "max_minibatch_bytes is too large; 0 is no limit");
    FERRY_TRY(ferry_device_open(device, err));

    const size_t ring_size = (chosen.depth != 0 ? chosen.depth : DEFAULT_DEPTH) + 1;
    ferry_prefetcher *p = ferry_calloc(1, sizeof(*p) + ring_size * sizeof(ring_entry), err);
    if (p == NULL)
        return FERRY_E_NOMEM;
    p->device = device;
    p->produce = produce;
    p->context = context;
    p->ring_size = ring_size;
    pthread_mutex_init(&p->lock, NULL);
    ferry_lane_init(&p->lane, device, true);
    const ferry_status status = start(p, chosen.max_minibatch_bytes, err);
    if (status == FERRY_OK)
        *prefetcher = p;
    else
        free_prefetcher(p);
    return status;
}

void ferry_prefetcher_stop(ferry_prefetcher *prefetcher)
{
    if (prefetcher == NULL || check_owner(prefetcher, NULL) != FERRY_OK)
        return;
    /* All under the lock: a consumer that sees the stop may destroy the prefetcher at once. */
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->is_stopped = true;
    ferry_lane_cancel(&prefetcher->lane);
    ferry_eventcount_notify(&prefetcher->producer_wakeup, 1);
    ferry_eventcount_notify(&prefetcher->consumer_wakeup, FERRY_EVERYONE);
    pthread_mutex_unlock(&prefetcher->lock);
}

void ferry_prefetcher_destroy(ferry_prefetcher *prefetcher)
{
    if (prefetcher == NULL)
        return;
    ferry_prefetcher_stop(prefetcher);
    if (check_owner(prefetcher, NULL) == FERRY_OK)
        pthread_join(prefetcher->thread, NULL);
    free_prefetcher(prefetcher);
}
