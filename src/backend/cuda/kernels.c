#include "backend/cuda/kernels.h"

#include "backend/cuda/packing.h"
#include "backend/cuda/quantize.h"
#include "base/numbers.h"

extern const unsigned char ferry_move_fatbin[];
extern const unsigned char ferry_strips_fatbin[];
extern const unsigned char ferry_tiles_fatbin[];
extern const unsigned char ferry_packing_fatbin[];
extern const unsigned char ferry_quantize32_fatbin[];
extern const unsigned char ferry_quantize64_fatbin[];

#define COLUMN_SOURCES(fatbin, suffix, word_bytes)                                                 \
    {fatbin, "ferry_quantize_tile_" suffix}, {fatbin, "ferry_unquantize_tile_" suffix},            \
        {fatbin, "ferry_tally_words_" suffix}, {fatbin, "ferry_settle_column_" word_bytes},        \
        {fatbin, "ferry_encode_words_" suffix},                                                    \
    {                                                                                              \
        fatbin, "ferry_decode_words_" suffix                                                       \
    }

static const struct {
    const unsigned char *fatbin;
    const char *name;
} sources[FERRY_KERNEL_COUNT] = {
    {ferry_move_fatbin, "ferry_move_rows"},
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
    {ferry_packing_fatbin, "ferry_measure_bales"},
    {ferry_packing_fatbin, "ferry_pack_bales"},
    {ferry_packing_fatbin, "ferry_unpack_bales"},
    COLUMN_SOURCES(ferry_quantize32_fatbin, "2", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "2_aligned", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "4", "4"),
    COLUMN_SOURCES(ferry_quantize32_fatbin, "4_aligned", "4"),
    COLUMN_SOURCES(ferry_quantize64_fatbin, "8", "8"),
};

static CUfunction kernels[FERRY_MAX_GPUS][FERRY_KERNEL_COUNT];
static int tile_rooms[FERRY_MAX_GPUS];

/* A kernel gets more than 48 KiB of shared memory only by asking. */
static bool make_room_for_tiles(ferry_device *device)
{
    CUdevice handle = 0;
    int room = 0;
    if (ferry_cu.DeviceGet(&handle, device->index) != CUDA_SUCCESS ||
        ferry_cu.DeviceGetAttribute(&room, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                                    handle) != CUDA_SUCCESS)
        return false;
    room -= FERRY_TILE_OTHER_BYTES;
    tile_rooms[device->index] = room;
    for (int i = FERRY_KERNEL_COLUMNS + FERRY_QUANTIZE_TILE; i < FERRY_KERNEL_COUNT;
         i += FERRY_COLUMN_KERNELS) {
        if (FERRY_CUDA_CALL(device, FuncSetAttribute, kernels[device->index][i],
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room) != CUDA_SUCCESS)
            return false;
    }
    return true;
}

int ferry_cuda_tile_room(const ferry_device *device)
{
    return tile_rooms[device->index];
}

/* All at once, since loading one later could wait for the program's running kernels. */
bool ferry_cuda_load_kernels(ferry_device *device)
{
    CUmodule module = NULL;
    for (int i = 0; i < FERRY_KERNEL_COUNT; i++) {
        if ((i == 0 || sources[i].fatbin != sources[i - 1].fatbin) &&
            FERRY_CUDA_CALL(device, ModuleLoadData, &module, sources[i].fatbin) != CUDA_SUCCESS)
            return false;
        if (FERRY_CUDA_CALL(device, ModuleGetFunction, &kernels[device->index][i], module,
                            sources[i].name) != CUDA_SUCCESS)
            return false;
    }
    return make_room_for_tiles(device);
}

ferry_status ferry_cuda_launch(ferry_device *device, ferry_stream stream, ferry_launch launch,
                               ferry_error *err)
{
    return FERRY_CUDA(device, err, LaunchKernel, kernels[device->index][launch.kernel],
                      launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream,
                      &launch.argument, NULL);
}

ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err)
{
    return ferry_cuda_launch(
        device, stream,
        (ferry_launch){FERRY_KERNEL_MOVE, (unsigned)count, FERRY_MOVE_THREADS, (void *)&table, 0},
        err);
}

ferry_status ferry_cuda_code_bales(ferry_device *device, ferry_stream stream, ferry_bale_step step,
                                   const ferry_bale *bales, size_t count, ferry_error *err)
{
    ferry_bale_launch listed;
    for (size_t done = 0; done < count; done += FERRY_BALES_IN_LAUNCH) {
        const size_t here = ferry_min(count - done, FERRY_BALES_IN_LAUNCH);
        memcpy(listed.bales, bales + done, here * sizeof(*bales));
        const ferry_launch launch = {(ferry_kernel)(FERRY_KERNEL_BALES + (int)step),
                                     (unsigned)here * FERRY_MOST_BLOCKS, FERRY_PACKING_THREADS,
                                     &listed, 0};
        FERRY_TRY(ferry_cuda_launch(device, stream, launch, err));
    }
    return FERRY_OK;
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
