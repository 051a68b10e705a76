#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

enum {
    MESSAGE_BYTES = sizeof(((ferry_error *)NULL)->message)
};

/* The code point at `at` if it is a control that reorders the rest of the line, or else 0. */
static unsigned direction_control_at(const unsigned char *at)
{
    if (at[0] != 0xe2 || !ferry_utf8_continues((char)at[1]) || !ferry_utf8_continues((char)at[2]))
        return 0;
    const unsigned c = 0x2000 | (at[1] & 0x3fU) << 6 | (at[2] & 0x3fU);
    return (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069) ? c : 0;
}

/*
 * Names come from files, so a message may hold characters that are unsafe to print. This escapes
 * the direction controls, and the terminal controls: C0, DEL, and C1 in UTF-8.
 */
static size_t escape(char *out, const char *text)
{
    size_t length = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at != '\0'; at++) {
        if (direction_control_at(at) != 0) {
            length += (size_t)snprintf(out + length, sizeof("\\u0000"), "\\u%04x",
                                       direction_control_at(at));
            at += 2;
            continue;
        }
        const bool is_c1 = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        if (is_c1)
            at++;
        if (is_c1 || *at < 0x20 || *at == 0x7f)
            length += (size_t)snprintf(out + length, sizeof("\\x00"), "\\x%02x", *at);
        else
            out[length++] = (char)*at;
    }
    out[length] = '\0';
    return length;
}

/* A long message loses its middle, since it starts with the subject and ends with the cause. */
static void store(ferry_error *err, const char *text, size_t length)
{
    if (length < MESSAGE_BYTES) {
        memcpy(err->message, text, length + 1);
        return;
    }
    const size_t half = MESSAGE_BYTES / 2 - 2;
    const char *tail = text + length - half;
    while (ferry_utf8_continues(*tail))
        tail++;
    snprintf(err->message, MESSAGE_BYTES, "%.*s...%s", (int)ferry_utf8_start(text, half), text,
             tail);
}

__attribute__((format(printf, 2, 0))) static void compose(ferry_error *err, const char *format,
                                                          va_list arguments, const char *cause)
{
    char text[3 * MESSAGE_BYTES];
    char escaped[4 * sizeof(text)];
    const int cut = 2 * MESSAGE_BYTES - 3;
    if (vsnprintf(text, sizeof(text), format, arguments) > cut)
        text[ferry_utf8_start(text, (size_t)cut)] = '\0';
    if (cause != NULL) {
        const size_t length = strlen(text);
        snprintf(text + length, sizeof(text) - length, ": %s", cause);
    }
    store(err, escaped, escape(escaped, text));
}

void ferry_error_set(ferry_error *err, ferry_status status, const char *format, ...)
{
    if (err == NULL)
        return;
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, NULL);
    va_end(arguments);
    err->status = status;
}

ferry_status ferry_fail_errno(ferry_error *err, int code, const char *format, ...)
{
    ferry_status status = FERRY_E_IO;
    if (code == ENOENT)
        status = FERRY_E_NOT_FOUND;
    else if (code == ENOMEM)
        status = FERRY_E_NOMEM;
    if (err == NULL)
        return status;

    char meaning[128];
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, strerror_r(code, meaning, sizeof(meaning)));
    va_end(arguments);
    err->status = status;
    return status;
}

void ferry_error_prefix(ferry_error *err, const char *format, ...)
{
    if (err == NULL)
        return;
    va_list arguments;
    va_start(arguments, format);
    compose(err, format, arguments, err->message);
    va_end(arguments);
}

void ferry_error_blame_tensor(ferry_error *err, const char *name, size_t index)
{
    if (name != NULL)
        ferry_error_prefix(err, "tensor \"%s\"", name);
    else
        ferry_error_prefix(err, "tensor %zu", index);
}

const char *ferry_status_name(ferry_status status)
{
#define NAME(value) [value] = #value
    static const char *const names[] = {
        NAME(FERRY_OK),
        NAME(FERRY_E_INVALID),
        NAME(FERRY_E_NOMEM),
        NAME(FERRY_E_NOT_FOUND),
        NAME(FERRY_E_IO),
        NAME(FERRY_E_FORMAT),
        NAME(FERRY_E_UNSUPPORTED),
        NAME(FERRY_E_UNAVAILABLE),
        NAME(FERRY_E_DEVICE),
        NAME(FERRY_E_BUSY),
        NAME(FERRY_E_TIMEOUT),
        NAME(FERRY_E_CANCELLED),
        NAME(FERRY_END),
    };
#undef NAME
    return (size_t)status < sizeof(names) / sizeof(names[0]) ? names[status] : "unknown status";
}

const char *ferry_version(void)
{
    return FERRY_VERSION;
}
