/* Forked children, which cannot use cmocka. */
#ifndef TESTS_CHILD_H
#define TESTS_CHILD_H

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

/* Forks. The parent waits, and the child must exit with 0. */
static inline bool is_child(void)
{
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        return true;
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    return false;
}

#endif
