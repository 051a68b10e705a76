/* A transferer's lanes: their rates, and how soon a call and a small copy get through. */
#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/random.h"

/* Random bytes on the host, a copy of them on the device, and room for a download. */
typedef struct ends {
    bench *b;
    ferry_transferer *transferer;
    size_t bytes;
    size_t piece_bytes;
    bool is_pinned;
    char *host_source;
    char *host_target;
    char *device_source;
    char *device_target;
} ends;

static ends open_ends(bench *b, size_t bytes, bool is_pinned)
{
    void *(*const alloc_host)(size_t) = is_pinned ? b->peer->alloc_pinned : bench_malloc;
    ends e = {b,
              NULL,
              bytes,
              bytes,
              is_pinned,
              alloc_host(bytes),
              alloc_host(bytes),
              b->peer->alloc(bytes),
              b->peer->alloc(bytes)};
    bench_check(b, ferry_transferer_create(b->device, &e.transferer, &b->error));
    bench_randomise(e.host_source, bytes, 3);
    memset(e.host_target, 1, bytes);
    bench_peer_copy(&(bench_copy){b->peer, e.device_source, e.host_source, bytes});
    return e;
}

static void close_ends(const ends *e)
{
    void (*const free_host)(void *) = e->is_pinned ? e->b->peer->free_pinned : free;
    ferry_transferer_destroy(e->transferer);
    free_host(e->host_source);
    free_host(e->host_target);
    e->b->peer->free(e->device_source);
    e->b->peer->free(e->device_target);
}

static void wipe_targets(const ends *e)
{
    memset(e->host_target, 1, e->bytes);
    e->b->peer->fill(e->device_target, 1, e->bytes);
    e->b->peer->sync();
}

static void check_target(const ends *e, bool is_upload)
{
    if (is_upload)
        bench_expect(e->b, e->device_target, e->host_source, e->bytes);
    else if (memcmp(e->host_target, e->host_source, e->bytes) != 0)
        bench_die("wrong result: a download of %zu bytes differs from its source", e->bytes);
}

static ferry_lane *lane_of(const ends *e, bool is_upload)
{
    return (is_upload ? ferry_transferer_uploads : ferry_transferer_downloads)(e->transferer);
}

static void queue(const ends *e, bool is_upload)
{
    char *dst = is_upload ? e->device_target : e->host_target;
    const char *src = is_upload ? e->host_source : e->device_source;
    for (size_t at = 0; at < e->bytes; at += e->piece_bytes)
        bench_check(e->b, ferry_lane_copy_bytes(lane_of(e, is_upload), dst + at, src + at,
                                                e->piece_bytes, NULL, &e->b->error));
}

static void finish(const ends *e, bool is_upload)
{
    bench_check(e->b, ferry_lane_wait(lane_of(e, is_upload), FERRY_FOREVER, &e->b->error));
}

/* ---- Rates ---- */

static void both_lanes(void *context)
{
    queue(context, true);
    queue(context, false);
    finish(context, true);
    finish(context, false);
}

static void both_streams(void *context)
{
    const ends *e = context;
    e->b->peer->copy(e->device_target, e->host_source, e->bytes);
    e->b->peer->copy_beside(e->host_target, e->device_source, e->bytes);
    e->b->peer->sync_both();
}

static void upload_lane(void *context)
{
    queue(context, true);
    finish(context, true);
}

static void upload_stream(void *context)
{
    const ends *e = context;
    for (size_t at = 0; at < e->bytes; at += e->piece_bytes)
        e->b->peer->copy(e->device_target + at, e->host_source + at, e->piece_bytes);
    e->b->peer->sync();
}

static void race_both_ways(ends *ours, ends *pinned, const char *work)
{
    bench_entrant entrants[] = {{.run = both_lanes, .context = ours},
                                {.run = both_streams, .context = pinned}};
    bench_race(entrants, 2, (bench_schedule){.rounds = 5, .burst = 3});
    wipe_targets(ours);
    both_lanes(ours);
    check_target(ours, true);
    check_target(ours, false);
    bench_report_row(ours->b,
                     &(bench_row){work, 2 * ours->bytes, entrants[0].seconds, "two streams, pinned",
                                  entrants[1].seconds, .metric = BENCH_SPEEDUP,
                                  .target = ours->is_pinned ? 0.95 : 0});
}

