/* Loading and launching the kernels that the build embeds. */
#include "backend/cuda/operations.h"

extern const unsigned char ferry_move_fatbin[];

static CUfunction move_kernels[FERRY_MAX_GPUS];

/* False if the driver or the GPU is too old for them. Copies then go one by one. */
bool ferry_cuda_load_kernels(ferry_device *device)
{
    /* The kernel reaches staging memory by its host address. */
    CUdevice handle = 0;
    int shares_addresses = 0;
    CUmodule module = NULL;
    return ferry_cu.DeviceGet(&handle, device->index) == CUDA_SUCCESS &&
           ferry_cu.DeviceGetAttribute(&shares_addresses,
                                       CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                                       handle) == CUDA_SUCCESS &&
           shares_addresses &&
           FERRY_CUDA_CALL(device, ModuleLoadData, &module, ferry_move_fatbin) == CUDA_SUCCESS &&
           FERRY_CUDA_CALL(device, ModuleGetFunction, &move_kernels[device->index], module,
                           "ferry_move_rows") == CUDA_SUCCESS;
}

ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err)
{
    void *arguments[] = {(void *)&table};
    return FERRY_CUDA(device, err, LaunchKernel, move_kernels[device->index], (unsigned)count, 1, 1,
                      FERRY_MOVE_THREADS, 1, 1, 0, stream, arguments, NULL);
}
