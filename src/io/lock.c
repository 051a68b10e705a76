#include "io/lock.h"

#include "base/fork.h"

pthread_mutex_t ferry_sources_lock = PTHREAD_MUTEX_INITIALIZER;

FERRY_AT_LOAD set_up(void)
{
    ferry_fork_register(FERRY_FORK_SOURCES, &ferry_sources_lock, NULL);
}
