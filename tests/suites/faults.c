/* Each public operation, with each of its calls failing in turn. */
#include <sys/resource.h>

#include "base/error.h"
#include "support/failure.h"
#include "support/feed.h"
#include "support/files.h"
#include "support/gradient.h"
#include "support/sample.h"
#include "support/weights.h"

enum {
    PARTS = 12,
    PART = 70001
};

static buffer source;
static buffer target;
static size_t part_count;
static bool is_async;

static ferry_status copy_parts(void)
{
    const int64_t bytes = PARTS * PART / (int64_t)part_count - 100;
    ferry_pair pairs[PARTS];
    const size_t skew = random_below(100);
    for (size_t i = 0; i < part_count; i++)
        pairs[i] =
            buffer_pair(&target, (part_count - 1 - i) * PART, &source, i * PART + skew, &bytes);

    ferry_ticket *ticket = NULL;
    ferry_status status = is_async ? ferry_copy_many_async(pairs, part_count, NULL, &ticket, &error)
                                   : ferry_copy_many(pairs, part_count, NULL, &error);
    if (ticket != NULL) {
        const ferry_status ordered = ferry_ticket_order_stream(ticket, NULL, &error);
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error);
        status = status != FERRY_OK ? status : ordered;
    }
    ferry_ticket_release(ticket);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    if (status == FERRY_OK)
        buffer_check(&target);
    return status;
}

TEST(copies)
{
    const ferry_place routes[][2] = {
        {FERRY_PLACE_DEVICE, FERRY_PLACE_PAGEABLE}, {FERRY_PLACE_PAGEABLE, FERRY_PLACE_DEVICE},
        {FERRY_PLACE_DEVICE, FERRY_PLACE_PINNED},   {FERRY_PLACE_DEVICE, FERRY_PLACE_DEVICE},
        {FERRY_PLACE_FILE, FERRY_PLACE_DEVICE},
    };
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(routes); i++) {
        target = buffer_create(routes[i / 2][0], (size_t)PARTS * PART);
        source = buffer_create(routes[i / 2][1], (size_t)PARTS * PART);
        part_count = i % 2 ? PARTS : 1;
        is_async = i % 2 == 0 || i % 4 == 1;
        fail_each_call(copy_parts);
        buffer_destroy(&target);
        buffer_destroy(&source);
    }
}

static ferry_status copy_parts_on_stream(void)
{
    const int64_t bytes = PART - 100;
    ferry_pair pairs[PARTS];
    const size_t skew = random_below(100);
    for (size_t i = 0; i < part_count; i++)
        pairs[i] = buffer_pair(&target, i * PART, &source, i * PART + skew, &bytes);
    ferry_status status = ferry_copy_many_on_stream(pairs, part_count, NULL, &error);
    if (status == FERRY_OK)
        status = ferry_stream_sync(device, NULL, &error);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    if (status == FERRY_OK)
        buffer_check(&target);
    return status;
}

TEST(copies_on_a_stream)
{
    skip_unless(rig->is_gpu);
    /* On a real GPU only allocations can be failed, and a pinned source takes none. */
    for (size_t i = 0; i < (rig == &strict_rig ? 4 : 2); i++) {
        target = buffer_create(FERRY_PLACE_DEVICE, (size_t)PARTS * PART);
        source = buffer_create(i < 2 ? FERRY_PLACE_PAGEABLE : FERRY_PLACE_PINNED, target.bytes);
        part_count = i % 2 ? PARTS : 1;
        fail_each_call(copy_parts_on_stream);
        buffer_destroy(&target);
        buffer_destroy(&source);
    }
}

static buffer row_numbers;
static bool uses_window;

/* The first row goes to the last, and so on. */
static ferry_status reverse_rows(void)
{
    const int64_t shape[] = {PARTS, INT64_C(16) * (PART / 16)};
    const size_t row_bytes = (size_t)shape[1];
    const size_t skew = 16 * random_below(2);
    const ferry_view dst = {.data = target.memory, .shape = shape, .rank = 2};
    const int64_t strides[] = {shape[1], !uses_window}; /* a window's source repeats one byte */
    const ferry_view src = {
        .data = source.memory, .offset = skew, .shape = shape, .strides = strides, .rank = 2};
    const ferry_view index = {
        .data = row_numbers.memory, .shape = shape, .rank = 1, .dtype = FERRY_I32};
    for (size_t i = 0; i < PARTS; i++) {
        unsigned char *to = target.model + (PARTS - 1 - i) * row_bytes;
        const unsigned char *from = source.model + skew + i * row_bytes;
        if (uses_window)
            memset(to, *from, row_bytes);
        else
            memcpy(to, from, row_bytes);
    }
    FERRY_TRY(ferry_copy_rows(&dst, &index, &src, NULL, NULL, &error));
    buffer_check(&target);
    return FERRY_OK;
}

