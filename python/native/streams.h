/* The streams that a transfer must follow. */
#ifndef NATIVE_STREAMS_H
#define NATIVE_STREAMS_H

#include "native.h"

typedef struct stream_ref {
    ferry_device *gpu;
    ferry_stream stream;
} stream_ref;

/* A set starts as zeros, and needs no clean-up. */
typedef struct stream_set {
    int count;
    stream_ref items[32];
} stream_set;

bool streams_have(const stream_set *set, stream_ref ref);
bool streams_add(stream_set *set, stream_ref ref);
bool streams_add_all(stream_set *set, const stream_set *more);

/* The library follows one stream, so this makes one of them wait for the others. */
bool streams_join(const stream_set *set, ferry_stream *joined);

#endif
