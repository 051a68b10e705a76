/* Small arithmetic helpers. */
#ifndef FERRY_BASE_NUMBERS_H
#define FERRY_BASE_NUMBERS_H

#include <stdint.h>

#define FERRY_KIB UINT64_C(1024)
#define FERRY_MIB (1024 * FERRY_KIB)
#define FERRY_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum {
    FERRY_CACHE_LINE = 64
};

static inline uint64_t ferry_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t ferry_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t ferry_clamp(uint64_t value, uint64_t low, uint64_t high)
{
    return ferry_min(ferry_max(value, low), high);
}

static inline int64_t ferry_least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* `value` is not negative, and `divisor` is positive. */
static inline int64_t ferry_divide_up(int64_t value, int64_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

static inline int64_t ferry_gcd(int64_t a, int64_t b)
{
    while (b != 0) {
        const int64_t remainder = a % b;
        a = b;
        b = remainder;
    }
    return a;
}

/* `alignment` is a power of two. */
static inline uint64_t ferry_align_down(uint64_t value, uint64_t alignment)
{
    return value & ~(alignment - 1);
}

static inline uint64_t ferry_align_up(uint64_t value, uint64_t alignment)
{
    return ferry_align_down(value + alignment - 1, alignment);
}

/* Rounded down; `value` is not 0. */
static inline unsigned ferry_log2(uint64_t value)
{
    return 63U - (unsigned)__builtin_clzll(value);
}

/* Plans keep addresses as numbers, because a file offset takes the same field. */
static inline void *ferry_pointer(uint64_t address)
{
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

/*
 * For a loop that reads forward through uncached memory. The CPU's own prefetcher stops at the end
 * of each page.
 */
static inline void ferry_prefetch_ahead(const void *at)
{
    __builtin_prefetch(ferry_pointer((uintptr_t)at + 2048));
}

/* Any address will do, also one that is not mapped. */
static inline void ferry_prefetch_to_l2(uint64_t address)
{
    __builtin_prefetch(ferry_pointer(address), 0, 2);
}

#endif
