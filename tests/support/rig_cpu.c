#include "support/rig.h"

#include <stdlib.h>
#include <string.h>

static bool start(void)
{
    return true;
}

static void copy(void *dst, const void *src, size_t bytes)
{
    memcpy(dst, src, bytes);
}

static const char *audit(void)
{
    return NULL;
}

const test_rig cpu_rig = {
    .name = "cpu", .start = start, .alloc = malloc, .free = free, .copy = copy, .audit = audit};
