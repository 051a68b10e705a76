/* Single copies between the host and the device. */
#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>

#include "bench/random.h"

/* The same random bytes on the host and on the device, and somewhere for each to be copied to. */
typedef struct arena {
    bench *b;
    bool is_pinned;
    size_t bytes;
    char *host_source;
    char *host_target;
    char *device_source;
    char *device_target;
} arena;

typedef struct trial {
    arena *a;
    bool is_upload;
    bool rotates; /* each run reads another part of the source, which no cache then holds */
    size_t offset;
    bench_copy copy;
} trial;

static arena open_arena(bench *b, size_t bytes, bool is_pinned)
{
    void *(*const alloc_host)(size_t) = is_pinned ? b->peer->alloc_pinned : bench_malloc;
    arena a = {b,
               is_pinned,
               bytes,
               alloc_host(bytes),
               alloc_host(bytes),
               b->peer->alloc(bytes),
               b->peer->alloc(bytes)};
    bench_randomise(a.host_source, bytes, 1);
    memset(a.host_target, 1, bytes);
    b->peer->fill(a.device_target, 1, bytes);
    bench_peer_copy(&(bench_copy){b->peer, a.device_source, a.host_source, bytes});
    return a;
}

static void close_arena(const arena *a)
{
    void (*const free_host)(void *) = a->is_pinned ? a->b->peer->free_pinned : free;
    free_host(a->host_source);
    free_host(a->host_target);
    a->b->peer->free(a->device_source);
    a->b->peer->free(a->device_target);
}

static void aim(void *context)
{
    trial *t = context;
    if (t->rotates)
        t->offset = (t->offset + t->copy.bytes) % t->a->bytes;
    t->copy.src = (t->is_upload ? t->a->host_source : t->a->device_source) + t->offset;
    t->copy.dst = t->is_upload ? t->a->device_target : t->a->host_target;
}

static void run_ours(void *context)
{
    const trial *t = context;
    bench *b = t->a->b;
    bench_check(b,
                ferry_copy_bytes(t->copy.dst, t->copy.src, t->copy.bytes, &b->options, &b->error));
}

static void run_peer(void *context)
{
    bench_peer_copy(&((trial *)context)->copy);
}

static void check(trial *t)
{
    const bench *b = t->a->b;
    aim(t);
    if (t->is_upload)
        b->peer->fill(t->copy.dst, 0xa5, t->copy.bytes);
    else
        memset(t->copy.dst, 0xa5, t->copy.bytes);
    b->peer->sync();
    run_ours(t);
    bench_expect(b, t->copy.dst, t->a->host_source + t->offset, t->copy.bytes);
}

/* Fills in the rest of `row`, whose `work` only has to say what is special, and reports it. */
static void compare(trial t, bench_schedule schedule, bench_row row)
{
    bench *b = t.a->b;
    t.copy = (bench_copy){.peer = b->peer, .bytes = row.bytes};
    /* With pinned memory the peer's copy is L, on the very same pages. */
    bench_entrant entrants[] = {
        {.run = run_ours, .context = &t, .before = aim},
        {.run = run_peer, .context = &t, .before = aim},
        t.a->is_pinned ? (bench_entrant){0} : bench_link_open(b, row.bytes, t.is_upload),
    };
    bench_race(entrants, 3, schedule);
    bench_link_close(&entrants[2]);
    check(&t);

    const size_t unit = row.bytes >= GIB ? 2 : row.bytes >= MIB;
    char work[80];
    snprintf(work, sizeof(work), "%zu %ciB %s %s%s%s", (size_t)row.bytes >> 10 * (unit + 1),
             "KMG"[unit], t.a->is_pinned ? "pinned" : "pageable", t.is_upload ? "up" : "down",
             row.work != NULL ? row.work : "", schedule.is_rested ? ", from rest" : "");
    row.work = work;
    row.seconds = entrants[0].seconds;
    row.baseline = b->peer->copy_name;
    row.baseline_seconds = entrants[1].seconds;
    row.link_seconds = entrants[t.a->is_pinned ? 1 : 2].seconds;
    bench_report_row(b, &row);
}

static bench_schedule schedule_for(size_t bytes, bool is_rested)
{
    if (bytes > 16 * MIB)
        return (bench_schedule){3, 3, is_rested};
    return is_rested ? (bench_schedule){3, 7, true} : (bench_schedule){5, 21, false};
}

void bench_large(bench *b)
{
    arena a = open_arena(b, GIB, false);
    compare((trial){.a = &a, .is_upload = true}, schedule_for(GIB, false),
            (bench_row){.bytes = GIB, .target = 0.92});
    compare((trial){.a = &a}, schedule_for(GIB, false), (bench_row){.bytes = GIB, .target = 0.90});
    close_arena(&a);
}

void bench_medium(bench *b)
{
    arena a = open_arena(b, GIB, false);
    for (int is_rested = 0; is_rested < 2; is_rested++)
        compare((trial){.a = &a, .is_upload = true, .rotates = true},
                (bench_schedule){5, 21, is_rested},
                (bench_row){.work = ", uncached", .bytes = 16 * MIB, .target = 0.75});
    close_arena(&a);
}

void bench_pinned(bench *b)
{
    arena a = open_arena(b, GIB, true);
    for (int is_upload = 1; is_upload >= 0; is_upload--) {
        for (size_t bytes = 4 * KIB; bytes <= GIB; bytes *= 8) {
            const bench_row row =
                bytes < 16 * MIB
                    ? (bench_row){.bytes = bytes, .metric = BENCH_OVERHEAD, .target = 1}
                    : (bench_row){.bytes = bytes, .target = 0.98};
            compare((trial){.a = &a, .is_upload = is_upload}, schedule_for(bytes, false), row);
        }
    }
    close_arena(&a);
}

void bench_sizes(bench *b)
{
    arena a = open_arena(b, 64 * MIB, false);
    for (int is_rested = 0; is_rested < 2; is_rested++) {
        for (int is_upload = 1; is_upload >= 0; is_upload--) {
            for (size_t bytes = 4 * KIB; bytes <= a.bytes; bytes *= bytes < 4 * MIB ? 2 : 4)
                compare((trial){.a = &a, .is_upload = is_upload}, schedule_for(bytes, is_rested),
                        (bench_row){.bytes = bytes, .metric = BENCH_OVERHEAD, .target = 1});
        }
    }
    close_arena(&a);
}

/* The engine then sizes itself anew, with its default settings. */
void bench_cores(bench *b)
{
    arena a = open_arena(b, GIB, false);
    for (int cores = 2; cores <= 8 && cores <= bench_core_count(); cores *= 2) {
        char work[32];
        snprintf(work, sizeof(work), ", %d cores", cores);
        bench_confine(b, cores);
        for (int is_upload = 1; is_upload >= 0; is_upload--)
            compare((trial){.a = &a, .is_upload = is_upload}, (bench_schedule){1, 5, false},
                    (bench_row){.work = work, .bytes = GIB});
    }
    bench_confine(b, bench_core_count());
    close_arena(&a);
}
