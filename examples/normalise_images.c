/* Uploads uint8 pixels as normalised float16 in the NCHW4 layout, in one pass. */
#include <stdio.h>

#include <tensorferry/ferry.h>

enum {
    HEIGHT = 2,
    WIDTH = 2,
    CHANNELS = 3
};

static uint8_t pixels[HEIGHT][WIDTH][CHANNELS] = {{{0, 255, 51}}};

static ferry_status upload(ferry_device *device, ferry_tensor **tensor, ferry_error *err)
{
    /* The shape is always the logical one. Strides say that the channels are interleaved. */
    const ferry_view src = {
        .data = pixels,
        .dtype = FERRY_U8,
        .rank = 4,
        .shape = (int64_t[]){1, CHANNELS, HEIGHT, WIDTH},
        .strides = (int64_t[]){sizeof(pixels), 1, sizeof(pixels[0]), CHANNELS},
    };
    const ferry_view like = {.dtype = FERRY_F16, .rank = src.rank, .shape = src.shape};
    ferry_layout layout = {.struct_size = sizeof(layout)};
    const ferry_scaling scaling = {
        .struct_size = sizeof(scaling),
        .scale = &(double){2.0 / 255},
        .scale_count = 1,
        .bias = (double[]){-1, -1, -1},
        .bias_count = CHANNELS,
        .channel_axis = 1,
    };
    const ferry_form form = {sizeof(form), &like.dtype, &layout, &scaling};

    ferry_batch *batch = NULL;
    ferry_status status = ferry_layout_get("NCHW4", &like, NULL, &layout, err);
    if (status == FERRY_OK)
        status = ferry_batch_create(NULL, &batch, err);
    if (status == FERRY_OK)
        status = ferry_batch_add(batch, device, &src, "image", tensor, err);
    if (status == FERRY_OK)
        status = ferry_batch_set_form(batch, *tensor, &form, err);
    if (status == FERRY_OK)
        status = ferry_batch_apply(batch, NULL, err);
    ferry_batch_destroy(batch);
    return status;
}

/* Reads the first four elements as they are stored: three channels, and one of padding. */
static ferry_status peek(const ferry_tensor *tensor, void *floats, ferry_error *err)
{
    const int64_t count = 4;
    const ferry_view src = {
        .data = ferry_tensor_view(tensor)->data, .dtype = FERRY_F16, .rank = 1, .shape = &count};
    const ferry_view dst = {.data = floats, .dtype = FERRY_F32, .rank = 1, .shape = &count};
    return ferry_copy(&dst, &src, NULL, err);
}

int main(void)
{
    ferry_error err;
    ferry_device *device = NULL;
    ferry_tensor *tensor = NULL;
    float first[4] = {0};

    const bool worked = ferry_device_get(NULL, &device, &err) == FERRY_OK &&
                        upload(device, &tensor, &err) == FERRY_OK &&
                        peek(tensor, first, &err) == FERRY_OK;
    if (worked)
        printf("first pixel: %.3f %.3f %.3f %.3f\n", first[0], first[1], first[2], first[3]);
    else
        fprintf(stderr, "%s\n", err.message);
    ferry_tensor_release(tensor);
    return worked ? 0 : 1;
}
