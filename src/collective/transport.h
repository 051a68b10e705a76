/* What a reducer needs of the network. mpi.c provides it, and so do the tests, between threads. */
#ifndef FERRY_COLLECTIVE_TRANSPORT_H
#define FERRY_COLLECTIVE_TRANSPORT_H

#include "base/error.h"

typedef struct ferry_message {
    char *data;
    size_t bytes;
} ferry_message;

/* No entry allocates, so that a rank that is out of memory can still tell the others. */
typedef struct ferry_transport ferry_transport;
struct ferry_transport {
    int rank;
    int ranks;
    bool allows_threads;
    uint64_t handle;

    /*
     * Sends one message to every other rank, and receives one from each. Both arrays are by rank.
     */
    ferry_status (*exchange)(const ferry_transport *t, const ferry_message *sends,
                             const ferry_message *receives, ferry_error *err);
    /* Each number becomes the greatest that any rank has in its place. */
    ferry_status (*take_greatest)(const ferry_transport *t, uint64_t *numbers, size_t count,
                                  ferry_error *err);
    void (*close)(const ferry_transport *t);
};

#endif
