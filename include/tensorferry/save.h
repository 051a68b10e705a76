/**
 * Saving safetensors checkpoints. Whenever a save fails, or the process or the machine stops, the
 * path holds the old checkpoint or the new one, whole. Saves to one path take turns, within a
 * process in the order of their calls. A save removes no file but the checkpoint that it replaces.
 *
 * The path names
 *  - an index, with its shards beside it, if it ends in ".json", in any case;
 *  - a model folder, if it is one or ends in a slash. So does a new path that has no extension, or
 *    that comes with `max_shard_bytes` and does not end in ".safetensors". The folder is created,
 *    and gets "model.safetensors", or shards and "model.safetensors.index.json". If transformers,
 *    diffusers or peft would read a checkpoint of another name there, that one is replaced;
 *  - otherwise one file.
 */
#ifndef TENSORFERRY_SAVE_H
#define TENSORFERRY_SAVE_H

#include <tensorferry/checkpoint.h>

FERRY_BEGIN_DECLS

/** A save that goes on in the background. */
typedef struct ferry_save ferry_save;

typedef struct ferry_metadata_item {
    const char *key;
    const char *value;
} ferry_metadata_item;

enum ferry_save_flags {
    /** Do not wait for the disk. A kill is still safe; a power cut may lose both checkpoints. */
    FERRY_SAVE_NOT_DURABLE = 1,
    /** The path is one file, whatever its name. */
    FERRY_SAVE_ONE_FILE = 2,
    /** With no metadata items, store an empty `__metadata__` rather than none. */
    FERRY_SAVE_EMPTY_METADATA = 4
};

typedef struct ferry_save_options {
    size_t struct_size;
    const ferry_copy_options *copy;      /**< The stream, and progress. */
    const ferry_metadata_item *metadata; /**< Every shard gets it. NULL if the count is 0. */
    size_t metadata_count;
    /** Nonzero: the most tensor data in a file. A larger tensor gets a file to itself. */
    uint64_t max_shard_bytes;
    /** As in ferry_load_options. A scale that is multiplied into its weight is not stored. */
    ferry_dtype float_dtype;
    unsigned flags;
} ferry_save_options;

/**
 * Saves tensors that may live anywhere, other checkpoints included, and have any strides or layout.
 * They fill the shards in order. Within a file they are sorted by dtype and name.
 *
 * A save may be called from the progress function of another to the same path. It then goes first.
 * If it succeeds, so does the interrupted save, without replacing it.
 *
 * Blocking: until the checkpoint is in place.
 * Errors:   FERRY_E_INVALID also if a path that names one file would need several, or the path is
 *           the folder of a diffusers pipeline. FERRY_E_IO if there is a checkpoint to replace and
 *           the file system cannot rename.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_save(const char *path,
                                                             const ferry_entry *tensors,
                                                             size_t count,
                                                             const ferry_save_options *options,
                                                             ferry_error *err);

/**
 * Saves a converted copy of a model. If `original` was opened as a folder and `path` is a folder,
 * that gets the original's base name, unless it has a checkpoint to replace. It also gets the
 * config, tokenizer and other files that it lacks, but no other weights. Only letters count as an
 * extension then, so a new "Llama-3.2-1B" is a folder. Otherwise this is ferry_checkpoint_save().
 *
 * `float_dtype` decodes any quantized weight that is given as `original` stores it, with its
 * scales. The other saves decode only float8.
 *
 * Errors:   FERRY_E_INVALID also if only one of the two folders' configs declares quantization, and
 *           nothing is decoded; or if `path` is a file of `original` that is not safetensors.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_save_like(
    const ferry_checkpoint *original, const char *path, const ferry_entry *tensors, size_t count,
    const ferry_save_options *options, ferry_error *err);

/**
 * Writes the bytes of one safetensors file to `data`, which is host memory of `capacity` bytes, and
 * sets `*bytes` to their number. With `data` NULL and `capacity` 0 it only sets `*bytes`.
 * ferry_checkpoint_open_memory() reads the result. Its only flag is FERRY_SAVE_EMPTY_METADATA.
 *
 * Blocking: until the data has arrived.
 * Errors:   FERRY_E_INVALID also if the capacity is too small, or the tensors need several shards.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_save_memory(void *data, size_t capacity, const ferry_entry *tensors, size_t count,
                             const ferry_save_options *options, size_t *bytes, ferry_error *err);

/**
 * Copies the tensors to host memory, and saves that snapshot in the background. It comes from the
 * pinned pool as far as the cap allows. The caller must release `save`. exit() waits for it.
 *
 * Blocking: until the snapshot is taken, which is all that `progress` follows. It first waits
 *           while eight saves are pending, or while the pool has no room and any is. Called from
 *           the progress function of a save to the same path, until the checkpoint is in place.
 * Errors:   later failures come from ferry_save_wait().
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_save_async(const char *path, const ferry_entry *tensors, size_t count,
                            const ferry_save_options *options, ferry_save **save, ferry_error *err);

/**
 * Blocking: until the checkpoint is in place, or the time-out. A time-out of 0 polls.
 * Errors:   FERRY_E_TIMEOUT, after which it goes on; or the save's failure, which all waiters get.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_save_wait(ferry_save *save, uint64_t timeout_ns,
                                                       ferry_error *err);

/** Asks it to stop, without waiting. If that is in time, it ends with FERRY_E_CANCELLED. */
FERRY_API void ferry_save_cancel(ferry_save *save);

/** Gives up the handle without waiting. An unfinished save goes on. */
FERRY_API void ferry_save_release(ferry_save *save);

FERRY_END_DECLS

#endif
