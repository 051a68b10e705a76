/* What every suite includes: cmocka, the rig in use, and checks on statuses. */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/numbers.h"
#include "support/rig.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

#ifndef SANITIZERS /* the build lists them */
#define SANITIZERS ""
#endif
#ifndef EMULATOR /* the program that runs a build for another architecture */
#define EMULATOR ""
#endif
#define UNDER_EMULATOR (EMULATOR[0] != '\0')
/* An emulator counts as a sanitizer: it is as slow, and as unable to fork beside threads. */
#define UNDER_SANITIZER (SANITIZERS[0] != '\0' || UNDER_EMULATOR)
#define UNDER_TSAN (strstr(SANITIZERS, "thread") != NULL)

extern const test_rig *rig;
extern ferry_device *device; /* the rig's */
extern ferry_device *cpu;
extern ferry_error error; /* for the main thread's calls */

/* Each test gets default settings and an empty folder as its working directory, and must leave no
 * transfer, device memory, pinned memory or descriptor behind. */
int set_up_test(void **state);
int tear_down_test(void **state);

#define TEST(name) static void name(void **state __attribute__((unused)))
#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up_test, tear_down_test)
#define SUITE(name, ...)                                                                           \
    int run_##name(void);                                                                          \
    int run_##name(void)                                                                           \
    {                                                                                              \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                           \
        return cmocka_run_group_tests_name(#name, tests, NULL, NULL);                              \
    }

void check_status(ferry_status got, ferry_status wanted, const char *words, const char *file,
                  int line);

#define OK(call) check_status((call), FERRY_OK, NULL, __FILE__, __LINE__)
/* The call must fail with `status`, and with `words` in the message. */
#define FAILS(call, status, words) check_status((call), (status), (words), __FILE__, __LINE__)

void skip_unless(bool condition);

/* Seeded anew for each test, so every run is the same. */
uint64_t random_below(uint64_t bound);

unsigned char *random_bytes(size_t bytes);

/* Small staging, so that a few megabytes go round it several times. */
void use_small_staging(void);

ferry_stats engine_stats(void);

ferry_pinned_stats pool_stats(void);

ferry_copy_options on_stream(ferry_stream stream);

#endif
