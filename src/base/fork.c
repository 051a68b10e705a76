#include "base/fork.h"

static struct part {
    pthread_mutex_t *lock;
    void (*in_child)(void);
} parts[FERRY_FORK_PARTS];

static unsigned fork_count;

static void lock_all(void)
{
    for (int i = 0; i < FERRY_FORK_PARTS; i++) {
        if (parts[i].lock != NULL)
            pthread_mutex_lock(parts[i].lock);
    }
}

static void unlock_all(void)
{
    for (int i = FERRY_FORK_PARTS; i-- > 0;) {
        if (parts[i].lock != NULL)
            pthread_mutex_unlock(parts[i].lock);
    }
}

static void start_child(void)
{
    fork_count++;
    for (int i = FERRY_FORK_PARTS; i-- > 0;) {
        if (parts[i].in_child != NULL)
            parts[i].in_child();
    }
    unlock_all();
}

FERRY_AT_LOAD handle_forks(void)
{
    pthread_atfork(lock_all, unlock_all, start_child);
}

void ferry_fork_register(ferry_fork_part part, pthread_mutex_t *lock, void (*in_child)(void))
{
    parts[part] = (struct part){.lock = lock, .in_child = in_child};
}

unsigned ferry_fork_count(void)
{
    return fork_count;
}

ferry_status ferry_fork_check(unsigned made_at, const char *what, ferry_error *err)
{
    if (made_at == fork_count)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNAVAILABLE,
                      "the %s belongs to the process that this one was forked from", what);
}
