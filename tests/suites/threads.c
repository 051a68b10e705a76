/* Many threads, and many transfers, sharing the one engine. */
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "base/thread_pool.h"
#include "engine/dependencies.h"
#include "support/buffer.h"

enum {
    CLIENTS = 8,
    ROOM = 1500000,
    PARTS = 20,
};

typedef struct client {
    pthread_t thread;
    unsigned seed;
    buffer source;
    buffer middle;
    ferry_stream stream;
    ferry_error failure;
} client;

static ferry_status round_trip(client *c, unsigned char *back)
{
    const size_t count = rand_r(&c->seed) % 2 ? 1 : PARTS;
    const int64_t bytes = 1 + rand_r(&c->seed) % (int)((ROOM - 100) / count);
    const size_t skew = (size_t)rand_r(&c->seed) % 100;
    ferry_pair out[PARTS];
    ferry_pair in[PARTS];
    for (size_t i = 0; i < count; i++) {
        out[i] = (ferry_pair){.dst = buffer_view(&c->middle, i * (ROOM / count), &bytes),
                              .src = buffer_view(&c->source, skew + i * (size_t)bytes, &bytes)};
        in[i] = (ferry_pair){.dst = {.data = back + i * (size_t)bytes, .shape = &bytes, .rank = 1},
                             .src = out[i].dst};
    }

    const ferry_copy_options options = on_stream(c->stream);
    ferry_ticket *ticket = NULL;
    ferry_status status = ferry_copy_many_async(out, count, &options, &ticket, &c->failure);
    if (status == FERRY_OK && rand_r(&c->seed) % 2 && c->middle.place == FERRY_PLACE_DEVICE)
        status = ferry_ticket_order_stream(ticket, c->stream, &c->failure);
    else if (status == FERRY_OK)
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &c->failure);
    if (status == FERRY_OK)
        status = ferry_copy_many(in, count, &options, &c->failure);
    if (status == FERRY_OK)
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &c->failure);
    ferry_ticket_release(ticket);

    if (status == FERRY_OK && memcmp(back, c->source.model + skew, count * (size_t)bytes) != 0)
        c->failure = (ferry_error){status = FERRY_E_IO, "the bytes came back wrong"};
    for (size_t i = 0; i < count; i++)
        memcpy(c->middle.model + out[i].dst.offset, c->source.model + out[i].src.offset,
               (size_t)bytes);
    return status;
}

static void *run_client(void *context)
{
    client *c = context;
    ferry_status status = FERRY_OK;
    for (int round = 0; round < (UNDER_TSAN ? 25 : 100) && status == FERRY_OK; round++) {
        void *back = NULL;
        status = ferry_pinned_alloc(round % 2 ? device : cpu, ROOM, &back, &c->failure);
        if (status == FERRY_OK)
            status = round_trip(c, back);
        ferry_pinned_free(back, NULL);
        /* It restarts the engine whenever it finds it idle. */
        if (round % 10 == 9 && ferry_configure(NULL, NULL) == FERRY_OK)
            ferry_pinned_trim(0);
    }
    return NULL;
}

TEST(clients_do_not_disturb_each_other)
{
    use_small_staging();
    static client clients[CLIENTS];
    for (unsigned i = 0; i < CLIENTS; i++)
        clients[i] = (client){
            .seed = i,
            .source = buffer_create((ferry_place)(i % PLACES), ROOM),
            .middle = buffer_create(i == 0 ? FERRY_PLACE_FILE : FERRY_PLACE_DEVICE, ROOM),
            .stream = rig->is_gpu && i > 2 ? rig->stream_create() : NULL,
        };
    for (client *c = clients; c < clients + CLIENTS; c++)
        assert_int_equal(pthread_create(&c->thread, NULL, run_client, c), 0);
    for (client *c = clients; c < clients + CLIENTS; c++)
        pthread_join(c->thread, NULL);
    for (client *c = clients; c < clients + CLIENTS; c++) {
        assert_string_equal(c->failure.message, "");
        buffer_destroy(&c->source);
        buffer_destroy(&c->middle);
        if (c->stream != NULL)
            rig->stream_destroy(c->stream);
    }
}

TEST(thousands_of_tickets_at_once_with_one_thread)
{
    enum {
        COUNT = 3000
    };
    static const int64_t bytes = 1000;
    static ferry_ticket *tickets[COUNT];
    OK(ferry_configure(&(ferry_config){sizeof(ferry_config), 1, 2 * MIB, 0}, &error));
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, COUNT * (size_t)bytes);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, src.bytes);
    for (size_t i = 0; i < COUNT; i++) {
        const ferry_pair pair = buffer_pair(&dst, i * (size_t)bytes, &src, i * 7, &bytes);
        OK(ferry_copy_many_async(&pair, 1, NULL, &tickets[i], &error));
    }
    for (size_t i = COUNT; i-- > 0;) {
        OK(ferry_ticket_wait(tickets[i], FERRY_DONE, FERRY_FOREVER, &error));
        assert_int_equal(ferry_ticket_progress(tickets[i]), bytes);
        ferry_ticket_release(tickets[i]);
    }
    assert_in_range(engine_stats().staging_bytes, 0, 2 * MIB);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

