#include "backend/cuda/kernels.h"

#include "base/numbers.h"

extern const unsigned char ferry_move_fatbin[];
extern const unsigned char ferry_strips_fatbin[];
extern const unsigned char ferry_tiles_fatbin[];

static const struct {
    const unsigned char *fatbin;
    const char *name;
} sources[FERRY_KERNEL_COUNT] = {
    {ferry_move_fatbin, "ferry_move_rows"},       {ferry_strips_fatbin, "ferry_narrow_strips"},
    {ferry_strips_fatbin, "ferry_wide_strips"},   {ferry_tiles_fatbin, "ferry_tiles_1"},
    {ferry_tiles_fatbin, "ferry_tiles_2"},        {ferry_tiles_fatbin, "ferry_tiles_4"},
    {ferry_tiles_fatbin, "ferry_tiles_8"},        {ferry_tiles_fatbin, "ferry_vector_tiles_1"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_2"}, {ferry_tiles_fatbin, "ferry_vector_tiles_4"},
    {ferry_tiles_fatbin, "ferry_vector_tiles_8"}, {ferry_tiles_fatbin, "ferry_vector_tiles_16"},
};

static CUfunction kernels[FERRY_MAX_GPUS][FERRY_KERNEL_COUNT];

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
    return true;
}

ferry_status ferry_cuda_launch(ferry_device *device, ferry_stream stream, ferry_launch launch,
                               ferry_error *err)
{
    return FERRY_CUDA(device, err, LaunchKernel, kernels[device->index][launch.kernel],
                      launch.blocks, 1, 1, launch.threads, 1, 1, 0, stream, &launch.argument, NULL);
}

ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err)
{
    return ferry_cuda_launch(
        device, stream,
        (ferry_launch){FERRY_KERNEL_MOVE, (unsigned)count, FERRY_MOVE_THREADS, (void *)&table},
        err);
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
