/* Tensors that the library allocates in another form: in batches, prefetchers and placement. */
#include "support/sample.h"

static const dimensions images = {4, {5, 3, 130, 130}};
static const int64_t interleaved[] = {3 * 130 * 130, 1, 3 * 130, 3};
static const double scales[] = {1 / 58.4, 1 / 57.1, 1 / 57.4};
static const double biases[] = {-2.1, -2.0, -1.8};
static const ferry_scaling normalise = {sizeof(normalise), scales, 3, biases, 3, .channel_axis = 1};

static ferry_tensor *add(ferry_batch *batch, const sample *src, const char *name)
{
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_add(batch, device, &src->view, name, &tensor, &error));
    return tensor;
}

static void set_layout(ferry_batch *batch, ferry_tensor *tensor, const char *name,
                       ferry_dtype dtype)
{
    ferry_layout layout = named_layout(name, dtype, &images, NULL);
    OK(ferry_batch_set_form(
        batch, tensor,
        &(ferry_form){sizeof(ferry_form), dtype != FERRY_U8 ? &dtype : NULL, &layout, NULL},
        &error));
    memset(&layout, 0xff, sizeof(layout));
}

TEST(a_placeholder_can_change_until_the_apply)
{
    const ferry_layout blocked = named_layout("NCHW4", FERRY_U8, &images, NULL);
    sample *plain = sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &images, interleaved);
    sample *stored = sample_with_layout(FERRY_PLACE_FILE, FERRY_U8, &images, &blocked);
    for (uint64_t slab_bytes = 0; slab_bytes <= MIB; slab_bytes += MIB) {
        ferry_batch *batch = NULL;
        OK(ferry_batch_create(
            &(ferry_batch_options){sizeof(ferry_batch_options), .slab_bytes = slab_bytes}, &batch,
            &error));
        ferry_tensor *tensors[] = {add(batch, plain, "a"), add(batch, plain, "b"),
                                   add(batch, stored, "c"), add(batch, stored, "d"),
                                   add(batch, plain, "e")};
        ferry_tensor *dropped = add(batch, plain, NULL);
        set_layout(batch, dropped, "NHWC", FERRY_U8);
        ferry_tensor_release(dropped);
        set_layout(batch, tensors[3], "CHWN4", FERRY_I16);
        set_layout(batch, tensors[0], "NC1HWC0", FERRY_F32);
        set_layout(batch, tensors[0], "NHWCD4I", FERRY_F16);
        set_layout(batch, tensors[4], "HWC8", FERRY_F64);
        OK(ferry_batch_set_form(batch, tensors[4], NULL, &error));
        double kept[3];
        ferry_scaling scaling = normalise;
        scaling.scale = memcpy(kept, scales, sizeof(kept));
        OK(ferry_batch_set_form(
            batch, tensors[1],
            &(ferry_form){sizeof(ferry_form), &(ferry_dtype){FERRY_BF16}, NULL, &scaling}, &error));
        memset(kept, 0, sizeof(kept));

        FAILS(ferry_batch_set_form(
                  batch, tensors[1],
                  &(ferry_form){sizeof(ferry_form), .dtype = &(ferry_dtype){FERRY_C64}}, &error),
              FERRY_E_UNSUPPORTED, "tensor \"b\": cannot cast uint8 to complex64");
        OK(ferry_batch_apply(batch, NULL, &error));
        FAILS(ferry_batch_set_form(batch, tensors[0], NULL, &error), FERRY_E_INVALID,
              "has been applied");
        ferry_batch_destroy(batch);

        const ferry_dtype dtypes[] = {FERRY_F16, FERRY_BF16, FERRY_U8, FERRY_I16, FERRY_U8};
        for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++) {
            const ferry_view *view = ferry_tensor_view(tensors[i]);
            assert_true(view->dtype == dtypes[i] && (view->layout != NULL) == (i % 3 == 0));
            assert_int_equal((uintptr_t)view->data % 256, 0);
            expect_converted(view, i / 2 == 1 ? stored : plain, i == 1 ? &normalise : NULL);
        }
        for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++)
            ferry_tensor_release(tensors[i]);
    }
    sample_destroy(plain);
    sample_destroy(stored);
}

typedef struct camera {
    sample *dense;
    sample *strided;
    ferry_layout layout;
    int frames_left;
} camera;

