/* Errors, sizes, names and JSON, as every command prints them. */
#include "cli/cli.h"

#include <float.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

int cli_fail(const ferry_error *error)
{
    fprintf(stderr, "tensorferry: %s\n", error->message);
    return CLI_FAILED;
}

int cli_fail_for_memory(void)
{
    return cli_fail(&(ferry_error){FERRY_E_NOMEM, "out of host memory"});
}

int cli_find_device(const char *name, ferry_device **device)
{
    ferry_error error;
    const ferry_status status = ferry_device_get(name, device, &error);
    if (status == FERRY_OK)
        return CLI_OK;
    cli_fail(&error);
    return status == FERRY_E_INVALID ? CLI_MISUSED : CLI_FAILED;
}

cli_size cli_format_size(uint64_t bytes)
{
    static const char *const units[] = {"kB", "MB", "GB", "TB", "PB", "EB"};
    cli_size size;
    double value = (double)bytes / 1000;
    size_t unit = 0;
    for (; value >= 999.95; unit++)
        value /= 1000;
    if (bytes < 1000)
        snprintf(size.text, sizeof(size.text), "%" PRIu64 " B", bytes);
    else
        snprintf(size.text, sizeof(size.text), "%.*f %s", value < 10 ? 2 : 1, value, units[unit]);
    return size;
}

/* Names are UTF-8 whatever the user's locale is. */
static locale_t utf8_locale(void)
{
    static locale_t locale;
    if (locale == (locale_t)0)
        locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    return locale;
}

/* These embed, override or isolate a direction of writing, and so reorder the rest of the line. */
static bool is_direction_control(wchar_t c)
{
    return (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

int cli_print_escaped(FILE *out, const char *text)
{
    const locale_t before = uselocale(utf8_locale());
    int columns = 0;
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t c = 0;
        // NOLINTNEXTLINE(concurrency-mt-unsafe): it is given a state of its own
        const size_t bytes = mbrtowc(&c, text, (size_t)(end - text), &(mbstate_t){0});
        if (bytes > (size_t)(end - text)) { /* a path need not be UTF-8 */
            columns += fprintf(out, "\\x%02x", (unsigned char)*text++);
            continue;
        }
        if (iswcntrl((wint_t)c) || is_direction_control(c)) {
            columns += fprintf(out, c <= 0xff ? "\\x%02x" : "\\u%04x", (unsigned)c);
        } else {
            fwrite(text, 1, bytes, out);
            columns += abs(wcwidth(c)); /* -1 for a character that is newer than the locale */
        }
        text += bytes;
    }
    uselocale(before);
    return columns;
}

/* DEL is the one control character that the JSON writer leaves as it is. */
static int write_json(const char *text, size_t bytes, void *out)
{
    const char *end = text + bytes;
    for (const char *del; (del = memchr(text, 0x7f, (size_t)(end - text))) != NULL; text = del + 1)
        fprintf(out, "%.*s\\u007F", (int)(del - text), text);
    fwrite(text, 1, (size_t)(end - text), out);
    return ferror(out) ? -1 : 0;
}

static int print_json(json_t *report, size_t digits)
{
    if (report == NULL)
        return cli_fail_for_memory();
    json_dump_callback(report, write_json, stdout,
                       JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(digits));
    putchar('\n');
    json_decref(report);
    return CLI_OK;
}

int cli_print_json(json_t *report)
{
    return print_json(report, FLT_DIG);
}

int cli_print_exact_json(json_t *report)
{
    return print_json(report, DBL_DECIMAL_DIG);
}
