#include "checkpoint/turns.h"

#include <string.h>

#include <tensorferry/pinned.h>

#include "base/bell.h"
#include "base/exit.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;

static struct turns {
    pthread_mutex_t lock; /* for all below */
    ferry_bell bell;      /* rung when a turn ends */
    ferry_turn *first;
    bool is_exiting;
    pthread_t exiting_thread;
} state;

/* Also runs in a forked child, whose parent finishes the saves. */
static void clear_turns(void)
{
    state = (struct turns){0};
    pthread_mutex_init(&state.lock, NULL);
}

static void set_up(void)
{
    clear_turns();
    pthread_atfork(NULL, NULL, clear_turns);
}

static void lock_turns(void)
{
    pthread_once(&once, set_up);
    pthread_mutex_lock(&state.lock);
}

typedef bool condition(const void *subject);

static bool await(condition *holds, const void *subject, uint64_t deadline_ns)
{
    lock_turns();
    bool has_held = false;
    while (!(has_held = holds(subject)) && ferry_now_ns() < deadline_ns)
        ferry_bell_wait(&state.bell, &state.lock, deadline_ns);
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

static bool are_rivals(const ferry_turn *a, const ferry_turn *b)
{
    return a->filesystem == b->filesystem && a->folder == b->folder &&
           strcmp(a->journal.text, b->journal.text) == 0;
}

static bool is_this_threads(const ferry_turn *turn)
{
    return !turn->is_background && pthread_equal(turn->caller, pthread_self());
}

static bool is_next(const void *turn)
{
    const ferry_turn *earlier = state.first;
    while (!are_rivals(earlier, turn))
        earlier = earlier->next;
    return earlier == turn;
}

static bool is_over(const void *turn)
{
    return ((const ferry_turn *)turn)->is_over;
}

/* If we are inside a save's progress function, those behind that save cannot end before we do. */
static bool is_background_idle(const void *unused)
{
    (void)unused;
    for (const ferry_turn *turn = state.first; turn != NULL; turn = turn->next) {
        if (is_this_threads(turn))
            break;
        if (turn->is_background)
            return false;
    }
    return true;
}

static bool has_room(const void *bytes)
{
    ferry_pinned_stats pool = {.struct_size = sizeof(pool)};
    return is_background_idle(NULL) || ferry_pinned_get_stats(&pool, NULL) != FERRY_OK ||
           pool.used_bytes + *(const uint64_t *)bytes <= pool.cap_bytes;
}

static void finish_before_exit(void)
{
    lock_turns();
    state.is_exiting = true;
    state.exiting_thread = pthread_self();
    pthread_mutex_unlock(&state.lock);
    await(is_background_idle, NULL, UINT64_MAX);
}

static ferry_status join(ferry_turn *turn, const ferry_destination *destination, ferry_error *err)
{
    ferry_turn **end = &state.first;
    for (; *end != NULL; end = &(*end)->next) {
        if (is_this_threads(*end) && are_rivals(*end, turn))
            return ferry_fail(err, FERRY_E_BUSY, "this thread is already saving to %s/%s",
                              destination->folder_path, destination->single.text);
    }
    /* Or a thread that keeps saving would hold up the exit for ever. */
    if (turn->is_background && state.is_exiting &&
        !pthread_equal(state.exiting_thread, turn->caller))
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "cannot start a save: the process is exiting");
    if (turn->is_background && !ferry_exit_finish_with(finish_before_exit))
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot have exit() wait");
    *end = turn;
    return FERRY_OK;
}

ferry_status ferry_turn_join(ferry_turn *turn, const ferry_destination *destination,
                             bool is_background, ferry_error *err)
{
    *turn = (ferry_turn){
        .filesystem = destination->folder_facts.st_dev,
        .folder = destination->folder_facts.st_ino,
        .journal = ferry_journal_for(destination->folder, destination->single.text).name,
        .is_background = is_background,
        .caller = pthread_self(),
    };
    lock_turns();
    const ferry_status status = join(turn, destination, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

ferry_status ferry_turn_await(const ferry_turn *turn, ferry_progress *progress, ferry_error *err)
{
    return await_unless_cancelled(is_next, turn, progress, err);
}

void ferry_turn_end(ferry_turn *turn)
{
    lock_turns();
    for (ferry_turn **link = &state.first; *link != NULL; link = &(*link)->next) {
        if (*link == turn) {
            *link = turn->next;
            break;
        }
    }
    turn->is_over = true;
    pthread_mutex_unlock(&state.lock);
    ferry_bell_ring(&state.bell, FERRY_EVERYONE);
}

bool ferry_turn_await_end(const ferry_turn *turn, uint64_t deadline_ns)
{
    return await(is_over, turn, deadline_ns);
}

ferry_status ferry_turns_await_room(uint64_t bytes, ferry_progress *progress, ferry_error *err)
{
    return await_unless_cancelled(has_room, &bytes, progress, err);
}
