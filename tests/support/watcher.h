/* A progress function that records what it is told, and cancels at a chosen call. */
#ifndef TESTS_WATCHER_H
#define TESTS_WATCHER_H

#include "support/harness.h"

typedef struct watcher {
    int cancelling_call; /* counted from 1; 0 never cancels */
    bool skips_repeats;  /* a call that reports no more bytes is not counted */
    int calls;
    uint64_t done;
    uint64_t total;
} watcher;

static inline bool watch(void *context, uint64_t done, uint64_t total)
{
    watcher *w = context;
    assert_true(done <= total && (done >= w->done || !w->skips_repeats));
    if (w->skips_repeats && done == w->done)
        return true;
    w->done = done;
    w->total = total;
    return ++w->calls != w->cancelling_call;
}

#endif
