#include "engine/callbacks.h"

#include "base/alloc.h"
#include "base/eventcount.h"
#include "base/thread.h"

/* With no callback outstanding for this long, the thread ends. */
#define LINGER_NS FERRY_SECOND

typedef struct ferry_callback {
    struct ferry_callback *next;
    ferry_job *job;
    ferry_done_fn function;
    void *context;
} ferry_callback;

static pthread_once_t once = PTHREAD_ONCE_INIT;

static struct notifier {
    pthread_mutex_t lock; /* for all below, and the callbacks of every job */
    ferry_eventcount wakeup;
    ferry_callback *first_due;
    ferry_callback *last_due;
    size_t outstanding;
    bool is_running;
} state;

/* Also runs in a forked child, whose parent makes the calls that are due. */
static void clear_notifier(void)
{
    state = (struct notifier){0};
    pthread_mutex_init(&state.lock, NULL);
}

static void set_up(void)
{
    clear_notifier();
    pthread_atfork(NULL, NULL, clear_notifier);
}

/* NULL when it is time to end. */
static ferry_callback *take_due(void)
{
    pthread_mutex_lock(&state.lock);
    const uint64_t leave_at = ferry_now_ns() + LINGER_NS;
    while (state.outstanding == 0 && ferry_now_ns() < leave_at)
        ferry_eventcount_wait(&state.wakeup, &state.lock, leave_at);
    while (state.outstanding > 0 && state.first_due == NULL)
        ferry_eventcount_wait(&state.wakeup, &state.lock, UINT64_MAX);

    ferry_callback *due = state.first_due;
    if (due != NULL) {
        state.first_due = due->next;
        state.outstanding--;
    }
    state.is_running = due != NULL;
    pthread_mutex_unlock(&state.lock);
    return due;
}

static void *make_calls(void *unused)
{
    for (ferry_callback *due; (due = take_due()) != NULL;) {
        due->function(due->context, due->job->has_failed ? &due->job->error : NULL);
        ferry_ticket_release(due->job);
        ferry_free(due);
    }
    return unused;
}

static ferry_status keep_thread_running(ferry_error *err)
{
    if (state.is_running)
        return FERRY_OK;
    pthread_t thread;
    FERRY_TRY(ferry_thread_start(&thread, "ferry-notify", make_calls, NULL, err));
    pthread_detach(thread);
    state.is_running = true;
    return FERRY_OK;
}

ferry_status ferry_callbacks_add(ferry_job *job, ferry_done_fn function, void *context,
                                 ferry_error *err)
{
    ferry_callback *callback = ferry_malloc(1, sizeof(*callback), err);
    if (callback == NULL)
        return FERRY_E_NOMEM;
    ferry_job_retain(job); /* the callback may release the caller's reference before we return */
    pthread_once(&once, set_up);
    pthread_mutex_lock(&state.lock);
    const ferry_status status = keep_thread_running(err);
    if (status == FERRY_OK) {
        *callback = (ferry_callback){NULL, ferry_job_retain(job), function, context};
        ferry_callback **end = &job->callbacks;
        while (*end != NULL)
            end = &(*end)->next;
        *end = callback;
        state.outstanding++;
        job->has_callbacks = true;
    } else {
        ferry_free(callback);
    }
    pthread_mutex_unlock(&state.lock);

    /* The scheduler sets "done" and then reads the flag, so one of us at least sees the other. */
    if (ferry_job_is_done(job))
        ferry_callbacks_queue(job);
    ferry_ticket_release(job);
    return status;
}

void ferry_callbacks_queue(ferry_job *job)
{
    if (!job->has_callbacks)
        return;
    pthread_mutex_lock(&state.lock);
    for (ferry_callback *due = job->callbacks; due != NULL; due = due->next) {
        *(state.first_due != NULL ? &state.last_due->next : &state.first_due) = due;
        state.last_due = due;
    }
    job->callbacks = NULL;
    pthread_mutex_unlock(&state.lock);
    ferry_eventcount_notify(&state.wakeup, 1);
}
