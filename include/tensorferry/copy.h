/**
 * Copies between any two of pageable memory, pinned memory, GPUs and files.
 *
 * The two views of a pair must have the same shape. Their dtypes, strides and layouts may differ,
 * and are converted on the way; see convert.h. No byte may be written twice, or both read and
 * written, by one call, except that copying a view onto itself does nothing. The whole list is
 * checked before anything is written. A failure after that (an I/O error, a device fault) may leave
 * the destinations partly written.
 */
#ifndef TENSORFERRY_COPY_H
#define TENSORFERRY_COPY_H

#include <tensorferry/convert.h>
#include <tensorferry/ticket.h>

FERRY_BEGIN_DECLS

typedef struct ferry_pair {
    ferry_view dst;
    ferry_view src;
    const char *name;             /**< For error messages; may be NULL. */
    const ferry_scaling *scaling; /**< May be NULL. */
} ferry_pair;

/** Runs on the thread that made the call. Returning false cancels the transfer. */
typedef bool (*ferry_progress_fn)(void *context, uint64_t bytes_done, uint64_t bytes_total);

typedef struct ferry_copy_options {
    size_t struct_size;
    /**
     * The transfer starts after the work now on this stream, and on the default stream of every
     * other GPU that it touches. With no GPU memory in it, "default" means that of the GPU which
     * pinned its memory, if any. A stream that is being captured into a graph is refused.
     */
    ferry_stream stream;
    /** Blocking calls only: called about 20 times a second, and once on success. */
    ferry_progress_fn progress;
    void *progress_context;
} ferry_copy_options;

/**
 * Copies every pair as one transfer, in no fixed order.
 * Blocking: until all have arrived, as for the next two. The calling thread helps to copy.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_many(const ferry_pair *pairs, size_t count,
                                                       const ferry_copy_options *options,
                                                       ferry_error *err);

/** ferry_copy_many() for one pair. */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy(const ferry_view *dst, const ferry_view *src,
                                                  const ferry_copy_options *options,
                                                  ferry_error *err);

/** ferry_copy() for plain bytes: memcpy() that takes host and GPU pointers alike. */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_bytes(void *dst, const void *src, size_t bytes,
                                                        const ferry_copy_options *options,
                                                        ferry_error *err);

/**
 * Starts ferry_copy_many() and gives a ticket, which the caller must release.
 *
 * Order:    later work, on the stream or in another transfer, does NOT wait for this one until you
 *           call ferry_ticket_wait() or ferry_ticket_order_stream().
 * Lifetime: the pairs are read during the call. The sources must stay valid and unchanged until
 *           FERRY_SOURCE_FREE, and the destinations valid until FERRY_DONE.
 * Blocking: waits for no copy and no stream.
 * Errors:   on failure nothing is in flight; after FERRY_E_DEVICE, making sure of that may have
 *           waited for the stream. Later failures come from the ticket.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_many_async(const ferry_pair *pairs, size_t count,
                                                             const ferry_copy_options *options,
                                                             ferry_ticket **ticket,
                                                             ferry_error *err);

/**
 * Copies in stream order, as cudaMemcpyAsync() does: after the work now on `stream`, and before the
 * work put there later. There is no ticket, so wait for the stream to know that data has arrived.
 *
 * The call queues the list and returns, if it involves only the stream's GPU and each pair is:
 *  - within that GPU;
 *  - between that GPU and pinned memory, dense at both ends, with no cast or scaling; or
 *  - from pageable memory to that GPU, up to 4 MiB in all. The calling thread copies these into a
 *    ring of pinned memory, and does any conversion that ferry_copy_many() leaves to the host. One
 *    contiguous source of up to 64 KiB goes into the driver's queue instead.
 * Any other list is copied by ferry_copy_many(), and has arrived when the call returns. So has one
 * for FERRY_STREAM_NONE, and one with over 512 KiB of pageable sources for an idle stream.
 * A queued list wakes no thread. With up to 32 dense pairs and no cast, it uses no heap memory.
 *
 * Lifetime: the pairs, pageable memory and files are used only during the call. Pinned and GPU
 *           memory must stay valid, and sources there unchanged, until the stream has passed.
 * Graphs:   a list of the first two kinds may be captured, and each launch reads its sources anew.
 *           Any other gives FERRY_E_UNSUPPORTED, and leaves the capture whole.
 * Blocking: a queued list waits only when the ring or the driver's queue is full, and then only for
 *           its own stream. The first use of a GPU's ring pins it, as ferry_pinned_alloc().
 * Errors:   on failure nothing is in flight; making sure of that may have waited for the stream.
 *           Later failures come from the stream.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_many_on_stream(const ferry_pair *pairs,
                                                                 size_t count, ferry_stream stream,
                                                                 ferry_error *err);

FERRY_END_DECLS

#endif
