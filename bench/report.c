/* The results, as a table printed row by row, or as JSON printed at the end. */
#include "bench/suite.h"

#include <jansson.h>

static json_t *results;

static void format_time(char text[32], uint64_t bytes, double seconds)
{
    if (seconds == 0)
        snprintf(text, 32, "-");
    else if (seconds < 1e-3)
        snprintf(text, 32, "%7.1f us %6.2f GB/s", seconds * 1e6, (double)bytes / seconds / 1e9);
    else
        snprintf(text, 32, "%7.2f ms %6.2f GB/s", seconds * 1e3, (double)bytes / seconds / 1e9);
}

static const char *verdict(bool is_met)
{
    return is_met ? "met" : "MISSED";
}

void bench_report_begin(const bench *b)
{
    const ferry_device_info *info = ferry_device_describe(b->device);
    ferry_stats stats = {.struct_size = sizeof(stats)};
    ferry_error error;
    if (ferry_get_stats(&stats, &error) != FERRY_OK)
        bench_die("%s", error.message);
    if (b->request->as_json) {
        results = json_pack("{ss ss sI s[]}", "device", info->name, "model", info->model, "threads",
                            (json_int_t)stats.threads, "results");
        return;
    }
    printf("%s (%s), %d threads. Medians; L is one pinned copy of the same size.\n\n", info->name,
           info->model, (int)stats.threads);
    printf("%-42s %22s %22s %22s  %s\n", "work", "TensorFerry", "baseline", "L", "result");
}

void bench_report_row(const bench *b, const bench_row *row)
{
    static const char *const units[] = {"L", "x", "of allowance", "of its time"};
    const bench_metric metric = b->has_link ? row->metric : BENCH_SPEEDUP;
    const double target = b->has_link ? row->target : 0;
    double value = row->baseline_seconds / row->seconds;
    if (metric == BENCH_OF_LINK)
        value = row->link_seconds / row->seconds;
    else if (metric == BENCH_OVERHEAD)
        value = row->seconds / (1.1 * row->baseline_seconds + 2e-6);
    else if (metric == BENCH_TIME)
        value = row->seconds / row->baseline_seconds;
    const bool is_limit = metric == BENCH_OVERHEAD || metric == BENCH_TIME;
    const bool is_met = is_limit ? value <= target : value >= target;

    if (b->request->as_json) {
        json_array_append_new(json_object_get(results, "results"),
                              json_pack("{ss ss sI sf ss sf so* sf ss so* so*}", "benchmark",
                                        b->name, "work", row->work, "bytes", (json_int_t)row->bytes,
                                        "seconds", row->seconds, "baseline", row->baseline,
                                        "baseline_seconds", row->baseline_seconds, "link_seconds",
                                        row->link_seconds > 0 ? json_real(row->link_seconds) : NULL,
                                        "value", value, "unit", units[metric], "target",
                                        target > 0 ? json_real(target) : NULL, "met",
                                        target > 0 ? json_boolean(is_met) : NULL));
        return;
    }
    char times[3][32];
    format_time(times[0], row->bytes, row->seconds);
    format_time(times[1], row->bytes, row->baseline_seconds);
    format_time(times[2], row->bytes, row->link_seconds);
    printf("%-42s %22s %22s %22s  %.3f %s", row->work, times[0], times[1], times[2], value,
           units[metric]);
    if (target > 0)
        printf(", target %g: %s", target, verdict(is_met));
    printf(" [%s]\n", row->baseline);
    fflush(stdout);
}

void bench_report_amount(const bench *b, const char *work, double value, const char *unit,
                         double limit)
{
    if (b->request->as_json) {
        json_array_append_new(json_object_get(results, "results"),
                              json_pack("{ss ss sf ss so* so*}", "benchmark", b->name, "work", work,
                                        "value", value, "unit", unit, "target",
                                        limit > 0 ? json_real(limit) : NULL, "met",
                                        limit > 0 ? json_boolean(value <= limit) : NULL));
        return;
    }
    printf("%-42s %68s  %.2f %s", work, "", value, unit);
    if (limit > 0)
        printf(", limit %g: %s", limit, verdict(value <= limit));
    putchar('\n');
    fflush(stdout);
}

void bench_report_end(const bench *b)
{
    if (!b->request->as_json)
        return;
    json_dumpf(results, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(results);
}
