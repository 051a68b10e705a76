/* Fails the Nth allocation, thread start or device call of an operation, for every N. */
#include <sys/resource.h>

#include "base/alloc.h"
#include "support/buffer.h"
#include "support/files.h"
#include "support/strict.h"

static atomic_long calls_left;

static bool refuse(void)
{
    return calls_left-- == 0;
}

static void set_hooks(bool (*hook)(void))
{
    ferry_alloc_set_hook(hook);
    strict_set_hook(hook);
}

/* The operation checks its own result if it succeeds. The teardown finds what it leaks. */
static void fail_each_call(ferry_status (*operation)(void))
{
    int failures = 0;
    for (long n = 0;; n++) {
        use_small_staging();
        ferry_pinned_trim(0);
        error = (ferry_error){0};
        calls_left = n;
        set_hooks(refuse);
        const ferry_status status = operation();
        set_hooks(NULL);
        if (calls_left >= 0) {
            OK(status);
            break;
        }
        if (status != FERRY_OK) {
            assert_true(status == FERRY_E_NOMEM || status == FERRY_E_DEVICE);
            assert_true(error.status == status && error.message[0] != '\0');
            failures++;
            OK(operation()); /* with whatever the failure left half set up */
        }
    }
    assert_true(failures > 0);
}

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
    ferry_status status = is_async ? ferry_copy_async(pairs, part_count, NULL, &ticket, &error)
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

static ferry_status allocate(void)
{
    void *pinned = NULL;
    ferry_tensor *tensor = NULL;
    FERRY_TRY(ferry_pinned_alloc(device, 8 * MIB, &pinned, &error));
    OK(ferry_pinned_free(pinned, &error));
    FERRY_TRY(ferry_tensor_create(device, FERRY_F32, 0, NULL, &tensor, &error));
    ferry_tensor_release(tensor);
    return ferry_warm_up(device, &error);
}

TEST(allocating)
{
    fail_each_call(allocate);
}

TEST(a_file_that_cannot_grow)
{
    static const int64_t bytes = 3000000;
    buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)bytes);
    const ferry_view from = buffer_view(&src, 0, &bytes);
    ferry_view to = {.shape = &bytes, .rank = 1};
    OK(ferry_file_open("full", &(ferry_file_options){sizeof(ferry_file_options), 0, true}, &to.file,
                       &error));

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max});
    const ferry_status status = ferry_copy(&to, &from, NULL, &error);
    setrlimit(RLIMIT_FSIZE, &before);
    FAILS(status, FERRY_E_IO, "cannot write full");
    ferry_file_close(to.file);
    buffer_destroy(&src);
}

SUITE(faults, CASE(copies), CASE(opening_and_loading), CASE(allocating),
      CASE(a_file_that_cannot_grow))
