/**
 * Prefetchers: a producer fills minibatches on a thread of its own, and they are uploaded ahead of
 * a consumer, who takes them in order.
 *
 * There are depth + 1 minibatches, which are used in turn. The memory of each grows to fit the
 * largest that it has held, and after that nothing is allocated.
 */
#ifndef TENSORFERRY_PREFETCH_H
#define TENSORFERRY_PREFETCH_H

#include <tensorferry/convert.h>
#include <tensorferry/ticket.h>

FERRY_BEGIN_DECLS

typedef struct ferry_prefetcher ferry_prefetcher;

/** A list of named tensors, which may differ from one minibatch to the next in every way. */
typedef struct ferry_minibatch ferry_minibatch;

/**
 * Fills an empty minibatch and returns FERRY_OK, or returns FERRY_END if there is no more data. Any
 * other status is a failure, which it may explain in `err`, and which the consumer gets; the two
 * that would mean "try again" there, FERRY_E_TIMEOUT and FERRY_E_BUSY, arrive as FERRY_E_IO. Only
 * FERRY_OK is followed by more calls.
 */
typedef ferry_status (*ferry_produce_fn)(void *context, ferry_minibatch *minibatch,
                                         ferry_error *err);

typedef struct ferry_prefetch_options {
    size_t struct_size;
    /** How many minibatches are prepared beyond the one in use; at most 1024. The default is 2. */
    size_t depth;
    /**
     * Nonzero: the memory of each minibatch is this size and never grows, so the producer
     * cannot add more. Each tensor counts as its size in the consumer's form, rounded up to 256
     * bytes; one from ferry_minibatch_alloc(), in the larger of its two forms.
     */
    uint64_t max_minibatch_bytes;
} ferry_prefetch_options;

/**
 * While the producer hardly waits, it or the link is the bottleneck, and `consumer_wait_ns` is what
 * that costs. Otherwise the consumer is, and waits only because it runs ahead of its own kernels.
 */
typedef struct ferry_prefetch_stats {
    size_t struct_size;
    uint64_t minibatches;      /**< That the consumer has taken. */
    uint64_t bytes;            /**< In those. */
    uint64_t consumer_wait_ns; /**< In ferry_prefetcher_next(). */
    uint64_t producer_wait_ns; /**< For the consumer, or its stream, to be done with a minibatch. */
    uint64_t produce_ns;       /**< In the producer's function. */
    uint64_t device_bytes;     /**< Memory held now on the device... */
    uint64_t host_bytes;       /**< ...and on the host, for ferry_minibatch_alloc(). */
} ferry_prefetch_stats;

/**
 * Starts the thread, which calls `produce` straight away.
 *
 * Lifetime: `context` must last until the prefetcher is destroyed.
 * Blocking: as ferry_warm_up().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_prefetcher_create(
    ferry_device *device, ferry_produce_fn produce, void *context,
    const ferry_prefetch_options *options, ferry_prefetcher **prefetcher, ferry_error *err);

/**
 * Takes the next minibatch, for the work that is put on `stream` from now on. For
 * FERRY_STREAM_NONE, and on the CPU device, it has arrived when the call returns.
 *
 * Blocking: until the upload is queued, or the time-out. A time-out of 0 polls.
 * Threads:  one at a time.
 * Errors:   FERRY_END, or the failure of the producer or of an upload, after all the minibatches
 *           before it, and then from every later call. FERRY_E_CANCELLED once it is stopped.
 *           FERRY_E_TIMEOUT. FERRY_E_BUSY if you hold all depth + 1, so that none can come.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_prefetcher_next(ferry_prefetcher *prefetcher,
                                                             ferry_stream stream,
                                                             uint64_t timeout_ns,
                                                             ferry_minibatch **minibatch,
                                                             ferry_error *err);

/**
 * Gives a minibatch back, in any order and without waiting. Its memory is not reused before the
 * work that is now on the stream it was taken for. All other use must be over: kernels on other
 * streams, or on any if it was taken for FERRY_STREAM_NONE, and transfers.
 *
 * Threads: any; but for cudaStreamPerThread, only the one that took it.
 * Errors:  it stays yours, and ferry_prefetcher_destroy() takes it.
 */
FERRY_API ferry_status ferry_prefetcher_give_back(ferry_prefetcher *prefetcher,
                                                  ferry_minibatch *minibatch, ferry_error *err);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_prefetcher_get_stats(ferry_prefetcher *prefetcher,
                                                                  ferry_prefetch_stats *stats,
                                                                  ferry_error *err);

/**
 * Ends the prefetching early, from any thread and without waiting. Both sides get
 * FERRY_E_CANCELLED, even if they are waiting. Minibatches that were taken stay valid.
 */
FERRY_API void ferry_prefetcher_stop(ferry_prefetcher *prefetcher);

/**
 * Stops it, and frees it with all its minibatches, also those that were not given back, whose
 * streams must still exist.
 *
 * Blocking: until the producer's function has returned, and the consumer's streams are past the
 *           minibatches. If that function may be asleep, stop the prefetcher and wake it first.
 */
FERRY_API void ferry_prefetcher_destroy(ferry_prefetcher *prefetcher);

/*
 * ---- For the producer, during its call and on one thread at a time. `name` is copied, and the
 * consumer gets the tensor in `form`. Both may be NULL. ----
 */

/**
 * Adds a dense tensor, and gives pinned memory to write it to before the producer returns. This is
 * the faster way: no thread copies it, and producing the next minibatch overlaps the upload.
 *
 * Blocking: may pin more memory.
 * Errors:   the minibatch is as it was. FERRY_E_CANCELLED once the prefetcher is stopped.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_minibatch_alloc(ferry_minibatch *minibatch,
                                                             const char *name, ferry_dtype dtype,
                                                             int rank, const int64_t *shape,
                                                             const ferry_form *form, void **data,
                                                             ferry_error *err);

/**
 * Adds a copy of `src`, which may live anywhere. Errors are as above.
 *
 * Lifetime: the memory behind `src` must be ready when the producer returns, and stay unchanged
 *           until it is next called or the prefetcher is destroyed.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_minibatch_add(ferry_minibatch *minibatch,
                                                           const char *name, const ferry_view *src,
                                                           const ferry_form *form,
                                                           ferry_error *err);

/** False once the prefetcher is stopped. For a producer that takes long between tensors. */
FERRY_API bool ferry_minibatch_is_wanted(const ferry_minibatch *minibatch);

/* ---- For the consumer. All that these give lasts until the minibatch is given back. ---- */

FERRY_API size_t ferry_minibatch_count(const ferry_minibatch *minibatch);

/** Tensors keep their order, and are 256-byte aligned, with no strides. NULL past the last. */
FERRY_API const ferry_view *ferry_minibatch_view(const ferry_minibatch *minibatch, size_t index);

/** NULL past the last, and for a tensor with no name. */
FERRY_API const char *ferry_minibatch_name(const ferry_minibatch *minibatch, size_t index);

/** The first tensor of that name, or NULL. */
FERRY_API const ferry_view *ferry_minibatch_find(const ferry_minibatch *minibatch,
                                                 const char *name);

FERRY_END_DECLS

#endif
