#include "formats/format.h"

#include <string.h>
#include <strings.h>

#include "base/numbers.h"

/* The first that claims a file reads it. A safetensors header's length can look like any magic. */
static const ferry_file_format *const formats[] = {&ferry_safetensors, &ferry_gguf, &ferry_archive,
                                                   &ferry_pytorch_legacy, &ferry_npy};

#define WEB_PAGE "an HTML page, probably an error or a sign-in page from a failed download"
#define UTF16_TEXT "UTF-16 text, where UTF-8 is needed"

/* Names what people pass as a checkpoint by mistake, or NULL. `text` skips leading spaces. */
static const char *recognise(const char *head, const char *text)
{
    static const struct {
        const char *start;
        const char *kind;
    } kinds[] = {
        {"version https://git-lfs", "a Git LFS pointer (run \"git lfs pull\" to fetch the file)"},
        {"<!doctype html", WEB_PAGE},
        {"<html", WEB_PAGE},
        {"<head", WEB_PAGE},
        {"<!--", WEB_PAGE},
        {"<?xml", "an XML document, probably an error from a failed download"},
        {"././@PaxHeader", "a tar archive, which PyTorch wrote only before version 0.2"},
        {"\x89HDF", "an HDF5 file"},
        {"\x1f\x8b\x08", "a gzip archive"},
        {"\xff\xfe{", UTF16_TEXT},
        {"\xfe\xff", UTF16_TEXT},
    };
    if (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5 && head[2] != '\0')
        return "a Python pickle that torch.save() did not write";
    for (size_t i = 0; i < FERRY_COUNT_OF(kinds); i++) {
        if (strncasecmp(text, kinds[i].start, strlen(kinds[i].start)) == 0)
            return kinds[i].kind;
    }
    return NULL;
}

ferry_status ferry_sniff(const ferry_file *file, ferry_sniffed *sniffed, ferry_error *err)
{
    char head[FERRY_SNIFF_BYTES + 1] = "";
    const size_t bytes = ferry_min(file->size, FERRY_SNIFF_BYTES);
    FERRY_TRY(ferry_file_read(file, 0, head, bytes, err));
    *sniffed = (ferry_sniffed){0};
    /* The formats come first, since the length of a header can look like a magic number. */
    for (size_t i = 0; i < FERRY_COUNT_OF(formats); i++) {
        if (formats[i]->sniff(head)) {
            sniffed->format = formats[i];
            return FERRY_OK;
        }
    }
    static const char bom[] = "\xef\xbb\xbf";
    sniffed->bom_bytes = strncmp(head, bom, strlen(bom)) == 0 ? strlen(bom) : 0;
    const char *text = head + sniffed->bom_bytes + strspn(head + sniffed->bom_bytes, " \t\r\n");
    sniffed->is_json = *text == '{' && strlen(head) == bytes;
    sniffed->kind = bytes == 0 ? "empty" : recognise(head, text);
    return FERRY_OK;
}

ferry_status ferry_file_format_find(const ferry_file *file, const ferry_file_format **format,
                                    ferry_error *err)
{
    ferry_sniffed sniffed;
    FERRY_TRY(ferry_sniff(file, &sniffed, err));
    if (sniffed.is_json && file->memory != NULL)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "%s is JSON text: a shard index opens only by a path or a URL",
                          file->path);
    if (sniffed.kind != NULL || sniffed.is_json)
        return ferry_fail(err, FERRY_E_FORMAT, "%s is not a checkpoint: it is %s", file->path,
                          sniffed.is_json ? "JSON text" : sniffed.kind);
    /* Safetensors has no magic number, so this may be a damaged one. Its survey says how. */
    *format = sniffed.format != NULL ? sniffed.format : &ferry_safetensors;
    return FERRY_OK;
}
