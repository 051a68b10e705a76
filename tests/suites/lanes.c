/* Transferers: failing, cancelling, callbacks, and long and shared lanes. */
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

#include "support/lanes.h"

static const int64_t large = 3000000;

TEST(an_empty_lane_is_done)
{
    const lanes l = lanes_create(device);
    OK(ferry_lane_wait(l.up, 0, &error));
    ferry_lane_cancel(l.up);
    OK(ferry_lane_copy(l.up, NULL, 0, NULL, &error));
    OK(ferry_lane_copy_bytes(l.down, NULL, NULL, 0, NULL, &error));
    assert_true((lane_stream(l.up) == FERRY_STREAM_NONE) == !rig->is_gpu);
    ferry_ticket *mark = lane_mark(l.down);
    ferry_transferer_destroy(l.transferer);
    OK(ferry_ticket_wait(mark, FERRY_DONE, 0, &error));
    ferry_ticket_release(mark);

    mark = stream_mark(FERRY_STREAM_NONE);
    OK(ferry_ticket_wait(mark, FERRY_DONE, 0, &error));
    ferry_ticket_release(mark);
    ferry_transferer_destroy(NULL);
}

TEST(a_mark_polls_as_done_as_soon_as_its_stream_is)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    ferry_stream stream = rig->stream_create();
    for (int round = 0; round < 20; round++) {
        rig->stall(stream);
        ferry_ticket *marks[] = {stream_mark(stream), stream_mark(stream)};
        ferry_ticket_release(marks[1]);
        FAILS(ferry_ticket_wait(marks[0], FERRY_DONE, 0, &error), FERRY_E_TIMEOUT, "under way");
        rig->resume();
        rig->stream_sync(stream);
        OK(ferry_ticket_wait(marks[0], FERRY_DONE, 0, &error));
        ferry_ticket_release(marks[0]);
    }
    rig->stream_destroy(stream);
}

TEST(a_refused_copy_leaves_the_lane_going)
{
    const lanes l = lanes_create(device);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 1000);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, 1000);
    buffer file = buffer_create(FERRY_PLACE_FILE, 1000);
    const int64_t bytes = 1000;
    const ferry_pair to_file = {buffer_view(&file, 0, &bytes), buffer_view(&there, 0, &bytes), "w",
                                NULL};
    FAILS(ferry_lane_copy(l.up, &to_file, 1, NULL, &error), FERRY_E_INVALID, "copy to buffer-");
    FAILS(ferry_lane_copy_bytes(l.up, there.memory + 1, there.memory, 9, NULL, &error),
          FERRY_E_INVALID, "overlaps");
    FAILS(ferry_lane_copy_bytes(NULL, there.memory, here.memory, 9, NULL, &error), FERRY_E_INVALID,
          "lane is NULL");
    FAILS(ferry_lane_follow(l.up, NULL, &error), FERRY_E_INVALID, "ticket is NULL");
    if (rig->is_gpu) {
        FAILS(ferry_lane_copy_bytes(l.up, here.memory, there.memory, 9, NULL, &error),
              FERRY_E_INVALID, "the upload lane of cuda:0 cannot copy to host memory");
        FAILS(ferry_lane_copy_bytes(l.down, there.memory, here.memory, 9, NULL, &error),
              FERRY_E_INVALID, "the download lane of cuda:0 cannot copy from host memory");
    }
    lane_copy(l.up, &there, &here);
    lane_wait(l.up);
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&there);
    buffer_destroy(&here);
    buffer_destroy(&file);
}

