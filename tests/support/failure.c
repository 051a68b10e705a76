#include "support/failure.h"

#include <errno.h>

#include "base/alloc.h"
#include "engine/gpu_streams.h"
#include "support/disk.h"
#include "support/strict.h"

static atomic_long calls_left;
static atomic_bool keeps_failing;

static bool refuse(void)
{
    const long left = calls_left--;
    return left == 0 || (left < 0 && keeps_failing);
}

/* A GPU whose calls all fail is lost with its memory, so it only stays out of memory. */
static bool refuse_once(void)
{
    return calls_left-- == 0;
}

static int refuse_change(disk_call call)
{
    (void)call;
    return refuse() ? EIO : 0;
}

static void set_hooks(bool are_on)
{
    ferry_alloc_set_hook(are_on ? refuse : NULL);
    strict_set_hook(are_on ? refuse_once : NULL);
    disk_set_read_hook(are_on ? refuse : NULL);
    disk_set_hook(are_on ? refuse_change : NULL);
}

void stop_failing(void)
{
    set_hooks(false);
}

static ferry_status run_from_cold(ferry_status (*operation)(void), long good_calls)
{
    use_small_staging();
    ferry_pinned_trim(0);
    ferry_dedicated_streams_close();
    error = (ferry_error){0};
    calls_left = good_calls;
    set_hooks(true);
    const ferry_status status = operation();
    set_hooks(false);
    return status;
}

/*
 * Each run restarts the engine, which is slow under ThreadSanitizer or an emulator. The strict
 * device has many calls to fail, and AddressSanitizer is the build that sees the most in them.
 */
static bool takes_a_sample(void)
{
    if (UNDER_TSAN || UNDER_EMULATOR)
        return true;
    return rig == &strict_rig && !UNDER_SANITIZER && getenv("FERRY_LONG_TESTS") == NULL;
}

void fail_each_call(ferry_status (*operation)(void))
{
    const long step = takes_a_sample() ? 7 : 1;
    int failures = 0;
    for (long run = 0;; run += step) {
        keeps_failing = run % 2;
        const ferry_status status = run_from_cold(operation, run / 2);
        if (calls_left >= 0) {
            OK(status);
            break;
        }
        if (status != FERRY_OK) {
            if (status != FERRY_E_NOMEM && status != FERRY_E_DEVICE)
                FAILS(status, FERRY_E_IO, strerror(EIO));
            assert_true(error.status == status && error.message[0] != '\0');
            failures++;
        }
        OK(operation()); /* with whatever the failure left half set up, or not cleared away */
    }
    assert_true(failures > 0);
}
