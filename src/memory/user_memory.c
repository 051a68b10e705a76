/* Faulting in, pinning and unpinning memory that the caller owns. */
#include <sys/mman.h>

#include "base/pages.h"
#include "memory/pin.h"
#include "memory/pinned_pool.h"

void ferry_host_prefault(void *memory, size_t bytes)
{
    const size_t lead = -(uintptr_t)memory % FERRY_HUGE_PAGE;
    if (memory == NULL || bytes < lead + FERRY_HUGE_PAGE)
        return;
    char *begin = (char *)memory + lead;
    const size_t length = (bytes - lead) / FERRY_HUGE_PAGE * FERRY_HUGE_PAGE;
    madvise(begin, length, MADV_HUGEPAGE);
    ferry_pages_populate(begin, length);
}

ferry_status ferry_pinned_register(ferry_device *device, void *memory, size_t bytes,
                                   ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(memory, err);
    if (bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)memory)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "cannot pin %zu bytes at %p: give a range of host memory that is not empty", bytes,
            memory);
    if (!device->info.is_gpu)
        return FERRY_OK;

    /* The pool could unmap its memory while that is registered. */
    if (ferry_pool_overlaps(memory, bytes))
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot pin %p: it belongs to the pinned pool, and so needs no pinning",
                          memory);

    ferry_region region;
    FERRY_TRY(ferry_device_open(device, err));
    FERRY_TRY(ferry_find_region((uintptr_t)memory, &region, err));
    if (region.place != FERRY_PLACE_PAGEABLE)
        return ferry_fail(err, FERRY_E_INVALID, "cannot pin %zu bytes at %p: it is %s", bytes,
                          memory,
                          region.place == FERRY_PLACE_PINNED ? "pinned already" : "GPU memory");
    return ferry_pages_pin(device, memory, bytes, err);
}

ferry_status ferry_pinned_unregister(ferry_device *device, void *memory, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    if (memory == NULL || !device->info.is_gpu || ferry_device_is_lost(device))
        return FERRY_OK;
    if (ferry_pool_overlaps(memory, 1))
        return ferry_fail(err, FERRY_E_INVALID,
                          "cannot unpin %p: it belongs to the pinned pool, so give it back with "
                          "ferry_pinned_free()",
                          memory);
    FERRY_TRY(ferry_device_open(device, err));
    const ferry_status status = device->backend->unpin(device, memory, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "cannot unpin %p", memory);
    return status;
}
