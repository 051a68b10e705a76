/* Making sure that all ranks go on, or that none does. Both calls are collective. */
#ifndef FERRY_COLLECTIVE_CONSENSUS_H
#define FERRY_COLLECTIVE_CONSENSUS_H

#include "collective/transport.h"

/* Fails if any rank's `status` does. A rank with no failure of its own gets another's in `err`. */
ferry_status ferry_agree_to_go_on(const ferry_transport *t, ferry_status status, ferry_error *err);

enum {
    FERRY_MOST_TERMS = 8
};

typedef struct ferry_consensus_term {
    const char *name;
    uint64_t value;
    bool is_readable; /* whether the value would mean anything in a message */
} ferry_consensus_term;

/* Fails unless all ranks have the same values. */
ferry_status ferry_agree_on(const ferry_transport *t, const ferry_consensus_term *terms,
                            size_t count, ferry_error *err);

#endif
