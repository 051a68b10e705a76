#include "tensor/describe.h"

#include <stdio.h>

const char *ferry_view_describe(const ferry_view *view, ferry_view_text *out)
{
    char *at = out->text;
    const char *end = out->text + sizeof(out->text);
    at += snprintf(at, (size_t)(end - at), "%s [", ferry_dtype_name(view->dtype));
    for (int axis = 0; axis < view->rank; axis++)
        at +=
            snprintf(at, (size_t)(end - at), "%s%" PRId64, axis > 0 ? ", " : "", view->shape[axis]);
    snprintf(at, (size_t)(end - at), "]");
    return out->text;
}

__attribute__((noinline)) ferry_status ferry_view_blame(const ferry_view *view, const char *why,
                                                        ferry_error *err)
{
    ferry_view_text shape;
    return ferry_fail(err, FERRY_E_INVALID, "%s %s", ferry_view_describe(view, &shape), why);
}