/* Counts the engine's threads that are asleep, and how often they have been switched out. */
static size_t count_sleepers(unsigned long *switches)
{
    glob_t paths;
    size_t count = 0;
    *switches = 0;
    assert_int_equal(glob("/proc/self/task/*/status", 0, NULL, &paths), 0);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        FILE *in = fopen(paths.gl_pathv[i], "r");
        char line[256] = "";
        const bool is_ours = in != NULL && fgets(line, sizeof(line), in) && strstr(line, "ferry-");
        while (is_ours && fgets(line, sizeof(line), in) != NULL) {
            if (strstr(line, "ctxt_switches") != NULL)
                *switches += strtoul(strchr(line, ':') + 1, NULL, 10);
            count += strstr(line, "(sleeping)") != NULL;
        }
        if (in != NULL)
            fclose(in);
    }
    globfree(&paths);
    return count;
}

TEST(idle_threads_stop_running)
{
    static const int64_t bytes = 3000000;
    use_small_staging();
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)bytes);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &bytes);
    OK(ferry_copy_many(&pair, 1, NULL, &error));

    bool is_asleep = false;
    for (int tries = 0; tries < 200 && !is_asleep; tries++) {
        unsigned long before = 0;
        unsigned long after = 0;
        const size_t threads = count_sleepers(&before);
        usleep(50000);
        is_asleep = count_sleepers(&after) == 3 && threads == 3 && after == before;
    }
    assert_true(is_asleep);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

static void note_done(void *is_done, const ferry_error *failure)
{
    *(atomic_bool *)is_done = failure == NULL;
}

TEST(a_mark_takes_no_thread_until_something_hangs_on_it)
{
    skip_unless(rig->is_gpu);
    ferry_stream stream = rig->stream_create();
    ferry_ticket *marks[2];
    for (int i = 0; i < 2; i++)
        OK(ferry_stream_mark(device, stream, &marks[i], &error));
    assert_false(ferry_engine_is_busy());
    OK(ferry_ticket_wait(marks[0], FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(marks[0]);
    ferry_ticket_release(marks[1]);

    ferry_ticket_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_stream_mark(device, stream, &marks[0], &error));
    rig->stream_sync(stream);
    OK(ferry_ticket_get_stats(marks[0], &stats, &error));
    ferry_ticket_release(marks[0]);

    static atomic_bool is_done;
    usleep(20000); /* the copiers fall asleep */
    OK(ferry_stream_mark(device, stream, &marks[0], &error));
    OK(ferry_ticket_on_done(marks[0], note_done, &is_done, &error));
    ferry_ticket_release(marks[0]);
    for (int tries = 0; tries < 10000 && !is_done; tries++)
        usleep(1000);
    assert_true(is_done);

    for (int i = 0; i < 200; i++) {
        rig->stream_sync(stream);
        OK(ferry_stream_mark(device, stream, &marks[0], &error));
        ferry_ticket_release(marks[0]);
    }
    assert_true(ferry_unfinished_jobs() < 100);
    rig->stream_sync(stream);
    rig->stream_destroy(stream);
}

/* Pieces that put each worker on the caller's CPU, as a kernel may when it wakes them. */
typedef struct crowding {
    pthread_t caller;
    cpu_set_t callers_cpu;
    cpu_set_t afterwards; /* the affinity that a piece leaves its worker with */
    atomic_int by_workers;
    atomic_bool was_affinity_changed;
} crowding;

static void crowd(void *context, size_t piece)
{
    (void)piece;
    crowding *c = context;
    if (!pthread_equal(pthread_self(), c->caller)) {
        cpu_set_t found;
        sched_getaffinity(0, sizeof(found), &found);
        if (c->by_workers++ > 0 && !CPU_EQUAL(&found, &c->afterwards))
            c->was_affinity_changed = true;
        sched_setaffinity(0, sizeof(cpu_set_t), &c->callers_cpu);
        sched_setaffinity(0, sizeof(cpu_set_t), &c->afterwards);
    }
    sched_yield();
}

static uint64_t count_moves(void)
{
    ferry_stats stats = {.struct_size = sizeof(stats)};
    OK(ferry_get_stats(&stats, &error));
    return stats.thread_moves;
}

/* Crowds the one worker until it has moved `wanted` times or run many pieces. Gives its moves. */
static uint64_t count_moves_when_crowded(bool is_confined, uint64_t wanted)
{
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
    if (CPU_COUNT(&allowed) < 2)
        skip();
    OK(ferry_configure(&(ferry_config){.struct_size = sizeof(ferry_config), .threads = 2}, &error));
    OK(ferry_threads_start(FERRY_COPIERS, &error));

    crowding c = {.caller = pthread_self()};
    CPU_SET((unsigned)sched_getcpu(), &c.callers_cpu);
    c.afterwards = is_confined ? c.callers_cpu : allowed;
    sched_setaffinity(0, sizeof(cpu_set_t), &c.callers_cpu);
    while (c.by_workers == 0)
        ferry_threads_for_each(64, crowd, &c);
    const uint64_t before = count_moves();
    while (count_moves() - before < wanted && c.by_workers < (is_confined ? 500 : 100000))
        ferry_threads_for_each(64, crowd, &c);
    sched_setaffinity(0, sizeof(allowed), &allowed);
    assert_false(c.was_affinity_changed);
    return count_moves() - before;
}

TEST(a_worker_that_shares_a_cpu_moves_and_keeps_its_affinity)
{
    assert_true(count_moves_when_crowded(false, 5) >= 5);
}

TEST(a_worker_that_the_program_has_confined_stays)
{
    assert_int_equal(count_moves_when_crowded(true, 1), 0);
}

SUITE(threads, CASE(a_mark_takes_no_thread_until_something_hangs_on_it),
      CASE(a_worker_that_shares_a_cpu_moves_and_keeps_its_affinity),
      CASE(a_worker_that_the_program_has_confined_stays), CASE(clients_do_not_disturb_each_other),
      CASE(thousands_of_tickets_at_once_with_one_thread), CASE(idle_threads_stop_running))
