/* Errors, sizes, names and JSON, as every command prints them. */
#include "cli/cli.h"

int cli_fail(const ferry_error *error)
{
    fprintf(stderr, "tensorferry: %s\n", error->message);
    return CLI_FAILED;
}

int cli_fail_for_memory(void)
{
    return cli_fail(&(ferry_error){FERRY_E_NOMEM, "out of memory"});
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

int cli_print_escaped(FILE *out, const char *text)
{
    int width = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at != '\0'; at++) {
        const bool is_c1 = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        if (is_c1 || *at < 0x20 || *at == 0x7f) {
            at += is_c1;
            width += fprintf(out, "\\x%02x", *at);
        } else {
            fputc(*at, out);
            width += (*at & 0xc0) != 0x80;
        }
    }
    return width;
}

int cli_print_json(json_t *report)
{
    if (report == NULL)
        return cli_fail_for_memory();
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(report);
    return CLI_OK;
}