static void race_pieces(ends e, size_t count, size_t piece_bytes, const char *work)
{
    e.bytes = count * piece_bytes;
    e.piece_bytes = piece_bytes;
    bench_entrant entrants[] = {{.run = upload_lane, .context = &e},
                                {.run = upload_stream, .context = &e}};
    bench_race(entrants, 2, (bench_schedule){.rounds = 3, .burst = 3});
    wipe_targets(&e);
    upload_lane(&e);
    check_target(&e, true);
    bench_report_row(e.b, &(bench_row){work, e.bytes, entrants[0].seconds, "one stream",
                                       entrants[1].seconds, .metric = BENCH_SPEEDUP});
}

void bench_lanes(bench *b)
{
    ends pinned = open_ends(b, GIB, true);
    ends pageable = open_ends(b, GIB, false);
    race_both_ways(&pinned, &pinned, "1 GiB each way at once, pinned");
    race_both_ways(&pageable, &pinned, "1 GiB each way at once, pageable");
    race_pieces(pinned, 256, MIB, "256 x 1 MiB up one lane, pinned");
    race_pieces(pageable, 256, MIB, "256 x 1 MiB up one lane, pageable");
    race_pieces(pinned, 1000, 4 * KIB, "1,000 x 4 KiB up one lane, pinned");
    race_pieces(pageable, 1000, 4 * KIB, "1,000 x 4 KiB up one lane, pageable");
    close_ends(&pageable);
    close_ends(&pinned);
}

/* ---- Latencies ---- */

enum {
    SMALL_COPIES = 200
};

static void queue_upload(void *context)
{
    queue(context, true);
}

static void finish_upload(void *context)
{
    finish(context, true);
}

static void time_queueing(ends e)
{
    e.bytes = e.piece_bytes = GIB;
    bench_entrant call = {.run = queue_upload, .context = &e, .after = finish_upload};
    for (int is_rested = 0; is_rested < 2; is_rested++) {
        bench_race(&call, 1, (bench_schedule){.rounds = 1, .burst = 21, .is_rested = is_rested});
        bench_report_amount(
            e.b, is_rested ? "queueing 1 GiB pageable, from rest" : "queueing 1 GiB pageable",
            call.seconds * 1e6, "us", 50);
    }
    check_target(&e, true);
}

/* Only those count that the large transfer outlasts. */
static void time_small_copies(const ends *large, const ends *small, bool is_upload)
{
    double times[SMALL_COPIES];
    for (size_t count = 0; count < SMALL_COPIES; finish(large, is_upload)) {
        queue(large, is_upload);
        for (long pause = 0; count < SMALL_COPIES; pause = (pause + 377000) % 1000000) {
            nanosleep(&(struct timespec){.tv_nsec = 1000000 + pause}, NULL);
            const double began = bench_now();
            queue(small, is_upload);
            finish(small, is_upload);
            times[count] = (bench_now() - began) * 1e6;
            if (ferry_lane_wait(lane_of(large, is_upload), 0, NULL) != FERRY_E_TIMEOUT)
                break;
            count++;
        }
    }
    check_target(large, is_upload);
    check_target(small, is_upload);
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        char work[64];
        snprintf(work, sizeof(work), "64 KiB beside 4 GiB, %s %s, %s",
                 large->is_pinned ? "pinned" : "pageable", is_upload ? "up" : "down",
                 is_tail ? "99%" : "median");
        bench_report_amount(large->b, work,
                            bench_quantile(times, SMALL_COPIES, is_tail ? 0.99 : 0.5), "us", 1000);
    }
}

void bench_latency(bench *b)
{
    ends large = open_ends(b, 4 * GIB, false);
    time_queueing(large);
    for (int is_pinned = 0; is_pinned < 2; is_pinned++) {
        char *const hosts[] = {large.host_source, large.host_target};
        for (int i = 0; i < 2 && is_pinned; i++)
            bench_check(b, ferry_pinned_register(b->device, hosts[i], large.bytes, &b->error));
        large.is_pinned = is_pinned;
        wipe_targets(&large);
        const ends small = open_ends(b, 64 * KIB, is_pinned);
        time_small_copies(&large, &small, true);
        time_small_copies(&large, &small, false);
        close_ends(&small);
        for (int i = 0; i < 2 && is_pinned; i++)
            bench_check(b, ferry_pinned_unregister(b->device, hosts[i], &b->error));
    }
    large.is_pinned = false;
    close_ends(&large);
}
