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

static int verify_tensor(verifier *v, const ferry_entry *entry, const char *data)
{
    for (uint64_t at = 0; at < entry->bytes; at += STEP) {
        const size_t bytes = entry->bytes - at < STEP ? entry->bytes - at : STEP;
        ferry_error error;
        if (ferry_copy_bytes(v->loaded, data + at, bytes, NULL, &error) != FERRY_OK)
            return cli_fail(&error);
        if (!read_stored(v, entry, at, bytes))
            return complain(entry, "cannot be read from", at);
        if (memcmp(v->loaded, v->stored, bytes) == 0)
            continue;
        size_t same = 0;
        while (v->loaded[same] == v->stored[same])
            same++;
        return complain(entry, "differs from", at + same);
    }
    return CLI_OK;
}

int cli_verify(const ferry_checkpoint *checkpoint, ferry_tensor *const *tensors)
{
    verifier v = {.loaded = malloc(STEP), .stored = malloc(STEP)};
    int status = CLI_OK;
    if (v.loaded == NULL || v.stored == NULL) {
        cli_fail_for_memory();
        status = CLI_FAILED;
    }
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint) && status == CLI_OK; i++)
        status = verify_tensor(&v, ferry_checkpoint_entry(checkpoint, i),
                               ferry_tensor_view(tensors[i])->data);
    if (v.stream != NULL)
        fclose(v.stream);
    free(v.loaded);
    free(v.stored);
    return status;
}
