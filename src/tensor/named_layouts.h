/* The layouts that have names. */
#ifndef FERRY_TENSOR_NAMED_LAYOUTS_H
#define FERRY_TENSOR_NAMED_LAYOUTS_H

#include <tensorferry/layout.h>

typedef struct ferry_format_facts {
    const char *axes; /* their letters; NULL if it takes any rank */
    bool is_row_major;
} ferry_format_facts;

ferry_status ferry_format_describe(const char *name, ferry_format_facts *facts, ferry_error *err);

#endif
