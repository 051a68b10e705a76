/* The monotonic clock. */
#ifndef FERRY_BASE_CLOCK_H
#define FERRY_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define FERRY_MICROSECOND UINT64_C(1000)
#define FERRY_MILLISECOND (1000 * FERRY_MICROSECOND)
#define FERRY_SECOND (1000 * FERRY_MILLISECOND)

static inline uint64_t ferry_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * FERRY_SECOND + (uint64_t)now.tv_nsec;
}

/* The time `timeout_ns` from now. If that overflows it is UINT64_MAX, which means no limit. */
static inline uint64_t ferry_deadline(uint64_t timeout_ns)
{
    uint64_t deadline = 0;
    return __builtin_add_overflow(ferry_now_ns(), timeout_ns, &deadline) ? UINT64_MAX : deadline;
}

static inline uint64_t ferry_time_until(uint64_t deadline_ns)
{
    const uint64_t now = ferry_now_ns();
    return deadline_ns > now ? deadline_ns - now : 0;
}

#endif
