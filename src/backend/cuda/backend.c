/* The CUDA back end's table, and those of its entries that are a few driver calls each. */
#include <pthread.h>

#include "backend/cuda/kernels.h"
#include "base/exit.h"
#include "base/machine.h"
#include "base/numbers.h"

/* ---- Devices ---- */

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
    int has_pools = 0;
    ferry_cuda_attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, &has_pools);
    device->has_pools = has_pools != 0;
    int has_virtual_memory = 0;
    ferry_cuda_attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                         &has_virtual_memory);
    device->has_virtual_memory = has_virtual_memory != 0;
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

static ferry_status relax_capture_mode(ferry_device *device, ferry_error *err)
{
    ferry_cuda_scope scope;
    ferry_cuda_enter(&scope, device);
    scope.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* the mode that leaving will "restore" */
    return ferry_cuda_check(device, "CtxPushCurrent", ferry_cuda_leave(&scope), err);
}

/* ---- Memory ---- */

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

static ferry_status locate(uint64_t address, ferry_region *region, ferry_error *err)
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
    CUpointer_attribute attributes[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_CONTEXT,      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,   CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
    };
    void *values[] = {&type, &gpu, &owner, &begin, &bytes, &mapped_begin, &mapped_bytes};
    CUresult result = CUDA_ERROR_DEINITIALIZED;
    if (ferry_driver_enter()) {
        result =
            ferry_cu.PointerGetAttributes(FERRY_COUNT_OF(attributes), attributes, values, address);
        ferry_driver_leave();
    }
    /* A pointer that the driver does not know gives success, and a type of 0. */
    if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_NO_DEVICE ||
        result == CUDA_ERROR_STUB_LIBRARY || (result == CUDA_SUCCESS && type == 0))
        return FERRY_OK;
    /* A driver that could not start may repeat any error that cuInit gave. */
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

static ferry_status check_alloc(const ferry_device *device, const char *call, CUresult result,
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

static ferry_status alloc(ferry_device *device, size_t bytes, void **memory, ferry_error *err)
{
    CUdeviceptr address = 0;
    const CUresult result = FERRY_CUDA_CALL(device, MemAlloc, &address, bytes);
    FERRY_TRY(check_alloc(device, "MemAlloc", result, bytes, err));
    *memory = ferry_pointer(address);
    return FERRY_OK;
}

static void release(ferry_device *device, void *memory, size_t bytes)
{
    (void)bytes;
    FERRY_CUDA_CALL(device, MemFree, (uintptr_t)memory);
}

static ferry_status pin(ferry_device *device, void *memory, size_t bytes, ferry_error *err)
{
    const CUresult result =
        FERRY_CUDA_CALL(device, MemHostRegister, memory, bytes,
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return ferry_fail(err, FERRY_E_INVALID, "some of it is pinned already");
    return ferry_cuda_check(device, "MemHostRegister", result, err);
}

static ferry_status unpin(ferry_device *device, void *memory, ferry_error *err)
{
    const CUresult result = FERRY_CUDA_CALL(device, MemHostUnregister, memory);
    if (result == CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED || result == CUDA_ERROR_INVALID_VALUE)
        return ferry_fail(err, FERRY_E_INVALID, "it is not the start of a registered range");
    return ferry_cuda_check(device, "MemHostUnregister", result, err);
}

/* ---- Virtual memory ---- */

static ferry_status reserve(ferry_device *device, size_t bytes, uint64_t *address, ferry_error *err)
{
    CUdeviceptr reserved = 0;
    FERRY_TRY(FERRY_CUDA(device, err, MemAddressReserve, &reserved, bytes, FERRY_GRANULE, 0, 0));
    *address = reserved;
    return FERRY_OK;
}

static void unreserve(ferry_device *device, uint64_t address, size_t bytes)
{
    FERRY_CUDA_CALL(device, MemAddressFree, address, bytes);
}

static void unmap(ferry_device *device, uint64_t address, size_t bytes)
{
    FERRY_CUDA_CALL(device, MemUnmap, address, bytes);
}

static ferry_status map(ferry_device *device, uint64_t address, size_t bytes, ferry_error *err)
{
    /* Network cards can reach memory from cuMemAlloc, but this memory only if it asks. */
    int has_rdma = 0;
    ferry_cuda_attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                         &has_rdma);
    const CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->index};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .location = location,
                                            .allocFlags.gpuDirectRDMACapable = has_rdma != 0};
    CUmemGenericAllocationHandle pages = 0;
    const CUresult created = FERRY_CUDA_CALL(device, MemCreate, &pages, bytes, &properties, 0);
    FERRY_TRY(check_alloc(device, "MemCreate", created, bytes, err));
    ferry_status status = FERRY_CUDA(device, err, MemMap, address, bytes, 0, pages, 0);
    FERRY_CUDA_CALL(device, MemRelease, pages); /* the mapping keeps them, until it ends */
    FERRY_TRY(status);
    const CUmemAccessDesc access = {.location = location,
                                    .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    status = FERRY_CUDA(device, err, MemSetAccess, address, bytes, &access, 1);
    if (status != FERRY_OK)
        unmap(device, address, bytes);
    return status;
}

