/* tensorferry load */
#include "cli/cli.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct load {
    const cli_arguments *arguments;
    ferry_checkpoint *checkpoint;
    ferry_device *device;
    size_t count;
    ferry_tensor **tensors;
    double seconds; /* opening, allocating and copying */
    double startup_seconds;
} load;

static int start_device(load *l)
{
    ferry_error error;
    const double began = cli_now();
    const int status = cli_find_device(l->arguments->device, &l->device);
    if (status != CLI_OK)
        return status;
    if (ferry_warm_up(l->device, &error) != FERRY_OK)
        return cli_fail(&error);
    l->startup_seconds = cli_now() - began;
    return CLI_OK;
}

static int transfer(load *l)
{
    l->count = ferry_checkpoint_count(l->checkpoint);
    l->tensors = calloc(l->count + 1, sizeof(ferry_tensor *));
    if (l->tensors == NULL)
        return cli_fail_for_memory();

    cli_progress progress = {.began = cli_now()};
    const ferry_copy_options copy = {
        .struct_size = sizeof(copy),
        .progress = isatty(STDERR_FILENO) ? cli_progress_draw : NULL,
        .progress_context = &progress,
    };
    const ferry_load_options options = {.struct_size = sizeof(options), .copy = &copy};
    ferry_error error;
    const ferry_status status = ferry_checkpoint_load(l->checkpoint, l->device, NULL, l->count,
                                                      &options, l->tensors, &error);
    l->seconds += cli_now() - progress.began;
    cli_progress_erase(&progress);
    return status == FERRY_OK ? CLI_OK : cli_fail(&error);
}

static int report(const load *l, const ferry_stats *stats)
{
    const char *device = ferry_device_describe(l->device)->name;
    uint64_t bytes = 0;
    for (size_t i = 0; i < l->count; i++)
        bytes += ferry_checkpoint_entry(l->checkpoint, i)->bytes;

    if (l->arguments->json)
        return cli_print_json(json_pack(
            "{ss sI sI sf sf sf sI sb}", "device", device, "tensors", (json_int_t)l->count, "bytes",
            (json_int_t)bytes, "seconds", l->seconds, "bytes_per_second",
            (double)bytes / l->seconds, "startup_seconds", l->startup_seconds, "direct_read_bytes",
            (json_int_t)stats->direct_read_bytes, "verified", l->arguments->verify));

    printf("loaded %zu tensor%s, %s, onto %s in %.1f ms: %.2f GB/s", l->count,
           l->count == 1 ? "" : "s", cli_format_size(bytes).text, device, l->seconds * 1e3,
           (double)bytes / l->seconds / 1e9);
    if (stats->direct_read_bytes > 0)
        printf(" (%s read from the disk)", cli_format_size(stats->direct_read_bytes).text);
    putchar('\n');
    if (l->arguments->verify)
        printf("verified: every byte on %s equals the checkpoint's\n", device);
    return CLI_OK;
}

int cli_load(const cli_arguments *arguments)
{
    /* The checkpoint comes first, so that a bad one is refused without waiting for a GPU. */
    load l = {.arguments = arguments};
    const ferry_checkpoint_options options = {.struct_size = sizeof(options),
                                              .read_mode = arguments->read_mode};
    ferry_error error;
    const double began = cli_now();
    if (ferry_checkpoint_open(arguments->operands[0], &options, &l.checkpoint, &error) != FERRY_OK)
        return cli_fail(&error);
    l.seconds = cli_now() - began;

    ferry_stats stats = {.struct_size = sizeof(stats)};
    int status = start_device(&l);
    if (status == CLI_OK)
        status = transfer(&l);
    if (status == CLI_OK && ferry_get_stats(&stats, &error) != FERRY_OK)
        status = cli_fail(&error);
    if (status == CLI_OK && arguments->verify)
        status = cli_verify(l.checkpoint, l.tensors);
    if (status == CLI_OK)
        status = report(&l, &stats);

    for (size_t i = 0; l.tensors != NULL && i < l.count; i++)
        ferry_tensor_release(l.tensors[i]);
    free(l.tensors);
    ferry_checkpoint_close(l.checkpoint);
    return status;
}
