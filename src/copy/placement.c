/* Putting a tensor on a device: as an alias if its data is there already, or else as a copy. */
#include <tensorferry/placement.h>

#include "base/numbers.h"
#include "base/options.h"
#include "engine/user_streams.h"
#include "memory/tensor.h"
#include "plan/locator.h"
#include "tensor/form.h"
#include "tensor/view.h"

static ferry_status wait_for_streams(ferry_stream stream, int gpu, ferry_error *err)
{
    ferry_streams streams;
    FERRY_TRY(ferry_streams_find(&streams, stream, UINT64_C(1) << gpu, err));
    for (size_t i = 0; i < streams.count; i++) {
        ferry_device *owner = streams.items[i].gpu;
        FERRY_TRY(owner->backend->stream_sync(owner, streams.items[i].stream, err));
    }
    return FERRY_OK;
}

/* Sets `*data` only if the source can be used where it is. */
static ferry_status find_in_place(ferry_device *device, const ferry_view *src, uint64_t bytes,
                                  ferry_stream stream, void **data, ferry_error *err)
{
    if (src->file != NULL || !ferry_view_is_dense(src))
        return FERRY_OK;
    ferry_extent extent;
    ferry_region region;
    FERRY_TRY(ferry_view_locate(src, bytes, &extent, &region, err));
    if (device != (region.place == FERRY_PLACE_DEVICE ? ferry_gpu(region.gpu) : ferry_cpu()))
        return FERRY_OK;
    if (region.place == FERRY_PLACE_PINNED && FERRY_WAITS(placement_alias_for_stream))
        FERRY_TRY(wait_for_streams(stream, region.gpu, err));
    *data = ferry_pointer(extent.begin);
    return FERRY_OK;
}

static ferry_status fill(ferry_tensor *tensor, const ferry_view *src, uint64_t bytes,
                         const ferry_placement_options *options, ferry_error *err)
{
    ferry_placeholder_bind(tensor, NULL, 0);
    if (bytes == 0)
        return FERRY_OK;
    ferry_device *device = tensor->device;
    FERRY_TRY(find_in_place(device, src, bytes, options->stream, &tensor->view.data, err));
    if (tensor->view.data != NULL)
        return FERRY_OK;

    ferry_block *block = NULL;
    FERRY_TRY((options->flags & FERRY_PLACEMENT_TEMPORARY) != 0 &&
                      options->stream != FERRY_STREAM_NONE
                  ? ferry_block_borrow(device, options->stream, bytes, &block, err)
                  : ferry_block_create(device, NULL, bytes, FERRY_DEVICE_ALIGNMENT, &block, err));
    ferry_placeholder_bind(tensor, block, 0);
    if ((options->flags & FERRY_PLACEMENT_OUTPUT) != 0)
        return FERRY_OK;
    /* A result on the host must be ready to read, even if its allocator gave pinned memory. */
    if ((options->flags & FERRY_PLACEMENT_ON_STREAM) != 0 && device->info.is_gpu)
        return ferry_copy_many_on_stream(&(ferry_pair){.dst = tensor->view, .src = *src}, 1,
                                         options->stream, err);
    const ferry_copy_options copy = {
        .struct_size = sizeof(copy),
        .stream = FERRY_WAITS(placement_fill_for_stream) ? options->stream : FERRY_STREAM_NONE};
    return ferry_copy(&tensor->view, src, &copy, err);
}

ferry_status ferry_ensure_on_device(ferry_device *device, const ferry_view *src,
                                    const ferry_placement_options *options, ferry_tensor **tensor,
                                    ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(src, err);
    FERRY_REQUIRE(tensor, err);
    ferry_placement_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_placement_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_placement_options, chosen.flags,
                                FERRY_PLACEMENT_TEMPORARY | FERRY_PLACEMENT_OUTPUT |
                                    FERRY_PLACEMENT_ON_STREAM,
                                chosen.reserved, err));
    ferry_conversion_spec dense;
    FERRY_TRY(ferry_conversion_spec_read(&dense, src, NULL, err));
    ferry_tensor *made = NULL;
    FERRY_TRY(ferry_lone_placeholder_create(device, src, &made, err));
    const ferry_status status = fill(made, src, dense.bytes, &chosen, err);
    if (status == FERRY_OK)
        *tensor = made;
    else
        ferry_tensor_release(made);
    return status;
}

ferry_status ferry_ensure_on_host(const ferry_view *src, const ferry_placement_options *options,
                                  ferry_tensor **tensor, ferry_error *err)
{
    return ferry_ensure_on_device(ferry_cpu(), src, options, tensor, err);
}

/* Checks the arguments of a copy out, and says whether the tensor is at `dst` already. */
static ferry_status check_output(const ferry_view *dst, const ferry_tensor *tensor, bool *is_alias,
                                 ferry_error *err)
{
    FERRY_REQUIRE(dst, err);
    FERRY_REQUIRE(tensor, err);
    ferry_pair_bytes bytes;
    FERRY_TRY(ferry_views_match(dst, &tensor->view, &bytes, err));
    *is_alias = dst->file == NULL && dst->data != NULL && ferry_view_is_dense(dst) &&
                dst->dtype == tensor->view.dtype && tensor->view.layout == NULL &&
                (uintptr_t)dst->data + dst->offset == (uintptr_t)tensor->view.data;
    return FERRY_OK;
}

ferry_status ferry_copy_out(const ferry_view *dst, const ferry_tensor *tensor,
                            const ferry_copy_options *options, ferry_error *err)
{
    bool is_alias = false;
    FERRY_TRY(check_output(dst, tensor, &is_alias, err));
    return is_alias ? FERRY_OK
                    : ferry_copy(dst, &tensor->view,
                                 FERRY_WAITS(placement_output_for_stream) ? options : NULL, err);
}

ferry_status ferry_copy_out_on_stream(const ferry_view *dst, const ferry_tensor *tensor,
                                      ferry_stream stream, ferry_error *err)
{
    bool is_alias = false;
    FERRY_TRY(check_output(dst, tensor, &is_alias, err));
    if (is_alias)
        return FERRY_OK;
    /* A host tensor's memory is not released in stream order, so its copy cannot be left queued. */
    const ferry_pair pair = {.dst = *dst, .src = tensor->view};
    const ferry_copy_options options = {.struct_size = sizeof(options), .stream = stream};
    return tensor->device->info.is_gpu ? ferry_copy_many_on_stream(&pair, 1, stream, err)
                                       : ferry_copy_many(&pair, 1, &options, err);
}
