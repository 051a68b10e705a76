#include "engine/actions.h"

/* These are stacks, with the newest action on top. */
static _Atomic(ferry_action *) locked;
static ferry_action *unlocked;
static ferry_action *posts; /* run before `unlocked`, so that no chunk waits for a slow close() */

void ferry_actions_init(void)
{
    locked = NULL;
    unlocked = posts = NULL;
}

void ferry_defer_to_pass(ferry_action *action, ferry_action_fn *run)
{
    *action = (ferry_action){.next = locked, .run = run};
    while (!atomic_compare_exchange_weak(&locked, &action->next, action)) {
    }
}

void ferry_defer_past_unlock(ferry_action *action, ferry_action_fn *run)
{
    *action = (ferry_action){.next = unlocked, .run = run};
    unlocked = action;
}

static void report_back(ferry_task *task)
{
    ferry_pool_call *call = FERRY_OWNER(task, ferry_pool_call, task);
    const bool is_copier = !call->is_remote && call->pool == FERRY_COPIERS;
    ferry_defer_to_pass(&call->action, call->on_done);
    ferry_threads_poll();
    if (!is_copier) /* any other thread goes back to sleep, and leaves what the pass started */
        ferry_threads_wake_one();
}

static void post(ferry_action *action)
{
    ferry_pool_call *call = FERRY_OWNER(action, ferry_pool_call, action);
    if (call->is_remote)
        ferry_network_post(&call->network_entry, &call->task);
    else if (call->is_urgent)
        ferry_threads_post_first(&call->task);
    else
        ferry_threads_post(call->pool, &call->task);
}

void ferry_run_on_threads(ferry_pool_call *call)
{
    call->task.finish = report_back;
    call->action = (ferry_action){.next = posts, .run = post};
    posts = &call->action;
}

/* Puts the stack's actions, oldest first, in front of `list`. */
static ferry_action *prepend(ferry_action *stack, ferry_action *list)
{
    while (stack != NULL) {
        ferry_action *action = stack;
        stack = action->next;
        action->next = list;
        list = action;
    }
    return list;
}

bool ferry_has_locked_actions(void)
{
    return locked != NULL;
}

ferry_action *ferry_take_locked_actions(void)
{
    return ferry_has_locked_actions() ? prepend(atomic_exchange(&locked, NULL), NULL) : NULL;
}

ferry_action *ferry_take_unlocked_actions(void)
{
    ferry_action *list = prepend(posts, prepend(unlocked, NULL));
    unlocked = posts = NULL;
    return list;
}

bool ferry_run_actions(ferry_action *list)
{
    for (ferry_action *action = list, *next; action != NULL; action = next) {
        next = action->next; /* running it may free it, or put it in another list */
        action->run(action);
    }
    return list != NULL;
}
