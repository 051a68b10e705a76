/* Remote sources in the engine. tests/python has the protocols, and the faults of networks. */
#include <stdatomic.h>
#include <unistd.h>

#include "base/alloc.h"
#include "io/read_ahead.h"
#include "io/remote/aws.h"
#include "support/buffer.h"
#include "support/failure.h"
#include "support/files.h"
#include "support/web_server.h"

typedef struct store {
    const unsigned char *data;
    size_t bytes;
    atomic_bool is_stalled;
    ferry_status failure;
    atomic_size_t calls;
    atomic_size_t bytes_read;
    atomic_size_t in_progress;
    atomic_size_t most_in_progress;
    atomic_size_t closes;
} store;

static ferry_status read_store(void *context, uint64_t offset, void *memory, size_t bytes,
                               ferry_error *err)
{
    store *s = context;
    const size_t in_progress = ++s->in_progress;
    for (size_t most = 0; most < in_progress;)
        atomic_compare_exchange_weak(&s->most_in_progress, &most, in_progress);
    bool is_cancelled = false;
    while (s->is_stalled && !(is_cancelled = ferry_read_is_cancelled()))
        usleep(500);
    s->calls++;
    s->bytes_read += bytes;
    const bool is_sound = !is_cancelled && offset + bytes <= s->bytes;
    if (is_sound)
        memcpy(memory, s->data + offset, bytes);
    snprintf(err->message, sizeof(err->message), "the store\nis down");
    s->in_progress--;
    return is_sound ? s->failure : FERRY_E_IO;
}

static void close_store(void *context)
{
    ((store *)context)->closes++;
}

static ferry_file *open_store(store *s, size_t concurrency)
{
    const ferry_file_reader reader = {.struct_size = sizeof(reader),
                                      .size = s->bytes,
                                      .read = read_store,
                                      .close = close_store,
                                      .context = s,
                                      .name = "the store",
                                      .concurrency = concurrency};
    ferry_file *file = NULL;
    OK(ferry_file_open_reader(&reader, &file, &error));
    return file;
}

/* The engine may drop its reference just after a copy has returned. */
static void close_and_await(ferry_file *file, const store *s)
{
    ferry_file_close(file);
    while (s->closes == 0)
        usleep(100);
    assert_int_equal(s->closes, 1);
}

/* Bytes in a place of their own, as a buffer that pairs can take as a source. */
static buffer buffer_of(const store *s, ferry_file *file)
{
    return (buffer){.place = FERRY_PLACE_FILE,
                    .bytes = s->bytes,
                    .file = file,
                    .model = (unsigned char *)s->data};
}

/* Runs of random lengths and gaps, some with a step, go to the destination in reverse order. */
static void copy_random_runs(const buffer *src, ferry_place place)
{
    enum {
        RUNS = 60
    };
    buffer dst = buffer_create(place, src->bytes);
    int64_t counts[RUNS];
    int64_t steps[RUNS];
    ferry_pair pairs[RUNS];
    size_t count = 0;
    for (size_t from = random_below(5000), to = dst.bytes; count < RUNS; count++) {
        counts[count] = 1 + (int64_t)random_below(random_below(8) == 0 ? 900 * KIB : 2 * KIB);
        steps[count] = random_below(3) == 0 ? 2 + (int64_t)random_below(2) : 1;
        const size_t reach = (size_t)(counts[count] * steps[count]);
        if (from + reach > src->bytes)
            break;
        to -= (size_t)counts[count];
        pairs[count] = buffer_pair(&dst, to, src, from, &counts[count]);
        pairs[count].src.strides = &steps[count];
        for (int64_t i = 0; i < counts[count]; i++)
            dst.model[to + (size_t)i] = src->model[from + (size_t)(i * steps[count])];
        from += reach +
                (random_below(2) == 0 ? 0 : random_below(random_below(4) == 0 ? 100 * KIB : 99));
    }
    OK(ferry_copy_many(pairs, count, NULL, &error));
    buffer_destroy(&dst);
}

