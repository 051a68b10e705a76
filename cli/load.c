/* tensorferry load */
#include "cli/cli.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct load {
    const cli_arguments *arguments;
    ferry_checkpoint *checkpoint;
    ferry_device *device;
    size_t count;
    ferry_tensor **tensors; /* NULL for a scale that was applied */
    double seconds;         /* opening, allocating and copying */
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
    const ferry_load_options options = {
        .struct_size = sizeof(options), .copy = &copy, .float_dtype = l->arguments->float_dtype};
    ferry_error error;
    const ferry_status status = ferry_checkpoint_load(l->checkpoint, l->device, NULL, l->count,
                                                      &options, l->tensors, &error);
    l->seconds += cli_now() - progress.began;
    cli_progress_erase(&progress);
    return status == FERRY_OK ? CLI_OK : cli_fail(&error);
}

static int report(const load *l, const ferry_stats *stats, json_t *left_out)
{
    const char *device = ferry_device_describe(l->device)->name;
    uint64_t bytes = 0;
    uint64_t loaded_bytes = 0;
    size_t cast_count = 0;
    size_t applied_count = 0;
    size_t decoded_count = 0;
    for (size_t i = 0; i < l->count; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(l->checkpoint, i);
        const ferry_view *loaded = ferry_tensor_view(l->tensors[i]);
        bytes += entry->bytes;
        applied_count += loaded == NULL;
        if (loaded == NULL)
            continue;
        uint64_t size = 0;
        ferry_error error;
        if (ferry_view_bytes(loaded, &size, &error) != FERRY_OK)
            return cli_fail(&error);
        loaded_bytes += size;
        const bool is_cast = loaded->dtype != entry->view.dtype;
        cast_count += is_cast;
        decoded_count += is_cast && ferry_checkpoint_decoded(l->checkpoint, entry->name) != NULL;
    }

    if (l->arguments->json)
        return cli_print_json(json_pack(
            "{ss sI sI sf sf sf sI sI sI sI sb sO}", "device", device, "tensors",
            (json_int_t)l->count, "bytes", (json_int_t)bytes, "seconds", l->seconds,
            "bytes_per_second", (double)bytes / l->seconds, "startup_seconds", l->startup_seconds,
            "direct_read_bytes", (json_int_t)stats->direct_read_bytes, "cast_tensors",
            (json_int_t)cast_count, "applied_scales", (json_int_t)applied_count, "loaded_bytes",
            (json_int_t)loaded_bytes, "verified", l->arguments->verify, "left_out", left_out));

    cli_print_left_out(left_out);
    printf("loaded %zu tensor%s, %s, onto %s in %.1f ms: %.2f GB/s", l->count,
           l->count == 1 ? "" : "s", cli_format_size(bytes).text, device, l->seconds * 1e3,
           (double)bytes / l->seconds / 1e9);
    if (stats->direct_read_bytes > 0)
        printf(" (%s read around the page cache)", cli_format_size(stats->direct_read_bytes).text);
    putchar('\n');
    if (l->arguments->float_dtype != 0)
        printf("cast %zu of them to %s, which makes %s in all\n", cast_count,
               ferry_dtype_name(l->arguments->float_dtype), cli_format_size(loaded_bytes).text);
    if (decoded_count > 0)
        printf("decoded %zu of those from quantized blocks\n", decoded_count);
    if (l->arguments->verify)
        printf("verified: every byte on %s equals the checkpoint's%s\n", device,
               cast_count > 0 ? ", or its cast" : "");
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
    json_t *left_out = cli_left_out(l.checkpoint);
    if (status == CLI_OK)
        status = left_out != NULL ? report(&l, &stats, left_out) : cli_fail_for_memory();
    json_decref(left_out);

    for (size_t i = 0; l.tensors != NULL && i < l.count; i++)
        ferry_tensor_release(l.tensors[i]);
    free(l.tensors);
    ferry_checkpoint_close(l.checkpoint);
    return status;
}
