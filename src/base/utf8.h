/* Cutting UTF-8 text between its characters. */
#ifndef FERRY_BASE_UTF8_H
#define FERRY_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>

static inline bool ferry_utf8_continues(char byte)
{
    return ((unsigned char)byte & 0xc0) == 0x80;
}

/* Where the character starts that `text[at]` is a part of. */
static inline size_t ferry_utf8_start(const char *text, size_t at)
{
    while (at > 0 && ferry_utf8_continues(text[at]))
        at--;
    return at;
}

#endif
