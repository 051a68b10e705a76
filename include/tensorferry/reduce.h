/**
 * Compressed all-reduce over MPI: every rank's tensors become the sum or the mean of all, sent at a
 * few bits a value. It is in libtensorferry_mpi, so ferry.h leaves it out.
 *
 * All ranks must make the collective calls in the same order, and wait for each other there. A bad
 * argument or a lack of memory on one rank is an error on all, which names that rank. A reducer is
 * for one thread at a time.
 */
#ifndef TENSORFERRY_REDUCE_H
#define TENSORFERRY_REDUCE_H

#include <tensorferry/quantize.h>

FERRY_BEGIN_DECLS

/** Holds the residuals and buffers for one list of tensors. */
typedef struct ferry_reducer ferry_reducer;

enum ferry_reducer_flags {
    FERRY_REDUCE_MEAN = 1,        /**< Unlike the default sum, it never overflows F16. */
    FERRY_REDUCE_NO_FEEDBACK = 2, /**< Keep no residuals: what a step's codes miss is lost. */
    FERRY_REDUCE_LAST_AXIS = 4    /**< With no block size: a column is a run along the last axis. */
};

/** Ranks that give different options get an error. */
typedef struct ferry_reducer_options {
    size_t struct_size;
    int bits; /**< This and `range` are as in quantize.h. */
    ferry_range_rule range;
    /**
     * The number of values in a column of the flat tensor. By default a tensor is cut evenly into
     * columns of up to 2,048, and is sent plain if packing would not shrink it.
     */
    int64_t block_size;
    unsigned flags;
    int reserved; /**< Must be 0. */
} ferry_reducer_options;

typedef struct ferry_reducer_stats {
    size_t struct_size;
    uint64_t steps;
    uint64_t bytes_sent; /**< Of tensors, packed or plain, by this rank. */
} ferry_reducer_stats;

/**
 * Collective. Makes a reducer for tensors of these dtypes and shapes on `device`, which may differ
 * between ranks. `communicator` points to an MPI_Comm, which is duplicated, or is NULL for
 * MPI_COMM_WORLD. C may also pass the MPI_Comm itself; in C++ that does not compile. MPI need not
 * know about GPUs.
 *
 * Errors: FERRY_E_INVALID also if the ranks disagree on an option, a dtype or a shape.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_reducer_create(
    const void *communicator, ferry_device *device, const ferry_view *tensors, size_t count,
    const ferry_reducer_options *options, ferry_reducer **reducer, ferry_error *err);

/** Collective. It first waits for a step that is under way. */
FERRY_API void ferry_reducer_destroy(ferry_reducer *reducer);

/**
 * Collective. One step, in place, on dense tensors like those that the reducer was made for. On a
 * GPU it follows the work now on `stream`. All ranks get the same bits, and so does a second run.
 *
 * Blocking: until the tensors hold the result.
 * Errors:   a bad argument changes nothing on any rank. After any other failure the tensors and
 *           residuals may have changed; after FERRY_E_IO, which is MPI's, other ranks may not know.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_allreduce(ferry_reducer *reducer,
                                                       const ferry_view *tensors, size_t count,
                                                       ferry_stream stream, ferry_error *err);

/**
 * Collective. Starts the same step on a thread of the library's, which needs MPI_THREAD_MULTIPLE.
 * Until ferry_allreduce_wait() has ended it, the tensors must be left alone, and the reducer's
 * other calls give FERRY_E_BUSY.
 *
 * Blocking: only if it fails: for the stream, and until the other ranks have been told.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_allreduce_async(ferry_reducer *reducer,
                                                             const ferry_view *tensors,
                                                             size_t count, ferry_stream stream,
                                                             ferry_error *err);

/**
 * Blocking: until the step that was started, if any, is over, or the time-out. 0 polls.
 * Errors:   FERRY_E_TIMEOUT, after which the step goes on; or the step's failure, once.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_allreduce_wait(ferry_reducer *reducer,
                                                            uint64_t timeout_ns, ferry_error *err);

/**
 * This rank's residuals, to read or write between steps. They last as long as the reducer. For each
 * tensor N there is "residual.N", and the flat "stripe_residual.N" for the columns that it sums,
 * which is empty if the tensor is sent plain.
 */
FERRY_API const ferry_entry *ferry_reducer_residuals(const ferry_reducer *reducer, size_t *count);

/**
 * Sets this rank's residuals to zero.
 * Blocking: until that is done, as for the next two.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_reducer_reset(ferry_reducer *reducer,
                                                           ferry_error *err);

/** Saves this rank's residuals as a safetensors file. Each rank needs a path of its own. */
FERRY_API FERRY_NODISCARD ferry_status ferry_reducer_save(const ferry_reducer *reducer,
                                                          const char *path, ferry_error *err);

/**
 * Reads them back, after which the steps go on exactly as they would have. With no block size, the
 * file may be from a reducer that differs in FERRY_REDUCE_LAST_AXIS. Where a stripe has moved, its
 * residual is added to "residual.N", so nothing is lost.
 *
 * Errors: FERRY_E_INVALID, with nothing changed, for another rank's file or other tensors'.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_reducer_load(ferry_reducer *reducer, const char *path,
                                                          ferry_error *err);

/** Fills `stats`, whose `struct_size` the caller sets. */
FERRY_API FERRY_NODISCARD ferry_status ferry_reducer_get_stats(const ferry_reducer *reducer,
                                                               ferry_reducer_stats *stats,
                                                               ferry_error *err);

FERRY_END_DECLS

/*
 * An MPI_Comm may itself be a pointer, which would pass for the address of one. So the type of
 * ferry_reducer_create()'s first argument is checked. C++ does that without <mpi.h>, which could
 * bring in bindings that need another library.
 */
#ifdef __cplusplus
extern "C++" {
#include <type_traits>

template <typename Handle, typename... Rest>
typename std::enable_if<std::is_class<Handle>::value, ferry_status>::type
ferry_reducer_create(Handle *communicator, Rest...) = delete; /* pass &communicator */
}
#elif __has_include(<mpi.h>)
#include <mpi.h>

static inline FERRY_NODISCARD ferry_status ferry_reducer_create_by_value_(
    MPI_Comm communicator, ferry_device *device, const ferry_view *tensors, size_t count,
    const ferry_reducer_options *options, ferry_reducer **reducer, ferry_error *err)
{
    return ferry_reducer_create(&communicator, device, tensors, count, options, reducer, err);
}

/* clang-format off */
#define ferry_reducer_create(communicator, ...)                                                    \
    _Generic((communicator), MPI_Comm: ferry_reducer_create_by_value_,                             \
             default: ferry_reducer_create)((communicator), __VA_ARGS__)
/* clang-format on */
#endif

#endif
