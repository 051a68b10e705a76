/* The synchronizer calls: a request becomes one pair. */
#include <tensorferry/sync.h>

#include <string.h>

#include "backend/device.h"
#include "base/options.h"
#include "copy/copy.h"
#include "tensor/layout.h"
#include "tensor/view.h"

static ferry_status ask_hook(const ferry_sync_request *r, bool is_to_device, bool *is_handled,
                             ferry_error *err)
{
    ferry_error theirs = {0};
    const ferry_status status = r->hook(r, is_to_device, is_handled, &theirs);
    if (status == FERRY_OK)
        return FERRY_OK;
    return ferry_fail(err, status, "the hook failed: %.*s", (int)sizeof(theirs.message),
                      theirs.message[0] != '\0' ? theirs.message : ferry_status_name(status));
}

static ferry_status check_device_memory(const ferry_sync_request *r, uint64_t needed,
                                        ferry_error *err)
{
    if (r->device_bytes != 0 && r->device_bytes < needed)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the device's buffer is too small: it has %zu bytes, and %" PRIu64
                          " are needed",
                          r->device_bytes, needed);
    ferry_device *owner = NULL;
    FERRY_TRY(ferry_locate(r->device_memory, NULL, &owner, err));
    if (owner != r->device)
        return ferry_fail(err, FERRY_E_INVALID, "device_memory is on %s, not on %s",
                          owner->info.name, r->device->info.name);
    return FERRY_OK;
}

static ferry_status find_layout(const ferry_sync_request *r, const char *all_axes,
                                const ferry_view *view, ferry_layout *layout, ferry_error *err)
{
    ferry_layout_options options;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_layout_options, &options, r->layout_options, err));
    options.struct_size = sizeof(options);
    char axes[FERRY_MAX_RANK] = "";
    if (options.axes == NULL && all_axes != NULL && (size_t)view->rank < strlen(all_axes))
        options.axes = memcpy(axes, all_axes + 1, (size_t)view->rank);
    return ferry_layout_get(r->layout_name, view, &options, layout, err);
}

/* A caller can size a dense buffer from the shape, but may not know how much a layout pads. */
static ferry_status check_padding(const ferry_sync_request *r, const ferry_view *on_device,
                                  ferry_error *err)
{
    int64_t elements = 0;
    uint64_t needed = 0;
    FERRY_TRY(ferry_view_count(on_device, &elements, err));
    FERRY_TRY(ferry_view_bytes(on_device, &needed, err));
    const int bits =
        on_device->layout->bits != 0 ? on_device->layout->bits : ferry_dtype_bits(on_device->dtype);
    if (r->device_bytes != 0 || needed <= ((uint64_t)(elements * bits) + 7) / 8)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "device_bytes must be set, since %s pads the tensor to %" PRIu64 " bytes",
                      r->layout_name, needed);
}

static ferry_status copy(const ferry_sync_request *r, const ferry_view *on_host,
                         const ferry_view *on_device, bool is_to_device, ferry_error *err)
{
    uint64_t needed = 0;
    FERRY_TRY(ferry_view_bytes(on_device, &needed, err));
    if (needed == 0)
        return FERRY_OK;
    if (r->host == NULL || r->device_memory == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "%s is NULL",
                          r->host == NULL ? "host" : "device_memory");
    FERRY_TRY(check_device_memory(r, needed, err));
    const ferry_copy_options options = {.struct_size = sizeof(options), .stream = r->stream};
    return ferry_copy(is_to_device ? on_device : on_host, is_to_device ? on_host : on_device,
                      &options, err);
}

static ferry_status convert(const ferry_sync_request *r, const char *axes, bool is_to_device,
                            ferry_error *err)
{
    const ferry_view on_host = {
        .data = r->host, .shape = r->shape, .rank = r->rank, .dtype = r->dtype};
    uint64_t bytes = 0;
    FERRY_TRY(ferry_view_bytes(&on_host, &bytes, err));
    if (bytes != r->bytes)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the host's buffer is too %s: it has %zu bytes, and the shape takes "
                          "%" PRIu64 " as %s",
                          r->bytes < bytes ? "small" : "large", r->bytes, bytes,
                          ferry_dtype_name(r->dtype));

    ferry_view on_device = on_host;
    on_device.data = r->device_memory;
    on_device.dtype = r->device_dtype != NULL ? *r->device_dtype : r->dtype;
    ferry_layout layout = {.struct_size = sizeof(layout)};
    if (r->layout_name != NULL) {
        FERRY_TRY(find_layout(r, axes, &on_device, &layout, err));
        on_device.layout = &layout;
        FERRY_TRY(check_padding(r, &on_device, err));
    }
    return copy(r, &on_host, &on_device, is_to_device, err);
}

static ferry_status move_source(ferry_sync_request *r, bool is_to_device, ferry_error *err)
{
    void **field = is_to_device ? &r->host : &r->device_memory;
    if (r->source == NULL)
        return FERRY_OK;
    if (*field != NULL)
        return ferry_fail(err, FERRY_E_INVALID, "both source and %s are set: set only one",
                          is_to_device ? "host" : "device_memory");
    *field = (void *)r->source;
    r->source = NULL;
    return FERRY_OK;
}

static ferry_status synchronize(const ferry_sync_request *request, bool is_to_device,
                                ferry_error *err)
{
    ferry_sync_request r;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_sync_request, &r, request, err));
    FERRY_TRY(move_source(&r, is_to_device, err));
    bool is_handled = false;
    if (r.hook != NULL)
        FERRY_TRY(ask_hook(&r, is_to_device, &is_handled, err));
    if (is_handled)
        return FERRY_OK;
    if (r.device == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "device is NULL: get one from ferry_device_get()");

    const char *axes = NULL;
    bool is_row_major = true;
    const bool is_named = r.layout_name != NULL && r.layout_name[0] != '\0';
    if (is_named)
        FERRY_TRY(ferry_named_layout_describe(r.layout_name, &axes, &is_row_major, err));
    else if (r.layout_options != NULL)
        return ferry_fail(err, FERRY_E_INVALID,
                          "layout_options is given but layout_name is not: name the layout, or "
                          "leave its options NULL");
    if (!is_named || (is_row_major && r.layout_options == NULL))
        r.layout_name = NULL;
    if (r.bytes == 0 && r.shape == NULL)
        return FERRY_OK;
    /* A size of 0 may have been forgotten, so it is checked against the shape. */
    if (r.bytes == 0 || r.layout_name != NULL ||
        (r.device_dtype != NULL && *r.device_dtype != r.dtype))
        return convert(&r, axes, is_to_device, err);

    ferry_pair pair;
    int64_t size = 0;
    FERRY_TRY(ferry_pair_of_bytes(&pair, &size, r.device_memory, r.host, r.bytes, err));
    return copy(&r, &pair.src, &pair.dst, is_to_device, err);
}

ferry_status ferry_sync_to_device(const ferry_sync_request *request, ferry_error *err)
{
    FERRY_REQUIRE(request, err);
    return synchronize(request, true, err);
}

ferry_status ferry_sync_to_host(const ferry_sync_request *request, ferry_error *err)
{
    FERRY_REQUIRE(request, err);
    return synchronize(request, false, err);
}
