/* ferry_tests RIG [SUITE...]: runs the one suite on the CPU, the strict device or a real GPU. */
#include "support/harness.h"

#define SUITES(X)                                                                                  \
    X(base)                                                                                        \
    X(view)                                                                                        \
    X(plan) X(header) X(folder) X(copy) X(strided) X(refusal) X(order) X(pinned) X(batch) X(load)  \
        X(threads) X(faults) X(fork)

#define DECLARE(name) int run_##name(void);
#define ROW(name) {#name, run_##name},

SUITES(DECLARE)
DECLARE(cuda)

static const struct {
    const char *name;
    int (*run)(void);
} suites[] = {
#ifdef TESTS_WITH_CUDA
    ROW(cuda)
#endif
        SUITES(ROW)};

enum {
    SKIPPED = 77
};

static bool is_chosen(const char *name, int argc, char **argv)
{
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[i], name) == 0)
            return true;
    }
    return argc == 2;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    if (strcmp(name, "cpu") == 0) {
        rig = &cpu_rig;
    } else if (strcmp(name, "strict") == 0) {
        rig = &strict_rig;
    } else if (strcmp(name, "cuda") != 0) {
        fprintf(stderr, "usage: %s cpu|strict|cuda [SUITE...]\n", argv[0]);
        return 2;
    }
#ifdef TESTS_WITH_CUDA
    rig = rig != NULL ? rig : &cuda_rig;
#endif
    if (rig == NULL || !rig->start()) {
        printf("skipped: there is no GPU\n");
        return SKIPPED;
    }

    int ran = 0;
    int failures = 0;
    for (size_t i = 0; i < FERRY_COUNT_OF(suites); i++) {
        if (is_chosen(suites[i].name, argc, argv)) {
            failures += suites[i].run();
            ran++;
        }
    }
    return ran > 0 && failures == 0 ? 0 : 1;
}
