/* Handing minibatches round between the producer's thread, an upload lane and the consumer. */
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

typedef struct slot {
    ferry_minibatch minibatch; /* first, so that the consumer's pointer is the slot's */
    enum {
        SLOT_FREE,
        SLOT_FILLING,
        SLOT_SENT,
        SLOT_TAKEN,
    } state;
    uint64_t turn;       /* of being sent; if it is free, of being released */
    ferry_stream stream; /* that it was taken for */
    uint64_t stream_id;
    uint64_t device_bytes;
    uint64_t host_bytes;
} slot;

struct ferry_prefetcher {
    ferry_device *device;
    ferry_produce_fn produce;
    void *context;
    pthread_t thread;
    ferry_lane lane;
    atomic_bool is_stopped;

    pthread_mutex_t lock; /* for all below. A minibatch belongs to the side that its state says */
    ferry_eventcount producer_wakeup;
    ferry_eventcount consumer_wakeup;
    uint64_t sent;
    uint64_t released;
    ferry_error ending; /* what comes after the last one sent; FERRY_OK until that is known */
    ferry_prefetch_stats totals;
    size_t slot_count;
    slot slots[];
};

static const ferry_error stopped = {FERRY_E_CANCELLED, "the prefetcher was stopped"};

/* The slot in that state with the earliest turn, or NULL. Needs the lock. */
static slot *find_slot(ferry_prefetcher *p, unsigned state)
{
    slot *found = NULL;
    for (slot *s = p->slots; s < p->slots + p->slot_count; s++) {
        if (s->state == state && (found == NULL || s->turn < found->turn))
            found = s;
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

/* NULL once stopped. */
static slot *claim_free_slot(ferry_prefetcher *p)
{
    slot *s = NULL;
    pthread_mutex_lock(&p->lock);
    while (!p->is_stopped && (s = find_slot(p, SLOT_FREE)) == NULL) {
        const uint64_t began = ferry_now_ns();
        ferry_eventcount_wait(&p->producer_wakeup, &p->lock, FERRY_FOREVER);
        p->totals.producer_wait_ns += ferry_now_ns() - began;
    }
    if (s != NULL)
        s->state = SLOT_FILLING;
    pthread_mutex_unlock(&p->lock);
    return s;
}

static ferry_status call_producer(ferry_prefetcher *p, ferry_minibatch *minibatch, ferry_error *err)
{
    err->message[0] = '\0';
    const ferry_trace_span range = ferry_trace_begin("producer", 0);
    const uint64_t began = ferry_now_ns();
    const ferry_status status = p->produce(p->context, minibatch, err);
    count_time(p, &p->totals.produce_ns, ferry_now_ns() - began);
    ferry_trace_end(range);

    if (status == FERRY_OK)
        return FERRY_OK;
    if (status == FERRY_END)
        return ferry_fail(err, FERRY_END, "there is no more data");
    /* These two would tell the consumer to try again. */
    err->status = status == FERRY_E_TIMEOUT || status == FERRY_E_BUSY ? FERRY_E_IO : status;
    err->message[sizeof(err->message) - 1] = '\0';
    if (err->message[0] == '\0')
        ferry_error_set(err, err->status, "it returned %s", ferry_status_name(status));
    ferry_error_prefix(err, "the producer failed");
    return err->status;
}

static ferry_status dispatch(ferry_prefetcher *p, slot *s, ferry_error *err)
{
    ferry_minibatch *minibatch = &s->minibatch;
    FERRY_TRY(ferry_minibatch_upload(minibatch, &p->lane, err));
    pthread_mutex_lock(&p->lock);
    s->state = SLOT_SENT;
    s->turn = p->sent++;
    s->device_bytes = ferry_minibatch_device_bytes(minibatch);
    s->host_bytes = minibatch->host_memory.held_bytes;
    pthread_mutex_unlock(&p->lock);
    ferry_eventcount_notify(&p->consumer_wakeup, FERRY_EVERYONE);
    if (p->is_stopped) /* which may have cancelled the lane just too early */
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
    slot *s = claim_free_slot(p);
    if (s == NULL)
        return ferry_error_forward(err, &stopped);
    FERRY_TRY(ferry_minibatch_clear(&s->minibatch, &p->lane, err));
    FERRY_TRY(call_producer(p, &s->minibatch, err));
    if (p->is_stopped)
        return ferry_error_forward(err, &stopped);
    FERRY_TRY(dispatch(p, s, err));
    if (s->minibatch.reads_callers_memory && FERRY_WAITS(producer_for_sources))
        await_sources(p, s->minibatch.upload);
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
static ferry_status await_sent(ferry_prefetcher *p, uint64_t deadline_ns, slot **sent,
                               ferry_error *err)
{
    for (;; ferry_eventcount_wait(&p->consumer_wakeup, &p->lock, deadline_ns)) {
        if (p->is_stopped)
            return ferry_error_forward(err, &stopped);
        *sent = find_slot(p, SLOT_SENT);
        if (*sent != NULL)
            return FERRY_OK;
        FERRY_TRY(ferry_error_forward(err, &p->ending));
        if (find_slot(p, SLOT_FREE) == NULL && find_slot(p, SLOT_FILLING) == NULL)
            return ferry_fail(err, FERRY_E_BUSY,
                              "all %zu minibatches are taken: release one, or raise the depth",
                              p->slot_count);
        if (ferry_now_ns() >= deadline_ns)
            return ferry_fail(err, FERRY_E_TIMEOUT, "the producer has not filled a minibatch yet");
    }
}

/* A slot whose upload has failed stays first in line, so every later call meets that failure. */
static ferry_status take(ferry_prefetcher *p, ferry_stream stream, uint64_t deadline_ns,
                         ferry_minibatch **minibatch, ferry_error *err)
{
    uint64_t stream_id = 0;
    if (stream != FERRY_STREAM_NONE) {
        FERRY_TRY(ferry_stream_check(p->device, stream, err));
        FERRY_TRY(p->device->backend->stream_identify(p->device, stream, &stream_id, err));
    }
    slot *s = NULL;
    pthread_mutex_lock(&p->lock);
    const ferry_status status = await_sent(p, deadline_ns, &s, err);
    pthread_mutex_unlock(&p->lock);
    FERRY_TRY(status);

    ferry_job *upload = s->minibatch.upload;
    const ferry_moment moment = stream != FERRY_STREAM_NONE ? FERRY_QUEUED : FERRY_DONE;
    FERRY_TRY(ferry_ticket_wait(upload, moment, ferry_time_until(deadline_ns), err));
    FERRY_TRY(FERRY_WAIT(consumer_for_upload, ferry_ticket_order_stream(upload, stream, err)));

    pthread_mutex_lock(&p->lock);
    s->state = SLOT_TAKEN;
    s->stream = stream;
    s->stream_id = stream_id;
    p->totals.minibatches++;
    p->totals.bytes += s->minibatch.bytes;
    pthread_mutex_unlock(&p->lock);
    *minibatch = &s->minibatch;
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

    const ferry_trace_span range = ferry_trace_begin("waiting for a minibatch", 0);
    const uint64_t began = ferry_now_ns();
    const ferry_status status =
        take(prefetcher, stream, ferry_deadline(timeout_ns), minibatch, err);
    count_time(prefetcher, &prefetcher->totals.consumer_wait_ns, ferry_now_ns() - began);
    ferry_trace_end(range);
    return status;
}

/* Needs the lock. */
static ferry_status give_back(ferry_prefetcher *p, const ferry_minibatch *minibatch,
                              ferry_error *err)
{
    slot *s = p->slots;
    while (s < p->slots + p->slot_count && &s->minibatch != minibatch)
        s++;
    if (s == p->slots + p->slot_count || s->state != SLOT_TAKEN)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the minibatch is not this prefetcher's, or was given back before");
    if (s->stream != FERRY_STREAM_NONE) {
        FERRY_TRY(ferry_stream_recognise(p->device, s->stream, s->stream_id, err));
        FERRY_TRY(
            p->device->backend->event_record(p->device, s->stream, &s->minibatch.last_use, err));
    }
    s->state = SLOT_FREE;
    s->turn = ++p->released;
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
    for (size_t i = 0; i < prefetcher->slot_count; i++) {
        now.device_bytes += prefetcher->slots[i].device_bytes;
        now.host_bytes += prefetcher->slots[i].host_bytes;
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return FERRY_WRITE_RESULT(ferry_prefetch_stats, stats, &now, err);
}

/* ---- Starting and ending ---- */

/* The thread is not running. */
static void free_prefetcher(ferry_prefetcher *p)
{
    const bool is_ours = check_owner(p, NULL) == FERRY_OK;
    ferry_lane_close(&p->lane);
    for (slot *s = p->slots; s < p->slots + p->slot_count; s++) {
        if (is_ours && s->state == SLOT_TAKEN && s->stream != FERRY_STREAM_NONE)
            (void)FERRY_WAIT(prefetcher_for_consumer,
                             p->device->backend->stream_sync(p->device, s->stream, NULL));
        /* After a fork, the producer's may have been caught half changed. */
        if (is_ours || s->state != SLOT_FILLING)
            ferry_minibatch_free(&s->minibatch);
    }
    if (is_ours)
        pthread_mutex_destroy(&p->lock);
    ferry_free(p);
}

static ferry_status start(ferry_prefetcher *p, uint64_t most_bytes, ferry_error *err)
{
    for (slot *s = p->slots; s < p->slots + p->slot_count; s++) {
        FERRY_TRY(ferry_minibatch_init(&s->minibatch, p->device, most_bytes, &p->is_stopped, err));
        s->device_bytes = ferry_minibatch_device_bytes(&s->minibatch);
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

    const size_t slot_count = (chosen.depth != 0 ? chosen.depth : DEFAULT_DEPTH) + 1;
    ferry_prefetcher *p = ferry_calloc(1, sizeof(*p) + slot_count * sizeof(slot), err);
    if (p == NULL)
        return FERRY_E_NOMEM;
    p->device = device;
    p->produce = produce;
    p->context = context;
    p->slot_count = slot_count;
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
    /* All under the lock, since a consumer who hears of it may destroy the prefetcher at once. */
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
