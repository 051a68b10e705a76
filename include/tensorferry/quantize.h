/**
 * The column quantizer: lossy codes of 1 bit and up, in CNTK's format, with error feedback. What a
 * step's codes miss is kept in a residual and added to the next step, so that errors do not add
 * up. docs/compression.md gives the bytes.
 */
#ifndef TENSORFERRY_QUANTIZE_H
#define TENSORFERRY_QUANTIZE_H

#include <tensorferry/ticket.h>
#include <tensorferry/view.h>

FERRY_BEGIN_DECLS

/** How the range that a column's codes cover is chosen. Unquantizing need not know. */
typedef enum ferry_range_rule {
    /** The default: FERRY_RANGE_RMS at 1 bit, and FERRY_RANGE_MINMAX at more. */
    FERRY_RANGE_AUTO = 0,
    /** FERRY_RANGE_RMS, except that at 1 bit a code is the side of the column's mean. */
    FERRY_RANGE_RMS_MEAN_THRESHOLD = 1,
    /** From the least value to the greatest. A code misses by half a step at most. */
    FERRY_RANGE_MINMAX = 2,
    /**
     * CNTK's. At 1 bit a code is the sign, and stands for the mean of its side. At more, the range
     * is 4 times the root mean square each way, and values outside it are clamped.
     */
    FERRY_RANGE_RMS = 3
} ferry_range_rule;

/**
 * All views are dense, and only `packed` may be unaligned. The matrices of one call are all on one
 * GPU or all in host memory. Those of a GPU may be packed in either.
 */
typedef struct ferry_matrix {
    ferry_view values; /**< F16, BF16, F32 or F64. A column is a run along the last axis. */
    ferry_view packed; /**< U8 of any shape, with the size that ferry_packed_shape() gives. */
    /**
     * For quantizing; may be NULL. The residual is added to the values, and then replaced by what
     * the codes miss. It starts as zeros, has the values' shape, and is F64 for F64 values and
     * otherwise F32.
     */
    const ferry_view *residual;
    /** If not NULL, this gets what the codes miss, and `residual` is only read. */
    const ferry_view *new_residual;
    /** Nonzero: the values are taken as flat, and cut into columns of this many and a last one. */
    int64_t block_size;
    const char *name; /**< For error messages; may be NULL. */
} ferry_matrix;

enum ferry_quantize_flags {
    /** Unquantizing adds to the values. */
    FERRY_QUANTIZE_ADD = 1,
    /**
     * Run on the GPU's dedicated streams, after the work now on `stream`. Later work on `stream`
     * runs beside it. Calls with this flag keep their order. See ferry_quantizer_stream().
     */
    FERRY_QUANTIZE_DEDICATED_STREAM = 2,
    /** For debugging: wait after every step, so that a fault shows at once and nothing overlaps. */
    FERRY_QUANTIZE_SYNCHRONOUS = 4,
    /**
     * Unquantizing to F16 gives +-65504 for any finite value beyond that, before any adding. It is
     * for values that are known to fit, such as a mean, whose codes may overshoot.
     */
    FERRY_QUANTIZE_SATURATE = 8
};

typedef struct ferry_quantize_options {
    size_t struct_size;
    int bits; /**< 1, which is the default, 2, 4, 8, 16, 32, or for F64 64. */
    ferry_range_rule range;
    /** A GPU's work is queued here. The host's follows it, as a copy's does. */
    ferry_stream stream;
    double scale; /**< Nonzero: unquantizing multiplies by it, before any adding. */
    unsigned flags;
    int reserved; /**< Must be 0. */
} ferry_quantize_options;

/** What a dedicated stream is for. CNTK calls them the compute, assign and fetch streams. */
typedef enum ferry_quantizer_role {
    FERRY_QUANTIZER_KERNELS = 0,
    FERRY_QUANTIZER_UPLOADS = 1,  /**< Of packed matrices in host memory, to unquantize them. */
    FERRY_QUANTIZER_DOWNLOADS = 2 /**< Of packed matrices, into host memory. */
} ferry_quantizer_role;

/**
 * Gives one of the streams that calls with FERRY_QUANTIZE_DEDICATED_STREAM use on `device`. That
 * part of such a call follows the work that you put on the stream before, and comes before the work
 * that you put there afterwards. For the CPU device it gives FERRY_STREAM_NONE.
 *
 * To quantize after a mark that was taken earlier, pass the mark and the kernels' stream to
 * ferry_ticket_order_stream(), and then FERRY_STREAM_NONE as the call's `stream`.
 *
 * Lifetime: the stream is the library's, and lasts as long as the process.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_quantizer_stream(ferry_device *device,
                                                              ferry_quantizer_role role,
                                                              ferry_stream *stream,
                                                              ferry_error *err);

/** Gives the number of columns, and the bytes of each. With no values, there are no columns. */
FERRY_API FERRY_NODISCARD ferry_status ferry_packed_shape(const ferry_view *values, int bits,
                                                          int64_t block_size, int64_t shape[2],
                                                          ferry_error *err);

/**
 * Writes each matrix's `packed` and its residual. The same input, as aligned and on the same kind
 * of device, always gives the same bytes.
 *
 * A column with a NaN or an infinity unquantizes to NaNs, and its residual stays as it was. With a
 * whole word for each value, only that value is affected.
 *
 * Blocking: until all is done, as for the next one.
 * Errors:   the whole list is checked first. Nothing that the call writes may overlap anything else
 *           in it, except for a residual that is updated in place.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_quantize(const ferry_matrix *matrices, size_t count,
                                                      const ferry_quantize_options *options,
                                                      ferry_error *err);

/** Writes each matrix's `values` from its `packed`, with the same bits on every device. */
FERRY_API FERRY_NODISCARD ferry_status ferry_unquantize(const ferry_matrix *matrices, size_t count,
                                                        const ferry_quantize_options *options,
                                                        ferry_error *err);

/**
 * Both start the same work and give a ticket, which the caller must release. It cannot be
 * cancelled.
 *
 * Order:    on a GPU, later work on the stream that it runs on follows it. Everything else must
 *           wait for the ticket, and so must all use of a pageable `packed` that is being written.
 * Lifetime: the matrices are read during the call. Their memory is in use until FERRY_DONE.
 * Blocking: waits for no stream. A pageable `packed` that a GPU is to read is first copied to
 *           pinned memory, during the call.
 * Errors:   on failure nothing is in flight; making sure of that may have waited for the stream.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_quantize_async(const ferry_matrix *matrices,
                                                            size_t count,
                                                            const ferry_quantize_options *options,
                                                            ferry_ticket **ticket,
                                                            ferry_error *err);
FERRY_API FERRY_NODISCARD ferry_status ferry_unquantize_async(const ferry_matrix *matrices,
                                                              size_t count,
                                                              const ferry_quantize_options *options,
                                                              ferry_ticket **ticket,
                                                              ferry_error *err);

FERRY_END_DECLS

#endif