static ferry_status sync_device(ferry_device *device, ferry_error *err)
{
    ferry_cuda_scope scope;
    ferry_cuda_enter(&scope, device);
    if (scope.is_entered)
        scope.result = ferry_cu.CtxSynchronize();
    return ferry_cuda_check(device, "CtxSynchronize", ferry_cuda_leave(&scope), err);
}

/* ---- The driver's stream-ordered memory pools ---- */

static ferry_status pool_trim(ferry_device *device, ferry_driver_pool pool, uint64_t keep_bytes,
                              ferry_error *err)
{
    /* The driver reserves in large steps, and releases a step that is partly over the threshold. */
    cuuint64_t threshold =
        ferry_align_up(ferry_min(keep_bytes, device->info.memory_bytes), 32 * FERRY_MIB);
    FERRY_TRY(FERRY_CUDA(device, err, MemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                         &threshold));
    return FERRY_CUDA(device, err, MemPoolTrimTo, pool, 0);
}

static ferry_status pool_create(ferry_device *device, uint64_t keep_bytes, ferry_driver_pool *pool,
                                ferry_error *err)
{
    const CUmemPoolProps properties = {
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->index},
    };
    CUmemoryPool created = NULL;
    FERRY_TRY(FERRY_CUDA(device, err, MemPoolCreate, &created, &properties));
    const ferry_status status = pool_trim(device, created, keep_bytes, err);
    if (status == FERRY_OK)
        *pool = created;
    else
        FERRY_CUDA_CALL(device, MemPoolDestroy, created);
    return status;
}

static ferry_status pool_alloc(ferry_device *device, ferry_driver_pool pool, ferry_stream stream,
                               size_t bytes, void **memory, ferry_error *err)
{
    CUdeviceptr address = 0;
    const CUresult result =
        pool != NULL ? FERRY_CUDA_CALL(device, MemAllocFromPoolAsync, &address, bytes, pool, stream)
                     : FERRY_CUDA_CALL(device, MemAllocAsync, &address, bytes, stream);
    FERRY_TRY(check_alloc(device, "MemAllocAsync", result, bytes, err));
    *memory = ferry_pointer(address);
    return FERRY_OK;
}

static ferry_status pool_free(ferry_device *device, ferry_stream stream, void *memory,
                              ferry_error *err)
{
    return FERRY_CUDA(device, err, MemFreeAsync, (uintptr_t)memory, stream);
}

/* ---- Streams, and copies on them ---- */

static ferry_status stream_create(ferry_device *device, ferry_stream *stream, ferry_error *err)
{
    /* At the highest priority, our short kernels get in between the blocks of a long one. */
    int lowest = 0;
    int highest = 0;
    CUstream created = NULL;
    FERRY_TRY(FERRY_CUDA(device, err, CtxGetStreamPriorityRange, &lowest, &highest));
    FERRY_TRY(FERRY_CUDA(device, err, StreamCreateWithPriority, &created, CU_STREAM_NON_BLOCKING,
                         highest));
    *stream = created;
    return FERRY_OK;
}

static void stream_destroy(ferry_device *device, ferry_stream stream)
{
    FERRY_CUDA_CALL(device, StreamDestroy, stream);
}

