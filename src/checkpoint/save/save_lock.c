#include "checkpoint/save/save_lock.h"

#include <string.h>

#include <tensorferry/pinned.h>

#include "base/eventcount.h"
#include "base/exit.h"

/* Each holds a thread, descriptors and a snapshot. More would only queue for the disk. */
enum {
    MOST_PENDING = 8
};

static pthread_once_t once = PTHREAD_ONCE_INIT;

static struct turns {
    pthread_mutex_t lock; /* for all below */
    ferry_bell bell;      /* rung when a turn ends */
    ferry_turn *first;
    uint64_t joined;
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
    return a->destination->folder_facts.st_dev == b->destination->folder_facts.st_dev &&
           a->destination->folder_facts.st_ino == b->destination->folder_facts.st_ino &&
           strcmp(a->journal_name.text, b->journal_name.text) == 0;
}

/* Rivals share a journal, but "x.json" and the file "x" are two checkpoints. */
static bool replaces(const ferry_turn *later, const ferry_turn *earlier)
{
    const ferry_destination *a = later->destination;
    const ferry_destination *b = earlier->destination;
    const bool has_index = a->kind == FERRY_TO_INDEX || b->kind == FERRY_TO_INDEX;
    return are_rivals(later, earlier) && strcmp(a->single.text, b->single.text) == 0 &&
           (!has_index || strcmp(a->index.text, b->index.text) == 0);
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

/* The count stops at this thread's first turn, since those behind it may be waiting for it. */
static bool has_room(const void *bytes)
{
    int pending = 0;
    for (const ferry_turn *turn = state.first; turn != NULL && !is_this_threads(turn);
         turn = turn->next)
        pending += turn->is_async;
    ferry_pinned_stats pool = {.struct_size = sizeof(pool)};
    return pending < MOST_PENDING &&
           (is_background_idle(NULL) || ferry_pinned_get_stats(&pool, NULL) != FERRY_OK ||
            pool.used_bytes + *(const uint64_t *)bytes <= pool.cap_bytes);
}

static void finish_before_exit(void)
{
    lock_turns();
    state.is_exiting = true;
    state.exiting_thread = pthread_self();
    pthread_mutex_unlock(&state.lock);
    await(is_background_idle, NULL, UINT64_MAX);
}

static ferry_status join(ferry_turn *turn, ferry_error *err)
{
    ferry_turn **place = &state.first;
    while (*place != NULL && !(is_this_threads(*place) && are_rivals(*place, turn)))
        place = &(*place)->next;
    const ferry_turn *interrupted = *place;
    if (interrupted != NULL && !replaces(turn, interrupted))
        return ferry_fail(err, FERRY_E_BUSY, "this thread is already saving to %s/%s",
                          turn->destination->folder_path, interrupted->destination->index.text);
    if (interrupted != NULL)
        turn->journal = interrupted->journal;
    turn->number = state.joined++;
    turn->next = *place;
    *place = turn;
    return FERRY_OK;
}

ferry_status ferry_turn_join(ferry_turn *turn, const ferry_destination *destination, bool is_async,
                             ferry_error *err)
{
    const ferry_journal journal = ferry_journal_for(destination->folder, destination->single.text);
    *turn = (ferry_turn){
        .destination = destination,
        .journal_name = journal.name,
        .own_journal = journal,
        .journal = &turn->own_journal,
        .is_async = is_async,
        .caller = pthread_self(),
    };
    lock_turns();
    const ferry_status status = join(turn, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

static ferry_status move_to_background(ferry_turn *turn, ferry_error *err)
{
    /* Or a thread that keeps saving would hold up the exit for ever. */
    if (state.is_exiting && !pthread_equal(state.exiting_thread, turn->caller))
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "cannot start a save: the process is exiting");
    if (!ferry_exit_finish_with(finish_before_exit))
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot have exit() wait");
    turn->is_background = true;
    return FERRY_OK;
}

ferry_status ferry_turn_move_to_background(ferry_turn *turn, ferry_error *err)
{
    lock_turns();
    const ferry_status status = move_to_background(turn, err);
    pthread_mutex_unlock(&state.lock);
    return status;
}

void ferry_turn_supersede(const ferry_turn *turn)
{
    lock_turns();
    for (ferry_turn *behind = turn->next; behind != NULL; behind = behind->next) {
        if (behind->number < turn->number && replaces(turn, behind))
            behind->is_superseded = true;
    }
    pthread_mutex_unlock(&state.lock);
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
