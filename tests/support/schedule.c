#include "support/schedule.h"

#include <unistd.h>

#include "base/clock.h"
#include "support/strict.h"

enum {
    SMALL_SEEDS = 32,
    LARGE_SEEDS = 4,
};

static bool begin_schedule(uint64_t seed, uint64_t seeds)
{
    if (rig != &strict_rig)
        return seed == 1;
    strict_seed(seed);
    return seed <= (UNDER_SANITIZER ? (seeds + 7) / 8 : seeds);
}

static void warm_up(void)
{
    use_small_staging();
    OK(ferry_warm_up(device, &error));
}

void for_each_schedule(void (*scenario)(ferry_place place, const int64_t *bytes))
{
    static const int64_t small = 1000;
    static const int64_t large = 3000000;
    warm_up();
    for (uint64_t seed = 1; begin_schedule(seed, SMALL_SEEDS); seed++) {
        for (int place = 0; place < PLACES; place++)
            scenario((ferry_place)place, &small);
    }
    for (uint64_t seed = 1; begin_schedule(seed, LARGE_SEEDS); seed++) {
        for (int place = 0; place < PLACES; place++)
            scenario((ferry_place)place, &large);
    }
}

void for_each_seed(void (*scenario)(void))
{
    warm_up();
    for (uint64_t seed = 1; begin_schedule(seed, SMALL_SEEDS); seed++)
        scenario();
}

void stall_then_fill(ferry_stream stream, buffer *b)
{
    rig->stall(stream);
    rig->queue_fill(stream, b->memory, 0x5a, b->bytes);
    memset(b->model, 0x5a, b->bytes);
}

void queue_snapshot(ferry_stream stream, buffer *dst, const buffer *src)
{
    rig->queue_copy(stream, dst->memory, src->memory, src->bytes);
    memcpy(dst->model, src->model, src->bytes);
}

static void *pause_and_resume(void *unused)
{
    usleep(3000);
    rig->resume();
    return unused;
}

pthread_t resume_soon(void)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, pause_and_resume, NULL), 0);
    return thread;
}

void expect_pending(ferry_ticket *ticket)
{
    FAILS(ferry_ticket_wait(ticket, FERRY_DONE, 2 * FERRY_MILLISECOND, &error), FERRY_E_TIMEOUT,
          "still under way");
}

void finish(ferry_ticket *ticket)
{
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
}
