/* tensorferry convert */
#include "cli/cli.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t is_interrupted;

static void interrupt(int number)
{
    is_interrupted = true;
    signal(number, SIG_DFL); /* a second one does not wait */
}

/* Cancelling, unlike dying, clears up the shards that are written so far. */
static bool follow(void *bar, uint64_t done, uint64_t total)
{
    if (bar != NULL)
        cli_progress_draw(bar, done, total);
    return !is_interrupted;
}

static int save(const cli_arguments *arguments, const ferry_checkpoint *from)
{
    const size_t count = ferry_checkpoint_count(from);
    ferry_save_options options = {.struct_size = sizeof(options),
                                  .max_shard_bytes = arguments->max_shard_bytes,
                                  .float_dtype = arguments->float_dtype};
    while (ferry_checkpoint_metadata(from, options.metadata_count, NULL, NULL))
        options.metadata_count++;
    ferry_entry *tensors = calloc(count + 1, sizeof(*tensors));
    ferry_metadata_item *metadata = calloc(options.metadata_count + 1, sizeof(*metadata));
    int status = tensors != NULL && metadata != NULL ? CLI_OK : cli_fail_for_memory();
    if (tensors != NULL && metadata != NULL) {
        for (size_t i = 0; i < count; i++)
            tensors[i] = *ferry_checkpoint_entry(from, i);
        for (size_t i = 0; i < options.metadata_count; i++)
            ferry_checkpoint_metadata(from, i, &metadata[i].key, &metadata[i].value);

        cli_progress bar = {.began = cli_now()};
        const ferry_copy_options copy = {sizeof(copy), NULL, follow,
                                         isatty(STDERR_FILENO) ? &bar : NULL};
        options.copy = &copy;
        options.metadata = ferry_checkpoint_has_metadata(from) ? metadata : NULL;
        signal(SIGINT, interrupt);
        signal(SIGTERM, interrupt);
        ferry_error error;
        const ferry_status saved = ferry_checkpoint_save_like(from, arguments->operands[1], tensors,
                                                              count, &options, &error);
        cli_progress_erase(&bar);
        status = saved == FERRY_OK ? CLI_OK : cli_fail(&error);
    }
    free(metadata);
    free(tensors);
    return status;
}

typedef struct tally {
    size_t tensors;
    size_t files;
    uint64_t bytes;
} tally;

static tally count_up(const ferry_checkpoint *checkpoint)
{
    tally t = {.tensors = ferry_checkpoint_count(checkpoint), .files = 1};
    for (size_t i = 0; i < t.tensors; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
        t.files +=
            i > 0 && entry->view.file != ferry_checkpoint_entry(checkpoint, i - 1)->view.file;
        t.bytes += entry->bytes;
    }
    return t;
}

/* It reports what a reader now finds there. */
static int report(const cli_arguments *arguments, uint64_t read_bytes, double seconds)
{
    ferry_checkpoint *saved = NULL;
    ferry_error error;
    if (ferry_checkpoint_open(arguments->operands[1], NULL, &saved, &error) != FERRY_OK) {
        fprintf(stderr, "tensorferry: the checkpoint was written, but %s\n", error.message);
        return CLI_FAILED;
    }
    const tally t = count_up(saved);
    ferry_checkpoint_close(saved);
    if (arguments->json)
        return cli_print_json(json_pack("{sI sI sI sI sf}", "tensors", (json_int_t)t.tensors,
                                        "files", (json_int_t)t.files, "read_bytes",
                                        (json_int_t)read_bytes, "bytes", (json_int_t)t.bytes,
                                        "seconds", seconds));
    printf("converted %zu tensor%s, %s, into %s in %zu file%s, in %.2f s\n", t.tensors,
           t.tensors == 1 ? "" : "s", cli_format_size(read_bytes).text,
           cli_format_size(t.bytes).text, t.files, t.files == 1 ? "" : "s", seconds);
    return CLI_OK;
}

int cli_convert(const cli_arguments *arguments)
{
    const double began = cli_now();
    ferry_checkpoint *from = NULL;
    ferry_error error;
    if (ferry_checkpoint_open(arguments->operands[0], NULL, &from, &error) != FERRY_OK)
        return cli_fail(&error);
    const int status = save(arguments, from);
    const uint64_t read_bytes = count_up(from).bytes;
    ferry_checkpoint_close(from);
    return status == CLI_OK ? report(arguments, read_bytes, cli_now() - began) : status;
}
