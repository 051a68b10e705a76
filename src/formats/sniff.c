#include "formats/sniff.h"

#include <string.h>
#include <strings.h>

#include "base/numbers.h"

#define WEB_PAGE "an HTML page, probably an error or a sign-in page from a failed download"
#define UTF16_TEXT "UTF-16 text, where UTF-8 is needed"

static const char *recognise(const char *head)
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
        {"GGUF", "a GGUF file"},
        {"PK\x03\x04", "a zip archive, probably a PyTorch pickle"},
        {"\x93NUMPY", "a NumPy array"},
        {"\x89HDF", "an HDF5 file"},
        {"\x1f\x8b\x08", "a gzip archive"},
        {"\xff\xfe{", UTF16_TEXT},
        {"\xfe\xff", UTF16_TEXT},
    };
    if (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5 && head[2] != '\0')
        return "a Python pickle";

    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (strncmp(head, byte_order_mark, strlen(byte_order_mark)) == 0)
        head += strlen(byte_order_mark);
    head += strspn(head, " \t\r\n");
    for (size_t i = 0; i < FERRY_COUNT_OF(kinds); i++) {
        if (strncasecmp(head, kinds[i].start, strlen(kinds[i].start)) == 0)
            return kinds[i].kind;
    }
    return NULL;
}

ferry_status ferry_refuse_foreign(const ferry_file *file, const char *expected, ferry_error *err)
{
    char head[256] = "";
    FERRY_TRY(ferry_file_read(file, 0, head, ferry_min(file->size, sizeof(head) - 1), err));
    const char *kind = file->size == 0 ? "empty" : recognise(head);
    if (kind != NULL)
        return ferry_fail(err, FERRY_E_FORMAT, "%s is not %s: it is %s", file->path, expected,
                          kind);
    return FERRY_OK;
}
