#include "memory/pin.h"

#include <sys/resource.h>

#include "base/pages.h"

ferry_status ferry_pages_pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err)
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

void ferry_pages_discard(ferry_device *pinned_by, void *memory, size_t bytes)
{
    /* Unpinning fails only once the context is dead, and then nothing uses the pages. */
    if (pinned_by != NULL && !ferry_device_is_lost(pinned_by))
        (void)pinned_by->backend->unpin(pinned_by, memory, NULL);
    ferry_pages_unmap(memory, bytes);
}
