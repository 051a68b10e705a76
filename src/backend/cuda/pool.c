/* The driver's stream-ordered memory pools. */
#include "backend/cuda/operations.h"
#include "base/numbers.h"

bool ferry_cuda_has_pools(const ferry_device *device)
{
    CUdevice handle = 0;
    int has_pools = 0;
    return ferry_cu.DeviceGet(&handle, device->index) == CUDA_SUCCESS &&
           ferry_cu.DeviceGetAttribute(&has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
                                       handle) == CUDA_SUCCESS &&
           has_pools;
}

ferry_status ferry_cuda_pool_create(ferry_device *device, uint64_t keep_bytes,
                                    ferry_driver_pool *pool, ferry_error *err)
{
    const CUmemPoolProps properties = {
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->index},
    };
    CUmemoryPool created = NULL;
    FERRY_TRY(FERRY_CUDA(device, err, MemPoolCreate, &created, &properties));
    const ferry_status status = ferry_cuda_pool_trim(device, created, keep_bytes, err);
    if (status == FERRY_OK)
        *pool = created;
    else
        FERRY_CUDA_CALL(device, MemPoolDestroy, created);
    return status;
}

ferry_status ferry_cuda_pool_trim(ferry_device *device, ferry_driver_pool pool, uint64_t keep_bytes,
                                  ferry_error *err)
{
    /* The driver reserves in large steps, and would give back a last one that is partly over. */
    cuuint64_t threshold =
        ferry_align_up(ferry_min(keep_bytes, device->info.memory_bytes), 32 * FERRY_MIB);
    FERRY_TRY(FERRY_CUDA(device, err, MemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                         &threshold));
    return FERRY_CUDA(device, err, MemPoolTrimTo, pool, 0);
}

ferry_status ferry_cuda_pool_alloc(ferry_device *device, ferry_driver_pool pool,
                                   ferry_stream stream, size_t bytes, void **memory,
                                   ferry_error *err)
{
    CUdeviceptr address = 0;
    const CUresult result =
        pool != NULL ? FERRY_CUDA_CALL(device, MemAllocFromPoolAsync, &address, bytes, pool, stream)
                     : FERRY_CUDA_CALL(device, MemAllocAsync, &address, bytes, stream);
    FERRY_TRY(ferry_cuda_check_alloc(device, "MemAllocAsync", result, bytes, err));
    *memory = ferry_pointer(address);
    return FERRY_OK;
}

ferry_status ferry_cuda_pool_free(ferry_device *device, ferry_stream stream, void *memory,
                                  ferry_error *err)
{
    return FERRY_CUDA(device, err, MemFreeAsync, (uintptr_t)memory, stream);
}
