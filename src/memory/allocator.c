#include "memory/allocator.h"

#include "base/fork.h"
#include "base/options.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ferry_allocator allocators[FERRY_MAX_DEVICES];
static atomic_bool any_was_set; /* until then, nobody takes the lock */

FERRY_AT_LOAD set_up(void)
{
    ferry_fork_register(FERRY_FORK_ALLOCATOR, &lock, NULL);
}

ferry_status ferry_device_set_allocator(ferry_device *device, const ferry_allocator *allocator,
                                        ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    ferry_allocator chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_allocator, &chosen, allocator, err));
    if ((chosen.alloc == NULL) != (chosen.free == NULL))
        return ferry_fail(
            err, FERRY_E_INVALID,
            "an allocator needs both alloc and free: set both, or neither for the default");
    pthread_mutex_lock(&lock);
    allocators[ferry_device_number(device)] = chosen;
    any_was_set = true;
    pthread_mutex_unlock(&lock);
    return FERRY_OK;
}

ferry_allocation ferry_allocation_begin(const ferry_device *device, size_t bytes,
                                        ferry_stream stream)
{
    ferry_allocation allocation = {.bytes = bytes, .stream = stream};
    if (any_was_set) {
        pthread_mutex_lock(&lock);
        allocation.allocator = allocators[ferry_device_number(device)];
        pthread_mutex_unlock(&lock);
    }
    return allocation;
}

ferry_status ferry_allocation_make(ferry_allocation *allocation, ferry_device *device,
                                   ferry_error *err)
{
    if (!ferry_allocation_is_custom(allocation))
        return device->backend->alloc(device, allocation->bytes, &allocation->memory, err);

    const ferry_allocator *custom = &allocation->allocator;
    void *memory = custom->alloc(custom->context, allocation->bytes, allocation->stream);
    if (memory == NULL)
        return ferry_fail(err, FERRY_E_NOMEM, "the allocator set for %s cannot give %zu bytes",
                          device->info.name, allocation->bytes);
    if ((uintptr_t)memory % FERRY_DEVICE_ALIGNMENT != 0) {
        custom->free(custom->context, memory, allocation->bytes, allocation->stream);
        return ferry_fail(err, FERRY_E_INVALID,
                          "the allocator set for %s gave %p, which is not 256-byte aligned",
                          device->info.name, memory);
    }
    allocation->memory = memory;
    return FERRY_OK;
}

void ferry_allocation_free(const ferry_allocation *allocation, ferry_device *device)
{
    const ferry_allocator *custom = &allocation->allocator;
    if (ferry_device_is_lost(device))
        return;
    if (ferry_allocation_is_custom(allocation))
        custom->free(custom->context, allocation->memory, allocation->bytes, allocation->stream);
    else
        device->backend->free(device, allocation->memory, allocation->bytes);
}
