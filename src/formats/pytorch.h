/* The files of torch.save(): a zip archive since PyTorch 1.6, and a series of pickles before. */
#ifndef FERRY_FORMATS_PYTORCH_H
#define FERRY_FORMATS_PYTORCH_H

#include "formats/zip.h"

/* NULL if the archive is not PyTorch's. */
ferry_zip_member *ferry_pytorch_zip_find_pickle(const ferry_zip *zip);

/* `member` is that pickle. Messages do not name the file. */
ferry_status ferry_pytorch_zip_list(ferry_zip *zip, ferry_zip_member *member,
                                    ferry_header_counts *total, ferry_entry_list *list,
                                    ferry_error *err);

#endif
