/** Tickets: how to follow an asynchronous transfer. Any number of threads may wait on one. */
#ifndef TENSORFERRY_TICKET_H
#define TENSORFERRY_TICKET_H

#include <tensorferry/device.h>

FERRY_BEGIN_DECLS

typedef struct ferry_ticket ferry_ticket;

/** FERRY_DONE comes last; the other two come in either order. */
typedef enum ferry_moment {
    FERRY_DONE = 0,        /**< The destinations hold the data, and no memory is in use. */
    FERRY_SOURCE_FREE = 1, /**< The sources have been read, and may be changed or freed. */
    FERRY_QUEUED = 2       /**< All that is left is in a GPU's queues: a stream can wait for it. */
} ferry_moment;

#define FERRY_FOREVER UINT64_MAX

/**
 * Waits until the transfer reaches `moment`. A time-out of 0 polls.
 *
 * Blocking: the calling thread helps with the copying while it waits.
 * Errors:   FERRY_E_TIMEOUT, after which the transfer goes on; or the transfer's first failure,
 *           which every waiter gets, once the transfer has stopped using all its memory.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ticket_wait(ferry_ticket *ticket, ferry_moment moment,
                                                         uint64_t timeout_ns, ferry_error *err);

/**
 * Makes the work that is put on `stream` from now on wait for the transfer. NULL means the default
 * stream of each GPU that the transfer touches.
 *
 * Blocking: until FERRY_QUEUED. That is at once for up to 8 dense pairs that go between one GPU
 *           and itself or pinned memory. Anything else may first wait for the stream that it was
 *           started on, and be queued only near its end.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ticket_order_stream(ferry_ticket *ticket,
                                                                 ferry_stream stream,
                                                                 ferry_error *err);

/**
 * Asks the transfer to stop, without waiting. Parts that have begun, or are in a GPU's queue, go
 * on. If there are others, it ends with FERRY_E_CANCELLED and its destinations partly written.
 * Either way, wait for it before freeing its memory.
 */
FERRY_API void ferry_ticket_cancel(ferry_ticket *ticket);

/** The bytes that have reached their destination so far. */
FERRY_API uint64_t ferry_ticket_progress(const ferry_ticket *ticket);

/** Gives up the ticket without waiting. An unfinished transfer goes on, and needs its memory. */
FERRY_API void ferry_ticket_release(ferry_ticket *ticket);

FERRY_END_DECLS

#endif
