/* The synchronizer calls. */
#include "support/sample.h"
#include "support/schedule.h"

static ferry_sync_request request_for(const sample *on_host, const sample *on_device,
                                      const char *format)
{
    uint64_t bytes = 0;
    OK(ferry_view_bytes(&on_host->view, &bytes, &error));
    uint64_t device_bytes = 0;
    OK(ferry_view_bytes(&on_device->view, &device_bytes, &error));
    return (ferry_sync_request){
        .struct_size = sizeof(ferry_sync_request),
        .host = on_host->b.memory + on_host->view.offset,
        .bytes = bytes,
        .device = device,
        .device_memory = on_device->b.memory + on_device->view.offset,
        .device_bytes = device_bytes,
        .layout_name = format,
        .shape = on_host->view.shape,
        .rank = on_host->shape.rank,
        .dtype = on_host->view.dtype,
        .device_dtype = &on_device->view.dtype,
    };
}

static void round_trip(const char *format, dimensions shape, const char *axes,
                       ferry_dtype on_device)
{
    const ferry_layout layout = named_layout(axes != NULL ? format : "ND", on_device, &shape,
                                             &(ferry_layout_options){.axes = axes});
    sample *host = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &shape, NULL);
    sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, on_device, &shape, &layout);
    const ferry_sync_request request = request_for(host, stored, format);
    sample_pair(stored, host, NULL);
    OK(ferry_sync_to_device(&request, &error));
    buffer_check(&stored->b);
    memset(request.host, 0, request.bytes);
    sample_pair(host, stored, NULL);
    OK(ferry_sync_to_host(&request, &error));
    sample_destroy(host);
    sample_destroy(stored);
}

TEST(formats_and_casts_go_both_ways)
{
    round_trip("NC1HWC0", (dimensions){4, {2, 19, 3, 5}}, "NCHW", FERRY_F16);
    round_trip("FRACTAL_Z", (dimensions){4, {18, 3, 3, 3}}, "NCHW", FERRY_F32);
    round_trip("NC1HWC0", (dimensions){2, {19, 3}}, "CH", FERRY_F32);
    round_trip("NDC1HWC0", (dimensions){4, {19, 2, 3, 2}}, "CDHW", FERRY_F32);
    round_trip("NC1HWC0", (dimensions){0}, "", FERRY_F16);
    round_trip("NCHW", (dimensions){6, {2, 1, 2, 3, 1, 2}}, NULL, FERRY_BF16);
    round_trip(NULL, (dimensions){0}, NULL, FERRY_F64);
}

TEST(plain_bytes_need_no_shape)
{
    buffer host = buffer_create(FERRY_PLACE_PAGEABLE, 1000);
    buffer stored = buffer_create(FERRY_PLACE_DEVICE, 2000);
    ferry_sync_request request = {
        .struct_size = sizeof(request), .device = device, .layout_name = "DefaultFormat"};
    OK(ferry_sync_to_device(&request, &error));
    request.host = host.memory;
    request.bytes = host.bytes;
    request.device_memory = stored.memory;
    request.device_bytes = stored.bytes;
    memcpy(stored.model, host.model, host.bytes);
    OK(ferry_sync_to_device(&request, &error));
    request.device = cpu;
    request.device_memory = host.memory;
    OK(ferry_sync_to_host(&request, &error));
    buffer_destroy(&host);
    buffer_destroy(&stored);
}

TEST(a_source_may_be_const)
{
    static const char read_only[] = "in a page that cannot be written";
    char back[sizeof(read_only)] = "";
    void *stored = rig->alloc(sizeof(back));
    ferry_sync_request request = {.struct_size = sizeof(request),
                                  .bytes = sizeof(back),
                                  .device = device,
                                  .device_memory = stored,
                                  .source = read_only};
    OK(ferry_sync_to_device(&request, &error));
    request.host = back;
    request.source = stored;
    FAILS(ferry_sync_to_host(&request, &error), FERRY_E_INVALID, "both source and device_memory");
    request.device_memory = NULL;
    OK(ferry_sync_to_host(&request, &error));
    assert_string_equal(back, read_only);
    rig->free(stored);
}

