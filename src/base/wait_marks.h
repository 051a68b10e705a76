/*
 * Names for the waits that keep work in order. tests/waits.txt lists the tests that guard each one.
 * `make mutants` builds a library that skips the wait named by FERRY_SKIPPED_WAIT, and checks that
 * those tests then fail. In any other build the marks cost nothing.
 */
#ifndef FERRY_BASE_WAIT_MARKS_H
#define FERRY_BASE_WAIT_MARKS_H

/* True, unless the wait is being skipped. */
#ifdef FERRY_MUTANTS
#include <stdlib.h>
#include <string.h>
#define FERRY_WAITS(name) (strcmp(getenv("FERRY_SKIPPED_WAIT"), #name) != 0)
#else
#define FERRY_WAITS(name) true
#endif

/* Marks a call that waits, or makes a stream wait, and gives its status. */
#define FERRY_WAIT(name, call) (FERRY_WAITS(name) ? (call) : FERRY_OK)

#endif
