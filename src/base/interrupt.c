#include "base/interrupt.h"

#include "base/numbers.h"

static _Thread_local ferry_interrupt *innermost;

void ferry_interrupt_begin(ferry_interrupt *interrupt)
{
    interrupt->outer = innermost;
    innermost = interrupt;
}

void ferry_interrupt_end(const ferry_interrupt *interrupt)
{
    innermost = interrupt->outer;
}

bool ferry_interrupt_is_possible(void)
{
    return innermost != NULL && innermost->keep_waiting != NULL;
}

ferry_status ferry_interrupt_check(ferry_error *err)
{
    ferry_interrupt *interrupt = innermost;
    if (!ferry_interrupt_is_possible())
        return FERRY_OK;
    if (!interrupt->has_fired && ferry_now_ns() >= interrupt->next_poll_ns) {
        innermost = NULL; /* the callback may itself call the library */
        interrupt->has_fired = !interrupt->keep_waiting(interrupt->context);
        innermost = interrupt;
        interrupt->next_poll_ns = ferry_deadline(FERRY_INTERRUPT_POLL_NS / 2);
    }
    return interrupt->has_fired ? ferry_fail(err, FERRY_E_CANCELLED, "the transfer was cancelled")
                                : FERRY_OK;
}

void ferry_interrupt_report_bytes(size_t bytes)
{
    if (innermost != NULL && innermost->on_bytes != NULL)
        innermost->on_bytes(innermost->context, bytes);
}

ferry_status ferry_interrupt_sleep(uint64_t duration_ns, ferry_error *err)
{
    const uint64_t deadline_ns = ferry_deadline(duration_ns);
    for (uint64_t left; (left = ferry_time_until(deadline_ns)) > 0;) {
        FERRY_TRY(ferry_interrupt_check(err));
        const struct timespec step = {.tv_nsec = (long)ferry_min(left, FERRY_INTERRUPT_POLL_NS)};
        nanosleep(&step, NULL);
    }
    return FERRY_OK;
}
