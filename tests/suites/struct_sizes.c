/*
 * A program that was built against the first release of a struct has only that much of it. Here
 * each struct ends at a guard page, so a read or write past its first size faults.
 */
#include <sys/mman.h>

#include "base/options.h"
#include "base/pages.h"
#include "collective/reducer.h"
#include "support/files.h"

enum {
    COUNT = 64,
    MOST_STRUCTS = 16, /* that are alive at once */
};

static const int64_t shape[] = {1, 1, 1, COUNT};
static float values[COUNT];
static float results[COUNT];
static const ferry_view src = {.data = values, .shape = shape, .rank = 4, .dtype = FERRY_F32};
static const ferry_view dst = {.data = results, .shape = shape, .rank = 4, .dtype = FERRY_F32};

static void *before_guard_page(const void *contents, size_t bytes)
{
    static char *pages;
    static size_t uses;
    const size_t page = ferry_page_size();
    if (pages == NULL)
        pages = mmap(NULL, page * 2 * MOST_STRUCTS, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(pages, MAP_FAILED);
    char *usable = pages + uses++ % MOST_STRUCTS * 2 * page;
    assert_int_equal(mprotect(usable, page, PROT_READ | PROT_WRITE), 0);
    return memcpy(usable + page - bytes, contents, bytes);
}

#define OLD(type, ...)                                                                             \
    ((type *)before_guard_page(&(type){.struct_size = FERRY_FIRST_SIZE(type), __VA_ARGS__},        \
                               FERRY_FIRST_SIZE(type)))

#define ZEROS(type) ((type *)before_guard_page(&(type){0}, FERRY_FIRST_SIZE(type)))

/* Default options, in either of the two ways to write them. */
#define DEFAULTS(type) (are_zeros ? ZEROS(type) : OLD(type, ))

static void copy_with_defaults(bool are_zeros)
{
    OK(ferry_configure(DEFAULTS(ferry_config), &error));
    OK(ferry_device_set_allocator(cpu, DEFAULTS(ferry_allocator), &error));

    const ferry_pair pair = {.dst = dst, .src = src, .scaling = DEFAULTS(ferry_scaling)};
    ferry_copy_plan *plan = NULL;
    OK(ferry_copy_plan_create(&pair, 1, DEFAULTS(ferry_copy_plan_options), &plan, &error));
    OK(ferry_copy_plan_run(plan, 0, 0, DEFAULTS(ferry_copy_options), &error));
    ferry_copy_plan_release(plan);

    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_create(DEFAULTS(ferry_batch_options), &batch, &error));
    OK(ferry_batch_add(batch, cpu, &src, NULL, &tensor, &error));
    OK(ferry_batch_set_form(batch, tensor, DEFAULTS(ferry_form), &error));
    OK(ferry_batch_apply(batch, DEFAULTS(ferry_copy_options), &error));
    ferry_batch_destroy(batch);
    ferry_tensor_release(tensor);

    OK(ferry_ensure_on_host(&src, DEFAULTS(ferry_placement_options), &tensor, &error));
    ferry_tensor_release(tensor);
}

static void store_with_defaults(bool are_zeros)
{
    const ferry_entry entry = {.name = "t", .view = src};
    OK(ferry_checkpoint_save("m.safetensors", &entry, 1, DEFAULTS(ferry_save_options), &error));

    ferry_file *file = NULL;
    OK(ferry_file_open("m.safetensors", DEFAULTS(ferry_file_options), &file, &error));
    ferry_file_close(file);
    FAILS(ferry_file_open_reader(DEFAULTS(ferry_file_reader), &file, &error), FERRY_E_INVALID,
          "no read function");

    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_checkpoint_open("m.safetensors", DEFAULTS(ferry_checkpoint_options), &checkpoint,
                             &error));
    OK(ferry_checkpoint_load(checkpoint, cpu, NULL, 1, DEFAULTS(ferry_load_options), &tensor,
                             &error));
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);

    ferry_stash *stash = NULL;
    OK(ferry_offload(&entry, 1, DEFAULTS(ferry_offload_options), &stash, &error));
    OK(ferry_restore(stash, &dst, 1, DEFAULTS(ferry_restore_options), &error));
    ferry_stash_release(stash);
}

static void park_with_defaults(bool are_zeros)
{
    ferry_parking *parking = NULL;
    const ferry_buffer whole = {.data = values, .bytes = sizeof(values)};
    OK(ferry_parking_create(&parking, &error));
    OK(ferry_park(parking, &whole, 1, DEFAULTS(ferry_park_options), &error));
    OK(ferry_resume(parking, (void *[]){results}, 1, DEFAULTS(ferry_resume_options), &error));
    OK(ferry_parking_get_stats(parking, OLD(ferry_park_stats, ), &error));
    ferry_parking_destroy(parking);

    ferry_gpu_region *region = NULL;
    if (ferry_gpu_region_create(device, &region, NULL) == FERRY_OK)
        OK(ferry_gpu_region_park(region, DEFAULTS(ferry_gpu_region_park_options), &error));
    ferry_gpu_region_destroy(region);
}

