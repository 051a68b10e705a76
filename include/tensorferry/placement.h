/**
 * Placement: for functions that take host and device pointers alike. Each call gives a dense tensor
 * that is either an alias of the caller's memory or a copy; ferry_tensor_release() serves for both.
 * To ask where a pointer lives, see ferry_locate().
 */
#ifndef TENSORFERRY_PLACEMENT_H
#define TENSORFERRY_PLACEMENT_H

#include <tensorferry/copy.h>
#include <tensorferry/tensor.h>

FERRY_BEGIN_DECLS

enum ferry_placement_flags {
    /**
     * A copy on a GPU is scratch memory: quick to get, and released in the order of `stream`, as by
     * ferry_scratch_free(). Where that would fail, the memory stays taken. The default is lasting
     * memory.
     */
    FERRY_PLACEMENT_TEMPORARY = 1,
    /** The result is about to be overwritten, so a copy is left uninitialised. */
    FERRY_PLACEMENT_OUTPUT = 2,
    /**
     * A copy is made by ferry_copy_many_on_stream(), whose rules then hold for `src`. The result is
     * ready for later work on `stream`. Unless it is temporary, release it after that has ended.
     */
    FERRY_PLACEMENT_ON_STREAM = 4
};

typedef struct ferry_placement_options {
    size_t struct_size;
    /** The stream that you will use the result on. A copy follows it as ferry_copy() does. */
    ferry_stream stream;
    unsigned flags;
    int reserved; /**< Must be 0. */
} ferry_placement_options;

/**
 * Gives an alias if `src` is dense and in the memory of `device`, and otherwise a copy there.
 *
 * Blocking: an alias on a GPU waits for nothing. A copy has arrived when the call returns, unless
 *           it is FERRY_PLACEMENT_ON_STREAM.
 * Lifetime: an alias is valid only as long as the memory behind `src`.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ensure_on_device(
    ferry_device *device, const ferry_view *src, const ferry_placement_options *options,
    ferry_tensor **tensor, ferry_error *err);

/**
 * The same for the CPU device. The result is ready for the host to use, whatever the flags.
 * Blocking: for pinned memory, which a GPU may be working on, even an alias waits for the stream.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_ensure_on_host(const ferry_view *src,
                                                            const ferry_placement_options *options,
                                                            ferry_tensor **tensor,
                                                            ferry_error *err);

/**
 * Copies the tensor to `dst`, which may be anywhere.
 * Blocking: as ferry_copy(). If it is an alias of `dst`, this does nothing, and waits for nothing.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_out(const ferry_view *dst,
                                                      const ferry_tensor *tensor,
                                                      const ferry_copy_options *options,
                                                      ferry_error *err);

/**
 * ferry_copy_out() by ferry_copy_many_on_stream(), so a copy to a GPU or to pinned memory may only
 * be queued. A temporary tensor of the same stream may be released as soon as the call returns.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_copy_out_on_stream(const ferry_view *dst,
                                                                const ferry_tensor *tensor,
                                                                ferry_stream stream,
                                                                ferry_error *err);

FERRY_END_DECLS

#endif
