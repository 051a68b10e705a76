#include "base/thread.h"

#include <signal.h>

#include "base/alloc.h"

ferry_status ferry_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                void *argument, ferry_error *err)
{
    /* The new thread inherits this mask, which must let the signals of memory faults through. */
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    const bool has_started =
        !ferry_alloc_refused() && pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);

    if (!has_started)
        return ferry_fail(err, FERRY_E_NOMEM,
                          "cannot start a thread: out of memory or threads; raise the limit on "
                          "processes, or lower TENSORFERRY_THREADS");
    pthread_setname_np(*thread, name);
    return FERRY_OK;
}
