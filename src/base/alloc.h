/* The library's heap. A call that fails fills `err` itself, so callers only test for NULL. */
#ifndef FERRY_BASE_ALLOC_H
#define FERRY_BASE_ALLOC_H

#include "base/error.h"

void *ferry_calloc(size_t count, size_t size, ferry_error *err);
void *ferry_malloc(size_t count, size_t size, ferry_error *err);

void ferry_free(void *memory);

/* Like sprintf(), into a new string that the caller frees. */
FERRY_PRINTF(2) char *ferry_format(ferry_error *err, const char *format, ...);

/* For FERRY_RESERVE. `array` is the address of the array's pointer. */
ferry_status ferry_grow(void *array, size_t *capacity, size_t needed, size_t size,
                        ferry_error *err);

/* Makes room for `needed` items in `array`, which is left as it was on failure. */
#define FERRY_RESERVE(array, capacity, needed, err)                                                \
    ((needed) <= (capacity)                                                                        \
         ? FERRY_OK                                                                                \
         : ferry_grow(&(array), &(capacity), (needed), sizeof(*(array)), (err)))

/* For tests: `refuse` is asked before each allocation, mapping and thread start. */
void ferry_alloc_set_hook(bool (*refuse)(void));
bool ferry_alloc_refused(void);

#endif
