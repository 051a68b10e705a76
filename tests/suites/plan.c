/* The planner and the tuner, on an imagined machine whose addresses are never touched. */
#include "plan/planner.h"

#include "engine/tuner.h"
#include "support/harness.h"

/* Each kind of memory has a terabyte of its own. GPU allocations are 1 GiB, side by side. */
#define AREA (UINT64_C(1) << 40)
#define ALLOCATION (UINT64_C(1) << 30)
#define PAGEABLE (1 * AREA)
#define PINNED (2 * AREA)
#define GPU(index) ((3 + (index)) * AREA)

static ferry_device gpus[3] = {{.index = 0}, {.index = 1}, {.index = 2}};
static size_t questions;

static ferry_status find_region(uint64_t address, ferry_region *region, ferry_error *err)
{
    (void)err;
    questions++;
    const uint64_t begin = ferry_align_down(address, ALLOCATION);
    *region = (ferry_region){.place = FERRY_PLACE_PAGEABLE};
    if (address >= PINNED)
        *region = (ferry_region){address >= GPU(0) ? FERRY_PLACE_DEVICE : FERRY_PLACE_PINNED,
                                 address >= GPU(0) ? (int)(address / AREA) - 3 : 0,
                                 begin,
                                 begin + ALLOCATION,
                                 begin,
                                 begin + ALLOCATION};
    return FERRY_OK;
}

static ferry_device *find_gpu(int index)
{
    return &gpus[index];
}

static bool are_peers(ferry_device *a, ferry_device *b)
{
    return a->index < 2 && b->index < 2;
}

static bool has_kernels(ferry_device *gpu)
{
    return gpu->index < 2;
}

static bool has_convert_buffers(ferry_device *gpu, bool from_gpu)
{
    (void)gpu;
    (void)from_gpu;
    return true;
}

static const ferry_topology topology = {find_region, find_gpu, are_peers, has_kernels,
                                        has_convert_buffers};

/* `count` copies of `bytes`, each `step` further on than the last. */
static ferry_plan make_plan(uint64_t dst, uint64_t src, int64_t bytes, size_t count, uint64_t step)
{
    ferry_planner planner;
    ferry_planner_begin(&planner, count, &topology);
    for (size_t i = 0; i < count; i++) {
        const ferry_view to = {.data = ferry_pointer(dst + i * step), .shape = &bytes, .rank = 1};
        const ferry_view from = {.data = ferry_pointer(src + i * step), .shape = &bytes, .rank = 1};
        OK(ferry_planner_add(&planner, &to, &from, NULL, NULL, &error));
    }
    OK(ferry_planner_end(&planner, &error));
    return planner.plan;
}

TEST(each_pair_of_places_has_its_route)
{
    const struct {
        uint64_t dst;
        uint64_t src;
        ferry_route alone;
        ferry_route among_many;
    } cases[] = {
        {PINNED, PAGEABLE, FERRY_ROUTE_HOST, FERRY_ROUTE_HOST},
        {GPU(0), PAGEABLE, FERRY_ROUTE_UPLOAD, FERRY_ROUTE_UPLOAD},
        {PAGEABLE, GPU(0), FERRY_ROUTE_DOWNLOAD, FERRY_ROUTE_DOWNLOAD},
        {GPU(0), PINNED, FERRY_ROUTE_DMA, FERRY_ROUTE_UPLOAD},
        {PINNED, GPU(0), FERRY_ROUTE_DMA, FERRY_ROUTE_DOWNLOAD},
        {GPU(0) + ALLOCATION, GPU(0), FERRY_ROUTE_DMA, FERRY_ROUTE_SHUFFLE},
        {GPU(1), GPU(0), FERRY_ROUTE_DMA, FERRY_ROUTE_DMA},
        {GPU(2), GPU(0), FERRY_ROUTE_RELAY, FERRY_ROUTE_RELAY},
        /* It runs out of its pinned range. */
        {GPU(0), PINNED + ALLOCATION - 1, FERRY_ROUTE_UPLOAD, FERRY_ROUTE_UPLOAD},
    };
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(cases); i++) {
        ferry_plan plan =
            make_plan(cases[i / 2].dst, cases[i / 2].src, 4096, i % 2 ? 100 : 1, 8192);
        assert_int_equal(plan.group_count, 1);
        assert_int_equal(plan.groups->route->counted_as,
                         i % 2 ? cases[i / 2].among_many : cases[i / 2].alone);
        ferry_plan_free(&plan);
    }
}

TEST(neighbours_share_one_question_to_the_driver)
{
    questions = 0;
    ferry_plan plan = make_plan(GPU(0), PAGEABLE, 4096, 10000, 4096);
    assert_in_range(questions, 2, 2 * 20); /* each side spans 20 granules */
    ferry_plan_free(&plan);
}

