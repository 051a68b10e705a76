#include "backend/cuda/kernels.h"

#include "backend/cuda/packing.h"
#include "backend/cuda/quantize_launch.h"
#include "backend/device.h"
#include "base/numbers.h"

extern const unsigned char ferry_move_fatbin[];
extern const unsigned char ferry_rows_fatbin[];
extern const unsigned char ferry_decode_fatbin[];
extern const unsigned char ferry_strips_fatbin[];
extern const unsigned char ferry_tiles_fatbin[];
extern const unsigned char ferry_packing_fatbin[];
extern const unsigned char ferry_hash_fatbin[];
extern const unsigned char ferry_quantize32_fatbin[];
extern const unsigned char ferry_quantize64_fatbin[];

#define COLUMN_SOURCES(fatbin, suffix, word_bytes)                                                 \
    {fatbin, "ferry_quantize_tile_" suffix}, {fatbin, "ferry_unquantize_tile_" suffix},            \
        {fatbin, "ferry_tally_words_" suffix}, {fatbin, "ferry_settle_column_" word_bytes},        \
        {fatbin, "ferry_encode_words_" suffix},                                                    \
    {                                                                                              \
        fatbin, "ferry_decode_words_" suffix                                                       \
    }

/* In the order of ferry_kernel. */
static const struct {
    const unsigned char *fatbin;
    const char *name;
} sources[FERRY_KERNEL_COUNT] = {
    {ferry_move_fatbin, "ferry_move_rows"},
    {ferry_rows_fatbin, "ferry_index_rows"},
    {ferry_decode_fatbin, "ferry_decode_blocks"},
    {ferry_strips_fatbin, "ferry_narrow_strips"},
    {ferry_strips_fatbin, "ferry_wide_strips"},
    {ferry_tiles_fatbin, "ferry_tiles_1"},
    {ferry_tiles_fatbin, "ferry_tiles_2"},
    {ferry_tiles_fatbin, "ferry_tiles_4"},
    {ferry_tiles_fatbin, "ferry_tiles_8"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_1"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_2"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_4"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_8"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_16"},
    {ferry_packing_fatbin, "ferry_measure_segments"},
    {ferry_packing_fatbin, "ferry_pack_segments"},
    {ferry_packing_fatbin, "ferry_unpack_segments"},
    {ferry_hash_fatbin, "ferry_hash_segments"},
    COLUMN_SOURCES(ferry_quantize32_fatbin, "2", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "2_aligned", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "4", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "4_aligned", "4"),
    COLUMN_SOURCES(ferry_quantize64_fatbin, "8", "8"),
};

static CUfunction kernels[FERRY_MAX_GPUS][FERRY_KERNEL_COUNT];
static int most_tile_bytes[FERRY_MAX_GPUS];

static struct loading {
    bool is_loaded;
    atomic_bool lacked_memory; /* whether the last load or launch ran out of memory */
    atomic_size_t free_bytes;  /* how much memory was free then */
} loadings[FERRY_MAX_GPUS];

/* A kernel gets more than 48 KiB of shared memory only by asking. */
static CUresult make_room_for_tiles(ferry_device *device)
{
    int room = 0;
    CUresult result =
        ferry_cuda_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &room);
    room -= FERRY_TILE_OTHER_BYTES;
    most_tile_bytes[device->index] = room;
    for (int i = FERRY_KERNEL_COLUMNS + FERRY_QUANTIZE_TILE;
         i < FERRY_KERNEL_COUNT && result == CUDA_SUCCESS; i += FERRY_COLUMN_KERNELS)
        result = FERRY_CUDA_CALL(device, FuncSetAttribute, kernels[device->index][i],
                                 CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room);
    return result;
}

int ferry_cuda_most_tile_bytes(const ferry_device *device)
{
    return most_tile_bytes[device->index];
}

/*
 * Loads every kernel, since loading one later could wait for the program's running kernels. After a
 * failure nothing is kept: the driver would give the half-loaded function again, and fail to launch
 * it.
 */
