/* tensorferry info */
#include "cli/cli.h"

static void print_device(const ferry_device_info *info)
{
    printf("%-8s %s, %s", info->name, info->model, cli_format_size(info->memory_bytes).text);
    if (info->numa_node >= 0)
        printf(", NUMA node %d", info->numa_node);
    putchar('\n');
}

static json_t *device_json(const ferry_device_info *info)
{
    return json_pack("{ss ss sI so}", "name", info->name, "model", info->model, "memory_bytes",
                     (json_int_t)info->memory_bytes, "numa_node",
                     info->numa_node >= 0 ? json_integer(info->numa_node) : json_null());
}

/* The CPU is number -1. */
static const ferry_device_info *describe(int index)
{
    char name[32] = "cpu";
    if (index >= 0)
        snprintf(name, sizeof(name), "cuda:%d", index);
    ferry_device *device = NULL;
    return ferry_device_get(name, &device, NULL) == FERRY_OK ? ferry_device_describe(device) : NULL;
}

int cli_info(const cli_arguments *arguments)
{
    ferry_error error;
    ferry_stats stats = {.struct_size = sizeof(stats)};
    ferry_pinned_stats pool = {.struct_size = sizeof(pool)};
    if (ferry_get_stats(&stats, &error) != FERRY_OK ||
        ferry_pinned_get_stats(&pool, &error) != FERRY_OK)
        return cli_fail(&error);
    int gpus = 0;
    const char *no_gpu = ferry_gpu_count(&gpus, &error) == FERRY_OK ? NULL : error.message;

    if (arguments->json) {
        json_t *devices = json_array();
        for (int i = -1; i < gpus; i++)
            json_array_append_new(devices, device_json(describe(i)));
        return cli_print_json(json_pack("{ss so ss? sI sI}", "version", ferry_version(), "devices",
                                        devices, "no_gpu_reason", no_gpu, "threads",
                                        (json_int_t)stats.threads, "pinned_cap_bytes",
                                        (json_int_t)pool.cap_bytes));
    }
    printf("TensorFerry %s\n", ferry_version());
    for (int i = -1; i < gpus; i++)
        print_device(describe(i));
    if (no_gpu != NULL)
        printf("%-8s none: %s\n", "cuda", no_gpu);
    printf("%-8s %" PRIu64 "\n", "threads", stats.threads);
    printf("%-8s up to %s\n", "pinned", cli_format_size(pool.cap_bytes).text);
    return CLI_OK;
}