TEST(any_runs_go_from_a_reader_or_a_server_to_any_place)
{
    unsigned char *data = random_bytes(6 * MIB);
    store s = {.data = data, .bytes = 6 * MIB};
    web_server server = {.data = data, .bytes = s.bytes, .drops_after = 300001};
    web_server_start(&server);
    ferry_file *files[2] = {open_store(&s, 5)};
    OK(ferry_file_open(server.url, NULL, &files[1], &error));
    for (size_t round = UNDER_TSAN ? 2 : 0; round < 4; round++) {
        if (round == 2)
            use_small_staging();
        const buffer src = buffer_of(&s, files[round % 2]);
        for (int place = 0; place < PLACES; place++)
            copy_random_runs(&src, (ferry_place)place);
    }
    assert_in_range(s.most_in_progress, 1, 5);
    ferry_file_close(files[1]);
    close_and_await(files[0], &s);
    web_server_stop(&server);
    free(data);
}

static ferry_ticket *start_copy(buffer *dst, const buffer *src)
{
    const int64_t bytes = (int64_t)dst->bytes;
    const ferry_pair pair = buffer_pair(dst, 0, src, 0, &bytes);
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&pair, 1, NULL, &ticket, &error));
    return ticket;
}

static void finish(ferry_ticket *ticket)
{
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
}

static void await_reads(const store *s, size_t count)
{
    while (s->in_progress < count)
        usleep(100);
}

TEST(a_stalled_source_at_full_depth_holds_up_nothing_else)
{
    use_small_staging();
    const size_t bytes = rig->is_gpu ? 20 * MIB : 64 * MIB;
    unsigned char *data = random_bytes(bytes);
    store stalled = {.data = data, .bytes = bytes, .is_stalled = true};
    store healthy = {.data = data, .bytes = MIB};
    const buffer slow = buffer_of(&stalled, open_store(&stalled, 1000));
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, bytes);
    ferry_ticket *ticket = start_copy(&dst, &slow);
    await_reads(&stalled, FERRY_MAX_DEPTH - 2);

    buffer sources[] = {buffer_create(FERRY_PLACE_PAGEABLE, MIB),
                        buffer_create(FERRY_PLACE_FILE, MIB),
                        buffer_of(&healthy, open_store(&healthy, 1))};
    for (size_t i = 0; i < 2 * FERRY_COUNT_OF(sources); i++) {
        buffer other = buffer_create(i % 2 ? FERRY_PLACE_FILE : FERRY_PLACE_DEVICE, MIB);
        finish(start_copy(&other, &sources[i / 2]));
        buffer_destroy(&other);
    }

    stalled.is_stalled = false;
    finish(ticket);
    assert_in_range(stalled.most_in_progress, FERRY_MAX_DEPTH - 2, FERRY_MAX_DEPTH);
    assert_int_equal(stalled.bytes_read, bytes);
    close_and_await(slow.file, &stalled);
    close_and_await(sources[2].file, &healthy);
    buffer_destroy(&sources[0]);
    buffer_destroy(&sources[1]);
    buffer_destroy(&dst);
    free(data);
}

/* There are more transfers than slots or ops. The last waits for one, and the others for the
 * source. */
TEST(cancelling_ends_a_transfer_wherever_it_waits)
{
    enum {
        TRANSFERS = 90
    };
    unsigned char *data = random_bytes(KIB);
    store s = {.data = data, .bytes = KIB, .is_stalled = true};
    const buffer src = buffer_of(&s, open_store(&s, 2));
    buffer targets[TRANSFERS];
    ferry_ticket *tickets[TRANSFERS];
    for (size_t i = 0; i < TRANSFERS; i++) {
        targets[i] = buffer_create(FERRY_PLACE_DEVICE, KIB);
        tickets[i] = start_copy(&targets[i], &src);
    }
    await_reads(&s, 2);
    ferry_ticket_cancel(tickets[TRANSFERS - 1]);
    FAILS(ferry_ticket_wait(tickets[TRANSFERS - 1], FERRY_DONE, FERRY_FOREVER, &error),
          FERRY_E_CANCELLED, "cancelled");
    for (size_t i = 0; i < TRANSFERS; i++)
        ferry_ticket_cancel(tickets[i]);
    for (size_t i = 0; i < TRANSFERS; i++) {
        FAILS(ferry_ticket_wait(tickets[i], FERRY_DONE, FERRY_FOREVER, &error), FERRY_E_CANCELLED,
              "cancelled");
        ferry_ticket_release(tickets[i]);
    }
    assert_int_equal(s.most_in_progress, 2);
    s.is_stalled = false;
    for (size_t i = 0; i < TRANSFERS; i++) {
        finish(start_copy(&targets[i], &src));
        buffer_destroy(&targets[i]);
    }
    close_and_await(src.file, &s);
    free(data);
}

