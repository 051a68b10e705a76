/* Starting the library's own threads. */
#ifndef FERRY_BASE_THREAD_H
#define FERRY_BASE_THREAD_H

#include <pthread.h>

#include "base/error.h"

/* The thread gets none of the program's signals. `name` has at most 15 characters. */
ferry_status ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, ferry_error *err);

#endif
