/* Gather and scatter by index. */
#include "support/sample.h"
#include "support/schedule.h"
#include "support/strict.h"

/* A matrix of bytes, whose rows may have gaps between them or go backwards. */
typedef struct table {
    buffer b;
    size_t first; /* the offset of row 0 */
    int64_t shape[2];
    int64_t strides[2];
} table;

static table table_create(ferry_place place, int64_t rows, int64_t row_bytes, int64_t stride)
{
    const size_t pitch = (size_t)llabs(stride);
    return (table){.b = buffer_create(place, (size_t)rows * pitch + 32),
                   .first = 16 + (stride < 0 ? (size_t)(rows - 1) * pitch : 0),
                   .shape = {rows, row_bytes},
                   .strides = {stride, 1}};
}

static ferry_view table_view(const table *t)
{
    return (ferry_view){.data = t->b.memory,
                        .file = t->b.file,
                        .offset = t->first,
                        .shape = t->shape,
                        .strides = t->strides,
                        .rank = 2};
}

static unsigned char *model_row(const table *t, int64_t row)
{
    return t->b.model + t->first + row * t->strides[0];
}

/* Copies in the models. Either list may be NULL. */
static void model_copy(table *dst, const int64_t *to, const table *src, const int64_t *from,
                       int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        memmove(model_row(dst, to != NULL ? to[i] : i), model_row(src, from != NULL ? from[i] : i),
                (size_t)src->shape[1]);
}

