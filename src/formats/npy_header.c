#include "formats/npy_header.h"

#include <string.h>

#include "formats/limits.h"

typedef struct scanner {
    const char *at;
    const char *end;
} scanner;

static void skip_spaces(scanner *s)
{
    while (s->at < s->end && *s->at != '\0' && strchr(" \t\r\n", *s->at) != NULL)
        s->at++;
}

static bool accept(scanner *s, const char *token)
{
    skip_spaces(s);
    const size_t length = strlen(token);
    if (length > (size_t)(s->end - s->at) || memcmp(s->at, token, length) != 0)
        return false;
    s->at += length;
    return true;
}

/* Keeps as much of the string as fits, and does not decode escapes. */
static bool accept_string(scanner *s, char *text, size_t room)
{
    if (!accept(s, "'") && !accept(s, "\""))
        return false;
    const char *start = s->at;
    while (s->at < s->end && *s->at != start[-1])
        s->at += *s->at == '\\' && s->at + 1 < s->end ? 2 : 1;
    if (s->at == s->end)
        return false;
    const size_t length = (size_t)(s->at++ - start);
    *(char *)mempcpy(text, start, length < room ? length : room - 1) = '\0';
    return true;
}

/* A structured dtype is a list of fields, which may have lists of their own. */
static bool accept_fields(scanner *s)
{
    if (!accept(s, "["))
        return false;
    for (size_t depth = 1; depth > 0;) {
        if (accept(s, "["))
            depth++;
        else if (accept(s, "]"))
            depth--;
        else if (accept_string(s, &(char){0}, 1))
            continue;
        else if (s->at == s->end)
            return false;
        else
            s->at++;
    }
    return true;
}

static bool accept_size(scanner *s, int64_t *size)
{
    skip_spaces(s);
    const char *start = s->at;
    for (*size = 0; s->at < s->end && *s->at >= '0' && *s->at <= '9'; s->at++) {
        if (__builtin_mul_overflow(*size, 10, size) ||
            __builtin_add_overflow(*size, *s->at - '0', size))
            return false;
    }
    if (s->at == start)
        return false;
    accept(s, "L"); /* from Python 2 */
    return true;
}

/* It counts the axes past the limit too. */
static bool accept_shape(scanner *s, ferry_npy_header *header)
{
    if (!accept(s, "("))
        return false;
    for (header->rank = 0; !accept(s, ")");) {
        if (!accept_size(s, &header->shape[header->rank++ % FERRY_MAX_RANK]))
            return false;
        if (!accept(s, ","))
            return accept(s, ")");
    }
    return true;
}

enum {
    HAS_DESCR = 1,
    HAS_ORDER = 2,
    HAS_SHAPE = 4,
};

/* Gives the flag of the item's key, or 0. */
static unsigned accept_item(scanner *s, ferry_npy_header *header)
{
    char key[sizeof("fortran_order") + 1];
    if (!accept_string(s, key, sizeof(key)) || !accept(s, ":"))
        return 0;
    if (strcmp(key, "descr") == 0) {
        const bool is_plain =
            accept_string(s, header->descr, sizeof(header->descr)) && header->descr[0] != '\0';
        return is_plain || accept_fields(s) ? HAS_DESCR : 0;
    }
    if (strcmp(key, "fortran_order") == 0) {
        header->is_fortran_order = accept(s, "True");
        return header->is_fortran_order || accept(s, "False") ? HAS_ORDER : 0;
    }
    return strcmp(key, "shape") == 0 && accept_shape(s, header) ? HAS_SHAPE : 0;
}

static bool accept_dict(scanner *s, ferry_npy_header *header)
{
    if (!accept(s, "{"))
        return false;
    for (unsigned found = 0; found != (HAS_DESCR | HAS_ORDER | HAS_SHAPE);) {
        const unsigned item = found == 0 || accept(s, ",") ? accept_item(s, header) : 0;
        if (item == 0 || (found & item) != 0)
            return false;
        found |= item;
    }
    accept(s, ",");
    if (!accept(s, "}"))
        return false;
    skip_spaces(s);
    return s->at == s->end;
}

ferry_status ferry_npy_header_parse(const char *text, size_t bytes, ferry_npy_header *header,
                                    ferry_error *err)
{
    scanner s = {.at = text, .end = text + bytes};
    *header = (ferry_npy_header){0};
    if (!accept_dict(&s, header))
        return ferry_fail(err, FERRY_E_FORMAT,
                          "the npy header is not a dict of descr, fortran_order and shape, at its "
                          "byte %td",
                          s.at - text);
    if (header->rank > FERRY_MAX_RANK)
        return ferry_refuse_past_limit("the array", FERRY_MAX_RANK, "axes", err);
    return FERRY_OK;
}
