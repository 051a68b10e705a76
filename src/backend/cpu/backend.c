/* The CPU device. Its memory is ordinary host memory, so the engine's threads do all its copies. */
#include "backend/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/isa.h"
#include "base/machine.h"
#include "base/pages.h"

static ferry_status describe(int index, ferry_device_info *info, ferry_error *err)
{
    (void)index;
    (void)err;
    *info = (ferry_device_info){
        .name = "cpu",
        .memory_bytes = ferry_usable_memory_bytes(),
        .numa_node = -1,
    };
    snprintf(info->model, sizeof(info->model), "%s", ferry_isa_name(ferry_isa_best()));
    return FERRY_OK;
}

static ferry_status alloc(ferry_device *device, size_t bytes, void **memory, ferry_error *err)
{
    (void)device;
    /* Filling fresh memory is mostly page faults, and huge pages make them few. */
    if (bytes >= FERRY_HUGE_PAGE)
        return ferry_pages_map(bytes, -1, memory, err);
    if (ferry_alloc_refused() || posix_memalign(memory, FERRY_DEVICE_ALIGNMENT, bytes) != 0)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot allocate %zu bytes",
                          bytes);
    return FERRY_OK;
}

static void release(ferry_device *device, void *memory, size_t bytes)
{
    (void)device;
    if (bytes >= FERRY_HUGE_PAGE)
        ferry_pages_unmap(memory, bytes);
    else
        free(memory);
}

const ferry_backend ferry_cpu_backend = {
    .describe = describe,
    .alloc = alloc,
    .free = release,
};
