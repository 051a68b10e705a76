/* Connections, which are kept for the next request while any remote file is open. */
#ifndef FERRY_IO_REMOTE_CONNECTION_H
#define FERRY_IO_REMOTE_CONNECTION_H

#include "io/remote/curl.h"

/* One thread uses it at a time. */
typedef struct ferry_connection {
    struct ferry_connection *next;
    CURLM *multi; /* holds the sockets */
    CURL *easy;
    unsigned fork_count;
    uint64_t heard_at_ns; /* the request's callbacks set this whenever bytes arrive */
} ferry_connection;

/* The last release closes the idle connections. */
void ferry_connections_retain(void);
void ferry_connections_release(void);

/* Its `easy` has no options set. */
ferry_status ferry_connection_take(ferry_connection **connection, ferry_error *err);

/*
 * Runs the request that `easy` describes, and gives libcurl's verdict in `*code`. After a silence
 * of `timeout_ns`, that is CURLE_OPERATION_TIMEDOUT. The thread's interrupt ends the request.
 */
ferry_status ferry_connection_run(ferry_connection *connection, uint64_t timeout_ns, CURLcode *code,
                                  ferry_error *err);

void ferry_connection_give_back(ferry_connection *connection);

#endif
