/* Device memory, pinning, and asking where a pointer lives. */
#include "backend/cuda/operations.h"
#include "base/exit.h"
#include "base/numbers.h"

static ferry_status check_context(CUcontext owner, int gpu, ferry_error *err)
{
    /* Memory from a pool or from cuMemMap belongs to no context. */
    CUcontext primary = NULL;
    if (owner == NULL || (ferry_cuda_context(gpu, &primary) == CUDA_SUCCESS && owner == primary))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "its memory belongs to a CUDA context other than the primary one of cuda:%d",
                      gpu);
}

ferry_status ferry_cuda_locate(uint64_t address, ferry_region *region, ferry_error *err)
{
    if (ferry_cuda_load(NULL) != FERRY_OK)
        return FERRY_OK;

    unsigned type = 0;
    int gpu = 0;
    CUcontext owner = NULL;
    CUdeviceptr begin = 0;
    CUdeviceptr mapped_begin = 0;
    size_t bytes = 0;
    size_t mapped_bytes = 0;
    CUpointer_attribute questions[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_CONTEXT,      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,   CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
    };
    void *answers[] = {&type, &gpu, &owner, &begin, &bytes, &mapped_begin, &mapped_bytes};
    CUresult result = CUDA_ERROR_DEINITIALIZED;
    if (ferry_driver_enter()) {
        result =
            ferry_cu.PointerGetAttributes(FERRY_COUNT_OF(questions), questions, answers, address);
        ferry_driver_leave();
    }
    /* A pointer that the driver does not know gives success, and a type of 0. */
    if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE ||
        result == CUDA_ERROR_STUB_LIBRARY || (result == CUDA_SUCCESS && type == 0))
        return FERRY_OK;
    /* A driver that could not start may repeat any error of cuInit's. */
    if (result != CUDA_SUCCESS)
        return ferry_cuda_fail_as_unavailable(err, "cannot tell where the memory is",
                                              "PointerGetAttributes", result);

    *region = (ferry_region){
        .place = type == CU_MEMORYTYPE_HOST ? FERRY_PLACE_PINNED : FERRY_PLACE_DEVICE,
        .gpu = gpu,
        .begin = begin,
        .end = begin + bytes,
        .mapped_begin = mapped_begin,
        .mapped_end = mapped_begin + mapped_bytes,
    };
    return region->place == FERRY_PLACE_DEVICE ? check_context(owner, gpu, err) : FERRY_OK;
}

ferry_status ferry_cuda_check_alloc(const ferry_device *device, const char *call, CUresult result,
                                    size_t bytes, ferry_error *err)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    if (result == CUDA_ERROR_OUT_OF_MEMORY &&
        FERRY_CUDA_CALL(device, MemGetInfo, &free_bytes, &total_bytes) == CUDA_SUCCESS)
        return ferry_fail(err, FERRY_E_NOMEM,
                          "%s is out of memory: %zu bytes are needed, and %zu of %zu are free",
                          device->info.name, bytes, free_bytes, total_bytes);
    return ferry_cuda_check(device, call, result, err);
}

ferry_status ferry_cuda_alloc(ferry_device *device, size_t bytes, void **memory, ferry_error *err)
{
    CUdeviceptr address = 0;
    const CUresult result = FERRY_CUDA_CALL(device, MemAlloc, &address, bytes);
    FERRY_TRY(ferry_cuda_check_alloc(device, "MemAlloc", result, bytes, err));
    *memory = ferry_pointer(address);
    return FERRY_OK;
}

void ferry_cuda_free(ferry_device *device, void *memory, size_t bytes)
{
    (void)bytes;
    FERRY_CUDA_CALL(device, MemFree, (uintptr_t)memory);
}

ferry_status ferry_cuda_pin(ferry_device *device, void *memory, size_t bytes, ferry_error *err)
{
    const CUresult result =
        FERRY_CUDA_CALL(device, MemHostRegister, memory, bytes,
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return ferry_fail(err, FERRY_E_INVALID, "some of it is pinned already");
    return ferry_cuda_check(device, "MemHostRegister", result, err);
}

ferry_status ferry_cuda_unpin(ferry_device *device, void *memory, ferry_error *err)
{
    const CUresult result = FERRY_CUDA_CALL(device, MemHostUnregister, memory);
    if (result == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED || result == CUDA_ERROR_INVALID_VALUE)
        return ferry_fail(err, FERRY_E_INVALID, "it is not the start of a registered range");
    return ferry_cuda_check(device, "MemHostUnregister", result, err);
}
