#include "base/exit.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

/* A driver call that takes longer is waiting for a stream, which may never move again. */
#define LONGEST_CALL_NS FERRY_SECOND

static _Atomic(void (*)(void)) finish_work;
static _Atomic pid_t guarded_process; /* a forked child inherits the handler, but no thread */
static atomic_uint driver_calls;
static atomic_bool is_exiting;
static _Thread_local bool runs_exit;

bool ferry_exit_finish_with(void (*finish)(void))
{
    if (finish_work == NULL && atexit(finish) != 0)
        return false;
    finish_work = finish;
    return true;
}

static void block_driver_calls(void)
{
    if (getpid() != guarded_process)
        return;
    void (*const finish)(void) = finish_work;
    if (finish != NULL)
        finish();
    runs_exit = true;
    is_exiting = true;
    for (const uint64_t until = ferry_deadline(LONGEST_CALL_NS);
         driver_calls > 0 && ferry_now_ns() < until;)
        usleep(100);
}

void ferry_exit_guard_driver(void)
{
    /* atexit() fails only for lack of memory, which is no reason to stop. */
    if (atomic_exchange(&guarded_process, getpid()) == 0)
        (void)atexit(block_driver_calls);
}

bool ferry_driver_enter(void)
{
    driver_calls++;
    if (!is_exiting || runs_exit)
        return true;
    driver_calls--;
    return false;
}

void ferry_driver_leave(void)
{
    driver_calls--;
}