/* The caller frees the list. */
static int64_t *shuffled(int64_t rows)
{
    int64_t *order = calloc((size_t)rows, sizeof(*order));
    for (int64_t i = 0; i < rows; i++) {
        const uint64_t other = random_below((uint64_t)i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

static ferry_view host_index(const int64_t *values, const int64_t *count)
{
    return (ferry_view){.data = (void *)values, .shape = count, .rank = 1, .dtype = FERRY_I64};
}

/* Stores an index in a new buffer, and gives its view. */
static ferry_view store_index(buffer *b, ferry_place place, ferry_dtype dtype,
                              const int64_t *values, const int64_t *count)
{
    const size_t width = (size_t)ferry_dtype_bits(dtype) / 8;
    const int64_t bytes = *count * (int64_t)width;
    *b = buffer_create(place, (size_t)bytes);
    for (int64_t i = 0; i < *count; i++)
        memcpy(b->model + (size_t)i * width, &values[i], width); /* little-endian */
    const ferry_view to = buffer_view(b, 0, &bytes);
    OK(ferry_copy(&to, &(ferry_view){.data = b->model, .shape = &bytes, .rank = 1}, NULL, &error));
    ferry_view index = buffer_view(b, 0, count);
    index.dtype = dtype;
    return index;
}

static ferry_status copy_rows(const table *dst, const ferry_view *dst_index, const table *src,
                              const ferry_view *src_index, const ferry_copy_options *options)
{
    const ferry_view to = table_view(dst);
    const ferry_view from = table_view(src);
    return ferry_copy_rows(&to, dst_index, &from, src_index, options, &error);
}

/* Both lists are of `count` rows, and may be NULL. The model takes the copy only on success. */
static ferry_status copy_listed(table *dst, const int64_t *to, const table *src,
                                const int64_t *from, int64_t count,
                                const ferry_copy_options *options)
{
    const ferry_view dst_index = host_index(to, &count);
    const ferry_view src_index = host_index(from, &count);
    const ferry_status status = copy_rows(dst, to != NULL ? &dst_index : NULL, src,
                                          from != NULL ? &src_index : NULL, options);
    if (status == FERRY_OK)
        model_copy(dst, to, src, from, count);
    return status;
}

static int64_t random_stride(int64_t row_bytes)
{
    const int64_t gaps[] = {0, 0, 16, 4, 1};
    return (row_bytes + gaps[random_below(FERRY_COUNT_OF(gaps))]) * (random_below(4) ? 1 : -1);
}

static void copy_at_random(ferry_place to, ferry_place from, int64_t row_bytes, bool gathers,
                           bool scatters)
{
    const int64_t count = 1 + (int64_t)random_below(row_bytes > 20000 ? 4 : 70);
    table dst = table_create(to, scatters ? count + 5 : count, row_bytes, random_stride(row_bytes));
    table src = table_create(from, gathers ? 9 : count, row_bytes, random_stride(row_bytes));
    int64_t *written = shuffled(dst.shape[0]);
    int64_t *read = shuffled(count);
    for (int64_t i = 0; i < count; i++)
        read[i] %= src.shape[0];

    buffer stored[2];
    ferry_view indexes[2];
    for (int i = 0; i < 2; i++)
        indexes[i] =
            store_index(&stored[i], (ferry_place)random_below(PLACES),
                        random_below(2) ? FERRY_I32 : FERRY_I64, i == 0 ? written : read, &count);
    OK(copy_rows(&dst, scatters ? &indexes[0] : NULL, &src, gathers ? &indexes[1] : NULL, NULL));
    model_copy(&dst, scatters ? written : NULL, &src, gathers ? read : NULL, count);

    buffer_destroy(&stored[0]);
    buffer_destroy(&stored[1]);
    buffer_destroy(&dst.b);
    buffer_destroy(&src.b);
    free(written);
    free(read);
}

TEST(rows_move_between_all_places)
{
    const int64_t sizes[] = {1, 4, 16, 200, 2048, 16400, 300000};
    use_small_staging();
    for (int route = 0; route < PLACES * PLACES; route++) {
        for (size_t i = 0; i < 3 * FERRY_COUNT_OF(sizes); i++)
            copy_at_random((ferry_place)(route / PLACES), (ferry_place)(route % PLACES),
                           sizes[i / 3], i % 3 != 0, i % 3 != 1);
    }
}

/* These are more words than the kernel's grid takes in one step, of each width that it has. */
typedef struct reports {
    uint64_t done;
    uint64_t total;
    int ends;
} reports;

static bool note_progress(void *context, uint64_t bytes_done, uint64_t bytes_total)
{
    reports *r = context;
    assert_true(bytes_done >= r->done && bytes_total == r->total);
    r->done = bytes_done;
    r->ends += bytes_done == bytes_total;
    return true;
}

TEST(a_long_list_arrives_whole_and_reports_one_total)
{
    const int64_t count = 9001;
    const int64_t row_bytes = 600;
    int64_t *order = shuffled(count);
    table host = table_create(FERRY_PLACE_PAGEABLE, count, row_bytes, row_bytes);
    for (int gathers = 0; gathers < 2; gathers++) {
        table there = table_create(FERRY_PLACE_DEVICE, count, row_bytes, row_bytes);
        reports r = {.total = (uint64_t)(count * row_bytes)};
        const ferry_copy_options options = {
            .struct_size = sizeof(options), .progress = note_progress, .progress_context = &r};
        OK(gathers ? copy_listed(&there, NULL, &host, order, count, &options)
                   : copy_listed(&host, order, &there, NULL, count, &options));
        assert_int_equal(r.ends, 1);
        buffer_destroy(&there.b);
    }
    buffer_destroy(&host.b);
    free(order);
}

TEST(a_gpu_and_pinned_memory_need_no_staging)
{
    skip_unless(rig->is_gpu);
    const ferry_place routes[][2] = {{FERRY_PLACE_DEVICE, FERRY_PLACE_PINNED},
                                     {FERRY_PLACE_PINNED, FERRY_PLACE_DEVICE},
                                     {FERRY_PLACE_DEVICE, FERRY_PLACE_DEVICE}};
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(routes); i++) {
        const int64_t row_bytes = i % 2 ? 2064 : 2052;
        table dst = table_create(routes[i / 2][0], 1100, row_bytes, row_bytes);
        table src = table_create(routes[i / 2][1], 1100, row_bytes, -row_bytes);
        int64_t *to = shuffled(1100);
        int64_t *from = shuffled(1100);
        const uint64_t before = engine_stats().unstaged_bytes;
        OK(copy_listed(&dst, to, &src, from, 1001, NULL));
        assert_int_equal(engine_stats().unstaged_bytes - before, 1001 * row_bytes);
        buffer_destroy(&dst.b);
        buffer_destroy(&src.b);
        free(to);
        free(from);
    }
}

/* Makes `part` one row of the sample, whose buffer it shares. */
static void take_row(sample *part, const sample *s, int64_t row)
{
    *part = *s;
    part->shape.sizes[0] = 1;
    part->view.offset += (uint64_t)(row * s->strides[0]);
    part->view.shape = part->shape.sizes;
}

TEST(rows_are_cast_and_may_have_any_strides)
{
    const ferry_dtype dtypes[] = {FERRY_F32, FERRY_BF16, FERRY_F64};
    const int64_t to[] = {6, 1, 2, 3, 0};
    const int64_t from[] = {2, 3, 4, 5, 2};
    const int64_t count = FERRY_COUNT_OF(to);
    for (int i = 0; i < 6 * PLACES * PLACES; i++) {
        const dimensions shape = {3, {7, 1 + (int64_t)random_below(5), i % 7 == 0 ? 20000 : 33}};
        sample *dst = sample_with_random_strides((ferry_place)(i % PLACES), dtypes[random_below(3)],
                                                 &shape, false);
        sample *src =
            sample_with_random_strides((ferry_place)(i / PLACES % PLACES), FERRY_F32, &shape, true);
        for (int64_t at = 0; at < count; at++) {
            sample written;
            sample read;
            take_row(&written, dst, to[at]);
            take_row(&read, src, from[at]);
            sample_pair(&written, &read, NULL);
        }
        const ferry_view dst_index = host_index(to, &count);
        const ferry_view src_index = host_index(from, &count);
        OK(ferry_copy_rows(&dst->view, &dst_index, &src->view, &src_index, NULL, &error));
        sample_destroy(dst);
        sample_destroy(src);
    }
}

/* A table that has an index has dense rows, and any other has random strides. */
static void cast_many_rows(ferry_place to, ferry_place from, bool gathers, bool scatters)
{
    const int64_t count = 40;
    const dimensions shape = {2, {count, 1 + (int64_t)random_below(300)}};
    sample *dst = scatters ? sample_create(to, FERRY_F16, &shape, (int64_t[]){608, 2})
                           : sample_with_random_strides(to, FERRY_F16, &shape, false);
    sample *src = gathers ? sample_create(from, FERRY_F32, &shape, (int64_t[]){1200, 4})
                          : sample_with_random_strides(from, FERRY_F32, &shape, true);
    int64_t *written = shuffled(count);
    int64_t *read = shuffled(count);
    for (int64_t at = 0; at < count; at++) {
        sample rows[2];
        take_row(&rows[0], dst, scatters ? written[at] : at);
        take_row(&rows[1], src, gathers ? read[at] : at);
        sample_pair(&rows[0], &rows[1], NULL);
    }
    const ferry_view dst_index = host_index(written, &count);
    const ferry_view src_index = host_index(read, &count);
    OK(ferry_copy_rows(&dst->view, scatters ? &dst_index : NULL, &src->view,
                       gathers ? &src_index : NULL, NULL, &error));
    sample_destroy(dst);
    sample_destroy(src);
    free(written);
    free(read);
}

TEST(many_rows_are_cast_in_scratch_memory)
{
    for (int i = 0; i < 4 * PLACES * PLACES; i++) {
        ferry_scratch_trim(device); /* so that the next block is a new allocation on the stream */
        cast_many_rows((ferry_place)(i / 4 % PLACES), (ferry_place)(i / 4 / PLACES), i & 1, i & 2);
    }
}

TEST(a_bad_index_is_refused_and_nothing_is_written)
{
    const int64_t count = 3;
    const int64_t bad[] = {-1, 8, INT32_MAX, INT32_MIN, INT64_C(1) << 32, INT64_MIN};
    for (int route = 0; route < PLACES * PLACES; route++) {
        table dst = table_create((ferry_place)(route / PLACES), 8, 64, 64);
        table src = table_create((ferry_place)(route % PLACES), 8, 64, 64);
        const ferry_view good = host_index((int64_t[]){0, 1, 2}, &count);
        for (size_t i = 0; i < FERRY_COUNT_OF(bad); i++) {
            buffer b;
            const ferry_view index =
                store_index(&b, (ferry_place)random_below(PLACES), i < 4 ? FERRY_I32 : FERRY_I64,
                            (int64_t[]){7, 0, bad[i]}, &count);
            FAILS(copy_rows(&dst, &good, &src, &index, NULL), FERRY_E_INVALID, "src_index[2] is");
            FAILS(copy_rows(&dst, &index, &src, &good, NULL), FERRY_E_INVALID,
                  "out of range for 8 rows");
            buffer_destroy(&b);
        }
        FAILS(copy_listed(&dst, (int64_t[]){5, 1, 5}, &src, (int64_t[]){0, 1, 0}, 3, NULL),
              FERRY_E_INVALID, "dst_index[2] names row 5 again");
        buffer_destroy(&dst.b);
        buffer_destroy(&src.b);
    }
}

TEST(bad_arguments_are_refused)
{
    table dst = table_create(FERRY_PLACE_DEVICE, 4, 8, 8);
    table src = table_create(FERRY_PLACE_PINNED, 4, 8, 8);
    const int64_t rows[] = {0, 1, 2, 3};
    FAILS(copy_listed(&dst, NULL, &src, rows, 3, NULL), FERRY_E_INVALID, "after indexing");
    ferry_view index = host_index(rows, dst.shape);
    index.dtype = FERRY_F64;
    FAILS(copy_rows(&dst, NULL, &src, &index, NULL), FERRY_E_INVALID, "src_index: it must be");
    index = host_index(NULL, dst.shape);
    FAILS(copy_rows(&dst, &index, &src, NULL, NULL), FERRY_E_INVALID, "dst_index");

    const ferry_view scalar = {.data = src.b.memory};
    FAILS(ferry_copy_rows(&scalar, NULL, &scalar, NULL, NULL, &error), FERRY_E_INVALID, "no rows");
    FAILS(ferry_copy_rows(NULL, NULL, &scalar, NULL, NULL, &error), FERRY_E_INVALID, "is NULL");
    dst.strides[0] = 4;
    FAILS(copy_listed(&dst, rows, &src, rows, 4, NULL), FERRY_E_INVALID, "overlaps");
    buffer_destroy(&dst.b);
    buffer_destroy(&src.b);
}

TEST(empty_indexes_and_rows_copy_nothing)
{
    table dst = table_create(FERRY_PLACE_DEVICE, 4, 8, 8);
    table src = table_create(FERRY_PLACE_PINNED, 4, 8, 8);
    const int64_t rows[] = {0, 3, 4};
    OK(copy_listed(&dst, rows, &src, rows, 0, NULL));
    dst.shape[1] = src.shape[1] = 0;
    OK(copy_listed(&dst, rows, &src, rows, 2, NULL));
    FAILS(copy_listed(&dst, rows, &src, rows, 3, NULL), FERRY_E_INVALID, "out of range");
    buffer_destroy(&dst.b);
    buffer_destroy(&src.b);
}

TEST(rows_move_within_a_table_unless_one_is_read_and_written)
{
    for (int place = 0; place < PLACES; place++) {
        table t = table_create((ferry_place)place, 8, 4096, 4096);
        OK(copy_listed(&t, (int64_t[]){3, 7, 0, 5}, &t, (int64_t[]){3, 1, 1, 5}, 4, NULL));
        FAILS(copy_listed(&t, (int64_t[]){2, 4}, &t, (int64_t[]){6, 2}, 2, NULL), FERRY_E_INVALID,
              "overlaps a row that is read");
        buffer_destroy(&t.b);
    }
}

/* The stream writes the source and the index. Until it does, the index is out of range. */
static void gather_behind_a_kernel(void)
{
    const int64_t count = 3;
    const int64_t rows[] = {7, 0, 3};
    for (int place = 0; place < PLACES; place++) {
        ferry_stream stream = rig->stream_create();
        table dst = table_create((ferry_place)place, count, 512, 512);
        table src = table_create(FERRY_PLACE_DEVICE, 8, 512, 512);
        buffer late;
        buffer ready;
        const ferry_view index =
            store_index(&late, place % 2 ? FERRY_PLACE_PINNED : FERRY_PLACE_DEVICE, FERRY_I64,
                        (int64_t[]){9, 9, 9}, &count);
        store_index(&ready, FERRY_PLACE_DEVICE, FERRY_I64, rows, &count);
        stall_then_fill(stream, &src.b);
        queue_snapshot(stream, &late, &ready);

        const pthread_t resumer = resume_soon();
        const ferry_copy_options options = on_stream(stream);
        const ferry_status status = copy_rows(&dst, NULL, &src, &index, &options);
        pthread_join(resumer, NULL);
        OK(status);
        model_copy(&dst, NULL, &src, rows, count);
        rig->stream_destroy(stream);
        buffer_destroy(&dst.b);
        buffer_destroy(&src.b);
        buffer_destroy(&late);
        buffer_destroy(&ready);
    }
}

TEST(the_index_and_the_rows_are_read_after_the_stream)
{
    skip_unless(rig->is_gpu);
    for_each_seed(gather_behind_a_kernel);
}

static bool give_up(void *context, uint64_t bytes_done, uint64_t bytes_total)
{
    *(uint64_t *)context = bytes_total - bytes_done;
    return false;
}

TEST(the_wait_for_the_stream_can_be_cancelled)
{
    skip_unless(rig->is_gpu);
    table dst = table_create(FERRY_PLACE_DEVICE, 2, 64, 64);
    table src = table_create(FERRY_PLACE_PINNED, 8, 64, 64);
    uint64_t left = 1;
    ferry_copy_options options = on_stream(rig->stream_create());
    options.progress = give_up;
    options.progress_context = &left;
    OK(copy_listed(&dst, NULL, &src, (int64_t[]){1, 2}, 2, &options));
    assert_int_equal(left, 0);

    rig->stall(options.stream);
    const ferry_status status = copy_listed(&dst, NULL, &src, (int64_t[]){5, 4}, 2, &options);
    rig->resume();
    FAILS(status, FERRY_E_CANCELLED, "cancelled");
    assert_int_equal(left, 128);
    rig->stream_destroy(options.stream);
    buffer_destroy(&dst.b);
    buffer_destroy(&src.b);
}

TEST(a_gpu_that_cannot_start_the_kernel_uses_dmas)
{
    skip_unless(rig == &strict_rig);
    table dst = table_create(FERRY_PLACE_DEVICE, 20, 64, 64);
    table src = table_create(FERRY_PLACE_PINNED, 20, 64, 64);
    int64_t *rows = shuffled(20);
    OK(copy_listed(&dst, NULL, &src, rows, 20, NULL));
    strict_fill_at_next_launch();
    const ferry_status status = copy_listed(&dst, rows, &src, NULL, 20, NULL);
    strict_set_full(false);
    OK(status);
    buffer_destroy(&dst.b);
    buffer_destroy(&src.b);
    free(rows);
}

static void move_to_gpu(table *t, int gpu)
{
    rig->free(t->b.memory);
    strict_lock();
    t->b.memory = strict_alloc(gpu, t->b.bytes);
    strict_unlock();
    rig->copy(t->b.memory, t->b.model, t->b.bytes);
}

/* GPU 1 is a peer of GPU 0, and GPU 2 has neither peers nor kernels. */
TEST(rows_move_between_gpus_and_without_kernels)
{
    skip_unless(rig == &strict_rig);
    for (int route = 0; route < STRICT_GPUS * (STRICT_GPUS + 1); route++) {
        const bool is_pinned = route / STRICT_GPUS == STRICT_GPUS;
        table a = table_create(FERRY_PLACE_DEVICE, 30, 1024, 1024);
        table b = table_create(is_pinned ? FERRY_PLACE_PINNED : FERRY_PLACE_DEVICE, 30, 1024, 1040);
        move_to_gpu(&a, route % STRICT_GPUS);
        if (!is_pinned)
            move_to_gpu(&b, route / STRICT_GPUS);
        int64_t *rows = shuffled(30);
        OK(copy_listed(&a, rows, &b, rows + 10, 20, NULL));
        OK(copy_listed(&b, NULL, &a, rows, 30, NULL));
        buffer_destroy(&a.b);
        buffer_destroy(&b.b);
        free(rows);
    }
}

SUITE(rows, CASE(rows_move_between_gpus_and_without_kernels), CASE(rows_move_between_all_places),
      CASE(a_long_list_arrives_whole_and_reports_one_total),
      CASE(a_gpu_and_pinned_memory_need_no_staging), CASE(rows_are_cast_and_may_have_any_strides),
      CASE(many_rows_are_cast_in_scratch_memory),
      CASE(a_bad_index_is_refused_and_nothing_is_written), CASE(bad_arguments_are_refused),
      CASE(empty_indexes_and_rows_copy_nothing),
      CASE(rows_move_within_a_table_unless_one_is_read_and_written),
      CASE(the_index_and_the_rows_are_read_after_the_stream),
      CASE(the_wait_for_the_stream_can_be_cancelled),
      CASE(a_gpu_that_cannot_start_the_kernel_uses_dmas))