static ferry_status produce(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    camera *c = context;
    if (c->frames_left-- == 0)
        return FERRY_END;
    void *data = NULL;
    const ferry_form forms[] = {
        {sizeof(ferry_form), &(ferry_dtype){FERRY_F16}, &c->layout, &normalise},
        {sizeof(ferry_form), &(ferry_dtype){FERRY_F32}, NULL, &normalise}};
    const ferry_status status = ferry_minibatch_alloc(minibatch, "written", FERRY_U8, images.rank,
                                                      images.sizes, &forms[0], &data, err);
    if (status != FERRY_OK)
        return status;
    memcpy(data, c->dense->b.model + c->dense->view.offset, (size_t)count_elements(&images));
    return ferry_minibatch_add(minibatch, "viewed", &c->strided->view, &forms[1], err);
}

TEST(a_prefetcher_converts)
{
    camera c = {sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &images, NULL),
                sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &images, interleaved),
                named_layout("NHWC", FERRY_F16, &images, NULL), 3};
    ferry_prefetcher *p = NULL;
    ferry_minibatch *minibatch = NULL;
    OK(ferry_prefetcher_create(device, produce, &c,
                               &(ferry_prefetch_options){sizeof(ferry_prefetch_options), 1, 0}, &p,
                               &error));
    for (int frame = 0; frame < 3; frame++) {
        OK(ferry_prefetcher_next(p, FERRY_STREAM_NONE, FERRY_FOREVER, &minibatch, &error));
        const ferry_view *written = ferry_minibatch_find(minibatch, "written");
        const ferry_view *viewed = ferry_minibatch_find(minibatch, "viewed");
        assert_true(written->dtype == FERRY_F16 && written->layout != NULL &&
                    viewed->dtype == FERRY_F32);
        expect_converted(written, c.dense, &normalise);
        expect_converted(viewed, c.strided, &normalise);
        OK(ferry_prefetcher_give_back(p, minibatch, &error));
    }
    FAILS(ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error), FERRY_END, "");
    ferry_prefetcher_destroy(p);
    sample_destroy(c.dense);
    sample_destroy(c.strided);
}

TEST(placement_makes_a_layout_dense_and_casts_on_the_way_out)
{
    const dimensions shape = {4, {2, 5, 3, 3}};
    const ferry_layout layout = named_layout("NCHW4", FERRY_I32, &shape, NULL);
    sample *src = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_I32, &shape, &layout);
    ferry_tensor *tensor = NULL;
    OK(ferry_ensure_on_device(device, &src->view, NULL, &tensor, &error));
    ferry_view view = *ferry_tensor_view(tensor);
    assert_null(view.layout);
    expect_converted(&view, src, NULL);

    view.dtype = FERRY_F32;
    FAILS(ferry_copy_out(&view, tensor, NULL, &error), FERRY_E_INVALID, "overlaps the source");
    sample *dst = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F64, &shape, NULL);
    sample_pair(dst, src, NULL);
    OK(ferry_copy_out(&dst->view, tensor, NULL, &error));
    ferry_tensor_release(tensor);
    sample_destroy(dst);
    sample_destroy(src);
}

TEST(a_form_keeps_the_dtype_unless_it_names_one)
{
    sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &(dimensions){2, {3, 8}}, NULL);
    const ferry_layout image = named_layout("IMAGE2D", FERRY_F32, &src->shape,
                                            &(ferry_layout_options){.pitch_alignment_bytes = 64});
    ferry_batch *batch = NULL;
    OK(ferry_batch_create(NULL, &batch, &error));
    ferry_tensor *tensor = add(batch, src, NULL);
    OK(ferry_batch_set_form(batch, tensor, &(ferry_form){sizeof(ferry_form), .layout = &image},
                            &error));
    OK(ferry_batch_apply(batch, NULL, &error));
    assert_int_equal(ferry_tensor_view(tensor)->dtype, FERRY_F32);
    expect_converted(ferry_tensor_view(tensor), src, NULL);
    ferry_tensor_release(tensor);
    ferry_batch_destroy(batch);
    sample_destroy(src);
}

SUITE(forms, CASE(a_form_keeps_the_dtype_unless_it_names_one),
      CASE(a_placeholder_can_change_until_the_apply), CASE(a_prefetcher_converts),
      CASE(placement_makes_a_layout_dense_and_casts_on_the_way_out))
