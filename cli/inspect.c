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
    const char *path = "";
    const ferry_entry *entry = NULL;
    for (size_t i = 0; (entry = ferry_checkpoint_entry(checkpoint, i)) != NULL; i++) {
        s.bytes += entry->bytes;
        s.files += strcmp(ferry_file_path(entry->view.file), path) != 0;
        path = ferry_file_path(entry->view.file);
        /* Tensors in pieces come last, and do not say which files they are in. */
        if (ferry_file_is_derived(entry->view.file) &&
            strcmp(path, ferry_checkpoint_name(checkpoint)) == 0)
            s.files = 0;
        if (strlen(entry->name) > s.longest_name)
            s.longest_name = strlen(entry->name);
    }
    return s;
}

static void print_sizes(const int64_t *sizes, int rank)
{
    putchar('[');
    for (int axis = 0; axis < rank; axis++)
        printf("%s%" PRId64, axis > 0 ? ", " : "", sizes[axis]);
    putchar(']');
}

static void print_entry(const ferry_checkpoint *checkpoint, const ferry_entry *entry,
                        int name_width)
{
    const int padding = name_width - cli_print_escaped(stdout, entry->name);
    printf("%*s  %-15s %10s  ", padding > 0 ? padding : 0, "", ferry_dtype_name(entry->view.dtype),
           cli_format_size(entry->bytes).text);
    print_sizes(entry->view.shape, entry->view.rank);
    if (entry->view.strides != NULL) {
        fputs("  byte strides ", stdout);
        print_sizes(entry->view.strides, entry->view.rank);
    }
    const char *block_type = ferry_checkpoint_block_type_name(checkpoint, entry->name);
    if (block_type != NULL)
        printf("  %s blocks", block_type);
    putchar('\n');
}

static int print_text(const ferry_checkpoint *checkpoint, json_t *left_out)
{
    enum {
        WIDEST_NAME = 72
    };
    const summary s = summarise(checkpoint);
    const size_t count = ferry_checkpoint_count(checkpoint);
    for (size_t i = 0; i < count; i++)
        print_entry(checkpoint, ferry_checkpoint_entry(checkpoint, i),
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
    cli_print_left_out(left_out);
    printf("%zu tensor%s, %s", count, count == 1 ? "" : "s", cli_format_size(s.bytes).text);
    if (s.files > 1)
        printf(", in %zu files", s.files);
    putchar('\n');
    return CLI_OK;
}

static json_t *sizes_json(const int64_t *sizes, int rank)
{
    json_t *array = json_array();
    for (int axis = 0; axis < rank; axis++)
        json_array_append_new(array, json_integer(sizes[axis]));
    return array;
}

/* A path that is not UTF-8 cannot be written in JSON, and becomes null. */
static json_t *entry_json(const ferry_checkpoint *checkpoint, const ferry_entry *entry)
{
    const ferry_view *view = &entry->view;
    json_t *offset =
        ferry_file_is_derived(view->file) ? json_null() : json_integer((json_int_t)view->offset);
    return json_pack("{ss ss so sI so? so so* ss*}", "name", entry->name, "dtype",
                     ferry_dtype_name(view->dtype), "shape", sizes_json(view->shape, view->rank),
                     "bytes", (json_int_t)entry->bytes, "file",
                     json_string(ferry_file_path(view->file)), "offset", offset, "byte_strides",
                     view->strides != NULL ? sizes_json(view->strides, view->rank) : NULL,
                     "block_type", ferry_checkpoint_block_type_name(checkpoint, entry->name));
}

static int fill_report(const ferry_checkpoint *checkpoint, json_t *tensors, json_t *metadata)
{
    const ferry_entry *entry = NULL;
    for (size_t i = 0; (entry = ferry_checkpoint_entry(checkpoint, i)) != NULL; i++) {
        if (json_array_append_new(tensors, entry_json(checkpoint, entry)) != 0)
            return cli_fail_for_memory();
    }
    const char *key = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(checkpoint, i, &key, NULL); i++) {
        json_t *value = NULL;
        if (cli_read_value(checkpoint, key, &value) != CLI_OK)
            return CLI_FAILED;
        if (json_object_set_new(metadata, key, value) != 0)
            return cli_fail_for_memory();
    }
    return CLI_OK;
}

static int print_json(const ferry_checkpoint *checkpoint, json_t *left_out)
{
    json_t *report = json_pack("{sI s{} sO s[]}", "bytes", (json_int_t)summarise(checkpoint).bytes,
                               "metadata", "left_out", left_out, "tensors");
    if (fill_report(checkpoint, json_object_get(report, "tensors"),
                    json_object_get(report, "metadata")) == CLI_OK)
        return cli_print_exact_json(report);
    json_decref(report);
    return CLI_FAILED;
}

int cli_inspect(const cli_arguments *arguments)
{
    ferry_error error;
    ferry_checkpoint *checkpoint = NULL;
    if (ferry_checkpoint_open(arguments->operands[0], NULL, &checkpoint, &error) != FERRY_OK)
        return cli_fail(&error);
    json_t *left_out = cli_left_out(checkpoint);
    const int status = left_out == NULL  ? cli_fail_for_memory()
                       : arguments->json ? print_json(checkpoint, left_out)
                                         : print_text(checkpoint, left_out);
    json_decref(left_out);
    ferry_checkpoint_close(checkpoint);
    return status;
}
