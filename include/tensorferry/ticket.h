/**
 * Tickets: how to follow an asynchronous transfer. Any number of threads may wait on one. A mark is
 * a ticket that stands for all the work before some point of a stream or a lane.
 */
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

/** `failure` is NULL on success, and valid during the call. */
typedef void (*ferry_done_fn)(void *context, const ferry_error *failure);

/**
 * Marks the work that is now on one of the device's streams, without waiting. The caller must
 * release the mark. For the CPU device and for FERRY_STREAM_NONE it is done at once.
 *
 * Errors: FERRY_E_UNSUPPORTED if the stream is being captured into a graph.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_stream_mark(ferry_device *device, ferry_stream stream,
                                                         ferry_ticket **mark, ferry_error *err);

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
 * stream of each GPU that the transfer touches. If that leaves no stream, the call itself waits.
 *
 * Blocking: THE HOST MAY WAIT, until FERRY_QUEUED. That is at once for the mark of a stream, and
 *           for ferry_copy_many_async() of up to 8 dense pairs between one GPU and itself or
 *           pinned memory. Anything else, and every copy on a lane, first waits for what it
 *           follows, and is queued only when its last 32 MiB or so are.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ticket_order_stream(ferry_ticket *ticket,
                                                                 ferry_stream stream,
                                                                 ferry_error *err);

/**
 * Has `callback` called once, after the ticket is done or has failed, even if it is so already. The
 * ticket may be released meanwhile. A wait for the ticket does not wait for its callbacks.
 *
 * Lifetime: `context` must last until then.
 * Threads:  all callbacks run one at a time on one thread of the library's, in the order that they
 *           fell due. They may call the library and CUDA; a slow one delays only the others.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ticket_on_done(ferry_ticket *ticket,
                                                            ferry_done_fn callback, void *context,
                                                            ferry_error *err);

/**
 * Asks the transfer to stop, without waiting. Parts that have begun, or are in a GPU's queue, go
 * on. If there are others, it ends with FERRY_E_CANCELLED and its destinations partly written.
 * Either way, wait for it before freeing its memory.
 *
 * For the mark of a lane, this applies to all that is before it there, waits included. For the mark
 * of a stream it does nothing.
 */
FERRY_API void ferry_ticket_cancel(ferry_ticket *ticket);

/** The bytes that have reached their destination so far. A server's count as they are received. */
FERRY_API uint64_t ferry_ticket_progress(const ferry_ticket *ticket);

/** Gives up the ticket without waiting. An unfinished transfer goes on, and needs its memory. */
FERRY_API void ferry_ticket_release(ferry_ticket *ticket);

FERRY_END_DECLS

#endif
