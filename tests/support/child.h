/* Tests that need a process of their own. A forked child cannot use cmocka. */
#ifndef TESTS_CHILD_H
#define TESTS_CHILD_H

#include <limits.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/harness.h"

#define REQUIRE(condition) require((condition), #condition)

static inline void require(bool holds, const char *condition)
{
    if (!holds) {
        fprintf(stderr, "in the child, not true: %s (%s)\n", condition, error.message);
        _exit(1);
    }
}

static inline void expect_success_of(pid_t child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

/* Forks. The parent waits, and the child must exit with 0. */
static inline bool is_child(void)
{
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        return true;
    }
    expect_success_of(child);
    return false;
}

/*
 * Runs the test again in a new program, which unlike a forked child can use the GPU. There this is
 * true, and the test must end the process with 0. The two share a folder.
 */
#define IS_ALONE(suite) is_alone(#suite, __func__)

static inline bool is_alone(const char *suite, const char *test)
{
    if (getenv("FERRY_TEST_ALONE") != NULL) {
        alarm(60);
        return true;
    }
    char name[128];
    snprintf(name, sizeof(name), "%s.%s", suite, test);
    char program[PATH_MAX];
    assert_non_null(realpath("/proc/self/exe", program));
    char *emulated[] = {EMULATOR, program, (char *)rig->name, name, NULL};
    char **arguments = UNDER_EMULATOR ? emulated : emulated + 1;
    pid_t child = 0;
    fflush(NULL);
    setenv("FERRY_TEST_ALONE", "1", true);
    const int code = posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ);
    unsetenv("FERRY_TEST_ALONE");
    assert_int_equal(code, 0);
    expect_success_of(child);
    return false;
}

#endif
