/* Sizes as people write them. strtod() would follow the locale. */
#include <tensorferry/config.h>

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"

/* 0 if it is no unit. */
static double unit_bytes(const char *unit)
{
    static const char prefixes[] = "kmgt";
    if (*unit == '\0' || strcasecmp(unit, "b") == 0)
        return 1;
    const char *prefix = strchr(prefixes, tolower((unsigned char)*unit));
    const bool is_binary = strcasecmp(unit + 1, "ib") == 0;
    if (prefix == NULL || !(is_binary || strcasecmp(unit + 1, "b") == 0))
        return 0;
    double bytes = 1;
    for (const char *at = prefixes; at <= prefix; at++)
        bytes *= is_binary ? 1024 : 1000;
    return bytes;
}

ferry_status ferry_size_parse(const char *text, uint64_t *bytes, ferry_error *err)
{
    FERRY_REQUIRE(text, err);
    FERRY_REQUIRE(bytes, err);
    const char *at = text;
    double digits = 0;
    double divisor = 1;
    for (; isdigit((unsigned char)*at); at++)
        digits = digits * 10 + (*at - '0');
    if (*at == '.') {
        for (at++; isdigit((unsigned char)*at); at++) {
            digits = digits * 10 + (*at - '0');
            divisor *= 10;
        }
    }
    const double size = digits * unit_bytes(at + (*at == ' ')) / divisor;
    if (!(size >= 1 && size < 0x1p63))
        return ferry_fail(err, FERRY_E_INVALID,
                          "\"%s\" is not a size: write one such as 5GB, 500MB or 2GiB", text);
    *bytes = (uint64_t)size;
    return FERRY_OK;
}