static CUresult load_all(ferry_device *device)
{
    CUmodule modules[FERRY_KERNEL_COUNT] = {NULL};
    int count = 0;
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < FERRY_KERNEL_COUNT && result == CUDA_SUCCESS; i++) {
        if (i == 0 || sources[i].fatbin != sources[i - 1].fatbin) {
            result = FERRY_CUDA_CALL(device, ModuleLoadData, &modules[count], sources[i].fatbin);
            count += result == CUDA_SUCCESS;
        }
        if (result == CUDA_SUCCESS)
            result = FERRY_CUDA_CALL(device, ModuleGetFunction, &kernels[device->index][i],
                                     modules[count - 1], sources[i].name);
    }
    if (result == CUDA_SUCCESS)
        result = make_room_for_tiles(device);
    for (int i = 0; result != CUDA_SUCCESS && i < count; i++)
        FERRY_CUDA_CALL(device, ModuleUnload, modules[i]);
    return result;
}

static bool means_too_old(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_JIT_COMPILATION_DISABLED:
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_NOT_SUPPORTED:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return true;
    default:
        return false;
    }
}

static size_t count_free_bytes(const ferry_device *device)
{
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    FERRY_CUDA_CALL(device, MemGetInfo, &free_bytes, &total_bytes);
    return free_bytes;
}

ferry_status ferry_cuda_load_kernels(ferry_device *device, ferry_error *err)
{
    /* A failed load takes milliseconds, so the next try waits until memory has been freed. */
    struct loading *loading = &loadings[device->index];
    if (!loading->lacked_memory || count_free_bytes(device) > loading->free_bytes) {
        const CUresult result = loading->is_loaded ? CUDA_SUCCESS : load_all(device);
        loading->is_loaded = result == CUDA_SUCCESS;
        loading->lacked_memory = result == CUDA_ERROR_OUT_OF_MEMORY;
        if (loading->lacked_memory)
            loading->free_bytes = count_free_bytes(device);
        else if (means_too_old(result))
            return ferry_fail(err, FERRY_E_UNSUPPORTED, "the GPU or its driver is too old");
        else
            FERRY_TRY(ferry_cuda_check(device, "ModuleLoadData", result, err));
    }
    if (loading->lacked_memory)
        return ferry_fail(err, FERRY_E_NOMEM, "%s is out of memory: %zu bytes are free",
                          device->info.name, (size_t)loading->free_bytes);

    /* The kernel of `move` reaches pinned memory by its host address. */
    int can_reach = 0;
    ferry_cuda_attribute(device, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                         &can_reach);
    device->can_move = can_reach != 0;
    return FERRY_OK;
}

/* A launch can need memory too, and the driver may report running out as an unknown error. */
static bool launch_lacked_memory(const ferry_device *device, CUresult result, size_t *free_bytes)
{
    size_t total_bytes = 0;
    return (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_UNKNOWN) &&
           FERRY_CUDA_CALL(device, MemGetInfo, free_bytes, &total_bytes) == CUDA_SUCCESS &&
           (result == CUDA_ERROR_OUT_OF_MEMORY || *free_bytes < 64 * FERRY_MIB);
}

ferry_status ferry_cuda_launch(ferry_device *device, ferry_stream stream, ferry_kernel kernel,
                               unsigned blocks, unsigned threads, unsigned shared_bytes,
                               void *argument, ferry_error *err)
{
    const CUresult result =
        FERRY_CUDA_CALL(device, LaunchKernel, kernels[device->index][kernel], blocks, 1, 1, threads,
                        1, 1, shared_bytes, stream, &argument, NULL);
    size_t free_bytes = 0;
    if (!launch_lacked_memory(device, result, &free_bytes))
        return ferry_cuda_check(device, "LaunchKernel", result, err);
    loadings[device->index].free_bytes = free_bytes;
    loadings[device->index].lacked_memory = true;
    ferry_suspend_kernels(device);
    return ferry_fail(err, FERRY_E_NOMEM,
                      "%s is out of memory: a kernel cannot start with %zu bytes free",
                      device->info.name, free_bytes);
}

ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err)
{
    return ferry_cuda_launch(device, stream, FERRY_KERNEL_MOVE, (unsigned)count, FERRY_MOVE_THREADS,
                             0, (void *)&table, err);
}