static bool always(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)done, (void)total;
    return true;
}

TEST(a_readers_failure_is_never_taken_for_a_wait)
{
    const ferry_status statuses[][2] = {{FERRY_E_TIMEOUT, FERRY_E_IO},
                                        {FERRY_E_BUSY, FERRY_E_IO},
                                        {FERRY_END, FERRY_E_IO},
                                        {FERRY_E_NOT_FOUND, FERRY_E_NOT_FOUND}};
    unsigned char memory[8] = {0};
    const int64_t bytes = 4;
    for (size_t i = 0; i < FERRY_COUNT_OF(statuses); i++) {
        store s = {.data = memory, .bytes = 4, .failure = statuses[i][0]};
        const ferry_view src = {.file = open_store(&s, 0), .shape = &bytes, .rank = 1};
        const ferry_view dst = {.data = memory + 4, .shape = &bytes, .rank = 1};
        const ferry_copy_options options = {.struct_size = sizeof(options), .progress = always};
        FAILS(ferry_copy(&dst, &src, &options, &error), statuses[i][1],
              "cannot read the store at byte 0: the store\\x0ais down");
        FAILS(ferry_copy(&src, &dst, NULL, &error), FERRY_E_INVALID, "the store");
        close_and_await(src.file, &s);
    }
}

static bool wait_three_times(void *count)
{
    return ++*(int *)count <= 3;
}

TEST(a_checkpoint_opens_from_a_reader_unless_the_caller_stops_waiting)
{
    unsigned char *data = write_vectors("m", (size_t[]){100 * KIB, 300 * KIB}, 2);
    store s = {.is_stalled = true};
    unsigned char *stored = read_file("m", &s.bytes);
    s.data = stored;
    ferry_file *file = open_store(&s, 0);
    int waits = 0;
    const ferry_checkpoint_options options = {
        .struct_size = sizeof(options), .keep_waiting = wait_three_times, .context = &waits};
    ferry_checkpoint *checkpoint = NULL;
    FAILS(ferry_checkpoint_open_file(file, &options, &checkpoint, &error), FERRY_E_CANCELLED,
          "cancelled");
    assert_int_equal(waits, 4);

    s.is_stalled = false;
    s.calls = s.bytes_read = 0;
    OK(ferry_checkpoint_open_file(file, NULL, &checkpoint, &error));
    ferry_file_close(file);
    assert_true(s.calls == 1 && s.closes == 0 && ferry_checkpoint_is_remote(checkpoint));
    assert_string_equal(ferry_checkpoint_name(checkpoint), "the store");
    ferry_tensor *tensor = NULL;
    OK(ferry_checkpoint_load(checkpoint, device, (const char *[]){"t1"}, 1, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, data + 100 * KIB, 300 * KIB);
    assert_int_equal(s.bytes_read, FERRY_LEAST_READ_AHEAD + 300 * KIB);
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);
    close_and_await(NULL, &s);
    free(stored);
    free(data);
}

TEST(short_reads_share_requests_and_scattered_ones_are_exact)
{
    enum {
        RANGES = 100
    };
    unsigned char *data = random_bytes(8 * MIB);
    unsigned char *copy = calloc(1, 8 * MIB);
    store s = {.data = data, .bytes = 8 * MIB};
    ferry_file *file = open_store(&s, 8);
    for (size_t at = 0; at < 2 * MIB; at += 1000)
        OK(ferry_file_read(file, at % MIB, copy + at % MIB, 1000, &error));
    assert_memory_equal(copy, data, MIB);
    assert_true(s.calls == 5 && s.bytes_read <= 2 * MIB);
    for (int i = 0; i < 200; i++) {
        const size_t at = random_below(s.bytes);
        const size_t bytes = random_below(ferry_min(s.bytes - at, 200 * KIB) + 1);
        OK(ferry_file_read(file, at, copy, bytes, &error));
        assert_memory_equal(copy, data + at, bytes);
    }
    FAILS(ferry_file_read(file, s.bytes - 1, copy, 2, &error), FERRY_E_IO, "has no byte");

    ferry_file_range ranges[RANGES];
    for (size_t i = 0; i < RANGES; i++) /* in neighbouring pairs */
        ranges[i] = (ferry_file_range){i / 2 * 100 * KIB + i % 2 * 30, copy + 30 * i, 30};
    s.calls = s.bytes_read = 0;
    OK(ferry_file_read_many(file, ranges, RANGES, &error));
    assert_true(s.calls == RANGES / 2 && s.bytes_read == RANGES * 30);
    for (size_t i = 0; i < RANGES; i++)
        assert_memory_equal(ranges[i].memory, data + ranges[i].offset, 30);
    s.failure = FERRY_E_IO;
    FAILS(ferry_file_read_many(file, ranges, RANGES, &error), FERRY_E_IO, "at byte 0:");
    close_and_await(file, &s);
    free(copy);
    free(data);
}