TEST(a_failure_stops_the_lane_and_its_followers_until_it_is_reset)
{
    const lanes l = lanes_create(device);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    buffer file = buffer_create(FERRY_PLACE_FILE, (size_t)large);
    const ferry_pair pair = {buffer_view(&there, 0, &large), buffer_view(&file, 0, &large), NULL,
                             NULL};
    ferry_copy_plan *plan = NULL;
    OK(ferry_copy_plan_create(&pair, 1, NULL, &plan, &error));
    assert_int_equal(truncate(ferry_file_path(file.file), 0), 0);
    file.bytes = 0;

    ferry_ticket *failed = NULL;
    OK(ferry_lane_run(l.up, plan, 0, 0, &failed, &error));
    OK(ferry_lane_follow(l.down, failed, &error));
    OK(ferry_lane_copy_bytes(l.down, here.memory, there.memory, here.bytes, NULL, &error));
    FAILS(ferry_ticket_wait(failed, FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_IO, "buffer-");
    OK(ferry_lane_copy_bytes(l.up, there.memory, here.memory, here.bytes, NULL, &error));
    ferry_ticket *later = lane_mark(l.up);
    FAILS(ferry_ticket_order_stream(later, NULL, &error), FERRY_E_IO, "buffer-");
    FAILS(ferry_lane_wait(l.down, FERRY_FOREVER, &error), FERRY_E_IO, "buffer-");
    FAILS(ferry_lane_wait(l.up, FERRY_FOREVER, &error), FERRY_E_IO, "buffer-");
    FAILS(ferry_lane_wait(l.up, 0, &error), FERRY_E_IO, "buffer-"); /* for another waiter */
    buffer_check(&there);
    buffer_check(&here);

    ferry_lane_reset(l.up);
    ferry_lane_reset(l.down);
    lane_copy(l.up, &there, &here);
    lane_wait(l.up);
    lane_wait(l.down);
    ferry_ticket_release(failed);
    ferry_ticket_release(later);
    ferry_copy_plan_release(plan);
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&there);
    buffer_destroy(&here);
    buffer_destroy(&file);
}

static void cancel_behind_a_stall(ferry_place place, const int64_t *bytes)
{
    const lanes l = lanes_create(device);
    ferry_stream compute = rig->stream_create();
    buffer there = buffer_create(FERRY_PLACE_DEVICE, (size_t)*bytes);
    buffer src = buffer_create(place, (size_t)*bytes);
    const ferry_pair pair = {buffer_view(&there, 0, bytes), buffer_view(&src, 0, bytes), NULL,
                             NULL};
    rig->stall(compute);
    lane_follow(l.up, stream_mark(compute));
    for (int i = 0; i < 3; i++)
        OK(ferry_lane_copy(l.up, &pair, 1, NULL, &error));
    ferry_ticket *mark = lane_mark(l.up);
    if (random_below(2) == 0)
        ferry_lane_cancel(l.up);
    else
        ferry_ticket_cancel(mark);
    FAILS(ferry_ticket_order_stream(mark, compute, &error), FERRY_E_CANCELLED, "cancelled");
    FAILS(ferry_lane_wait(l.up, FERRY_FOREVER, &error), FERRY_E_CANCELLED, "cancelled");
    buffer_check(&there);

    ferry_lane_reset(l.up);
    lane_wait(l.up);
    rig->resume();
    lane_copy(l.up, &there, &src);
    ferry_ticket_release(mark);
    ferry_transferer_destroy(l.transferer);
    rig->stream_sync(compute);
    rig->stream_destroy(compute);
    buffer_destroy(&there);
    buffer_destroy(&src);
}

TEST(cancelling_frees_a_lane_from_stalled_compute)
{
    skip_unless(rig->is_gpu);
    for_each_schedule(cancel_behind_a_stall);
}

TEST(a_cancelled_lane_still_waits_for_kernels_on_its_stream)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    const lanes l = lanes_create(device);
    rig->stall(lane_stream(l.up));
    ferry_ticket *mark = lane_mark(l.up);
    ferry_lane_cancel(l.up);
    FAILS(ferry_ticket_wait(mark, FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_CANCELLED, "");
    FAILS(ferry_lane_wait(l.up, 1000000, &error), FERRY_E_TIMEOUT, "under way");
    if (rig == &strict_rig)                /* a real GPU may unpin only after the stall */
        OK(ferry_configure(NULL, &error)); /* the wait has left nothing in flight */
    rig->resume();
    FAILS(ferry_lane_wait(l.up, FERRY_FOREVER, &error), FERRY_E_CANCELLED, "cancelled");
    ferry_ticket_release(mark);
    ferry_transferer_destroy(l.transferer);
}

/* The driver would block its caller after about a thousand. */
TEST(thousands_of_copies_queue_behind_a_stall_and_land_in_order)
{
    OK(ferry_warm_up(device, &error));
    const lanes l = lanes_create(device);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 100000);
    buffer sources[] = {buffer_create(FERRY_PLACE_PAGEABLE, 100000),
                        buffer_create(FERRY_PLACE_PINNED, 100000)};
    if (rig->is_gpu) {
        rig->stall(NULL);
        lane_follow(l.up, stream_mark(NULL));
    }
    for (int i = 0; i < 3000; i++) {
        const int64_t bytes = 1 + (int64_t)random_below(5000);
        const ferry_pair pair = buffer_pair(&there, random_below(95000), &sources[random_below(2)],
                                            random_below(95000), &bytes);
        OK(ferry_lane_copy(l.up, &pair, 1, NULL, &error));
    }
    if (rig->is_gpu)
        rig->resume();
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&there);
    buffer_destroy(&sources[0]);
    buffer_destroy(&sources[1]);
}

