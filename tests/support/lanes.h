/* Short forms of the transferer's calls, each of which must succeed. */
#ifndef TESTS_LANES_H
#define TESTS_LANES_H

#include "support/schedule.h"

typedef struct lanes {
    ferry_transferer *transferer;
    ferry_lane *up;
    ferry_lane *down;
} lanes;

static inline lanes lanes_create(ferry_device *on)
{
    ferry_transferer *made = NULL;
    OK(ferry_transferer_create(on, &made, &error));
    return (lanes){made, ferry_transferer_uploads(made), ferry_transferer_downloads(made)};
}

/* All of `src`. The model takes the copy at once. */
static inline void lane_copy(ferry_lane *lane, buffer *dst, const buffer *src)
{
    const int64_t bytes = (int64_t)src->bytes;
    const ferry_pair pair = buffer_pair(dst, 0, src, 0, &bytes);
    OK(ferry_lane_copy(lane, &pair, 1, NULL, &error));
}

static inline ferry_ticket *lane_mark(ferry_lane *lane)
{
    ferry_ticket *mark = NULL;
    OK(ferry_lane_mark(lane, &mark, &error));
    return mark;
}

static inline ferry_ticket *stream_mark(ferry_stream stream)
{
    ferry_ticket *mark = NULL;
    OK(ferry_stream_mark(device, stream, &mark, &error));
    return mark;
}

/* Releases the mark. */
static inline void lane_follow(ferry_lane *lane, ferry_ticket *mark)
{
    OK(ferry_lane_follow(lane, mark, &error));
    ferry_ticket_release(mark);
}

static inline void lane_wait(ferry_lane *lane)
{
    OK(ferry_lane_wait(lane, FERRY_FOREVER, &error));
}

static inline ferry_stream lane_stream(ferry_lane *lane)
{
    ferry_stream stream = NULL;
    OK(ferry_lane_stream(lane, &stream, &error));
    return stream;
}

#endif