static ferry_status produce_nothing(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    (void)context;
    (void)minibatch;
    (void)err;
    return FERRY_END;
}

static void prefetch_with_defaults(bool are_zeros)
{
    ferry_prefetcher *prefetcher = NULL;
    OK(ferry_prefetcher_create(cpu, produce_nothing, NULL, DEFAULTS(ferry_prefetch_options),
                               &prefetcher, &error));
    OK(ferry_prefetcher_get_stats(prefetcher, OLD(ferry_prefetch_stats, ), &error));
    ferry_prefetcher_destroy(prefetcher);
}

/* With one rank, the greatest numbers are its own. */
// NOLINTNEXTLINE(readability-non-const-parameter): the transport's type
static ferry_status take_own(const ferry_transport *t, uint64_t *numbers, size_t count,
                             ferry_error *err)
{
    (void)t;
    (void)numbers;
    (void)count;
    (void)err;
    return FERRY_OK;
}

static void close_nothing(const ferry_transport *t)
{
    (void)t;
}

static void reduce_with_defaults(bool are_zeros)
{
    const ferry_transport alone = {.ranks = 1, .take_greatest = take_own, .close = close_nothing};
    ferry_reducer *reducer = NULL;
    OK(ferry_reducer_open(&alone, cpu, &src, 1, DEFAULTS(ferry_reducer_options), &reducer, &error));
    OK(ferry_reducer_get_stats(reducer, OLD(ferry_reducer_stats, ), &error));
    ferry_reducer_destroy(reducer);
}

static void use_defaults(bool are_zeros)
{
    copy_with_defaults(are_zeros);
    store_with_defaults(are_zeros);
    park_with_defaults(are_zeros);
    prefetch_with_defaults(are_zeros);
    reduce_with_defaults(are_zeros);
    OK(ferry_quantize(NULL, 0, DEFAULTS(ferry_quantize_options), &error));
    OK(ferry_layout_get("NCHW", &src, DEFAULTS(ferry_layout_options), OLD(ferry_layout, ), &error));
}

TEST(options_may_have_their_first_size)
{
    use_defaults(false);
}

TEST(options_of_all_zeros_may_have_their_first_size)
{
    use_defaults(true);
}

TEST(a_form_keeps_a_layout_and_a_scaling_of_their_first_sizes)
{
    ferry_layout *layout = OLD(ferry_layout, );
    OK(ferry_layout_get("NCHW", &src, NULL, layout, &error));
    const ferry_scaling *doubling = OLD(ferry_scaling, .scale = &(double){2}, .scale_count = 1);
    const ferry_form *form = OLD(ferry_form, .layout = layout, .scaling = doubling);
    values[COUNT - 1] = 21;

    ferry_batch *batch = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_batch_create(NULL, &batch, &error));
    OK(ferry_batch_add(batch, cpu, &src, NULL, &tensor, &error));
    FAILS(
        ferry_batch_set_form(batch, tensor, OLD(ferry_form, .layout = ZEROS(ferry_layout)), &error),
        FERRY_E_INVALID, "the layout is for rank 0");
    OK(ferry_batch_set_form(batch, tensor, form, &error));
    OK(ferry_batch_apply(batch, NULL, &error));
    assert_true(((const float *)ferry_tensor_view(tensor)->data)[COUNT - 1] == 42);
    ferry_batch_destroy(batch);
    ferry_tensor_release(tensor);
}

TEST(a_sync_request_may_have_its_first_size)
{
    values[0] = 7;
    OK(ferry_sync_to_device(OLD(ferry_sync_request, .host = values, .bytes = sizeof(values),
                                .device = cpu, .device_memory = results),
                            &error));
    assert_memory_equal(results, values, sizeof(values));
    FAILS(ferry_sync_to_device(ZEROS(ferry_sync_request), &error), FERRY_E_INVALID, "NULL");
}

TEST(statistics_are_written_within_their_first_size)
{
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&(ferry_pair){.dst = dst, .src = src}, 1, NULL, &ticket, &error));
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    OK(ferry_ticket_get_stats(ticket, OLD(ferry_ticket_stats, ), &error));
    ferry_ticket_release(ticket);
    OK(ferry_get_stats(OLD(ferry_stats, ), &error));
    OK(ferry_route_get_stats(FERRY_ROUTE_HOST, OLD(ferry_route_stats, ), &error));
    OK(ferry_pinned_get_stats(OLD(ferry_pinned_stats, ), &error));
    OK(ferry_scratch_get_stats(cpu, OLD(ferry_scratch_stats, ), &error));
}

SUITE(struct_sizes, CASE(options_may_have_their_first_size),
      CASE(options_of_all_zeros_may_have_their_first_size),
      CASE(a_form_keeps_a_layout_and_a_scaling_of_their_first_sizes),
      CASE(a_sync_request_may_have_its_first_size),
      CASE(statistics_are_written_within_their_first_size))
