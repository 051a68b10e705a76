/* Writing error messages. */
#ifndef FERRY_BASE_ERROR_H
#define FERRY_BASE_ERROR_H

#include <inttypes.h>

#include <tensorferry/status.h>

#include "base/wait_marks.h"

#define FERRY_PRINTF(at) __attribute__((cold, noinline, format(printf, (at), (at) + 1)))

FERRY_PRINTF(3)
void ferry_error_set(ferry_error *err, ferry_status status, const char *format, ...);

/* Fills `err`, and gives `status`. It is a macro so that compilers and analysers see the value. */
#define ferry_fail(err, status, ...) (ferry_error_set((err), (status), __VA_ARGS__), (status))

/* Reports a failed system call as "<message>: <what errno `code` means>". Never FERRY_OK. */
FERRY_PRINTF(3) ferry_status ferry_fail_errno(ferry_error *err, int code, const char *format, ...);

/* Puts "<context>: " in front of the message that a callee wrote. */
FERRY_PRINTF(2) void ferry_error_prefix(ferry_error *err, const char *format, ...);

/* Puts a tensor's name in front of the message, or its index if the name is NULL. */
__attribute__((cold)) void ferry_error_blame_tensor(ferry_error *err, const char *name,
                                                    size_t index);

/* Passes on an error that was kept for later. */
static inline ferry_status ferry_error_forward(ferry_error *err, const ferry_error *kept)
{
    if (err != NULL && kept->status != FERRY_OK)
        *err = *kept;
    return kept->status;
}

/* Both return from the calling function, so they are for code that has nothing to clean up. */
#define FERRY_TRY(call)                                                                            \
    do {                                                                                           \
        const ferry_status tried_ = (call);                                                        \
        if (tried_ != FERRY_OK)                                                                    \
            return tried_;                                                                         \
    } while (0)

#define FERRY_REQUIRE(argument, err)                                                               \
    do {                                                                                           \
        if ((argument) == NULL)                                                                    \
            return ferry_fail((err), FERRY_E_INVALID, "%s: %s is NULL", __func__, #argument);      \
    } while (0)

#endif