static char served_path[80];
static unsigned char *served_tensor;

static ferry_status load_served(void)
{
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensor = NULL;
    ferry_status status = ferry_checkpoint_open(served_path, NULL, &checkpoint, &error);
    if (status == FERRY_OK)
        status = ferry_checkpoint_load(checkpoint, device, NULL, 1, NULL, &tensor, &error);
    if (status == FERRY_OK)
        expect_bytes(ferry_tensor_view(tensor)->data, served_tensor, 100 * KIB);
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);
    return status;
}

static void forget_settings(void)
{
    static const char *const names[] = {
        "AWS_PROFILE",        "AWS_DEFAULT_PROFILE", "AWS_ACCESS_KEY_ID",   "AWS_REGION",
        "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL",    "AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN"};
    for (size_t i = 0; i < FERRY_COUNT_OF(names); i++)
        unsetenv(names[i]);
    setenv("AWS_CONFIG_FILE", "config", true);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials", true);
}

TEST(each_call_of_a_load_from_a_server_may_fail)
{
    served_tensor = write_vectors("m", (size_t[]){100 * KIB}, 1);
    web_server server = {0};
    unsigned char *stored = read_file("m", &server.bytes);
    server.data = stored;
    web_server_start(&server);
    forget_settings();
    setenv("AWS_ENDPOINT_URL", server.url, true);
    setenv("AWS_ACCESS_KEY_ID", "key", true);
    setenv("AWS_SECRET_ACCESS_KEY", "secret", true);
    for (int i = 0; i < 2; i++) {
        snprintf(served_path, sizeof(served_path), "%s", i == 0 ? server.url : "s3://bucket/key");
        fail_each_call(load_served);
    }
    web_server_stop(&server);
    free(stored);
    free(served_tensor);
}

/* It only builds the address, and sends nothing there. */
TEST(the_address_of_a_bucket)
{
    static const struct {
        const char *config;
        const char *bucket;
        const char *url;
    } cases[] = {
        {"", "models", "https://models.s3.us-east-1.amazonaws.com"},
        {"[default]\nregion=eu-west-2", "my.models",
         "https://s3.eu-west-2.amazonaws.com/my.models"},
        {"[default]\nregion=cn-north-1", "m-1", "https://m-1.s3.cn-north-1.amazonaws.com.cn"},
        {"[default]\ns3 =\n  addressing_style = path", "m", "https://s3.us-east-1.amazonaws.com/m"},
        {"[default]\nendpoint_url = http://h:1/\nsts =\n  endpoint_url = http://no\n"
         "[profile other]\nendpoint_url = http://no",
         "m", "http://h:1/m"},
        {"[profile default] ; ours\ns3 =\n  addressing_style = virtual\nendpoint_url = https://h",
         "m", "https://m.h"},
    };
    forget_settings();
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        write_file("config", cases[i].config, strlen(cases[i].config));
        ferry_aws aws;
        OK(ferry_aws_read(&aws, &error));
        char *url = ferry_aws_bucket_url(&aws, cases[i].bucket, &error);
        assert_string_equal(url, cases[i].url);
        ferry_free(url);
        ferry_aws_free(&aws);
    }
}

SUITE(remote, CASE(any_runs_go_from_a_reader_or_a_server_to_any_place),
      CASE(a_stalled_source_at_full_depth_holds_up_nothing_else),
      CASE(cancelling_ends_a_transfer_wherever_it_waits),
      CASE(a_readers_failure_is_never_taken_for_a_wait),
      CASE(a_checkpoint_opens_from_a_reader_unless_the_caller_stops_waiting),
      CASE(short_reads_share_requests_and_scattered_ones_are_exact),
      CASE(each_call_of_a_load_from_a_server_may_fail), CASE(the_address_of_a_bucket))
