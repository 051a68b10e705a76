#include "collective/consensus.h"

#include <string.h>

#include "base/numbers.h"

ferry_status ferry_agree_to_go_on(const ferry_transport *t, ferry_status status, ferry_error *err)
{
    uint64_t from_last = status != FERRY_OK ? (uint64_t)(t->ranks - t->rank) : 0;
    FERRY_TRY(t->take_greatest(t, &from_last, 1, err));
    if (from_last == 0)
        return FERRY_OK;

    /*
     * The first rank that failed sends its error. The others send zeros, so the maximum is that
     * error.
     */
    const int reporter = t->ranks - (int)from_last;
    union {
        ferry_error error;
        uint64_t words[sizeof(ferry_error) / sizeof(uint64_t)];
    } report = {.words = {0}};
    if (reporter == t->rank) {
        report.error.status = status;
        memcpy(report.error.message, err->message, strlen(err->message));
    }
    FERRY_TRY(t->take_greatest(t, report.words, FERRY_COUNT_OF(report.words), err));
    if (status == FERRY_OK) {
        *err = report.error;
        status = report.error.status;
        ferry_error_prefix(err, "rank %d", reporter);
    }
    return status;
}

ferry_status ferry_agree_on(const ferry_transport *t, const ferry_agreed_value *values,
                            size_t count, ferry_error *err)
{
    uint64_t ends[FERRY_MOST_AGREED_VALUES][2]; /* ~least and greatest */
    for (size_t i = 0; i < count; i++) {
        ends[i][0] = ~values[i].value;
        ends[i][1] = values[i].value;
    }
    FERRY_TRY(t->take_greatest(t, ends[0], 2 * count, err));
    for (size_t i = 0; i < count; i++) {
        if (~ends[i][0] == ends[i][1])
            continue;
        if (values[i].is_opaque)
            return ferry_fail(err, FERRY_E_INVALID, "the ranks disagree on %s", values[i].name);
        return ferry_fail(err, FERRY_E_INVALID,
                          "the ranks disagree on %s: they have from %" PRIu64 " to %" PRIu64
                          ", and rank %d has %" PRIu64,
                          values[i].name, ~ends[i][0], ends[i][1], t->rank, values[i].value);
    }
    return FERRY_OK;
}
