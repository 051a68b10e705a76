/* tensorferry load --verify */
#include "cli/cli.h"

#include <stdlib.h>
#include <string.h>

enum {
    STEP = 16 << 20
};

typedef struct verifier {
    char *loaded;
    char *stored;
    char *cast;
    const ferry_file *file; /* the one that `stream` reads */
    FILE *stream;
} verifier;

static int complain(const ferry_entry *entry, const char *fault, uint64_t byte)
{
    fputs("tensorferry: verify failed: tensor \"", stderr);
    cli_print_escaped(stderr, entry->name);
    fprintf(stderr, "\", at its byte %" PRIu64 ", %s ", byte, fault);
    cli_print_escaped(stderr, ferry_file_path(entry->view.file));
    fputc('\n', stderr);
    return CLI_FAILED;
}

static bool read_stored(verifier *v, const ferry_entry *entry, uint64_t at, size_t bytes)
{
    if (v->file != entry->view.file) {
        if (v->stream != NULL)
            fclose(v->stream);
        v->file = entry->view.file;
        v->stream = fopen(ferry_file_path(v->file), "rb");
    }
    return v->stream != NULL &&
           fseeko(v->stream, (off_t)(entry->view.offset + at), SEEK_SET) == 0 &&
           fread(v->stored, bytes, 1, v->stream) == 1;
}

static ferry_status cast_stored(const verifier *v, ferry_dtype to, ferry_dtype from, int64_t count,
                                ferry_error *error)
{
    const ferry_view dst = {.data = v->cast, .shape = &count, .rank = 1, .dtype = to};
    const ferry_view src = {.data = v->stored, .shape = &count, .rank = 1, .dtype = from};
    return ferry_copy(&dst, &src, NULL, error);
}

static int verify_tensor(verifier *v, const ferry_entry *entry, const ferry_view *view)
{
    /* It goes element by element if the tensor was cast, and otherwise byte by byte. */
    const bool is_cast = view->dtype != entry->view.dtype;
    const size_t stored_unit = is_cast ? (size_t)ferry_dtype_bits(entry->view.dtype) / 8 : 1;
    const size_t unit = is_cast ? (size_t)ferry_dtype_bits(view->dtype) / 8 : 1;
    const size_t step = STEP / (unit > stored_unit ? unit : stored_unit);
    const char *expected = is_cast ? v->cast : v->stored;
    const uint64_t total = entry->bytes / stored_unit;
    for (uint64_t at = 0; at < total; at += step) {
        const size_t count = total - at < step ? total - at : step;
        ferry_error error;
        if (!read_stored(v, entry, at * stored_unit, count * stored_unit))
            return complain(entry, "cannot be read from", at * stored_unit);
        if (ferry_copy_bytes(v->loaded, (char *)view->data + at * unit, count * unit, NULL,
                             &error) ||
            (is_cast && cast_stored(v, view->dtype, entry->view.dtype, (int64_t)count, &error)))
            return cli_fail(&error);
        if (memcmp(v->loaded, expected, count * unit) == 0)
            continue;
        size_t same = 0;
        while (v->loaded[same] == expected[same])
            same++;
        return complain(entry, "differs from", (at + same / unit) * stored_unit);
    }
    return CLI_OK;
}

int cli_verify(const ferry_checkpoint *checkpoint, ferry_tensor *const *tensors)
{
    verifier v = {.loaded = malloc(STEP), .stored = malloc(STEP), .cast = malloc(STEP)};
    int status = CLI_OK;
    if (v.loaded == NULL || v.stored == NULL || v.cast == NULL) {
        cli_fail_for_memory();
        status = CLI_FAILED;
    }
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint) && status == CLI_OK; i++)
        status =
            verify_tensor(&v, ferry_checkpoint_entry(checkpoint, i), ferry_tensor_view(tensors[i]));
    if (v.stream != NULL)
        fclose(v.stream);
    free(v.loaded);
    free(v.stored);
    free(v.cast);
    return status;
}