static CUresult ask_owner(ferry_stream stream, int *gpu)
{
    CUcontext context = NULL;
    CUresult result = ferry_cu.StreamGetCtx(stream, &context);
    if (result != CUDA_SUCCESS || (*gpu = ferry_cuda_primary_owner(context)) >= 0)
        return result;
    result = ferry_cu.CtxPushCurrent(context);
    if (result == CUDA_SUCCESS) {
        result = ferry_cu.CtxGetDevice(gpu); /* a device's handle is its ordinal */
        ferry_cu.CtxPopCurrent(&context);
    }
    return result;
}

static ferry_status stream_owner(ferry_stream stream, int *gpu, ferry_error *err)
{
    *gpu = -1;
    if (stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return FERRY_OK;
    CUresult result = CUDA_ERROR_DEINITIALIZED;
    if (ferry_driver_enter()) {
        result = ask_owner(stream, gpu);
        ferry_driver_leave();
    }
    return result == CUDA_SUCCESS ? FERRY_OK
                                  : ferry_cuda_fail(err, "the stream", "StreamGetCtx", result);
}

static ferry_status stream_identify(ferry_device *device, ferry_stream stream, uint64_t *id,
                                    ferry_error *err)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    unsigned long long number = 0;
    ferry_cuda_scope scope;
    ferry_cuda_enter(&scope, device);
    if (scope.is_entered)
        scope.result = ferry_cu.StreamIsCapturing(stream, &capture);
    const bool is_captured = scope.result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
                             capture != CU_STREAM_CAPTURE_STATUS_NONE;
    const bool asks_id = scope.result == CUDA_SUCCESS && !is_captured && id != NULL;
    if (asks_id) {
        scope.result = ferry_cu.StreamGetId(stream, &number);
        *id = number;
    }
    const CUresult result = ferry_cuda_leave(&scope);
    if (is_captured)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s: the stream is part of a CUDA graph capture, which cannot hold a "
                          "transfer, a mark or scratch memory",
                          device->info.name);
    return ferry_cuda_check(device, asks_id ? "StreamGetId" : "StreamIsCapturing", result, err);
}

static ferry_status stream_check(ferry_device *device, ferry_stream stream, ferry_error *err)
{
    return stream_identify(device, stream, NULL, err);
}

static bool stream_is_idle(ferry_device *device, ferry_stream stream)
{
    return FERRY_CUDA_CALL(device, StreamQuery, stream) == CUDA_SUCCESS;
}

static ferry_status stream_sync(ferry_device *device, ferry_stream stream, ferry_error *err)
{
    return FERRY_CUDA(device, err, StreamSynchronize, stream);
}

static ferry_status copy(ferry_device *device, ferry_stream stream, uint64_t dst, uint64_t src,
                         size_t bytes, ferry_error *err)
{
    return FERRY_CUDA(device, err, MemcpyAsync, dst, src, bytes, stream);
}

static ferry_status zero(ferry_device *device, ferry_stream stream, uint64_t address, size_t bytes,
                         ferry_error *err)
{
    return FERRY_CUDA(device, err, MemsetD8Async, address, 0, bytes, stream);
}

/* cuMemcpyAsync relies on peer access, which does not cover memory from a pool or from cuMemMap. */
static ferry_status copy_to_peer(ferry_device *device, ferry_stream stream, ferry_device *peer,
                                 uint64_t dst, uint64_t src, size_t bytes, ferry_error *err)
{
    CUcontext to = NULL;
    CUcontext from = NULL;
    CUresult result = ferry_cuda_context(peer->index, &to);
    if (result == CUDA_SUCCESS)
        result = ferry_cuda_context(device->index, &from);
    FERRY_TRY(ferry_cuda_check(device, "DevicePrimaryCtxRetain", result, err));
    return FERRY_CUDA(device, err, MemcpyPeerAsync, dst, to, src, from, bytes, stream);
}

/* ---- Events. Creating one costs twice as much as recording it, so they are cached. ---- */

enum {
    MOST_CACHED_EVENTS = 128
};

static pthread_mutex_t event_cache_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    size_t count;
    CUevent events[MOST_CACHED_EVENTS];
} event_caches[FERRY_MAX_GPUS];