TEST(scattering)
{
    row_numbers = buffer_create(FERRY_PLACE_DEVICE, PARTS * sizeof(int32_t));
    for (size_t i = 0; i < PARTS; i++)
        memcpy(row_numbers.model + i * sizeof(int32_t), &(int32_t){PARTS - 1 - (int32_t)i},
               sizeof(int32_t));
    rig->copy(row_numbers.memory, row_numbers.model, row_numbers.bytes);
    for (int way = 0; way < 3; way++) {
        uses_window = way == 2;
        target = buffer_create(way > 0 ? FERRY_PLACE_PINNED : FERRY_PLACE_PAGEABLE,
                               (size_t)PARTS * PART);
        source = buffer_create(FERRY_PLACE_DEVICE, (size_t)PARTS * PART + 16);
        fail_each_call(reverse_rows);
        buffer_destroy(&target);
        buffer_destroy(&source);
    }
    buffer_destroy(&row_numbers);
}

static sample *unconverted;

static ferry_status convert_in_a_batch(void)
{
    static const double scale = 0.5;
    static const ferry_scaling halve = {sizeof(halve), .scale = &scale, .scale_count = 1};
    const ferry_layout layout = named_layout("FRACTAL_NZ", FERRY_F16, &unconverted->shape, NULL);
    const ferry_form form = {sizeof(form), &(ferry_dtype){FERRY_F16}, &layout, &halve};
    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    ferry_status status = ferry_batch_create(NULL, &batch, &error);
    if (status == FERRY_OK)
        status = ferry_batch_add(batch, unconverted->b.place == FERRY_PLACE_DEVICE ? cpu : device,
                                 &unconverted->view, "x", &tensor, &error);
    if (status == FERRY_OK)
        status = ferry_batch_set_form(batch, tensor, &form, &error);
    if (status == FERRY_OK)
        status = ferry_batch_apply(batch, NULL, &error);
    stop_failing();
    if (status == FERRY_OK)
        expect_converted(ferry_tensor_view(tensor), unconverted, &halve);
    ferry_tensor_release(tensor);
    ferry_batch_destroy(batch);
    return status;
}

TEST(converting)
{
    for (int place = FERRY_PLACE_DEVICE; place <= FERRY_PLACE_FILE; place++) {
        unconverted = sample_create((ferry_place)place, FERRY_U8, &(dimensions){2, {30, 40}},
                                    (int64_t[]){50, 1});
        fail_each_call(convert_in_a_batch);
        sample_destroy(unconverted);
    }
}

static unsigned char *stored;

static ferry_status load_folder(void)
{
    const char *names[] = {"t2", "t0", "t1"};
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensors[3] = {NULL};
    const ferry_batch_options slabs = {
        .struct_size = sizeof(slabs), .slab_bytes = 4096, .pin_for = device};
    const ferry_load_options options = {.struct_size = sizeof(options), .batch = &slabs};
    FERRY_TRY(ferry_checkpoint_open(".", NULL, &checkpoint, &error));
    const ferry_status status =
        ferry_checkpoint_load(checkpoint, device, names, 3, &options, tensors, &error);
    ferry_checkpoint_close(checkpoint);
    if (status == FERRY_OK)
        expect_bytes(ferry_tensor_view(tensors[2])->data, stored + 10, 600000);
    for (size_t i = 0; i < FERRY_COUNT_OF(tensors); i++) {
        assert_true((tensors[i] != NULL) == (status == FERRY_OK));
        ferry_tensor_release(tensors[i]);
    }
    return status;
}

