/** Reading safetensors checkpoints. An open one never changes, so threads may share it. */
#ifndef TENSORFERRY_CHECKPOINT_H
#define TENSORFERRY_CHECKPOINT_H

#include <tensorferry/batch.h>

FERRY_BEGIN_DECLS

typedef struct ferry_checkpoint ferry_checkpoint;

typedef struct ferry_checkpoint_options {
    size_t struct_size;
    ferry_read_mode read_mode;
    int reserved; /**< Must be 0. */
} ferry_checkpoint_options;

typedef struct ferry_load_options {
    size_t struct_size;
    const ferry_batch_options *batch; /**< How to allocate. */
    const ferry_copy_options *copy;   /**< The stream, and progress. */
    /** NULL, or for each tensor the part of it to load, which is NULL for the whole. */
    const ferry_slice *const *slices;
    /** Nonzero: tensors whose dtype passes ferry_dtype_is_float() are cast to this, which must. */
    ferry_dtype float_dtype;
    int reserved; /**< Must be 0. */
} ferry_load_options;

/** Memory of the caller's that is to receive the tensor called `name`. */
typedef struct ferry_target {
    const char *name;
    ferry_view view;
    const ferry_slice *slice; /**< The part of the stored tensor that it receives; NULL for all. */
} ferry_target;

/**
 * Opens a safetensors file, a shard index or a model folder, and checks every header in full.
 *
 * Blocking: reads the headers, and no tensor.
 * Errors:   FERRY_E_NOT_FOUND, FERRY_E_IO or FERRY_E_FORMAT, naming the file and the fault.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_open(const char *path, const ferry_checkpoint_options *options,
                      ferry_checkpoint **checkpoint, ferry_error *err);

/** Opens a safetensors file held in host memory, which must stay unchanged until it is closed. */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_open_memory(const void *data, size_t bytes,
                                                                    ferry_checkpoint **checkpoint,
                                                                    ferry_error *err);

/** Loaded tensors are copies, and stay valid. */
FERRY_API void ferry_checkpoint_close(ferry_checkpoint *checkpoint);

FERRY_API size_t ferry_checkpoint_count(const ferry_checkpoint *checkpoint);

/**
 * Entries come in the order they are stored, and last until the checkpoint is closed. An entry's
 * view is a source for any copy or batch. NULL past the end.
 */
FERRY_API const ferry_entry *ferry_checkpoint_entry(const ferry_checkpoint *checkpoint,
                                                    size_t index);

/** NULL if there is no such tensor. */
FERRY_API const ferry_entry *ferry_checkpoint_find(const ferry_checkpoint *checkpoint,
                                                   const char *name);

/** Whether any of its files has a `__metadata__` object, even an empty one. */
FERRY_API bool ferry_checkpoint_has_metadata(const ferry_checkpoint *checkpoint);

/**
 * Gives one `__metadata__` item, valid until the checkpoint is closed, or false past the end. Where
 * shards disagree on a key, the first shard's value stands.
 */
FERRY_API bool ferry_checkpoint_metadata(const ferry_checkpoint *checkpoint, size_t index,
                                         const char **key, const char **value);

/**
 * Loads `count` tensors into new memory on `device`, as one batch: `tensors[i]` is the one called
 * `names[i]`. With `names` NULL it is entry i, and `count` must be ferry_checkpoint_count(). The
 * caller must release each tensor.
 *
 * Blocking: until the data has arrived.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_load(
    const ferry_checkpoint *checkpoint, ferry_device *device, const char *const *names,
    size_t count, const ferry_load_options *options, ferry_tensor **tensors, ferry_error *err);

/**
 * Loads tensors into the caller's memory, converting them by the rules of ferry_copy_many().
 *
 * Blocking: until the data has arrived.
 * Errors:   FERRY_E_INVALID also for a cast to FERRY_U8 from any dtype but bool, since a view whose
 *           dtype was forgotten asks for that. To mean it, pass the entry's view to ferry_copy().
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_load_into(const ferry_checkpoint *checkpoint, const ferry_target *targets,
                           size_t count, const ferry_copy_options *options, ferry_error *err);

FERRY_END_DECLS

#endif
