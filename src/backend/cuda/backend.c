/* Finding and opening CUDA devices. */
#include "backend/cuda/operations.h"
#include "base/machine.h"

static ferry_status count_devices(int *count, ferry_error *err)
{
    FERRY_TRY(ferry_cuda_load(err));
    CUresult result = ferry_cu.Init(0);
    if (result == CUDA_SUCCESS)
        result = ferry_cu.DeviceGetCount(count);
    if (result == CUDA_SUCCESS && *count == 0)
        result = CUDA_ERROR_NO_DEVICE;
    if (result == CUDA_SUCCESS)
        return FERRY_OK;
    return ferry_cuda_fail_as_unavailable(err, "no GPU can be used", "Init", result);
}

static ferry_status describe(int index, ferry_device_info *info, ferry_error *err)
{
    CUdevice handle = 0;
    size_t memory_bytes = 0;
    CUresult result = ferry_cu.DeviceGet(&handle, index);
    if (result == CUDA_SUCCESS)
        result = ferry_cu.DeviceGetName(info->model, sizeof(info->model), handle);
    if (result == CUDA_SUCCESS)
        result = ferry_cu.DeviceTotalMem(&memory_bytes, handle);
    if (result != CUDA_SUCCESS)
        return ferry_cuda_fail(err, "cannot describe a GPU", "DeviceGet", result);

    char bus_id[32] = "";
    ferry_cu.DeviceGetPCIBusId(bus_id, sizeof(bus_id), handle);
    info->memory_bytes = memory_bytes;
    info->numa_node = ferry_pci_node(bus_id);
    return FERRY_OK;
}

static ferry_status open_device(ferry_device *device, ferry_error *err)
{
    CUcontext context = NULL;
    FERRY_TRY(ferry_cuda_check(device, "DevicePrimaryCtxRetain",
                               ferry_cuda_context(device->index, &context), err));
    device->has_pools = ferry_cuda_has_pools(device);
    return FERRY_OK;
}

static ferry_status connect_peer(ferry_device *device, ferry_device *peer)
{
    CUdevice ours = 0;
    CUdevice theirs = 0;
    CUcontext context = NULL;
    int is_possible = 0;
    if (ferry_cu.DeviceGet(&ours, device->index) != CUDA_SUCCESS ||
        ferry_cu.DeviceGet(&theirs, peer->index) != CUDA_SUCCESS ||
        ferry_cu.DeviceCanAccessPeer(&is_possible, ours, theirs) != CUDA_SUCCESS || !is_possible ||
        ferry_cuda_context(peer->index, &context) != CUDA_SUCCESS)
        return FERRY_E_UNSUPPORTED;
    const CUresult result = FERRY_CUDA_CALL(device, CtxEnablePeerAccess, context, 0);
    if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return FERRY_OK;
    return ferry_cuda_check(device, "CtxEnablePeerAccess", result, NULL);
}

const ferry_backend ferry_cuda_backend = {
    .describe = describe,
    .alloc = ferry_cuda_alloc,
    .free = ferry_cuda_free,
    .count = count_devices,
    .open = open_device,
    .load_kernels = ferry_cuda_load_kernels,
    .locate = ferry_cuda_locate,
    .connect = connect_peer,
    .relax_capture_mode = ferry_cuda_relax_capture_mode,
    .pin = ferry_cuda_pin,
    .unpin = ferry_cuda_unpin,
    .stream_create = ferry_cuda_stream_create,
    .stream_destroy = ferry_cuda_stream_destroy,
    .stream_owner = ferry_cuda_stream_owner,
    .stream_check = ferry_cuda_stream_check,
    .stream_identify = ferry_cuda_stream_identify,
    .stream_is_idle = ferry_cuda_stream_is_idle,
    .stream_sync = ferry_cuda_stream_sync,
    .stream_wait = ferry_cuda_stream_wait,
    .event_record = ferry_cuda_event_record,
    .event_query = ferry_cuda_event_query,
    .event_sync = ferry_cuda_event_sync,
    .event_destroy = ferry_cuda_event_destroy,
    .pool_create = ferry_cuda_pool_create,
    .pool_trim = ferry_cuda_pool_trim,
    .pool_alloc = ferry_cuda_pool_alloc,
    .pool_free = ferry_cuda_pool_free,
    .copy = ferry_cuda_copy,
    .copy_to_peer = ferry_cuda_copy_to_peer,
    .move = ferry_cuda_move,
    .convert = ferry_cuda_convert,
    .code_columns = ferry_cuda_code_columns,
    .columns_workspace = ferry_cuda_columns_workspace,
    .code_segments = ferry_cuda_code_segments,
};
