/* What one file of a checkpoint holds, as its format lists it. */
#ifndef FERRY_FORMATS_ENTRY_LIST_H
#define FERRY_FORMATS_ENTRY_LIST_H

#include <tensorferry/view.h>

#include "formats/limits.h"
#include "tensor/block_types.h"

typedef struct ferry_listed {
    /* Its view has a file only if the offset is not in the listed file; see `derived`. */
    ferry_entry entry;
    const ferry_block_type *block_type; /* NULL unless the bytes are quantized blocks */
} ferry_listed;

/* Bytes in the listed file, or in a file that is derived from it. */
typedef struct ferry_span {
    ferry_file *derived; /* or NULL */
    uint64_t offset;
    uint64_t bytes;
} ferry_span;

/* A file's place in a checkpoint that was split, by its own account. */
typedef struct ferry_split {
    uint64_t files; /* 0 or 1 if it is not split */
    uint64_t index; /* from 0 */
    uint64_t tensors;
} ferry_split;

/* Zero is empty. */
typedef struct ferry_entry_list {
    ferry_listed *tensors;
    size_t count;
    size_t capacity;
    json_t *metadata;     /* an object of strings, or NULL */
    json_t *value_ranges; /* for a format's read_value(): [offset, bytes] by key; or NULL */
    json_t *left_out;     /* the type of each object that has no entry, by its name; or NULL */
    json_t *unreadable;   /* why each tensor among those cannot be read, by its name; or NULL */
    ferry_split split;
    bool is_big_endian; /* for read_value() */

    ferry_file **derived; /* inflated or byte-swapped versions of the file, which views refer to */
    size_t derived_count;
    size_t derived_capacity;
    struct ferry_list_page *pages; /* of the entries' names, shapes and strides */
} ferry_entry_list;

/*
 * Appends a tensor, with copies of its name, shape and strides. Fails with FERRY_E_FORMAT, naming
 * the tensor, if the name is not text or the view reaches past `end`, which is an offset.
 */
ferry_status ferry_list_add(ferry_entry_list *list, const char *name, const ferry_view *view,
                            uint64_t end, ferry_error *err);

/* Notes an object that is not a tensor. Both texts may be any bytes. */
ferry_status ferry_list_leave_out(ferry_entry_list *list, const char *name, const char *what,
                                  ferry_error *err);

/* Leaves out a tensor of a kind that cannot be read. `reason` is the message of an error. */
ferry_status ferry_list_add_unreadable(ferry_entry_list *list, const char *name, const char *reason,
                                       ferry_error *err);

/* Takes over the caller's reference to `file`, also after a failure. */
ferry_status ferry_list_keep_file(ferry_entry_list *list, ferry_file *file, ferry_error *err);

/* Orders the tensors by offset. */
void ferry_list_sort(ferry_entry_list *list);

/* Frees the array of tensors, but not what they point to. */
void ferry_list_drop_tensors(ferry_entry_list *list);

void ferry_list_free(ferry_entry_list *list);

#endif
