#include "checkpoint/save/save_lock.h"

#include <string.h>

#include <tensorferry/pinned.h>

#include "base/eventcount.h"
#include "base/exit.h"
#include "base/fork.h"

/*
 * Each pending save holds a thread, descriptors and a snapshot. More would only queue for the disk.
 */
enum {
    MOST_PENDING = 8
};

static struct save_locks {
    pthread_mutex_t lock;    /* for all below */
    ferry_eventcount wakeup; /* notified when a save lock is released */
    ferry_save_lock *first;
    uint64_t joined;
    bool is_exiting;
    pthread_t exiting_thread;
} state;

/* Also runs in a forked child, whose parent finishes the saves. */
static void clear_save_locks(void)
{
    state = (struct save_locks){0};
    pthread_mutex_init(&state.lock, NULL);
}

FERRY_AT_LOAD set_up(void)
{
    clear_save_locks();
    ferry_fork_register(FERRY_FORK_SAVE_LOCKS, NULL, clear_save_locks);
}

typedef bool condition(const void *subject);

static bool await(condition *holds, const void *subject, uint64_t deadline_ns)
{
    pthread_mutex_lock(&state.lock);
    bool has_held = false;
    while (!(has_held = holds(subject)) && ferry_now_ns() < deadline_ns)
        ferry_eventcount_wait(&state.wakeup, &state.lock, deadline_ns);
    pthread_mutex_unlock(&state.lock);
    return has_held;
}

static ferry_status await_unless_cancelled(condition *holds, const void *subject,
                                           ferry_progress *progress, ferry_error *err)
{
    while (!await(holds, subject, ferry_deadline(FERRY_PROGRESS_INTERVAL_NS)))
        FERRY_TRY(ferry_progress_check(progress, err));
    return FERRY_OK;
}

static bool share_journal(const ferry_save_lock *a, const ferry_save_lock *b)
{
    return a->destination->folder_facts.st_dev == b->destination->folder_facts.st_dev &&
           a->destination->folder_facts.st_ino == b->destination->folder_facts.st_ino &&
           strcmp(a->journal_name.text, b->journal_name.text) == 0;
}

/* Sharing a journal is not enough: "x.json" and the file "x" are two checkpoints. */
static bool replaces(const ferry_save_lock *later, const ferry_save_lock *earlier)
{
    const ferry_destination *a = later->destination;
    const ferry_destination *b = earlier->destination;
    const bool has_index = a->kind == FERRY_TO_INDEX || b->kind == FERRY_TO_INDEX;
    return share_journal(later, earlier) && strcmp(a->single.text, b->single.text) == 0 &&
           (!has_index || strcmp(a->index.text, b->index.text) == 0);
}

static bool is_this_threads(const ferry_save_lock *save_lock)
{
    return !save_lock->is_background && pthread_equal(save_lock->caller, pthread_self());
}

static bool is_next(const void *save_lock)
{
    const ferry_save_lock *earlier = state.first;
    while (!share_journal(earlier, save_lock))
        earlier = earlier->next;
    return earlier == save_lock;
}

static bool is_released(const void *save_lock)
{
    return ((const ferry_save_lock *)save_lock)->is_released;
}

/* If we are inside a save's progress function, the saves behind it cannot end before we do. */
static bool is_background_idle(const void *unused)
{
    (void)unused;
    for (const ferry_save_lock *s = state.first; s != NULL && !is_this_threads(s); s = s->next) {
        if (s->is_background)
            return false;
    }
    return true;
}

/* The count stops at this thread's first save, since the saves behind it may be waiting for it. */
static bool has_room(const void *bytes)
{
    int pending = 0;
    for (const ferry_save_lock *s = state.first; s != NULL && !is_this_threads(s); s = s->next)
        pending += s->is_async;
    ferry_pinned_stats pool = {.struct_size = sizeof(pool)};
    return pending < MOST_PENDING &&
           (is_background_idle(NULL) || ferry_pinned_get_stats(&pool, NULL) != FERRY_OK ||
            pool.used_bytes + *(const uint64_t *)bytes <= pool.cap_bytes);
}

