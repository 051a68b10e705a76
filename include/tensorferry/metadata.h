/** What a checkpoint holds besides its tensors: typed metadata, and objects that are left out. */
#ifndef TENSORFERRY_METADATA_H
#define TENSORFERRY_METADATA_H

#include <tensorferry/checkpoint.h>

FERRY_BEGIN_DECLS

typedef enum ferry_value_kind {
    FERRY_VALUE_STRING = 0,  /**< `data` is `count` bytes and then a NUL. It may not be UTF-8. */
    FERRY_VALUE_NUMBER = 1,  /**< `data` is one element of `dtype`, which may be FERRY_BOOL. */
    FERRY_VALUE_NUMBERS = 2, /**< `data` is an array of `count` elements of `dtype`. */
    FERRY_VALUE_LIST = 3     /**< `data` is `count` ferry_values, which are strings or arrays. */
} ferry_value_kind;

typedef struct ferry_value {
    ferry_value_kind kind;
    ferry_dtype dtype;
    size_t count;
    const void *data; /**< Aligned for its type. */
} ferry_value;

/**
 * Reads the metadata item `key` in the type that it is stored in. ferry_checkpoint_metadata() lists
 * the keys. Only GGUF has types other than strings. The caller must free `*value`, which may
 * outlast the checkpoint.
 *
 * Blocking: reads the value, since a vocabulary is too large to keep for every open checkpoint.
 * Errors:   FERRY_E_NOT_FOUND if there is no such key.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_read_value(
    const ferry_checkpoint *checkpoint, const char *key, ferry_value **value, ferry_error *err);

/** Frees a value from ferry_checkpoint_read_value(), and all that it points to. */
FERRY_API void ferry_value_free(ferry_value *value);

/** If the tensor `name` is the bytes of GGUF blocks, their static name, such as "Q4_K"; or NULL. */
FERRY_API const char *ferry_checkpoint_block_type_name(const ferry_checkpoint *checkpoint,
                                                       const char *name);

/**
 * Gives one object of a PyTorch or NumPy file that has no entry, or false past the end. `what` is
 * its type, such as "int" or "argparse.Namespace", or "unreadable tensor". Both texts last until
 * the checkpoint is closed.
 */
FERRY_API bool ferry_checkpoint_left_out(const ferry_checkpoint *checkpoint, size_t index,
                                         const char **name, const char **what);

/**
 * Fails with FERRY_E_UNSUPPORTED, and gives the reason, if `name` is a tensor of a kind that cannot
 * be read, such as a sparse one. With `name` NULL it fails if any tensor is, or if the checkpoint
 * is one file of a split GGUF that has no path. So call it before you take the entries for the
 * whole model. The calls that load make this check themselves.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_check_readable(
    const ferry_checkpoint *checkpoint, const char *name, ferry_error *err);

FERRY_END_DECLS

#endif
