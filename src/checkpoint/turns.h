/* The saves of this process, in the order of their calls. Those to one place take turns. */
#ifndef FERRY_CHECKPOINT_TURNS_H
#define FERRY_CHECKPOINT_TURNS_H

#include <pthread.h>
#include <stdatomic.h>

#include "checkpoint/destination.h"
#include "checkpoint/progress.h"

typedef struct ferry_turn {
    struct ferry_turn *next;
    dev_t filesystem;
    ino_t folder;
    ferry_file_name journal;
    bool is_background;
    pthread_t caller;
    atomic_bool is_over;
} ferry_turn;

/* exit() waits for a background turn until it ends. */
ferry_status ferry_turn_join(ferry_turn *turn, const ferry_destination *destination,
                             bool is_background, ferry_error *err);

/* Waits until no earlier save goes to the same place. */
ferry_status ferry_turn_await(const ferry_turn *turn, ferry_progress *progress, ferry_error *err);

void ferry_turn_end(ferry_turn *turn);

/* False if the deadline comes first. */
bool ferry_turn_await_end(const ferry_turn *turn, uint64_t deadline_ns);

/* Waits until the pinned pool has room for `bytes`, or no background save is left to make any. */
ferry_status ferry_turns_await_room(uint64_t bytes, ferry_progress *progress, ferry_error *err);

#endif