TEST(opening_and_loading)
{
    stored = write_vectors("a.safetensors", (size_t[]){10, 600000, 3}, 3);
    write_json("model.safetensors.index.json", "{'weight_map':{'t0':'a.safetensors'}}");
    fail_each_call(load_folder);
    free(stored);
}

static ferry_status load_from_memory_into_place(void)
{
    static const int64_t bytes = 500;
    const ferry_target part = {"t1", buffer_view(&target, 0, &bytes), &(ferry_slice){0, 100, 600}};
    ferry_checkpoint *checkpoint = NULL;
    FERRY_TRY(ferry_checkpoint_open_memory(source.model, source.bytes, &checkpoint, &error));
    const ferry_status status = ferry_checkpoint_load_into(checkpoint, &part, 1, NULL, &error);
    ferry_checkpoint_close(checkpoint);
    if (status == FERRY_OK)
        buffer_check(&target);
    return status;
}

TEST(loading_from_memory_into_place)
{
    stored = write_vectors("a.safetensors", (size_t[]){10, 1000}, 2);
    source.model = read_file("a.safetensors", &source.bytes);
    target = buffer_create(FERRY_PLACE_DEVICE, 500);
    memcpy(target.model, stored + 110, 500);
    fail_each_call(load_from_memory_into_place);
    buffer_destroy(&target);
    free(source.model);
    free(stored);
}

static ferry_status serialize_and_read(void)
{
    static char serialized[2 * PART];
    const int64_t count = PART;
    ferry_pair pair = buffer_pair(&target, 0, &source, random_below(100), &count);
    const ferry_entry entry = {.name = pair.name = "t", .view = pair.src};
    size_t bytes = 0;
    FERRY_TRY(ferry_checkpoint_save_memory(serialized, sizeof(serialized), &entry, 1, NULL, &bytes,
                                           &error));
    const ferry_file_reader reader = {
        .struct_size = sizeof(reader), .size = bytes, .read = read_memory, .context = serialized};
    ferry_file *file = NULL;
    ferry_checkpoint *checkpoint = NULL;
    FERRY_TRY(ferry_file_open_reader(&reader, &file, &error));
    ferry_status status = ferry_checkpoint_open_file(file, NULL, &checkpoint, &error);
    ferry_file_close(file);
    FERRY_TRY(status);
    pair.src = ferry_checkpoint_entry(checkpoint, 0)->view;
    status = ferry_checkpoint_copy_many(checkpoint, &pair, 1, NULL, &error);
    ferry_checkpoint_close(checkpoint);
    if (status == FERRY_OK)
        buffer_check(&target);
    return status;
}

TEST(serializing_and_loading_through_a_reader)
{
    source = buffer_create(FERRY_PLACE_DEVICE, PART + 100);
    target = buffer_create(FERRY_PLACE_DEVICE, PART);
    fail_each_call(serialize_and_read);
    buffer_destroy(&target);
    buffer_destroy(&source);
}

static ferry_status synchronize(void)
{
    unsigned char back[5 * 7];
    ferry_sync_request request = {
        .struct_size = sizeof(request),
        .host = source.memory,
        .bytes = sizeof(back),
        .device = device,
        .device_memory = target.memory,
        .device_bytes = target.bytes,
        .layout_name = "FRACTAL_NZ",
        .shape = (int64_t[]){5, 7},
        .rank = 2,
    };
    FERRY_TRY(ferry_sync_to_device(&request, &error));
    request.host = memset(back, 0, sizeof(back));
    FERRY_TRY(ferry_sync_to_host(&request, &error));
    assert_memory_equal(back, source.model, sizeof(back));
    return FERRY_OK;
}

TEST(synchronizing)
{
    source = buffer_create(FERRY_PLACE_PAGEABLE, 100);
    target = buffer_create(FERRY_PLACE_DEVICE, 1000);
    fail_each_call(synchronize);
    rig->copy(target.model, target.memory, target.bytes);
    buffer_destroy(&target);
    buffer_destroy(&source);
}

static weights *saved;

static ferry_status save_shards(void)
{
    ferry_save_options options = weights_options(saved, 1);
    options.flags = FERRY_SAVE_NOT_DURABLE;
    ferry_save *save = NULL;
    ferry_status status =
        is_async ? ferry_checkpoint_save_async("m", saved->entries, 2, &options, &save, &error)
                 : ferry_checkpoint_save("m", saved->entries, 2, &options, &error);
    if (save != NULL)
        status = ferry_save_wait(save, FERRY_FOREVER, &error);
    ferry_save_release(save);
    stop_failing();
    assert_true(weights_are_at(saved, "m"));
    return status;
}