TEST(a_transfer_long_enough_to_change_rails_arrives_whole)
{
    skip_unless(rig->is_gpu);
    const lanes l = lanes_create(device);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 60 * MIB);
    buffer pinned = buffer_create(FERRY_PLACE_PINNED, 60 * MIB);
    buffer back = buffer_create(FERRY_PLACE_PAGEABLE, 60 * MIB);
    lane_copy(l.up, &there, &pinned);
    lane_follow(l.down, lane_mark(l.up));
    lane_copy(l.down, &back, &there);
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&there);
    buffer_destroy(&pinned);
    buffer_destroy(&back);
}

/* ---- Callbacks ---- */

enum {
    CALLS = 20
};

static struct {
    sem_t called;
    int count;
    ferry_status statuses[CALLS];
    intptr_t order[CALLS];
    pthread_t thread;
    const buffer *arrived; /* a download that is done before any call */
    bool saw_stale_data;
} calls;

static void note_call(void *context, const ferry_error *failure)
{
    calls.order[calls.count] = (intptr_t)context;
    calls.statuses[calls.count++] = failure != NULL ? failure->status : FERRY_OK;
    calls.thread = pthread_self();
    if (calls.arrived != NULL)
        calls.saw_stale_data |=
            memcmp(calls.arrived->memory, calls.arrived->model, calls.arrived->bytes) != 0;
    sem_post(&calls.called);
}

static void begin_calls(const buffer *arrived)
{
    memset(&calls, 0, sizeof(calls));
    sem_init(&calls.called, 0, 0);
    calls.arrived = arrived;
}

static void call_when_done(ferry_ticket *ticket, uint64_t number)
{
    OK(ferry_ticket_on_done(ticket, note_call, ferry_pointer(number), &error));
    ferry_ticket_release(ticket);
}

TEST(callbacks_come_in_order_after_the_data_with_nobody_waiting)
{
    const lanes l = lanes_create(device);
    buffer there = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    begin_calls(&here);
    lane_copy(l.down, &here, &there);
    for (uint64_t i = 0; i < CALLS - 1; i++)
        call_when_done(lane_mark(l.down), i);
    for (int i = 0; i < CALLS - 1; i++)
        sem_wait(&calls.called);
    call_when_done(stream_mark(FERRY_STREAM_NONE), CALLS - 1); /* done already */
    sem_wait(&calls.called);

    for (int i = 0; i < CALLS; i++)
        assert_true(calls.order[i] == i && calls.statuses[i] == FERRY_OK);
    assert_false(calls.saw_stale_data || pthread_equal(calls.thread, pthread_self()));
    ferry_transferer_destroy(l.transferer);
    buffer_destroy(&there);
    buffer_destroy(&here);
}

TEST(a_callback_hears_of_a_failure)
{
    skip_unless(rig->is_gpu);
    OK(ferry_warm_up(device, &error));
    const lanes l = lanes_create(device);
    begin_calls(NULL);
    rig->stall(NULL);
    lane_follow(l.up, stream_mark(NULL));
    call_when_done(lane_mark(l.up), 0);
    assert_int_equal(sem_trywait(&calls.called), -1);
    ferry_lane_cancel(l.up);
    sem_wait(&calls.called);
    assert_int_equal(calls.statuses[0], FERRY_E_CANCELLED);
    rig->resume();
    rig->stream_sync(NULL);
    ferry_transferer_destroy(l.transferer);
}

static void release_own_ticket(void *ticket, const ferry_error *failure)
{
    ferry_ticket_release(ticket);
    if (failure == NULL)
        sem_post(&calls.called);
}

TEST(a_callback_may_release_its_own_ticket)
{
    begin_calls(NULL);
    for (int round = 0; round < 1000; round++) {
        ferry_ticket *mark = stream_mark(NULL);
        OK(ferry_ticket_on_done(mark, release_own_ticket, mark, &error));
        sem_wait(&calls.called);
    }
    assert_int_equal(sem_trywait(&calls.called), -1);
}

typedef struct background_copy {
    lanes lanes;
    buffer there;
    buffer here;
    ferry_status status;
} background_copy;

