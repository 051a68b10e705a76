/* Loading parts of a checkpoint's tensors, and loading them as another dtype. */
#include "support/files.h"
#include "support/sample.h"

#define PATH "m.safetensors"

static ferry_checkpoint *open_as(ferry_read_mode mode)
{
    const ferry_checkpoint_options options = {.struct_size = sizeof(options), .read_mode = mode};
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(PATH, &options, &checkpoint, &error));
    return checkpoint;
}

/* Stores it as "w", unaligned, between an integer tensor and a complex one. */
static sample *write_model(ferry_dtype dtype, const char *stored_as, const dimensions *shape)
{
    sample *w = sample_create(FERRY_PLACE_PAGEABLE, dtype, shape, NULL);
    const size_t end = 3 + (size_t)(count_elements(shape) * ferry_dtype_bits(dtype) / 8);
    char header[400];
    snprintf(header, sizeof(header),
             "{'ids':{'dtype':'U8','shape':[3],'data_offsets':[0,3]},"
             "'w':{'dtype':'%s','shape':[%ld,%ld,%ld],'data_offsets':[3,%zu]},"
             "'z':{'dtype':'C64','shape':[],'data_offsets':[%zu,%zu]}}",
             stored_as, (long)shape->sizes[0], (long)shape->sizes[1], (long)shape->sizes[2], end,
             end, end + 8);
    write_safetensors(PATH, header, w->b.model + w->view.offset - 3, end + 8);
    return w;
}

/* It shares the buffer of `whole`. */
static void cut(sample *part, const sample *whole, const ferry_slice *slice)
{
    *part = *whole;
    int64_t stride = ferry_dtype_bits(whole->view.dtype) / 8;
    for (int axis = whole->shape.rank; axis-- > 0; stride *= whole->shape.sizes[axis])
        part->strides[axis] = stride;
    part->shape.sizes[slice->axis] = slice->stop - slice->start;
    part->view.offset += (uint64_t)(slice->start * part->strides[slice->axis]);
    part->view.shape = part->shape.sizes;
    part->view.strides = part->strides;
}

static ferry_status load_slice(const ferry_checkpoint *checkpoint, ferry_slice slice,
                               ferry_dtype dtype, ferry_tensor **tensor)
{
    const ferry_load_options options = {sizeof(options), .slices = (const ferry_slice *[]){&slice},
                                        .float_dtype = dtype};
    return ferry_checkpoint_load(checkpoint, device, (const char *[]){"w"}, 1, &options, tensor,
                                 &error);
}

TEST(only_floats_are_cast)
{
    sample *w = write_model(FERRY_F32, "F32", &(dimensions){3, {3, 301, 500}});
    const ferry_dtype dtypes[] = {FERRY_BF16, FERRY_F32, FERRY_F64};
    use_small_staging();
    for (ferry_read_mode mode = FERRY_READ_AUTO; mode <= FERRY_READ_DIRECT; mode++) {
        ferry_checkpoint *checkpoint = open_as(mode);
        ferry_tensor *tensors[3] = {NULL};
        ferry_load_options options = {.struct_size = sizeof(options), .float_dtype = FERRY_I32};
        FAILS(ferry_checkpoint_load(checkpoint, device, NULL, 3, &options, tensors, &error),
              FERRY_E_INVALID, "float_dtype is int32");
        for (size_t i = 0; i < FERRY_COUNT_OF(dtypes); i++) {
            options.float_dtype = dtypes[i];
            OK(ferry_checkpoint_load(checkpoint, device, NULL, 3, &options, tensors, &error));
            assert_int_equal(ferry_tensor_view(tensors[0])->dtype, FERRY_U8);
            assert_int_equal(ferry_tensor_view(tensors[1])->dtype, dtypes[i]);
            assert_int_equal(ferry_tensor_view(tensors[2])->dtype, FERRY_C64);
            expect_bytes(ferry_tensor_view(tensors[0])->data, w->b.model + w->view.offset - 3, 3);
            expect_converted(ferry_tensor_view(tensors[1]), w, NULL);
            for (size_t k = 0; k < FERRY_COUNT_OF(tensors); k++)
                ferry_tensor_release(tensors[k]);
        }
        ferry_checkpoint_close(checkpoint);
    }
    sample_destroy(w);
}

TEST(slices_along_every_axis)
{
    sample *w = write_model(FERRY_BF16, "BF16", &(dimensions){3, {5, 70, 900}});
    use_small_staging();
    for (int trial = 0; trial < 36; trial++) {
        ferry_checkpoint *checkpoint = open_as((ferry_read_mode)(trial / 3 % 3));
        ferry_slice slice = {.axis = trial % 3};
        slice.stop = (int64_t)random_below((uint64_t)w->shape.sizes[slice.axis] + 1);
        slice.start = (int64_t)random_below((uint64_t)slice.stop + 1);
        sample part;
        cut(&part, w, &slice);

        const ferry_dtype dtypes[] = {0, FERRY_F32, FERRY_F8_E4M3FN, 0};
        ferry_tensor *tensor = NULL;
        OK(load_slice(checkpoint, slice, dtypes[trial / 9], &tensor));
        assert_memory_equal(ferry_tensor_view(tensor)->shape, part.shape.sizes,
                            3 * sizeof(int64_t));
        expect_converted(ferry_tensor_view(tensor), &part, NULL);
        ferry_tensor_release(tensor);

        sample *dst = sample_create(FERRY_PLACE_DEVICE, FERRY_F16, &part.shape, NULL);
        sample_pair(dst, &part, NULL);
        OK(ferry_checkpoint_load_into(checkpoint, &(ferry_target){"w", dst->view, &slice}, 1, NULL,
                                      &error));
        sample_destroy(dst);
        ferry_checkpoint_close(checkpoint);
    }
    sample_destroy(w);
}