TEST(large_tensors_of_one_gpu_allocation_share_one_question)
{
    questions = 0;
    ferry_plan plan = make_plan(GPU(0) + ALLOCATION - 32 * MIB, PAGEABLE, 4 * MIB, 8, 8 * MIB);
    assert_int_equal(questions, 2 + 8); /* each GPU allocation, and each pageable source */
    ferry_plan_free(&plan);
}

TEST(runs_join_within_an_allocation_but_not_across_two)
{
    ferry_plan plan = make_plan(GPU(0) + ALLOCATION - 40960, PAGEABLE, 4096, 20, 4096);
    for (size_t i = 0; i < plan.run_count; i++)
        assert_int_equal(plan.runs[i].joins, i != 0 && i != 10);
    ferry_plan_free(&plan);
}

TEST(axes_merge_whenever_both_sides_agree)
{
    const int64_t shape[] = {2, 3, 1, 5};
    const int64_t channels_last[] = {60, 4, 999, 12};
    const int64_t reversed[] = {-60, -20, 0, -4};
    const int64_t padded[] = {200, 20, 0, 4};
    const struct {
        const int64_t *dst;
        const int64_t *src;
        size_t runs;
    } cases[] = {{channels_last, channels_last, 1},
                 {reversed, reversed, 1},
                 {padded, NULL, 2},
                 {NULL, channels_last, 30}};
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        const ferry_view dst = {ferry_pointer(GPU(0)), NULL, 512,       shape,
                                cases[i].dst,          4,    FERRY_F32, NULL};
        const ferry_view src = {
            ferry_pointer(PAGEABLE), NULL, 512, shape, cases[i].src, 4, FERRY_F32, NULL};
        ferry_planner planner;
        ferry_planner_begin(&planner, 1, &topology);
        OK(ferry_planner_add(&planner, &dst, &src, NULL, NULL, &error));
        assert_int_equal(planner.plan.run_count, cases[i].runs);
        assert_int_equal(planner.plan.bytes, 120);
        ferry_plan_free(&planner.plan);
    }
}

TEST(chunks_fit_their_slots_and_cover_every_byte_in_order)
{
    for (int trial = 0; trial < 200; trial++) {
        const uint64_t slot = 128 * KIB << random_below(7);
        const uint64_t bytes = 1 + random_below(UINT64_C(1) << random_below(24));
        const size_t count = 1 + random_below(ferry_min(6000, 256 * MIB / bytes));
        const uint64_t step = bytes + random_below(2) * 7;
        ferry_plan plan = make_plan(GPU(0), PAGEABLE, (int64_t)bytes, count, step);
        OK(ferry_plan_cut(&plan, slot, &error));

        uint64_t covered = 0;
        for (const ferry_chunk *c = plan.chunks; c < plan.chunks + plan.chunk_count; c++) {
            assert_true(c->origin <= c->begin && c->end - c->origin <= slot);
            assert_in_range(c->run_count, 1, FERRY_CHUNK_MAX_RUNS);
            uint64_t filled = c->begin;
            for (size_t i = 0; i < c->run_count; i++) {
                const ferry_run slice = ferry_run_slice(&c->runs[i], c->begin, c->end);
                assert_true(slice.position >= filled && slice.bytes > 0);
                assert_int_equal(slice.dst, GPU(0) + covered / bytes * step + covered % bytes);
                filled = slice.position + slice.bytes;
                covered += slice.bytes;
            }
        }
        assert_int_equal(covered, bytes * count);
        ferry_plan_free(&plan);
    }
}

TEST(overlaps_are_found_exactly)
{
    enum {
        SPACE = 4000
    };
    int refused = 0;
    for (int trial = 0; trial < 2000; trial++) {
        unsigned char writes[SPACE + 4] = {0};
        bool reads[SPACE + 4] = {false};
        const size_t count = 1 + random_below(50);
        ferry_planner planner;
        ferry_planner_begin(&planner, count, &topology);
        for (size_t i = 0; i < count; i++) {
            const int64_t bytes = 1 + (int64_t)random_below(3);
            const size_t to = random_below(SPACE);
            const size_t from = (to + 1 + random_below(SPACE - 1)) % SPACE;
            for (size_t k = 0; k < (size_t)bytes; k++) {
                writes[to + k]++;
                reads[from + k] = true;
            }
            const ferry_view dst = {.data = ferry_pointer(GPU(0) + to), .shape = &bytes, .rank = 1};
            const ferry_view src = {
                .data = ferry_pointer(GPU(0) + from), .shape = &bytes, .rank = 1};
            OK(ferry_planner_add(&planner, &dst, &src, NULL, NULL, &error));
        }
        bool overlaps = false;
        for (size_t k = 0; k < sizeof(writes); k++)
            overlaps |= writes[k] + reads[k] > 1;
        FAILS(ferry_planner_end(&planner, &error), overlaps ? FERRY_E_INVALID : FERRY_OK,
              "overlaps");
        refused += overlaps;
        ferry_plan_free(&planner.plan);
    }
    assert_in_range(refused, 200, 1800);
}

