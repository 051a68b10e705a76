/* Pinning: our own pages, and the caller's. */
#include "memory/pin.h"

#include <sys/resource.h>

#include "base/pages.h"
#include "memory/pinned_pool.h"

static ferry_status pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err)
{
    const ferry_status status = gpu->backend->pin(gpu, memory, bytes, err);
    struct rlimit limit;
    if (status != FERRY_OK && status != FERRY_E_INVALID && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
        limit.rlim_cur != RLIM_INFINITY)
        ferry_error_prefix(
            err, "cannot pin %zu bytes, with locked memory limited to %" PRIu64 " (ulimit -l)",
            bytes, (uint64_t)limit.rlim_cur);
    else if (status != FERRY_OK)
        ferry_error_prefix(err, "cannot pin %zu bytes at %p", bytes, memory);
    return status;
}

ferry_status ferry_pages_pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err)
{
    ferry_pages_populate(memory, bytes);
    return pin(gpu, memory, bytes, err);
}

void ferry_pages_discard(ferry_device *pinned_by, void *memory, size_t bytes)
{
    /* Unpinning fails only once the context is dead, and then nothing uses the pages. */
    if (pinned_by != NULL && !ferry_device_is_lost(pinned_by))
        (void)pinned_by->backend->unpin(pinned_by, memory, NULL);
    ferry_pages_unmap(memory, bytes);
}

ferry_status ferry_pinned_register(ferry_device *device, void *memory, size_t bytes,
                                   ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(memory, err);
    if (bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)memory)
        return ferry_fail(err, FERRY_E_INVALID, "cannot pin %zu bytes at %p", bytes, memory);
    if (!device->info.is_gpu)
        return FERRY_OK;

    /* The pool could unmap it while it is registered. */
    if (ferry_pool_overlaps(memory, bytes))
        return ferry_fail(err, FERRY_E_INVALID, "cannot pin %p: it belongs to the pinned pool",
                          memory);

    ferry_region region;
    FERRY_TRY(ferry_device_open(device, err));
    FERRY_TRY(ferry_find_region((uintptr_t)memory, &region, err));
    if (region.place != FERRY_PLACE_PAGEABLE)
        return ferry_fail(err, FERRY_E_INVALID, "cannot pin %zu bytes at %p: it is %s", bytes,
                          memory,
                          region.place == FERRY_PLACE_PINNED ? "pinned already" : "GPU memory");
    return pin(device, memory, bytes, err);
}

ferry_status ferry_pinned_unregister(ferry_device *device, void *memory, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    if (memory == NULL || !device->info.is_gpu || ferry_device_is_lost(device))
        return FERRY_OK;
    if (ferry_pool_overlaps(memory, 1))
        return ferry_fail(err, FERRY_E_INVALID, "cannot unpin %p: it belongs to the pinned pool",
                          memory);
    FERRY_TRY(ferry_device_open(device, err));
    const ferry_status status = device->backend->unpin(device, memory, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "cannot unpin %p", memory);
    return status;
}
