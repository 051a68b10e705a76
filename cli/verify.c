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

/* Only the library can read a server's file or a derived one, so that is read a second time. */
static bool fetch_stored(const verifier *v, const ferry_entry *entry, uint64_t at, int64_t bytes)
{
    const ferry_view dst = {.data = v->stored, .shape = &bytes, .rank = 1};
    const ferry_view src = {
        .file = entry->view.file, .offset = entry->view.offset + at, .shape = &bytes, .rank = 1};
    return ferry_copy(&dst, &src, NULL, NULL) == FERRY_OK;
}

static bool read_stored(verifier *v, const ferry_entry *entry, uint64_t at, size_t bytes)
{
    if (strstr(ferry_file_path(entry->view.file), "://") != NULL ||
        ferry_file_is_derived(entry->view.file))
        return fetch_stored(v, entry, at, (int64_t)bytes);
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

/* A tensor that is decoded, or that is stored with strides, is compared with a load on the CPU. */
static int verify_by_loading(const ferry_checkpoint *checkpoint, const ferry_entry *entry,
                             const ferry_view *view)
{
    uint64_t bytes = 0;
    ferry_error error;
    if (ferry_view_bytes(view, &bytes, &error) != FERRY_OK)
        return cli_fail(&error);
    char *expected = malloc(2 * bytes + 1);
    if (expected == NULL)
        return cli_fail_for_memory();
    char *loaded = expected + bytes;
    ferry_target target = {.name = entry->name, .view = *view};
    target.view.data = expected;
    int status = CLI_OK;
    if (ferry_checkpoint_load_into(checkpoint, &target, 1, NULL, &error) != FERRY_OK ||
        ferry_copy_bytes(loaded, view->data, bytes, NULL, &error) != FERRY_OK)
        status = cli_fail(&error);
    for (size_t at = 0; at < bytes && status == CLI_OK; at++) {
        if (loaded[at] != expected[at])
            status = complain(entry, "differs from",
                              (uint64_t)((double)at / (double)bytes * (double)entry->bytes));
    }
    free(expected);
    return status;
}

int cli_verify(const ferry_checkpoint *checkpoint, ferry_tensor *const *tensors)
{
    verifier v = {.loaded = malloc(STEP), .stored = malloc(STEP), .cast = calloc(STEP, 1)};
    int status = CLI_OK;
    if (v.loaded == NULL || v.stored == NULL || v.cast == NULL) {
        cli_fail_for_memory();
        status = CLI_FAILED;
    }
    const size_t count = ferry_checkpoint_count(checkpoint);
    for (size_t i = 0; i < count && status == CLI_OK; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
        const ferry_view *view = ferry_tensor_view(tensors[i]);
        if (view == NULL)
            continue;
        const bool is_decoded = view->dtype != entry->view.dtype &&
                                ferry_checkpoint_decoded(checkpoint, entry->name) != NULL;
        status = is_decoded || entry->view.strides != NULL
                     ? verify_by_loading(checkpoint, entry, view)
                     : verify_tensor(&v, entry, view);
    }
    if (v.stream != NULL)
        fclose(v.stream);
    free(v.loaded);
    free(v.stored);
    free(v.cast);
    return status;
}