TEST(saving)
{
    saved = weights_create(FERRY_PLACE_DEVICE, 2, 5000);
    OK(weights_save(saved, "m", 0));
    for (int i = 0; i < 2; i++) {
        is_async = i == 1;
        fail_each_call(save_shards);
    }
    OK(weights_save(saved, "m", 0));
    assert_string_equal(list_folder("m"), "model.safetensors");
    weights_destroy(saved);
}

static ferry_status allocate(void)
{
    void *pinned = NULL;
    ferry_tensor *tensor = NULL;
    FERRY_TRY(ferry_pinned_alloc(device, 8 * MIB, &pinned, &error));
    OK(ferry_pinned_free(pinned, &error));
    FERRY_TRY(ferry_tensor_create(device, FERRY_F32, 0, NULL, &tensor, &error));
    ferry_tensor_release(tensor);
    static char own[10000];
    FERRY_TRY(ferry_pinned_register(device, own, sizeof(own), &error));
    OK(ferry_pinned_unregister(device, own, &error));
    FERRY_TRY(ferry_scratch_set_capacity(device, 64 * MIB, &error));
    return ferry_warm_up(device, &error);
}

TEST(allocating)
{
    fail_each_call(allocate);
}

static void ignore(void *context, const ferry_error *failure)
{
    (void)context;
    (void)failure;
}

static ferry_status queue_on_lanes(ferry_transferer *t, ferry_copy_plan *plan,
                                   ferry_ticket *marks[2])
{
    ferry_lane *up = ferry_transferer_uploads(t);
    ferry_lane *down = ferry_transferer_downloads(t);
    ferry_stream stream = NULL;
    FERRY_TRY(ferry_copy_plan_run(plan, 0, 0, NULL, &error));
    FERRY_TRY(ferry_stream_mark(device, NULL, &marks[0], &error));
    FERRY_TRY(ferry_lane_follow(up, marks[0], &error));
    FERRY_TRY(ferry_lane_run(up, plan, 0, 0, &marks[1], &error));
    FERRY_TRY(ferry_ticket_on_done(marks[1], ignore, NULL, &error));
    FERRY_TRY(ferry_lane_follow(down, marks[1], &error));
    FERRY_TRY(ferry_lane_stream(down, &stream, &error));
    FERRY_TRY(
        ferry_lane_copy_bytes(down, source.memory, target.memory, target.bytes, NULL, &error));
    return ferry_lane_wait(down, FERRY_FOREVER, &error);
}

static ferry_status use_lanes(void)
{
    const int64_t bytes = (int64_t)source.bytes;
    const ferry_pair pair = buffer_pair(&target, 0, &source, 0, &bytes);
    ferry_transferer *t = NULL;
    ferry_copy_plan *plan = NULL;
    ferry_ticket *marks[2] = {NULL, NULL};
    ferry_status status = ferry_transferer_create(device, &t, &error);
    if (status == FERRY_OK)
        status = ferry_copy_plan_create(&pair, 1, NULL, &plan, &error);
    if (status == FERRY_OK)
        status = queue_on_lanes(t, plan, marks);
    ferry_transferer_destroy(t);
    ferry_copy_plan_release(plan);
    ferry_ticket_release(marks[0]);
    ferry_ticket_release(marks[1]);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    buffer_check(&source);
    if (status == FERRY_OK)
        buffer_check(&target);
    return status;
}

TEST(lanes_and_plans)
{
    target = buffer_create(FERRY_PLACE_DEVICE, 400000);
    source = buffer_create(FERRY_PLACE_PAGEABLE, 400000);
    fail_each_call(use_lanes);
    buffer_destroy(&target);
    buffer_destroy(&source);
}

static feed minibatches;

