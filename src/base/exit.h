/*
 * What exit() does first. The GPU's driver takes itself apart in a handler of its own, while our
 * threads still run. So before that, we finish background saves, and stop other threads from
 * calling the driver.
 */
#ifndef FERRY_BASE_EXIT_H
#define FERRY_BASE_EXIT_H

#include <stdbool.h>

/*
 * Has exit() call `finish`, perhaps twice. Every call must pass the same function. Returns false if
 * out of memory.
 */
bool ferry_exit_finish_with(void (*finish)(void));

/*
 * Registers our exit handler. Call this after the driver has started and registered its own, since
 * the last handler to be registered runs first.
 */
void ferry_exit_guard_driver(void);

/*
 * Call these around each driver call. If ferry_driver_enter() returns false, the process is
 * exiting: call neither the driver nor ferry_driver_leave().
 */
bool ferry_driver_enter(void);
void ferry_driver_leave(void);

#endif
