#include "base/options.h"

#include <string.h>

#include "base/numbers.h"

enum {
    SMALLEST = 2 * sizeof(size_t),
    LARGEST = 4096,
};

static size_t size_of(const void *theirs)
{
    size_t size = 0;
    memcpy(&size, theirs, sizeof(size));
    return size;
}

static bool is_zero(const void *memory, size_t begin, size_t end)
{
    for (size_t i = begin; i < end; i++) {
        if (((const char *)memory)[i] != 0)
            return false;
    }
    return true;
}

static ferry_status check_size(size_t size, const char *type, ferry_error *err)
{
    if (size < SMALLEST || size > LARGEST || size % sizeof(size_t) != 0)
        return ferry_fail(err, FERRY_E_INVALID, "%s: struct_size is %zu; set it to sizeof(%s)",
                          type, size, type);
    return FERRY_OK;
}

ferry_status ferry_options_read(void *ours, size_t our_size, size_t first_size, const void *theirs,
                                const char *type, ferry_error *err)
{
    memset(ours, 0, our_size);
    first_size = ferry_min(first_size, our_size); /* the first sizes are of 64-bit machines */
    if (theirs == NULL || (size_of(theirs) == 0 && is_zero(theirs, 0, first_size)))
        return FERRY_OK;

    const size_t size = size_of(theirs);
    FERRY_TRY(check_size(size, type, err));
    if (!is_zero(theirs, our_size, size))
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "%s sets a field that TensorFerry " FERRY_VERSION
                          " does not have: link a newer library, or leave that field zero",
                          type);
    memcpy(ours, theirs, ferry_min(size, our_size));
    return FERRY_OK;
}

ferry_status ferry_result_write(void *theirs, const void *ours, size_t our_size, const char *type,
                                ferry_error *err)
{
    const size_t size = size_of(theirs);
    FERRY_TRY(check_size(size, type, err));
    memset(theirs, 0, size);
    memcpy(theirs, ours, ferry_min(size, our_size));
    memcpy(theirs, &size, sizeof(size));
    return FERRY_OK;
}

ferry_status ferry_flags_check(unsigned flags, unsigned known, int reserved, const char *type,
                               ferry_error *err)
{
    if ((flags & ~known) != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%s: %#x is an unknown flag: use only the flags of its header", type,
                          flags & ~known);
    if (reserved != 0)
        return ferry_fail(err, FERRY_E_INVALID, "%s: reserved must be 0", type);
    return FERRY_OK;
}