static void finish_before_exit(void)
{
    pthread_mutex_lock(&state.lock);
    state.is_exiting = true;
    state.exiting_thread = pthread_self();
    pthread_mutex_unlock(&state.lock);
    await(is_background_idle, NULL, UINT64_MAX);
}

static ferry_status join(ferry_save_lock *save_lock, ferry_error *err)
{
    ferry_save_lock **place = &state.first;
    while (*place != NULL && !(is_this_threads(*place) && share_journal(*place, save_lock)))
        place = &(*place)->next;
    const ferry_save_lock *interrupted = *place;
    if (interrupted != NULL && !replaces(save_lock, interrupted))
        return ferry_fail(err, FERRY_E_BUSY, "this thread is already saving to %s/%s",
                          save_lock->destination->folder_path,
                          interrupted->destination->index.text);
    if (interrupted != NULL)
        save_lock->journal = interrupted->journal;
    save_lock->number = state.joined++;
    save_lock->next = *place;
    *place = save_lock;
    return FERRY_OK;
}

ferry_status ferry_save_lock_enqueue(ferry_save_lock *save_lock,
                                     const ferry_destination *destination, bool is_async,
                                     ferry_error *err)
{
    const ferry_journal journal =
        ferry_journal_for(destination->folder, destination->folder_path, destination->single.text);
    *save_lock = (ferry_save_lock){
        .destination = destination,
        .journal_name = journal.name,
        .own_journal = journal,
        .journal = &save_lock->own_journal,
        .is_async = is_async,
        .caller = pthread_self(),
    };
    pthread_mutex_lock(&state.lock);
    const ferry_status status = join(save_lock, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

static ferry_status move_to_background(ferry_save_lock *save_lock, ferry_error *err)
{
    /* Otherwise a thread that keeps saving would hold up the exit for ever. */
    if (state.is_exiting && !pthread_equal(state.exiting_thread, save_lock->caller))
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "cannot start a save: the process is exiting");
    if (!ferry_exit_finish_with(finish_before_exit))
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot have exit() wait");
    save_lock->is_background = true;
    return FERRY_OK;
}

ferry_status ferry_save_lock_move_to_background(ferry_save_lock *save_lock, ferry_error *err)
{
    pthread_mutex_lock(&state.lock);
    const ferry_status status = move_to_background(save_lock, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

void ferry_save_lock_supersede(const ferry_save_lock *save_lock)
{
    pthread_mutex_lock(&state.lock);
    for (ferry_save_lock *behind = save_lock->next; behind != NULL; behind = behind->next) {
        if (behind->number < save_lock->number && replaces(save_lock, behind))
            behind->is_superseded = true;
    }
    pthread_mutex_unlock(&state.lock);
}

ferry_status ferry_save_lock_acquire(const ferry_save_lock *save_lock, ferry_progress *progress,
                                     ferry_error *err)
{
    return await_unless_cancelled(is_next, save_lock, progress, err);
}

void ferry_save_lock_release(ferry_save_lock *save_lock)
{
    pthread_mutex_lock(&state.lock);
    for (ferry_save_lock **link = &state.first; *link != NULL; link = &(*link)->next) {
        if (*link == save_lock) {
            *link = save_lock->next;
            break;
        }
    }
    save_lock->is_released = true;
    pthread_mutex_unlock(&state.lock);
    ferry_eventcount_notify(&state.wakeup, FERRY_EVERYONE);
}

bool ferry_save_lock_await_release(const ferry_save_lock *save_lock, uint64_t deadline_ns)
{
    return await(is_released, save_lock, deadline_ns);
}

ferry_status ferry_save_locks_await_room(uint64_t bytes, ferry_progress *progress, ferry_error *err)
{
    return await_unless_cancelled(has_room, &bytes, progress, err);
}