/* By the kernel's count for the whole process, or -1 if it keeps none. */
static long bytes_read(void)
{
    char line[64] = "";
    FILE *counts = fopen("/proc/self/io", "r");
    const bool is_known = counts != NULL && fgets(line, sizeof(line), counts) != NULL;
    if (counts != NULL)
        fclose(counts);
    return is_known ? strtol(line + strlen("rchar:"), NULL, 10) : -1;
}

TEST(little_more_than_the_slice_is_read)
{
    skip_unless(bytes_read() > 0);
    sample *w = write_model(FERRY_F16, "F16", &(dimensions){3, {32, 16, 4096}});
    OK(ferry_warm_up(device, &error));
    for (int i = 0; i < 10; i++) {
        /* A disk is read in whole pages, so the short rows of the last axis are left out there. */
        const bool is_direct = i >= 6;
        const int axis = is_direct ? i % 2 : i % 3;
        const int64_t eighth = w->shape.sizes[axis] / 8;
        ferry_checkpoint *checkpoint = open_as(is_direct ? FERRY_READ_DIRECT : FERRY_READ_AUTO);
        ferry_tensor *tensor = NULL;
        const long before = bytes_read();
        OK(load_slice(checkpoint, (ferry_slice){axis, 3 * eighth, 4 * eighth},
                      i / 3 % 2 ? FERRY_F16 : FERRY_F32, &tensor));
        assert_in_range(bytes_read() - before, 512 * KIB, (is_direct ? 700 : 540) * KIB);
        ferry_tensor_release(tensor);
        ferry_checkpoint_close(checkpoint);
    }
    sample_destroy(w);
}

TEST(packed_tensors_are_sliced_in_whole_bytes)
{
    const size_t bytes = 300 * 6;
    unsigned char *data = random_bytes(bytes);
    unsigned char *expected = malloc(bytes);
    for (size_t row = 0; row < 300; row++)
        memcpy(expected + row * 3, data + row * 6 + 3, 3);
    for (int64_t bits = 4; bits <= 6; bits += 2) {
        char header[100];
        snprintf(header, sizeof(header),
                 "{'w':{'dtype':'%s','shape':[300,%ld],'data_offsets':[0,1800]}}",
                 bits == 4 ? "F4" : "F6_E2M3", (long)(48 / bits));
        write_safetensors(PATH, header, data, bytes);
        ferry_checkpoint *checkpoint = open_as(FERRY_READ_AUTO);
        ferry_tensor *tensors[2] = {NULL};
        OK(load_slice(checkpoint, (ferry_slice){1, 24 / bits, 48 / bits}, FERRY_F16, &tensors[0]));
        OK(load_slice(checkpoint, (ferry_slice){0, 100, 200}, FERRY_F16, &tensors[1]));
        expect_bytes(ferry_tensor_view(tensors[0])->data, expected, 900);
        expect_bytes(ferry_tensor_view(tensors[1])->data, data + 600, 600);
        ferry_tensor_release(tensors[0]);
        ferry_tensor_release(tensors[1]);
        FAILS(load_slice(checkpoint, (ferry_slice){1, 1, 5}, 0, tensors), FERRY_E_UNSUPPORTED,
              "whole bytes");
        ferry_checkpoint_close(checkpoint);
    }
    free(expected);
    free(data);
}

TEST(slices_that_do_not_fit)
{
    sample *w = write_model(FERRY_F16, "F16", &(dimensions){3, {2, 3, 4}});
    ferry_checkpoint *checkpoint = open_as(FERRY_READ_AUTO);
    ferry_tensor *tensor = NULL;
    FAILS(load_slice(checkpoint, (ferry_slice){3, 0, 1}, 0, &tensor), FERRY_E_INVALID,
          "tensor \"w\": cannot slice axis 3: the rank is 3");
    FAILS(load_slice(checkpoint, (ferry_slice){1, 2, 4}, 0, &tensor), FERRY_E_INVALID,
          "from 2 to 4: its size is 3");
    FAILS(load_slice(checkpoint, (ferry_slice){1, 2, 1}, 0, &tensor), FERRY_E_INVALID,
          "from 2 to 1");
    FAILS(load_slice(checkpoint, (ferry_slice){0, -1, 1}, 0, &tensor), FERRY_E_INVALID, "from -1");
    assert_null(tensor);
    ferry_checkpoint_close(checkpoint);
    sample_destroy(w);
}

TEST(a_view_is_sliced_in_place_along_several_axes)
{
    uint8_t values[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
    int64_t shape[] = {3, 4};
    int64_t strides[] = {-4, 1};
    ferry_view view = {.data = values + 8, .shape = shape, .strides = strides, .rank = 2};
    OK(ferry_view_slice(&view, &(ferry_slice){0, 1, 3}, shape, strides, &view, &error));
    OK(ferry_view_slice(&view, &(ferry_slice){1, 2, 4}, shape, strides, &view, &error));
    uint8_t part[4];
    OK(ferry_copy(&(ferry_view){.data = part, .shape = shape, .rank = 2}, &view, NULL, &error));
    assert_memory_equal(part, ((uint8_t[]){6, 7, 2, 3}), sizeof(part));
}

SUITE(slices, CASE(only_floats_are_cast), CASE(slices_along_every_axis),
      CASE(little_more_than_the_slice_is_read), CASE(packed_tensors_are_sliced_in_whole_bytes),
      CASE(slices_that_do_not_fit), CASE(a_view_is_sliced_in_place_along_several_axes))
