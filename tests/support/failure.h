/* Failing the Nth allocation, thread start, device call, read or write, for every N. */
#ifndef TESTS_FAILURE_H
#define TESTS_FAILURE_H

#include "support/harness.h"

/*
 * For each N, fails that call alone, and then as memory that runs out or a disk that dies would.
 * The operation must succeed or give a clear error, and must then work. It checks its own result;
 * the teardown finds its leaks.
 */
void fail_each_call(ferry_status (*operation)(void));

/* For an operation whose checks use the library. */
void stop_failing(void);

#endif
