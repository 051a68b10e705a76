/* Making sure that all ranks go on, or that none does. Both calls are collective. */
#ifndef FERRY_COLLECTIVE_CONSENSUS_H
#define FERRY_COLLECTIVE_CONSENSUS_H

#include "collective/transport.h"

/*
 * Fails if any rank's `status` is a failure. A rank that did not fail gets another's error in
 * `err`.
 */
ferry_status ferry_agree_to_go_on(const ferry_transport *t, ferry_status status, ferry_error *err);

enum {
    FERRY_MOST_AGREED_VALUES = 8
};

typedef struct ferry_agreed_value {
    const char *name;
    uint64_t value;
    bool is_opaque; /* the value would mean nothing in a message */
} ferry_agreed_value;

/* Fails unless all ranks have the same values. */
ferry_status ferry_agree_on(const ferry_transport *t, const ferry_agreed_value *values,
                            size_t count, ferry_error *err);

#endif
