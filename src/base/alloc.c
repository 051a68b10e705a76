#include "base/alloc.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

static _Atomic(bool (*)(void)) hook;

void ferry_alloc_set_hook(bool (*refuse)(void))
{
    atomic_store(&hook, refuse);
}

bool ferry_alloc_refused(void)
{
    bool (*const refuse)(void) = atomic_load(&hook);
    return refuse != NULL && refuse();
}

static void *resize(void *memory, size_t count, size_t size, ferry_error *err)
{
    size_t bytes = 0;
    void *resized = NULL;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes <= PTRDIFF_MAX &&
        !ferry_alloc_refused())
        resized = realloc(memory, bytes > 0 ? bytes : 1);
    if (resized == NULL)
        ferry_error_set(err, FERRY_E_NOMEM, "out of host memory: cannot allocate %zu x %zu bytes",
                        count, size);
    return resized;
}

void *ferry_malloc(size_t count, size_t size, ferry_error *err)
{
    return resize(NULL, count, size, err);
}

void *ferry_calloc(size_t count, size_t size, ferry_error *err)
{
    void *memory = resize(NULL, count, size, err);
    return memory != NULL ? memset(memory, 0, count * size) : NULL;
}

void ferry_free(void *memory)
{
    free(memory);
}

char *ferry_format(ferry_error *err, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const bool is_made = !ferry_alloc_refused() && vasprintf(&text, format, arguments) >= 0;
    va_end(arguments);
    if (!is_made)
        ferry_error_set(err, FERRY_E_NOMEM, "out of host memory: cannot allocate a string");
    return is_made ? text : NULL;
}

ferry_status ferry_grow(void *array, size_t *capacity, size_t needed, size_t size, ferry_error *err)
{
    const size_t grown = ferry_max(ferry_max(needed, 2 * *capacity), 4);
    void *items = NULL;
    memcpy(&items, array, sizeof(items));
    items = resize(items, grown, size, err);
    if (items == NULL)
        return FERRY_E_NOMEM;
    memcpy(array, &items, sizeof(items));
    *capacity = grown;
    return FERRY_OK;
}
