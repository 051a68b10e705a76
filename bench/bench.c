#include "bench/suite.h"

#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    const char *summary;
    void (*run)(bench *b);
    bool needs_link;
} benchmarks[] = {
    /* First, because a process starts only once. */
    {"startup", "what the library adds to creating a context", bench_startup, false},
    {"large", "1 GiB of pageable memory, up and down", bench_large, false},
    {"medium", "16 MiB of pageable memory that is not in the CPU's cache", bench_medium, false},
    {"pinned", "pinned memory, up and down", bench_pinned, true},
    {"sizes", "pageable memory from 4 KiB up, against the driver", bench_sizes, true},
    {"cores", "1 GiB with 2, 4 and 8 cores", bench_cores, false},
    {"many", "10,000 tensors of 4 KiB", bench_many, false},
    {"prefetch", "64 MiB batches beside a kernel", bench_prefetch, true},
    {"lanes", "both lanes at once, and many copies on one", bench_lanes, true},
    {"latency", "queueing a large copy, and a small copy beside one", bench_latency, true},
    {"stream", "the host's time for 4 KiB copies in stream order", bench_on_stream, true},
    {"plans", "a reusable plan against checking the list each time", bench_plans, true},
    {"scratch", "scratch memory and placement", bench_scratch, true},
    {"casts", "float32 to bfloat16, and uint8 images to normalised float16", bench_casts, false},
    {"strides", "half a matrix, transposes and awkward views", bench_strides, false},
    {"layouts", "256 MiB into and out of device layouts", bench_layouts, false},
    {"quantize", "the quantizer's kernels, against the GPU's memory", bench_quantizer, true},
    {"fetch", "quantizing to host memory, and unquantizing from it", bench_quantized_link, true},
    {"hostquant", "the quantizer on the CPU", bench_host_quantizer, false},
    {"cached", "a 4 GB checkpoint in the page cache", bench_cached, false},
    {"parts", "the same as another dtype, and in slices", bench_selections, false},
    {"cold", "all of it from the disk", bench_cold, false},
    {"idle", "the memory and CPU that the engine holds afterwards", bench_idle, false},
};

enum {
    BENCHMARKS = sizeof(benchmarks) / sizeof(benchmarks[0])
};

bool bench_exists(const char *name)
{
    for (size_t i = 0; i < BENCHMARKS; i++) {
        if (strcmp(name, benchmarks[i].name) == 0)
            return true;
    }
    return false;
}

void bench_list(FILE *out)
{
    for (size_t i = 0; i < BENCHMARKS; i++)
        fprintf(out, "  %-9s %s\n", benchmarks[i].name, benchmarks[i].summary);
}

static bool is_requested(const bench_request *request, const char *name)
{
    for (int i = 0; i < request->name_count; i++) {
        if (strcmp(request->names[i], name) == 0)
            return true;
    }
    return request->name_count == 0;
}

void bench_run(const bench_request *request)
{
    const ferry_device_info *info = ferry_device_describe(request->device);
    bench b = {.request = request, .peer = &bench_host_peer, .device = request->device};
#ifdef BENCH_WITH_CUDA
    if (info->is_gpu)
        b.peer = &bench_cuda_peer;
#endif
    b.has_link = info->is_gpu;
    b.peer->start(info->is_gpu ? (int)strtol(strchr(info->name, ':') + 1, NULL, 10) : 0);
    b.options = (ferry_copy_options){.struct_size = sizeof(b.options), .stream = b.peer->stream()};

    bench_report_begin(&b);
    for (size_t i = 0; i < BENCHMARKS; i++) {
        if (!is_requested(request, benchmarks[i].name))
            continue;
        b.name = benchmarks[i].name;
        if (benchmarks[i].needs_link && !b.has_link)
            fprintf(stderr, "skipped %s: it needs a GPU\n", benchmarks[i].name);
        else
            benchmarks[i].run(&b);
    }
    bench_report_end(&b);
}
