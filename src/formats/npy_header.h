/* The header of an npy file, which is a Python dict written out as text. */
#ifndef FERRY_FORMATS_NPY_HEADER_H
#define FERRY_FORMATS_NPY_HEADER_H

#include <tensorferry/view.h>

#include "base/error.h"

typedef struct ferry_npy_header {
    char descr[32]; /* the dtype, such as "<f4"; empty for a structured one */
    bool is_fortran_order;
    int rank;
    int64_t shape[FERRY_MAX_RANK];
} ferry_npy_header;

ferry_status ferry_npy_header_parse(const char *text, size_t bytes, ferry_npy_header *header,
                                    ferry_error *err);

#endif
