/* tensorferry convert */
#include "cli/cli.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Every shard's header gets the metadata, so a vocabulary would be stored many times over. */
    LONGEST_ARRAY_TEXT = 16 << 10
};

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

/* Takes over `text`, which is NULL if making it ran out of memory. */
static int put_text(json_t *object, const char *key, json_t *text)
{
    return json_object_set_new(object, key, text) == 0 ? CLI_OK : cli_fail_for_memory();
}

static json_t *json_as_text(const json_t *json)
{
    char *dumped = json_dumps(json, JSON_COMPACT);
    json_t *text = dumped != NULL ? json_string(dumped) : NULL;
    free(dumped);
    return text;
}

/* Safetensors has only strings, so an array is stored as its JSON. */
static int carry_item(const ferry_checkpoint *from, const char *key, const char *text,
                      json_t *metadata, json_t *left_out)
{
    json_t *value = NULL;
    if (cli_read_value(from, key, &value) != CLI_OK)
        return CLI_FAILED;
    const bool is_array = json_is_array(value);
    const bool is_binary =
        json_is_null(value) ||
        (json_is_string(value) && strlen(json_string_value(value)) < json_string_length(value));
    json_t *stored = is_array ? json_as_text(value) : json_string(text);
    json_decref(value);
    if (!is_binary && (!is_array || json_string_length(stored) <= LONGEST_ARRAY_TEXT))
        return put_text(metadata, key, stored);
    json_decref(stored);
    return put_text(left_out, key, json_sprintf("metadata %s", text));
}

/* Nothing else would say what the bytes of quantized blocks mean. */
static int record_block_types(const ferry_checkpoint *from, json_t *metadata)
{
    json_t *types = json_object();
    int status = types != NULL ? CLI_OK : cli_fail_for_memory();
    const ferry_entry *entry = NULL;
    for (size_t i = 0; status == CLI_OK && (entry = ferry_checkpoint_entry(from, i)) != NULL; i++) {
        const char *type = ferry_checkpoint_block_type_name(from, entry->name);
        if (type != NULL)
            status = put_text(types, entry->name, json_string(type));
    }
    if (status == CLI_OK && json_object_size(types) > 0)
        status = put_text(metadata, "block_types", json_as_text(types));
    json_decref(types);
    return status;
}

static int carry_metadata(const cli_arguments *arguments, const ferry_checkpoint *from,
                          json_t *metadata, json_t *left_out)
{
    const char *key = NULL;
    const char *text = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(from, i, &key, &text); i++) {
        if (carry_item(from, key, text, metadata, left_out) != CLI_OK)
            return CLI_FAILED;
    }
    return arguments->float_dtype == 0 ? record_block_types(from, metadata) : CLI_OK;
}

static int save(const cli_arguments *arguments, const ferry_checkpoint *from, json_t *texts)
{
    const size_t count = ferry_checkpoint_count(from);
    ferry_save_options options = {.struct_size = sizeof(options),
                                  .max_shard_bytes = arguments->max_shard_bytes,
                                  .float_dtype = arguments->float_dtype};
    ferry_entry *tensors = calloc(count + 1, sizeof(*tensors));
    ferry_metadata_item *metadata = calloc(json_object_size(texts) + 1, sizeof(*metadata));
    int status = tensors != NULL && metadata != NULL ? CLI_OK : cli_fail_for_memory();
    if (tensors != NULL && metadata != NULL) {
        for (size_t i = 0; i < count; i++)
            tensors[i] = *ferry_checkpoint_entry(from, i);
        const char *key = NULL;
        json_t *text = NULL;
        json_object_foreach (texts, key, text)
            metadata[options.metadata_count++] =
                (ferry_metadata_item){.key = key, .value = json_string_value(text)};

        cli_progress bar = {.began = cli_now()};
        const ferry_copy_options copy = {sizeof(copy), NULL, follow,
                                         isatty(STDERR_FILENO) ? &bar : NULL};
        options.copy = &copy;
        options.metadata = options.metadata_count > 0 ? metadata : NULL;
        options.flags = ferry_checkpoint_has_metadata(from) ? FERRY_SAVE_EMPTY_METADATA : 0;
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
static int report(const cli_arguments *arguments, uint64_t read_bytes, json_t *left_out,
                  double seconds)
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
        return cli_print_json(json_pack("{sI sI sI sI sf sO}", "tensors", (json_int_t)t.tensors,
                                        "files", (json_int_t)t.files, "read_bytes",
                                        (json_int_t)read_bytes, "bytes", (json_int_t)t.bytes,
                                        "seconds", seconds, "left_out", left_out));
    cli_print_left_out(left_out);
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
    if (ferry_checkpoint_check_readable(from, NULL, &error) != FERRY_OK) {
        ferry_checkpoint_close(from);
        return cli_fail(&error);
    }
    json_t *metadata = json_object();
    json_t *left_out = cli_left_out(from);
    int status = metadata != NULL && left_out != NULL
                     ? carry_metadata(arguments, from, metadata, left_out)
                     : cli_fail_for_memory();
    if (status == CLI_OK)
        status = save(arguments, from, metadata);
    const uint64_t read_bytes = count_up(from).bytes;
    ferry_checkpoint_close(from);
    if (status == CLI_OK)
        status = report(arguments, read_bytes, left_out, cli_now() - began);
    json_decref(left_out);
    json_decref(metadata);
    return status;
}
