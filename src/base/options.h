/* Public structs that start with `struct_size`, and may be older or newer than the library. */
#ifndef FERRY_BASE_OPTIONS_H
#define FERRY_BASE_OPTIONS_H

#include "base/error.h"

ferry_status ferry_sized_read(void *ours, size_t our_size, const void *theirs, const char *type,
                              ferry_error *err);

ferry_status ferry_sized_write(void *theirs, const void *ours, size_t our_size, const char *type,
                               ferry_error *err);

ferry_status ferry_flags_check(unsigned flags, unsigned known, int reserved, const char *type,
                               ferry_error *err);

/* Refuses what a later version may give a meaning to. */
#define FERRY_CHECK_FLAGS(type, flags, known, reserved, err)                                       \
    ferry_flags_check((flags), (known), (reserved), #type, (err))

/* Copies the caller's options, which may be NULL, into `*ours`. Missing fields become zero. */
#define FERRY_READ_OPTIONS(type, ours, theirs, err)                                                \
    ferry_sized_read((ours), sizeof(type), (theirs), #type, (err))

/* Copies as much of `*ours` as the caller has room for. */
#define FERRY_WRITE_RESULT(type, theirs, ours, err)                                                \
    ferry_sized_write((theirs), (ours), sizeof(type), #type, (err))

#endif
