#include "base/fork.h"

static struct part {
    pthread_mutex_t *lock;
    void (*before)(void);
    void (*in_parent)(void);
    void (*in_child)(void);
} parts[FERRY_FORK_PARTS];

static unsigned fork_count;

static void before_fork(void)
{
    for (int i = 0; i < FERRY_FORK_PARTS; i++) {
        if (parts[i].lock != NULL)
            pthread_mutex_lock(parts[i].lock);
        if (parts[i].before != NULL)
            parts[i].before();
    }
}

static void finish_part(const struct part *part, void (*handler)(void))
{
    if (handler != NULL)
        handler();
    if (part->lock != NULL)
        pthread_mutex_unlock(part->lock);
}

static void after_fork_in_parent(void)
{
    for (int i = FERRY_FORK_PARTS; i-- > 0;)
        finish_part(&parts[i], parts[i].in_parent);
}

static void after_fork_in_child(void)
{
    fork_count++;
    for (int i = FERRY_FORK_PARTS; i-- > 0;)
        finish_part(&parts[i], parts[i].in_child);
}

FERRY_AT_LOAD handle_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

void ferry_fork_register(ferry_fork_part part, pthread_mutex_t *lock, void (*in_child)(void))
{
    parts[part].lock = lock;
    parts[part].in_child = in_child;
}

void ferry_fork_register_in_parent(ferry_fork_part part, void (*before)(void), void (*after)(void))
{
    parts[part].before = before;
    parts[part].in_parent = after;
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
                      "the %s belongs to the process that this one was forked from: use it there, "
                      "or make a new one here",
                      what);
}