static ferry_status prefetch(void)
{
    ferry_prefetcher *p = NULL;
    ferry_minibatch *minibatch = NULL;
    const ferry_prefetch_options options = {.struct_size = sizeof(options), .depth = 1};
    minibatches.calls = 0;
    ferry_status status =
        ferry_prefetcher_create(device, feed_produce, &minibatches, &options, &p, &error);
    for (size_t number = 0; status == FERRY_OK; number++) {
        status = ferry_prefetcher_next(p, NULL, FERRY_FOREVER, &minibatch, &error);
        if (status == FERRY_OK && rig->is_gpu)
            rig->stream_sync(NULL);
        if (status == FERRY_OK) {
            feed_check(&minibatches, number, minibatch);
            status = ferry_prefetcher_give_back(p, minibatch, &error);
        }
    }
    ferry_prefetcher_destroy(p);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    return status == FERRY_END ? FERRY_OK : status;
}

TEST(prefetching)
{
    minibatches = feed_create(FERRY_PLACE_PAGEABLE, 5000, 4);
    fail_each_call(prefetch);
    feed_destroy(&minibatches);
}

static ferry_status place(void)
{
    const int64_t bytes = (int64_t)source.bytes;
    const ferry_view src = buffer_view(&source, 0, &bytes);
    ferry_tensor *tensor = NULL;
    void *scratch = NULL;
    FERRY_TRY(ferry_ensure_on_device(device, &src, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, source.model, source.bytes);
    ferry_status copied = ferry_copy_out(&src, tensor, NULL, &error);
    if (copied == FERRY_OK)
        copied = ferry_copy_out_on_stream(&src, tensor, NULL, &error);
    ferry_tensor_release(tensor);
    FERRY_TRY(copied);

    FERRY_TRY(ferry_scratch_alloc(device, 1000, NULL, &scratch, &error));
    ferry_stream other = rig->is_gpu ? rig->stream_create() : NULL;
    const ferry_status status = ferry_scratch_free(device, scratch, other, &error);
    stop_failing();
    if (status != FERRY_OK)
        OK(ferry_scratch_free(device, scratch, NULL, NULL));
    if (rig->is_gpu) {
        rig->stream_sync(NULL);
        rig->stream_destroy(other);
    }
    return status;
}

TEST(placing_and_scratch)
{
    source = buffer_create(FERRY_PLACE_FILE, 5000);
    fail_each_call(place);
    buffer_destroy(&source);
}

static gradient *quantized;
static bool is_decoding;

static ferry_status code_a_matrix(void)
{
    const ferry_matrix *matrix = &quantized->matrix;
    const ferry_quantize_options *options = &quantized->options;
    ferry_ticket *ticket = NULL;
    ferry_status status = FERRY_OK;
    if (is_async)
        status = (is_decoding ? ferry_unquantize_async : ferry_quantize_async)(matrix, 1, options,
                                                                               &ticket, &error);
    else
        status = (is_decoding ? ferry_unquantize : ferry_quantize)(matrix, 1, options, &error);
    if (ticket != NULL)
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error);
    ferry_ticket_release(ticket);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    if (status == FERRY_OK)
        buffer_check(is_decoding ? &quantized->values.b : &quantized->packed.b);
    return status;
}

TEST(quantizing)
{
    for (int i = 0; i < 2; i++) {
        quantized =
            gradient_create((gradient_kind){FERRY_F32, 16, FERRY_RANGE_MINMAX, 70000, 140000,
                                            (ferry_place)i, .residual = RESIDUAL_APART});
        gradient_quantize(quantized);
        for (int way = 0; way < 4; way++) {
            is_decoding = way / 2;
            quantized->options.flags = way % 2 == i ? FERRY_QUANTIZE_DEDICATED_STREAM : 0;
            is_async = way % 2;
            if (is_decoding)
                gradient_unquantize(quantized, false, 1);
            fail_each_call(code_a_matrix);
        }
        gradient_destroy(quantized);
    }
}

static ferry_status offload_and_restore(void)
{
    const int64_t count = (int64_t)source.bytes / 2;
    ferry_entry entry = {.view = buffer_view(&source, 0, &count)};
    entry.view.dtype = FERRY_BF16;
    const ferry_offload_options options = {sizeof(options), .pin_for = device};
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    ferry_tensor *tensor = NULL;
    ferry_status status = is_async
                              ? ferry_offload_async(&entry, 1, &options, &stash, &ticket, &error)
                              : ferry_offload(&entry, 1, &options, &stash, &error);
    if (ticket != NULL)
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error);
    if (status == FERRY_OK)
        status = ferry_restore_new(stash, is_async ? cpu : device, 1, NULL, &tensor, &error);
    if (status == FERRY_OK)
        expect_bytes(ferry_tensor_view(tensor)->data, source.model, source.bytes);
    ferry_tensor_release(tensor);
    ferry_ticket_release(ticket);
    ferry_stash_release(stash);
    return status;
}