enum {
    MARKED_BYTES = 1500
};

/* Adds each of a random view's bytes to `marks`. */
static ferry_view mark_random_view(const int64_t *shape, int64_t *strides, ferry_dtype dtype,
                                   int64_t pitch, unsigned char *marks)
{
    const uint64_t first = MARKED_BYTES / 2 - 30 + random_below(60);
    for (int axis = 0; axis < 3; axis++)
        strides[axis] = pitch == 0  ? (int64_t)random_below(120) - 60
                        : axis == 0 ? pitch
                                    : 2 + 4 * (axis - 1);
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; i++) {
        const int64_t at = (int64_t)first + i % shape[0] * strides[0] +
                           i / shape[0] % shape[1] * strides[1] +
                           i / shape[0] / shape[1] * strides[2];
        for (int byte = 0; byte < ferry_dtype_bits(dtype) / 8; byte++)
            marks[at + byte]++;
    }
    return (ferry_view){ferry_pointer(GPU(0)), NULL, first, shape, strides, 3, dtype, NULL};
}

TEST(overlaps_of_conversions_are_found_exactly)
{
    int refused = 0;
    for (int trial = 0; trial < 5000; trial++) {
        unsigned char writes[MARKED_BYTES] = {0};
        unsigned char reads[MARKED_BYTES] = {0};
        const int64_t pitch = trial % 3 == 0 ? 20 + (int64_t)random_below(40) : 0;
        const size_t count = 1 + random_below(pitch != 0 ? 6 : 2);
        ferry_planner planner;
        ferry_planner_begin(&planner, count, &topology);
        planner.most_shift =
            (ferry_shift){random_below(2) * random_below(4), random_below(2) * random_below(4)};
        ferry_status status = FERRY_OK;
        for (size_t i = 0; i < count; i++) {
            int64_t strides[2][3];
            const int64_t shape[] = {1 + (int64_t)random_below(4), 1 + (int64_t)random_below(3),
                                     1 + (int64_t)random_below(2)};
            const ferry_view dst = mark_random_view(
                shape, strides[0], random_below(2) ? FERRY_I16 : FERRY_U8, pitch, writes);
            const ferry_view src = mark_random_view(shape, strides[1], FERRY_I8, pitch, reads);
            if (status == FERRY_OK)
                status = ferry_planner_add(&planner, &dst, &src, NULL, NULL, &error);
        }
        bool overlaps = false;
        for (size_t k = 4; k < MARKED_BYTES - 4; k++) {
            for (size_t read = k - planner.most_shift.src; read <= k + planner.most_shift.dst;
                 read++)
                overlaps |= writes[k] + (reads[read] > 0) > 1;
        }
        FAILS(status != FERRY_OK ? status : ferry_planner_end(&planner, &error),
              overlaps ? FERRY_E_INVALID : FERRY_OK, "overlaps");
        refused += overlaps;
        ferry_plan_free(&planner.plan);
    }
    assert_in_range(refused, 1000, 4500);
}

TEST(a_matrix_is_filled_column_by_column)
{
    enum {
        COLUMNS = 50000
    };
    const int64_t rows = 1000;
    const int64_t pitch = 2 * COLUMNS;
    for (uint64_t last = COLUMNS - 1; last <= COLUMNS; last++) {
        ferry_planner planner;
        ferry_planner_begin(&planner, COLUMNS, &topology);
        for (uint64_t i = 0; i < COLUMNS; i++) {
            const ferry_view dst = {ferry_pointer(GPU(0)),
                                    NULL,
                                    2 * (i < COLUMNS - 1 ? i : last),
                                    &rows,
                                    &pitch,
                                    1,
                                    FERRY_F16,
                                    NULL};
            const ferry_view src = {ferry_pointer(PAGEABLE), .shape = &rows, .rank = 1};
            OK(ferry_planner_add(&planner, &dst, &src, NULL, NULL, &error));
        }
        FAILS(ferry_planner_end(&planner, &error), last < COLUMNS ? FERRY_OK : FERRY_E_INVALID,
              "tensor 49999: the destination overlaps the destination of tensor 0");
        ferry_plan_free(&planner.plan);
    }
}

