/* A web server on the loopback, which answers every path with ranges of the same bytes. */
#ifndef TESTS_WEB_SERVER_H
#define TESTS_WEB_SERVER_H

#include <pthread.h>

#include "support/harness.h"

typedef struct web_server {
    const void *data;
    size_t bytes;
    size_t drops_after; /* it hangs up after this many bytes of a body; 0 for never */
    char url[64];       /* set by web_server_start() */
    int listener;
    pthread_t thread;
} web_server;

void web_server_start(web_server *server);
void web_server_stop(web_server *server);

#endif
