/* Big-endian elements, read as little-endian ones. */
#ifndef FERRY_FORMATS_SWAPPED_FILE_H
#define FERRY_FORMATS_SWAPPED_FILE_H

#include "formats/entry_list.h"

/* Reverses the bytes of each word. `word_bytes` is 1, 2, 4 or 8, and divides `bytes`. */
void ferry_swap_words(void *memory, size_t bytes, size_t word_bytes);

/*
 * Points a view of big-endian elements at a file that has them little-endian at the same offsets,
 * which `list` keeps. The elements are in the view's file, or if it has none, in `listed`.
 */
ferry_status ferry_view_swap_bytes(ferry_view *view, ferry_file *listed, ferry_entry_list *list,
                                   ferry_error *err);

#endif
