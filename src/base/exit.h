/*
 * What exit() does first. The GPU's driver takes itself apart in a handler of its own, while our
 * threads still run. So before that, background saves are finished, and those threads shut out.
 */
#ifndef FERRY_BASE_EXIT_H
#define FERRY_BASE_EXIT_H

#include <stdbool.h>

/* Has exit() call `finish`, perhaps twice. There is one such function. False if out of memory. */
bool ferry_exit_finish_with(void (*finish)(void));

/* Call it once the driver has started, since the last handler to be registered runs first. */
void ferry_exit_guard_driver(void);

/* Around a call to the driver. If the first says no, the process is exiting: make neither. */
bool ferry_driver_enter(void);
void ferry_driver_leave(void);

#endif
