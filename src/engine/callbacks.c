#include "engine/callbacks.h"

#include "base/alloc.h"
#include "base/eventcount.h"
#include "base/fork.h"
#include "base/thread.h"

/* With no callback outstanding for this long, the thread ends. */
#define LINGER_NS FERRY_SECOND

typedef struct ferry_callback {
    struct ferry_callback *next;
    ferry_job *job;
    ferry_done_fn function;
    void *context;
} ferry_callback;

static struct callbacks {
    /* Held while the thread is started. The scheduler takes the other lock, and must not wait. */
    pthread_mutex_t start_lock;
    pthread_mutex_t lock; /* guards all below, and the callbacks of every job */
    ferry_eventcount wakeup;
    ferry_callback *first_due;
    ferry_callback *last_due;
    size_t outstanding; /* added, and not yet called */
    bool is_running;
} state;

/* Also runs in a forked child, whose parent makes the calls that are due. */
static void clear_callbacks(void)
{
    state = (struct callbacks){0};
    pthread_mutex_init(&state.start_lock, NULL);
    pthread_mutex_init(&state.lock, NULL);
}

FERRY_AT_LOAD set_up(void)
{
    clear_callbacks();
    ferry_fork_register(FERRY_FORK_CALLBACKS, NULL, clear_callbacks);
}

/* Waits for the next callback that is due. It gives NULL when the thread should end. */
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

/* Counts one more callback as outstanding, which keeps the thread from ending. */
static ferry_status reserve_thread(ferry_error *err)
{
    pthread_mutex_lock(&state.start_lock);
    pthread_mutex_lock(&state.lock);
    const bool was_running = state.is_running;
    state.is_running = true;
    state.outstanding++;
    pthread_mutex_unlock(&state.lock);

    pthread_t thread;
    const ferry_status status =
        was_running ? FERRY_OK : ferry_thread_start(&thread, "ferry-notify", make_calls, NULL, err);
    if (status != FERRY_OK) { /* with no thread, nobody else uses these two */
        state.is_running = false;
        state.outstanding = 0;
    } else if (!was_running) {
        pthread_detach(thread);
    }
    pthread_mutex_unlock(&state.start_lock);
    return status;
}

ferry_status ferry_callbacks_add(ferry_job *job, ferry_done_fn function, void *context,
                                 ferry_error *err)
{
    ferry_callback *callback = ferry_malloc(1, sizeof(*callback), err);
    const ferry_status status = callback != NULL ? reserve_thread(err) : FERRY_E_NOMEM;
    if (status != FERRY_OK) {
        ferry_free(callback);
        return status;
    }
    /* One reference is the callback's. We keep one too, since it may release the caller's. */
    job->references += 2;
    *callback = (ferry_callback){.job = job, .function = function, .context = context};
    pthread_mutex_lock(&state.lock);
    ferry_callback **end = &job->callbacks;
    while (*end != NULL)
        end = &(*end)->next;
    *end = callback;
    job->has_callbacks = true;
    pthread_mutex_unlock(&state.lock);

    /* The scheduler sets "done" and then reads the flag, so one of us at least sees the other. */
    if (ferry_job_has(job, FERRY_IS_DONE))
        ferry_callbacks_queue(job);
    ferry_ticket_release(job);
    return FERRY_OK;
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