/* Stands for an event that has happened, when the GPU is too full to create a real one. */
static char completed_event;

static CUevent take_cached_event(int gpu)
{
    pthread_mutex_lock(&event_cache_lock);
    CUevent event =
        event_caches[gpu].count > 0 ? event_caches[gpu].events[--event_caches[gpu].count] : NULL;
    pthread_mutex_unlock(&event_cache_lock);
    return event;
}

/* The event need not have happened: a wait that is already queued keeps to the earlier record. */
static bool cache_event(int gpu, CUevent event)
{
    pthread_mutex_lock(&event_cache_lock);
    const bool has_room = event_caches[gpu].count < MOST_CACHED_EVENTS;
    if (has_room)
        event_caches[gpu].events[event_caches[gpu].count++] = event;
    pthread_mutex_unlock(&event_cache_lock);
    return has_room;
}

static ferry_status event_record(ferry_device *device, ferry_stream stream, ferry_event *event,
                                 ferry_error *err)
{
    CUevent taken = take_cached_event(device->index);
    const CUresult created =
        taken != NULL ? CUDA_SUCCESS
                      : FERRY_CUDA_CALL(device, EventCreate, &taken, CU_EVENT_DISABLE_TIMING);
    if (created == CUDA_ERROR_OUT_OF_MEMORY) {
        FERRY_TRY(stream_sync(device, stream, err));
        *event = &completed_event;
        return FERRY_OK;
    }
    FERRY_TRY(ferry_cuda_check(device, "EventCreate", created, err));
    const ferry_status status = FERRY_CUDA(device, err, EventRecord, taken, stream);
    if (status == FERRY_OK)
        *event = taken;
    else
        FERRY_CUDA_CALL(device, EventDestroy, taken);
    return status;
}

static ferry_status stream_wait(ferry_device *device, ferry_stream stream, ferry_event event,
                                ferry_error *err)
{
    return event == &completed_event ? FERRY_OK
                                     : FERRY_CUDA(device, err, StreamWaitEvent, stream, event, 0);
}

static ferry_status event_query(ferry_device *device, ferry_event event, bool *has_happened,
                                ferry_error *err)
{
    const CUresult result =
        event == &completed_event ? CUDA_SUCCESS : FERRY_CUDA_CALL(device, EventQuery, event);
    *has_happened = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? FERRY_OK
                                          : ferry_cuda_check(device, "EventQuery", result, err);
}

static void event_sync(ferry_device *device, ferry_event event)
{
    if (event != &completed_event)
        FERRY_CUDA_CALL(device, EventSynchronize, event);
}

static void event_destroy(ferry_device *device, ferry_event event)
{
    if (event != &completed_event && !cache_event(device->index, event))
        FERRY_CUDA_CALL(device, EventDestroy, event);
}

const ferry_backend ferry_cuda_backend = {
    .describe = describe,
    .alloc = alloc,
    .free = release,
    .count = count_devices,
    .open = open_device,
    .load_kernels = ferry_cuda_load_kernels,
    .locate = locate,
    .connect = connect_peer,
    .relax_capture_mode = relax_capture_mode,
    .pin = pin,
    .unpin = unpin,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .sync = sync_device,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_owner = stream_owner,
    .stream_check = stream_check,
    .stream_identify = stream_identify,
    .stream_is_idle = stream_is_idle,
    .stream_sync = stream_sync,
    .stream_wait = stream_wait,
    .event_record = event_record,
    .event_query = event_query,
    .event_sync = event_sync,
    .event_destroy = event_destroy,
    .pool_create = pool_create,
    .pool_trim = pool_trim,
    .pool_alloc = pool_alloc,
    .pool_free = pool_free,
    .copy = copy,
    .zero = zero,
    .copy_to_peer = copy_to_peer,
    .move = ferry_cuda_move,
    .copy_rows = ferry_cuda_copy_rows,
    .convert = ferry_cuda_convert,
    .decode = ferry_cuda_decode,
    .code_columns = ferry_cuda_code_columns,
    .columns_workspace = ferry_cuda_columns_workspace,
    .code_segments = ferry_cuda_code_segments,
    .hash_segments = ferry_cuda_hash_segments,
};
