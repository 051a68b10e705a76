/* Finding the tensors in the object that torch.save() pickled, and giving them dotted names. */
#ifndef FERRY_FORMATS_PYTORCH_NAMES_H
#define FERRY_FORMATS_PYTORCH_NAMES_H

#include "formats/entry_list.h"
#include "formats/pytorch_tensor.h"

/* Where a file has its storages. */
typedef struct ferry_torch_storages {
    ferry_status (*locate)(void *context, const ferry_torch_storage *storage, ferry_span *span,
                           ferry_error *err);
    void *context;
    ferry_file *file;
    bool is_big_endian;
} ferry_torch_storages;

/* Lists the tensors under `root`, and what is left out. Messages do not name the file. */
ferry_status ferry_torch_list(const ferry_pickle *pickle, ferry_pickled_id root,
                              const ferry_torch_storages *storages, ferry_header_counts *total,
                              ferry_entry_list *list, ferry_error *err);

#endif
