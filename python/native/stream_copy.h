/* Copying a list whose destinations are all on one GPU, and whose tensors are all on one stream. */
#ifndef NATIVE_STREAM_COPY_H
#define NATIVE_STREAM_COPY_H

#include "streams.h"

typedef struct stream_copy {
    const ferry_pair *pairs;
    size_t count;
    stream_ref on;
} stream_copy;

/*
 * Returns once the data has arrived. A small upload on an idle stream is queued there whole, which
 * takes less time than handing it to the engine's threads.
 */
bool stream_copy_wait(const stream_copy *c);

/*
 * Queues the copies, or waits for them if that cannot be done. Unless `kept` is NULL, the Python
 * function `hold` gets a ticket that has `kept`, and that ends once the stream has passed them.
 */
bool stream_copy_queue(const stream_copy *c, PyObject *kept, PyObject *hold);

/* Where a queued copy would find its source. Only a pageable one is read during the call. */
ferry_place source_place(const ferry_view *source);

#endif
