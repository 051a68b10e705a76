/*
 * How a wait deep inside a source learns that its result is no longer wanted. The code between,
 * such as a format's parser, knows nothing of it, so the question is kept for each thread.
 */
#ifndef FERRY_BASE_INTERRUPT_H
#define FERRY_BASE_INTERRUPT_H

#include "base/clock.h"
#include "base/error.h"

/* A wait asks at least this often. */
#define FERRY_INTERRUPT_POLL_NS (50 * FERRY_MILLISECOND)

typedef struct ferry_interrupt {
    bool (*keep_waiting)(void *context);           /* NULL always waits */
    void (*on_bytes)(void *context, size_t bytes); /* optional */
    void *context;
    /* Only interrupt.c uses these: */
    struct ferry_interrupt *outer;
    uint64_t next_poll_ns;
    bool has_fired;
} ferry_interrupt;

/* Between these two calls, the thread's waits ask `interrupt`. Scopes may nest. */
void ferry_interrupt_begin(ferry_interrupt *interrupt);
void ferry_interrupt_end(const ferry_interrupt *interrupt);

bool ferry_interrupt_is_possible(void);

/* FERRY_E_CANCELLED if the wait should end. It may run the user's code, so hold no lock. */
ferry_status ferry_interrupt_check(ferry_error *err);

/* Tells whoever waits that a long read has received this many more bytes. */
void ferry_interrupt_report_bytes(size_t bytes);

ferry_status ferry_interrupt_sleep(uint64_t duration_ns, ferry_error *err);

#endif
