/* NumPy's files: npy, which holds one array, and npz, which is a zip archive of those. */
#ifndef FERRY_FORMATS_NUMPY_H
#define FERRY_FORMATS_NUMPY_H

#include "formats/zip.h"

bool ferry_npz_is(const ferry_zip *zip);

/* Messages do not name the file. */
ferry_status ferry_npz_list(ferry_zip *zip, ferry_header_counts *total, ferry_entry_list *list,
                            ferry_error *err);

#endif
