#include "collective/consensus.h"

#include <string.h>

#include "base/numbers.h"

ferry_status ferry_agree_to_go_on(const ferry_transport *t, ferry_status status, ferry_error *err)
{
    uint64_t from_last = status != FERRY_OK ? (uint64_t)(t->ranks - t->rank) : 0;
    FERRY_TRY(t->take_greatest(t, &from_last, 1, err));
    if (from_last == 0)
        return FERRY_OK;

    /* The first rank that failed speaks, and the others add zeros. */
    const int speaker = t->ranks - (int)from_last;
    union {
        ferry_error error;
        uint64_t words[sizeof(ferry_error) / sizeof(uint64_t)];
    } told = {.words = {0}};
    if (speaker == t->rank) {
        told.error.status = status;
        memcpy(told.error.message, err->message, strlen(err->message));
    }
    FERRY_TRY(t->take_greatest(t, told.words, FERRY_COUNT_OF(told.words), err));
    if (status == FERRY_OK) {
        *err = told.error;
        status = told.error.status;
        ferry_error_prefix(err, "rank %d", speaker);
    }
    return status;
}

ferry_status ferry_agree_on(const ferry_transport *t, const ferry_consensus_term *terms,
                            size_t count, ferry_error *err)
{
    uint64_t ends[FERRY_MOST_TERMS][2]; /* the greatest complement is that of the least value */
    for (size_t i = 0; i < count; i++) {
        ends[i][0] = ~terms[i].value;
        ends[i][1] = terms[i].value;
    }
    FERRY_TRY(t->take_greatest(t, ends[0], 2 * count, err));
    for (size_t i = 0; i < count; i++) {
        if (~ends[i][0] == ends[i][1])
            continue;
        if (!terms[i].is_readable)
            return ferry_fail(err, FERRY_E_INVALID, "the ranks disagree on %s", terms[i].name);
        return ferry_fail(err, FERRY_E_INVALID,
                          "the ranks disagree on %s: they have from %" PRIu64 " to %" PRIu64
                          ", and rank %d has %" PRIu64,
                          terms[i].name, ~ends[i][0], ends[i][1], t->rank, terms[i].value);
    }
    return FERRY_OK;
}
