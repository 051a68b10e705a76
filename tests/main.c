/* ferry_tests RIG [SUITE[.TEST]...]: runs tests on the CPU, the strict device or a real GPU. */
#include "support/harness.h"

int run_base(void), run_view(void), run_plan(void), run_header(void), run_folder(void),
    run_copy(void), run_strided(void), run_refusal(void), run_order(void), run_pinned(void),
    run_batch(void), run_load(void), run_threads(void), run_faults(void), run_fork(void),
    run_lanes(void), run_lane_order(void), run_reuse(void), run_prefetch(void), run_scratch(void),
    run_placement(void), run_capture(void), run_counters(void), run_cast(void), run_convert(void),
    run_formats(void), run_forms(void), run_slices(void), run_sync(void), run_save(void),
    run_serialize(void), run_save_async(void), run_crash(void), run_quantize(void),
    run_quantize_calls(void), run_cntk(void), run_reduce(void), run_offload(void),
    run_hardship(void), run_soak(void), run_manual(void), run_fairness(void),
    run_offload_views(void), run_omissions(void), run_scales(void), run_blocks(void),
    run_struct_sizes(void), run_on_stream(void), run_rows(void), run_file_formats(void),
    run_remote(void), run_iterator(void), run_park(void), run_park_regions(void), run_sharded(void),
    run_cuda(void);

static const struct {
    const char *name;
    int (*run)(void);
} suites[] = {
    {"base", run_base},
    {"struct_sizes", run_struct_sizes},
    {"view", run_view},
    {"plan", run_plan},
    {"header", run_header},
    {"folder", run_folder},
    {"file_formats", run_file_formats},
    {"copy", run_copy},
    {"strided", run_strided},
    {"rows", run_rows},
    {"refusal", run_refusal},
    {"omissions", run_omissions},
    {"order", run_order},
    {"on_stream", run_on_stream},
    {"pinned", run_pinned},
    {"batch", run_batch},
    {"load", run_load},
    {"iterator", run_iterator},
    {"remote", run_remote},
    {"threads", run_threads},
    {"faults", run_faults},
    {"fork", run_fork},
    {"lanes", run_lanes},
    {"lane_order", run_lane_order},
    {"reuse", run_reuse},
    {"prefetch", run_prefetch},
    {"scales", run_scales},
    {"blocks", run_blocks},
    {"scratch", run_scratch},
    {"placement", run_placement},
    {"capture", run_capture},
    {"counters", run_counters},
    {"cast", run_cast},
    {"convert", run_convert},
    {"formats", run_formats},
    {"forms", run_forms},
    {"slices", run_slices},
    {"sync", run_sync},
    {"save", run_save},
    {"save_async", run_save_async},
    {"serialize", run_serialize},
    {"sharded", run_sharded},
    {"crash", run_crash},
    {"quantize", run_quantize},
    {"quantize_calls", run_quantize_calls},
    {"cntk", run_cntk},
    {"reduce", run_reduce},
    {"offload", run_offload},
    {"offload_views", run_offload_views},
    {"park", run_park},
    {"park_regions", run_park_regions},
    {"fairness", run_fairness},
    {"hardship", run_hardship},
    {"soak", run_soak},
    {"manual", run_manual},
#ifdef TESTS_WITH_CUDA
    {"cuda", run_cuda},
#endif
};

enum {
    SKIPPED = 77
};

/* Runs SUITE or SUITE.PATTERN, and returns whether it passed. */
static bool run_named(const char *name)
{
    const size_t length = strcspn(name, ".");
    for (size_t i = 0; i < FERRY_COUNT_OF(suites); i++) {
        if (strlen(suites[i].name) == length && strncmp(name, suites[i].name, length) == 0) {
            cmocka_set_test_filter(name[length] == '.' ? name + length + 1 : "*");
            return suites[i].run() == 0;
        }
    }
    fprintf(stderr, "there is no suite %.*s\n", (int)length, name);
    return false;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    if (strcmp(name, "cpu") == 0) {
        rig = &cpu_rig;
    } else if (strcmp(name, "strict") == 0) {
        rig = &strict_rig;
    } else if (strcmp(name, "cuda") != 0) {
        fprintf(stderr, "usage: %s cpu|strict|cuda [SUITE[.TEST]...]\n", argv[0]);
        return 2;
    }
#ifdef TESTS_WITH_CUDA
    rig = rig != NULL ? rig : &cuda_rig;
#endif
    if (rig == NULL || !rig->start()) {
        printf("skipped: there is no GPU\n");
        return SKIPPED;
    }

    int failures = 0;
    for (int i = 2; i < argc; i++)
        failures += !run_named(argv[i]);
    for (size_t i = 0; argc == 2 && i < FERRY_COUNT_OF(suites); i++)
        failures += !run_named(suites[i].name);
    return failures == 0 ? 0 : 1;
}