TEST(offloading)
{
    for (int i = 0; i < 2; i++) {
        source = buffer_create(i ? FERRY_PLACE_FILE : FERRY_PLACE_DEVICE, i ? 5000 : MIB + 5000);
        for (int way = 0; way < 2; way++) {
            is_async = way;
            fail_each_call(offload_and_restore);
        }
        buffer_destroy(&source);
    }
}

static sample *strided_source;
static sample *strided_target;

static ferry_status await_if_async(ferry_status status, ferry_ticket **ticket)
{
    if (*ticket != NULL)
        status = ferry_ticket_wait(*ticket, FERRY_DONE, FERRY_FOREVER, &error);
    ferry_ticket_release(*ticket);
    *ticket = NULL;
    return status;
}

static ferry_status offload_and_restore_through_windows(void)
{
    const ferry_entry entry = {.name = "x", .view = strided_source->view};
    const ferry_view *to = &strided_target->view;
    const ferry_offload_options pinned = {sizeof(pinned), .pin_for = device};
    const ferry_restore_options cast = {sizeof(cast), .flags = FERRY_RESTORE_CAST};
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    ferry_status status = is_async
                              ? ferry_offload_async(&entry, 1, &pinned, &stash, &ticket, &error)
                              : ferry_offload(&entry, 1, &pinned, &stash, &error);
    status = await_if_async(status, &ticket);
    if (status == FERRY_OK)
        status = is_async ? ferry_restore_async(stash, to, 1, &cast, &ticket, &error)
                          : ferry_restore(stash, to, 1, &cast, &error);
    status = await_if_async(status, &ticket);
    ferry_stash_release(stash);
    if (rig->is_gpu)
        rig->stream_sync(NULL);
    if (status == FERRY_OK)
        buffer_check(&strided_target->b);
    return status;
}

TEST(offloading_through_windows)
{
    const ferry_place ends[][2] = {{FERRY_PLACE_DEVICE, FERRY_PLACE_DEVICE},
                                   {FERRY_PLACE_PAGEABLE, FERRY_PLACE_FILE}};
    const dimensions shape = {2, {60, 70}};
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(ends); i++) {
        strided_source = sample_create(ends[i / 2][0], FERRY_BF16, &shape, (int64_t[]){2, 128});
        strided_target = sample_create(ends[i / 2][1], FERRY_F32, &shape, (int64_t[]){300, 4});
        sample_pair(strided_target, strided_source, NULL);
        is_async = i % 2;
        fail_each_call(offload_and_restore_through_windows);
        sample_destroy(strided_target);
        sample_destroy(strided_source);
    }
}

TEST(a_file_that_cannot_grow)
{
    static const int64_t bytes = 3000000;
    buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    const ferry_view from = buffer_view(&src, 0, &bytes);
    ferry_view to = {.shape = &bytes, .rank = 1};
    OK(ferry_file_open("full",
                       &(ferry_file_options){sizeof(ferry_file_options), 0, FERRY_FILE_WRITABLE},
                       &to.file, &error));

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max});
    const ferry_status status = ferry_copy(&to, &from, NULL, &error);
    setrlimit(RLIMIT_FSIZE, &before);
    FAILS(status, FERRY_E_IO, "cannot write full");
    ferry_file_close(to.file);
    buffer_destroy(&src);
}

SUITE(faults, CASE(copies), CASE(copies_on_a_stream), CASE(scattering), CASE(converting),
      CASE(opening_and_loading), CASE(loading_from_memory_into_place),
      CASE(serializing_and_loading_through_a_reader), CASE(synchronizing), CASE(saving),
      CASE(allocating), CASE(lanes_and_plans), CASE(prefetching), CASE(placing_and_scratch),
      CASE(quantizing), CASE(offloading), CASE(offloading_through_windows),
      CASE(a_file_that_cannot_grow))
