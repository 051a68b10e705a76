/* Copies that are queued on the caller's stream and then forgotten, with no job and no ticket. */
#ifndef FERRY_DIRECT_ON_STREAM_H
#define FERRY_DIRECT_ON_STREAM_H

#include <tensorferry/copy.h>

/*
 * Checks the list, and queues all of it or none of it. If `*is_queued` is false, the list needs the
 * host after the stream's earlier work, or more pinned memory than the ring has.
 */
ferry_status ferry_queue_on_stream(const ferry_pair *pairs, size_t count, ferry_stream stream,
                                   bool *is_queued, ferry_error *err);

#endif