static void copy_in_callback(void *context, const ferry_error *failure)
{
    background_copy *e = context;
    e->status = failure != NULL ? failure->status
                                : ferry_lane_copy_bytes(e->lanes.down, e->here.memory,
                                                        e->there.memory, e->here.bytes, NULL, NULL);
    ferry_transferer_destroy(e->lanes.transferer);
    sem_post(&calls.called);
}

TEST(a_callback_may_copy_and_wait)
{
    background_copy e = {lanes_create(device), buffer_create(FERRY_PLACE_DEVICE, (size_t)large),
                         buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large), FERRY_E_INVALID};
    begin_calls(NULL);
    memcpy(e.here.model, e.there.model, e.here.bytes);
    ferry_ticket *mark = lane_mark(e.lanes.up);
    OK(ferry_ticket_on_done(mark, copy_in_callback, &e, &error));
    ferry_ticket_release(mark);
    sem_wait(&calls.called);
    assert_int_equal(e.status, FERRY_OK);
    buffer_destroy(&e.there);
    buffer_destroy(&e.here);
}

/* ---- Threads ---- */

enum {
    CLIENTS = 6,
    ROOM = 700000,
};

typedef struct client {
    pthread_t thread;
    unsigned seed;
    lanes lanes;
    buffer source;
    buffer middle;
    ferry_error failure;
} client;

static ferry_status round_trip(client *c, unsigned char *back)
{
    const size_t bytes = 1 + (size_t)rand_r(&c->seed) % (ROOM - 100);
    const unsigned char *from = c->source.memory + rand_r(&c->seed) % 100;
    ferry_ticket *mark = NULL;
    ferry_error *err = &c->failure;
    if (ferry_lane_copy_bytes(c->lanes.up, c->middle.memory, from, bytes, NULL, err) ||
        ferry_lane_mark(c->lanes.up, &mark, err) || ferry_lane_follow(c->lanes.down, mark, err) ||
        ferry_lane_copy_bytes(c->lanes.down, back, c->middle.memory, bytes, NULL, err) ||
        ferry_lane_wait(c->lanes.down, FERRY_FOREVER, err))
        return err->status;
    ferry_ticket_release(mark);
    if (memcmp(back, from, bytes) != 0)
        *err = (ferry_error){FERRY_E_IO, "the bytes came back changed"};
    return err->status;
}

static void *run_client(void *context)
{
    unsigned char *back = malloc(ROOM);
    for (int trip = 0; trip < 40 && round_trip(context, back) == FERRY_OK;)
        trip++;
    free(back);
    return NULL;
}

TEST(threads_share_transferers_and_the_engine)
{
    use_small_staging();
    client clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++)
        clients[i] = (client){
            .seed = (unsigned)i,
            .lanes = i % 2 ? clients[i - 1].lanes : lanes_create(device),
            .source = buffer_create(i % 3 ? FERRY_PLACE_PAGEABLE : FERRY_PLACE_PINNED, ROOM),
            .middle = buffer_create(FERRY_PLACE_DEVICE, ROOM),
        };
    for (client *c = clients; c < clients + CLIENTS; c++)
        pthread_create(&c->thread, NULL, run_client, c);
    for (client *c = clients; c < clients + CLIENTS; c++)
        pthread_join(c->thread, NULL);
    for (int i = 0; i < CLIENTS; i++) {
        assert_string_equal(clients[i].failure.message, "");
        lane_copy(clients[i].lanes.up, &clients[i].middle, &clients[i].source);
        lane_wait(clients[i].lanes.up);
        buffer_destroy(&clients[i].source);
        buffer_destroy(&clients[i].middle);
        if (i % 2)
            ferry_transferer_destroy(clients[i].lanes.transferer);
    }
}

SUITE(lanes, CASE(an_empty_lane_is_done), CASE(a_mark_polls_as_done_as_soon_as_its_stream_is),
      CASE(a_refused_copy_leaves_the_lane_going),
      CASE(a_failure_stops_the_lane_and_its_followers_until_it_is_reset),
      CASE(cancelling_frees_a_lane_from_stalled_compute),
      CASE(thousands_of_copies_queue_behind_a_stall_and_land_in_order),
      CASE(a_transfer_long_enough_to_change_rails_arrives_whole),
      CASE(callbacks_come_in_order_after_the_data_with_nobody_waiting),
      CASE(a_callback_hears_of_a_failure), CASE(a_callback_may_copy_and_wait),
      CASE(a_callback_may_release_its_own_ticket),
      CASE(a_cancelled_lane_still_waits_for_kernels_on_its_stream),
      CASE(threads_share_transferers_and_the_engine))