ferry_status ferry_cuda_copy_rows(ferry_device *device, ferry_stream stream,
                                  const ferry_row_copy *copy, ferry_error *err)
{
    /* A few blocks fill the link, and leave the other multiprocessors to the program's kernels. */
    const uint64_t most_blocks = copy->crosses_link ? 8 : 1024;
    const uint64_t block_bytes =
        (uint64_t)FERRY_ROW_THREADS * FERRY_ROW_WORDS_PER_THREAD * FERRY_ROW_ALIGNMENT;
    const uint64_t blocks = ferry_min(copy->count * copy->row_bytes / block_bytes + 1, most_blocks);
    return ferry_cuda_launch(device, stream, FERRY_KERNEL_ROWS, (unsigned)blocks, FERRY_ROW_THREADS,
                             0, (void *)copy, err);
}

static ferry_status launch_on_segments(ferry_device *device, ferry_stream stream,
                                       ferry_kernel kernel, const ferry_segment *segments,
                                       size_t count, uint64_t key, ferry_error *err)
{
    const unsigned blocks_each = kernel == FERRY_KERNEL_HASH ? 1 : FERRY_MOST_BLOCKS;
    const unsigned threads =
        kernel == FERRY_KERNEL_HASH ? FERRY_HASH_THREADS : FERRY_PACKING_THREADS;
    ferry_segment_launch listed;
    listed.key = key;
    for (size_t done = 0; done < count; done += FERRY_SEGMENTS_IN_LAUNCH) {
        const size_t here = ferry_min(count - done, FERRY_SEGMENTS_IN_LAUNCH);
        memcpy(listed.segments, segments + done, here * sizeof(*segments));
        FERRY_TRY(ferry_cuda_launch(device, stream, kernel, (unsigned)here * blocks_each, threads,
                                    0, &listed, err));
    }
    return FERRY_OK;
}

ferry_status ferry_cuda_code_segments(ferry_device *device, ferry_stream stream,
                                      ferry_segment_step step, const ferry_segment *segments,
                                      size_t count, ferry_error *err)
{
    return launch_on_segments(device, stream, (ferry_kernel)(FERRY_KERNEL_SEGMENTS + (int)step),
                              segments, count, 0, err);
}

ferry_status ferry_cuda_hash_segments(ferry_device *device, ferry_stream stream,
                                      const ferry_segment *segments, size_t count, uint64_t key,
                                      ferry_error *err)
{
    return launch_on_segments(device, stream, FERRY_KERNEL_HASH, segments, count, key, err);
}

ferry_status ferry_cuda_convert(ferry_device *device, ferry_stream stream, const ferry_box *box,
                                ferry_error *err)
{
    ferry_box whole;
    ferry_box_copy(&whole, box);
    ferry_box_order_for_both(&whole);
    const int64_t elements = ferry_box_elements(&whole);
    for (int64_t done = 0; done < elements;) {
        ferry_box part;
        done += ferry_box_take(&whole, done,
                               ferry_least(elements - done, FERRY_LAUNCH_MAX_ELEMENTS), &part);
        ferry_box_order(&part, FERRY_DST);
        bool has_run = false;
        if (ferry_box_is_raw(&part))
            FERRY_TRY(ferry_cuda_permute_tiles(device, stream, &part, &has_run, err));
        if (!has_run)
            FERRY_TRY(ferry_cuda_convert_strips(device, stream, &part, err));
    }
    return FERRY_OK;
}
