/* What must hold for any input. A breach aborts, and libFuzzer keeps the input. */
#ifndef TESTS_FUZZ_INVARIANTS_H
#define TESTS_FUZZ_INVARIANTS_H

#include "checkpoint/checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

_Noreturn void breach(const char *condition, const char *file, int line);

#define HOLDS(condition) ((condition) ? (void)0 : breach(#condition, __FILE__, __LINE__))

/* The message is UTF-8 with no control character, and mentions `subject`. */
void check_refusal(ferry_status status, const ferry_error *error, const char *subject);

/* Each entry is found by its name, has the size of its shape, and lies inside its source. */
void check_entries(const ferry_checkpoint *checkpoint);

/* Both have the same names, dtypes, shapes and metadata. */
void check_alike(const ferry_checkpoint *a, const ferry_checkpoint *b);

#endif
