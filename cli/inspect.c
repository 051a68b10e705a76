/* tensorferry inspect */
#include "cli/cli.h"

#include <string.h>

typedef struct summary {
    uint64_t bytes;
    size_t files;
    size_t longest_name;
} summary;

static summary summarise(const ferry_checkpoint *checkpoint)
{
    summary s = {0};
    const ferry_file *file = NULL;
    const ferry_entry *entry = NULL;
    for (size_t i = 0; (entry = ferry_checkpoint_entry(checkpoint, i)) != NULL; i++) {
        s.bytes += entry->bytes;
        s.files += entry->view.file != file;
        file = entry->view.file;
        if (strlen(entry->name) > s.longest_name)
            s.longest_name = strlen(entry->name);
    }
    return s;
}

static void print_entry(const ferry_entry *entry, int name_width)
{
    const int padding = name_width - cli_print_escaped(stdout, entry->name);
    printf("%*s  %-15s %10s  [", padding > 0 ? padding : 0, "", ferry_dtype_name(entry->view.dtype),
           cli_format_size(entry->bytes).text);
    for (int axis = 0; axis < entry->view.rank; axis++)
        printf("%s%" PRId64, axis > 0 ? ", " : "", entry->view.shape[axis]);
    puts("]");
}

static int print_text(const ferry_checkpoint *checkpoint)
{
    enum {
        WIDEST_NAME = 72
    };
    const summary s = summarise(checkpoint);
    const size_t count = ferry_checkpoint_count(checkpoint);
    for (size_t i = 0; i < count; i++)
        print_entry(ferry_checkpoint_entry(checkpoint, i),
                    s.longest_name < WIDEST_NAME ? (int)s.longest_name : WIDEST_NAME);

    const char *key = NULL;
    const char *value = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(checkpoint, i, &key, &value); i++) {
        fputs("metadata ", stdout);
        cli_print_escaped(stdout, key);
        fputs(" = ", stdout);
        cli_print_escaped(stdout, value);
        putchar('\n');
    }
    printf("%zu tensor%s, %s", count, count == 1 ? "" : "s", cli_format_size(s.bytes).text);
    if (s.files > 1)
        printf(", in %zu files", s.files);
    putchar('\n');
    return CLI_OK;
}

/* A path that is not UTF-8 cannot be written in JSON, and becomes null. */
static json_t *entry_json(const ferry_entry *entry)
{
    json_t *shape = json_array();
    for (int axis = 0; axis < entry->view.rank; axis++)
        json_array_append_new(shape, json_integer(entry->view.shape[axis]));
    return json_pack(
        "{ss ss so sI so? sI}", "name", entry->name, "dtype", ferry_dtype_name(entry->view.dtype),
        "shape", shape, "bytes", (json_int_t)entry->bytes, "file",
        json_string(ferry_file_path(entry->view.file)), "offset", (json_int_t)entry->view.offset);
}

static int print_json(const ferry_checkpoint *checkpoint)
{
    json_t *tensors = json_array();
    json_t *metadata = json_object();
    int failures = 0;
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint); i++)
        failures |=
            json_array_append_new(tensors, entry_json(ferry_checkpoint_entry(checkpoint, i)));
    const char *key = NULL;
    const char *value = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(checkpoint, i, &key, &value); i++)
        failures |= json_object_set_new(metadata, key, json_string(value));

    json_t *report = json_pack("{sI so so}", "bytes", (json_int_t)summarise(checkpoint).bytes,
                               "metadata", metadata, "tensors", tensors);
    if (failures == 0)
        return cli_print_json(report);
    json_decref(report);
    return cli_fail_for_memory();
}

int cli_inspect(const cli_arguments *arguments)
{
    ferry_error error;
    ferry_checkpoint *checkpoint = NULL;
    if (ferry_checkpoint_open(arguments->operands[0], NULL, &checkpoint, &error) != FERRY_OK)
        return cli_fail(&error);
    const int status = arguments->json ? print_json(checkpoint) : print_text(checkpoint);
    ferry_checkpoint_close(checkpoint);
    return status;
}
