/* The one lock for the small tables of remote sources. Nothing waits while it is held. */
#ifndef FERRY_IO_LOCK_H
#define FERRY_IO_LOCK_H

#include <pthread.h>

extern pthread_mutex_t ferry_sources_lock;

#endif
