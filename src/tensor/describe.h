/* Naming a view in an error message. */
#ifndef FERRY_TENSOR_DESCRIBE_H
#define FERRY_TENSOR_DESCRIBE_H

#include <tensorferry/view.h>

#include "base/error.h"

typedef struct ferry_view_text {
    char text[32 + FERRY_MAX_RANK * sizeof("-9223372036854775808, ")];
} ferry_view_text;

/* Writes the dtype and shape, as in "float32 [2, 3]", and returns `out->text`. */
const char *ferry_view_describe(const ferry_view *view, ferry_view_text *out);

/* Returns FERRY_E_INVALID, with the message "<dtype> <shape> <why>". */
__attribute__((cold)) ferry_status ferry_view_blame(const ferry_view *view, const char *why,
                                                    ferry_error *err);

#endif