TEST(bad_requests_write_nothing)
{
    const dimensions shape = {4, {2, 3, 4, 4}};
    const ferry_layout layout = named_layout("NC1HWC0", FERRY_F16, &shape, NULL);
    sample *host = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F16, &shape, NULL);
    sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F16, &shape, &layout);
    const ferry_sync_request good = request_for(host, stored, "NC1HWC0");
    ferry_sync_request bad[] = {good, good, good, good, good, good, good, good, good};
    bad[0].device_bytes = 1023;
    bad[1].bytes--;
    bad[2].bytes++;
    bad[7].bytes = 0;
    bad[3].layout_name = "NC1HWC1";
    bad[4].host = NULL;
    bad[5].device = NULL;
    bad[6].rank = 5;
    bad[6].shape = (int64_t[]){2, 3, 4, 2, 2};
    bad[8].device = cpu;
    const char *words[] = {
        "it has 1023 bytes, and 1024 are needed",
        "the host's buffer is too small: it has 191 bytes, and the shape takes 192",
        "too large",
        "\"NC1HWC1\" is not a layout",
        "host is NULL",
        "device is NULL",
        "it needs rank 4",
        "too small: it has 0 bytes",
        "device_memory is on cuda:0, not on cpu"};
    for (size_t i = 0; i < FERRY_COUNT_OF(bad) - !rig->is_gpu; i++) {
        FAILS(ferry_sync_to_device(&bad[i], &error), FERRY_E_INVALID, words[i]);
        FAILS(ferry_sync_to_host(&bad[i], &error), FERRY_E_INVALID, words[i]);
    }
    FAILS(ferry_sync_to_host(NULL, &error), FERRY_E_INVALID, "request is NULL");
    sample_destroy(host);
    sample_destroy(stored);
}

typedef struct table {
    int calls[2];
    bool takes_over;
    ferry_status status;
} table;

static ferry_status use_table(const ferry_sync_request *request, bool is_to_device,
                              bool *is_handled, ferry_error *err)
{
    table *t = request->hook_context;
    t->calls[is_to_device]++;
    *is_handled = t->takes_over;
    snprintf(err->message, sizeof(err->message), "the table is full");
    return t->status;
}

TEST(a_hook_can_take_over_decline_or_fail)
{
    const dimensions shape = {1, {100}};
    sample *host = sample_create(FERRY_PLACE_PAGEABLE, FERRY_U8, &shape, NULL);
    sample *stored = sample_create(FERRY_PLACE_DEVICE, FERRY_U8, &shape, NULL);
    table t = {.takes_over = true};
    ferry_sync_request request = request_for(host, stored, "only the hook knows this");
    request.hook = use_table;
    request.hook_context = &t;
    OK(ferry_sync_to_device(&request, &error));
    OK(ferry_sync_to_host(&request, &error));

    request.layout_name = "";
    t.takes_over = false;
    t.status = FERRY_E_NOMEM;
    FAILS(ferry_sync_to_device(&request, &error), FERRY_E_NOMEM,
          "the hook failed: the table is full");
    assert_int_equal(ferry_sync_to_device(&request, NULL), FERRY_E_NOMEM);
    buffer_check(&stored->b);

    t.status = FERRY_OK;
    sample_pair(stored, host, NULL);
    OK(ferry_sync_to_device(&request, &error));
    assert_true(t.calls[false] == 1 && t.calls[true] == 4);
    sample_destroy(host);
    sample_destroy(stored);
}

TEST(it_waits_for_its_stream_and_no_other)
{
    skip_unless(rig->is_gpu);
    const dimensions shape = {4, {4, 32, 30, 30}};
    const ferry_layout layout = named_layout("NHWC", FERRY_F32, &shape, NULL);
    sample *host = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &shape, NULL);
    sample *stored = sample_with_layout(FERRY_PLACE_DEVICE, FERRY_F32, &shape, &layout);
    ferry_stream other = rig->stream_create();
    ferry_sync_request request = request_for(host, stored, "NHWC");
    request.stream = rig->stream_create();
    OK(ferry_warm_up(device, &error));

    rig->stall(other);
    sample_pair(stored, host, NULL);
    OK(ferry_sync_to_device(&request, &error));
    OK(ferry_sync_to_host(&request, &error));
    rig->resume();
    rig->stream_sync(other);

    stall_then_fill(request.stream, &stored->b);
    sample_pair(host, stored, NULL);
    const pthread_t resumer = resume_soon();
    OK(ferry_sync_to_host(&request, &error));
    sample_destroy(host);
    pthread_join(resumer, NULL);
    sample_destroy(stored);
    rig->stream_destroy(other);
    rig->stream_destroy(request.stream);
}

SUITE(sync, CASE(formats_and_casts_go_both_ways), CASE(plain_bytes_need_no_shape),
      CASE(a_source_may_be_const), CASE(bad_requests_write_nothing),
      CASE(a_hook_can_take_over_decline_or_fail), CASE(it_waits_for_its_stream_and_no_other))