TEST(a_conversion_is_one_run_whatever_its_size)
{
    const int64_t shape[] = {8192, 16384};
    const ferry_view dst = {ferry_pointer(GPU(0)), .shape = shape, .rank = 2, .dtype = FERRY_BF16};
    const ferry_view src = {ferry_pointer(PAGEABLE), NULL, 0,         shape,
                            (int64_t[]){4, 32768},   2,    FERRY_F32, NULL};
    ferry_planner planner;
    ferry_planner_begin(&planner, 1, &topology);
    OK(ferry_planner_add(&planner, &dst, &src, NULL, NULL, &error));
    OK(ferry_plan_cut(&planner.plan, 8 * MIB, &error));
    assert_true(planner.plan.run_count == 1 && planner.plan.chunk_count == 32);
    assert_true(planner.plan.groups->converts_src && planner.plan.groups->converts_dst);
    ferry_plan_free(&planner.plan);
}

/* Times one upload of 128 chunks as the engine does. Methods but `fast` take `slowness` as long. */
static ferry_fill_method simulate_upload(ferry_tuner *tuner, ferry_fill_method fast,
                                         double slowness, uint64_t noise_ns)
{
    const uint64_t bytes = 1024 * MIB;
    const uint64_t chunk_ns = 160000;
    ferry_fill_choice c = ferry_tuner_choose(tuner, bytes, FERRY_STORE_STREAMED, true);
    const ferry_fill_method tried = c.method;
    uint64_t elapsed_ns = 0;
    for (uint64_t done = 8 * MIB; done <= bytes; done += 8 * MIB) {
        elapsed_ns += (uint64_t)((c.method == fast ? 1 : slowness) * (double)chunk_ns);
        if (c.method == tried &&
            (done == bytes || ferry_trial_is_behind(&c, bytes, done, elapsed_ns))) {
            ferry_tuner_record(tuner, bytes, tried, done, elapsed_ns + noise_ns);
            c.method = c.best;
        }
    }
    if (c.best == fast)
        assert_true(elapsed_ns * 100 <= 128 * chunk_ns * 115);
    return tried;
}

static int count_right_choices(ferry_tuner *tuner, ferry_fill_method fast, double slowness)
{
    int right = 0;
    for (int upload = 0; upload < 100; upload++) {
        const uint64_t noise_ns = upload % 10 == 9 ? 200000000 : random_below(200000);
        right += simulate_upload(tuner, fast, slowness, noise_ns) == fast;
    }
    return right;
}

TEST(the_tuner_finds_the_fastest_stores_through_noise_and_change)
{
    static ferry_tuner tuner;
    assert_in_range(count_right_choices(&tuner, FERRY_STORE_SHARED, 2), 90, 99);
    assert_in_range(count_right_choices(&tuner, FERRY_STORE_CACHED, 2), 25, 99);
    assert_in_range(count_right_choices(&tuner, FERRY_STORE_CACHED, 2), 90, 99);
    const ferry_fill_choice untried =
        ferry_tuner_choose(&tuner, 64 * MIB, FERRY_STORE_STREAMED, true);
    assert_true(untried.method == FERRY_STORE_STREAMED);
}

TEST(where_all_stores_fill_the_link_the_cheapest_is_kept)
{
    static ferry_tuner tuner;
    int paced = 0;
    for (int upload = 0; upload < 100; upload++)
        paced += simulate_upload(&tuner, FERRY_STORE_CACHED, 1, random_below(200000)) ==
                 FERRY_FILL_PACED;
    assert_in_range(paced, 90, 99);
}

TEST(an_upload_that_will_not_be_timed_is_never_a_trial)
{
    static ferry_tuner tuner;
    for (int upload = 0; upload < 100; upload++) {
        ferry_tuner_record(&tuner, 16 * MIB, FERRY_STORE_STREAMED, 16 * MIB, 400000);
        const ferry_fill_choice c =
            ferry_tuner_choose(&tuner, 16 * MIB, FERRY_STORE_STREAMED, false);
        assert_true(c.method == FERRY_STORE_STREAMED);
    }
}

SUITE(plan, CASE(where_all_stores_fill_the_link_the_cheapest_is_kept),
      CASE(an_upload_that_will_not_be_timed_is_never_a_trial),
      CASE(the_tuner_finds_the_fastest_stores_through_noise_and_change),
      CASE(each_pair_of_places_has_its_route), CASE(neighbours_share_one_question_to_the_driver),
      CASE(large_tensors_of_one_gpu_allocation_share_one_question),
      CASE(runs_join_within_an_allocation_but_not_across_two),
      CASE(axes_merge_whenever_both_sides_agree),
      CASE(chunks_fit_their_slots_and_cover_every_byte_in_order), CASE(overlaps_are_found_exactly),
      CASE(overlaps_of_conversions_are_found_exactly), CASE(a_matrix_is_filled_column_by_column),
      CASE(a_conversion_is_one_run_whatever_its_size))
