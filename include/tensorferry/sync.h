/**
 * The synchronizer: one blocking call each way between a dense tensor on the host and its form on a
 * device. It takes a layout by name, and needs no views.
 */
#ifndef TENSORFERRY_SYNC_H
#define TENSORFERRY_SYNC_H

#include <tensorferry/device.h>
#include <tensorferry/layout.h>

FERRY_BEGIN_DECLS

typedef struct ferry_sync_request ferry_sync_request;

/**
 * Is called first, on the caller's thread, with a request that has not been checked. To take the
 * transfer over it sets `*is_handled`. A status other than FERRY_OK ends the call, and may be
 * explained in `err`, which is never NULL.
 */
typedef ferry_status (*ferry_sync_hook)(const ferry_sync_request *request, bool is_to_device,
                                        bool *is_handled, ferry_error *err);

struct ferry_sync_request {
    size_t struct_size;
    void *host;
    size_t bytes; /**< Of `host`. If anything is converted, exactly those of the shape and dtype. */
    ferry_device *device;
    void *device_memory;
    /** The room there, which may be more than is needed. It may be 0 unless the layout pads. */
    size_t device_bytes;
    /**
     * A name for ferry_layout_get(). NULL, "" and the row-major layouts need no shape, unless there
     * is a cast. Where the shape's rank is too low and `layout_options` names no axes, they are
     * taken from C on: [a, b] is [1, a, b, 1].
     */
    const char *layout_name;
    const ferry_layout_options *layout_options;
    const int64_t *shape; /**< NULL for a scalar. */
    int rank;
    ferry_dtype dtype;               /**< On the host. */
    const ferry_dtype *device_dtype; /**< NULL if it is the same. */
    ferry_stream stream;             /**< The only one that the call follows and waits for. */
    ferry_sync_hook hook;            /**< May be NULL. */
    void *hook_context;
    /**
     * For const data: in place of `host` on the way to the device, or of `device_memory` on the way
     * back. The hook finds it in that field.
     */
    const void *source;
};

/**
 * With no shape, or an empty one, a size of 0 does nothing.
 *
 * Blocking: until the data has arrived.
 * Errors:   FERRY_E_INVALID, with nothing written, if either buffer is too small, `device_memory`
 *           is not on `device`, the layout does not suit the shape, or it pads and
 *           `device_bytes` is 0.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_sync_to_device(const ferry_sync_request *request,
                                                            ferry_error *err);
FERRY_API FERRY_NODISCARD ferry_status ferry_sync_to_host(const ferry_sync_request *request,
                                                          ferry_error *err);

FERRY_END_DECLS

#endif
