/*
 * For compute-sanitizer's racecheck, which can hang in one thread's driver call while another's
 * kernel runs. It looks only within a kernel, so it misses nothing if they take turns.
 */
#ifndef TESTS_LOCKSTEP_H
#define TESTS_LOCKSTEP_H

#include <stdbool.h>

/* From now on the calls that can wait or launch take turns, and a launch's lasts until it ends. */
bool lockstep_start(void);

/* Both do nothing unless it has been started. */
void lockstep_enter(void);
int lockstep_leave(int result);

#define IN_LOCKSTEP(call) (lockstep_enter(), lockstep_leave((int)(call)))

#endif
