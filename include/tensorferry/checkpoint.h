/**
 * Reading checkpoints: safetensors, PyTorch, GGUF and NumPy files, as docs/formats.md describes.
 * An open one never changes, so threads may share it.
 *
 * A quantized weight is stored as GGUF's blocks, or as codes with scales in other tensors, which
 * are known by their names. The calls here never cast codes alone or round a scale. A weight that
 * is cast to a float of 16 bits or more is decoded, on the device that it goes to. Any other cast
 * of one gives FERRY_E_UNSUPPORTED, as does a scheme that is not in docs/quantized.md.
 */
#ifndef TENSORFERRY_CHECKPOINT_H
#define TENSORFERRY_CHECKPOINT_H

#include <tensorferry/batch.h>

FERRY_BEGIN_DECLS

typedef struct ferry_checkpoint ferry_checkpoint;

typedef struct ferry_checkpoint_options {
    size_t struct_size;
    ferry_read_mode read_mode;
    int reserved; /**< Must be 0. */
    /**
     * Optional. While opening waits for a server or a reader, it is called on the same thread about
     * 20 times a second. Returning false ends the call with FERRY_E_CANCELLED.
     */
    bool (*keep_waiting)(void *context);
    void *context;
} ferry_checkpoint_options;

typedef struct ferry_load_options {
    size_t struct_size;
    const ferry_batch_options *batch; /**< How to allocate. */
    const ferry_copy_options *copy;   /**< The stream, and progress. */
    /** NULL, or for each tensor the part of it to load, which is NULL for the whole. */
    const ferry_slice *const *slices;
    /** Nonzero: a dtype that passes ferry_dtype_is_float(), for all such tensors but scales. */
    ferry_dtype float_dtype;
    int reserved; /**< Must be 0. */
} ferry_load_options;

/** Memory of the caller's that is to receive the tensor called `name`. */
typedef struct ferry_target {
    const char *name;
    ferry_view view;
    const ferry_slice *slice; /**< The part of the stored tensor that it receives; NULL for all. */
} ferry_target;

/** What `float_dtype` makes of one stored tensor. */
typedef struct ferry_cast_outcome {
    ferry_dtype dtype;
    bool is_applied; /**< It is a scale that is multiplied into its weight, and gives no tensor. */
} ferry_cast_outcome;

/**
 * Opens a file of any format, a shard index or a model folder, and checks every header in full.
 * The path may be a URL: http://, https://, s3:// or hf://. See docs/sources.md.
 *
 * Blocking: reads the headers, and no tensor.
 * Errors:   FERRY_E_NOT_FOUND, FERRY_E_IO or FERRY_E_FORMAT, naming the file and the fault.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_open(const char *path, const ferry_checkpoint_options *options,
                      ferry_checkpoint **checkpoint, ferry_error *err);

/** Opens a file held in host memory, which must stay unchanged until it is closed. */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_open_memory(const void *data, size_t bytes,
                                                                    ferry_checkpoint **checkpoint,
                                                                    ferry_error *err);

/**
 * Opens the checkpoint in a file that is open, such as one from ferry_file_open_reader(). The
 * checkpoint keeps the file open for itself. Other shards are found only if the file has a path.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_open_file(ferry_file *file, const ferry_checkpoint_options *options,
                           ferry_checkpoint **checkpoint, ferry_error *err);

/**
 * Copies some tensors as they are stored into memory on `device`, with the scales of those that are
 * quantized weights, and gives them as a checkpoint of their own. It has no metadata, and may
 * outlive `checkpoint`. An extract on the CPU can be decoded, so it keeps quantized weights packed.
 *
 * Blocking: until the data has arrived. Closing an extract on a GPU waits for that GPU's kernels.
 * Errors:   FERRY_E_IO also as for ferry_checkpoint_check_unchanged().
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_extract(
    const ferry_checkpoint *checkpoint, ferry_device *device, const char *const *names,
    size_t count, const ferry_copy_options *options, ferry_checkpoint **extract, ferry_error *err);

/** What messages call it: its path, but without a URL's password or query. */
FERRY_API const char *ferry_checkpoint_name(const ferry_checkpoint *checkpoint);

/** Whether any of its bytes come from a server or a reader, so that loading them may take long. */
FERRY_API bool ferry_checkpoint_is_remote(const ferry_checkpoint *checkpoint);

/**
 * Gives FERRY_E_IO if one of its local files has been written since it was opened, going by the
 * file's size and time. Call it after a read, to know that all reads so far were of one checkpoint.
 * A file that was replaced or removed is unchanged, since the old one stays open. A server's files
 * are checked by each read. Changes to memory, or to a reader's bytes, go unnoticed.
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_check_unchanged(const ferry_checkpoint *checkpoint, ferry_error *err);

/** Loaded tensors are copies, and stay valid. */
FERRY_API void ferry_checkpoint_close(ferry_checkpoint *checkpoint);

FERRY_API size_t ferry_checkpoint_count(const ferry_checkpoint *checkpoint);

/**
 * Entries come in the order they are stored, and last until the checkpoint is closed. An entry's
 * view is a source for any copy or batch, which then sees only the stored values. From PyTorch and
 * NumPy files it may have strides, and overlap others. NULL past the end.
 */
FERRY_API const ferry_entry *ferry_checkpoint_entry(const ferry_checkpoint *checkpoint,
                                                    size_t index);

/** NULL if there is no such tensor. */
FERRY_API const ferry_entry *ferry_checkpoint_find(const ferry_checkpoint *checkpoint,
                                                   const char *name);

/** Whether any of its files has metadata, even an empty `__metadata__` object. */
FERRY_API bool ferry_checkpoint_has_metadata(const ferry_checkpoint *checkpoint);

/**
 * Gives one metadata item as text, valid until the checkpoint is closed, or false past the end.
 * Where shards disagree on a key, the first shard's value stands. For GGUF's numbers and arrays,
 * see ferry_checkpoint_read_value().
 */
FERRY_API bool ferry_checkpoint_metadata(const ferry_checkpoint *checkpoint, size_t index,
                                         const char **key, const char **value);

/**
 * If the tensor `name` is a scale or a zero point of a quantized weight, or of the input or output
 * of that weight's layer, gives the weight. Otherwise NULL.
 */
FERRY_API const ferry_entry *ferry_checkpoint_weight_of(const ferry_checkpoint *checkpoint,
                                                        const char *name);

/**
 * If the tensor `name` is a quantized weight that can be decoded, gives its true values. Otherwise
 * NULL. They are float32, and may have another shape than the codes, and a shorter name. The view
 * is a source for any copy, batch, offload or save, and may be sliced; it reads the stored blocks.
 * The entry lasts until the checkpoint is closed.
 */
FERRY_API const ferry_entry *ferry_checkpoint_decoded(const ferry_checkpoint *checkpoint,
                                                      const char *name);

/**
 * Tells what ferry_checkpoint_load() gives for these names and this `float_dtype`, for a caller who
 * allocates the tensors. `outcomes` has room for `count`, and a failure may leave it partly
 * written.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_plan_cast(
    const ferry_checkpoint *checkpoint, const char *const *names, size_t count,
    ferry_dtype float_dtype, ferry_cast_outcome *outcomes, ferry_error *err);

/**
 * Loads `count` tensors into new memory on `device`, as one batch: `tensors[i]` is the one called
 * `names[i]`. With `names` NULL it is entry i, and `count` must be ferry_checkpoint_count(). The
 * caller must release each tensor. It is NULL for a scale that `float_dtype` has multiplied into
 * another of them. A weight that is decoded gets the name and shape of ferry_checkpoint_decoded(),
 * which is also what its slice counts in.
 *
 * Blocking: until the data has arrived.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_checkpoint_load(
    const ferry_checkpoint *checkpoint, ferry_device *device, const char *const *names,
    size_t count, const ferry_load_options *options, ferry_tensor **tensors, ferry_error *err);

/**
 * Loads tensors into the caller's memory, converting them by the rules of ferry_copy_many(). The
 * target and the slice of a weight that is cast go by the shape of ferry_checkpoint_decoded(). If a
 * float8 weight's scale is among the targets, the weight's target gets the codes, with no scale
 * applied.
 *
 * Blocking: until the data has arrived.
 * Errors:   FERRY_E_NOT_FOUND for a name that the checkpoint lacks, and no target is written.
 *           FERRY_E_INVALID also for a cast to FERRY_U8 from any dtype but bool, since a view whose
 *           dtype was forgotten asks for that. To mean it, pass the entry's view to ferry_copy().
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_load_into(const ferry_checkpoint *checkpoint, const ferry_target *targets,
                           size_t count, const ferry_copy_options *options, ferry_error *err);

/**
 * The same for pairs, and with no check for FERRY_U8. The `name` of each pair is that of a stored
 * tensor, and its source is that tensor's view or a slice of it, along any axes and with any steps.
 * To decode a slice of a weight that is not float8, slice the view of ferry_checkpoint_decoded().
 */
FERRY_API FERRY_NODISCARD ferry_status
ferry_checkpoint_copy_many(const ferry_checkpoint *checkpoint, const ferry_pair *pairs,
                           size_t count, const ferry_copy_options *options, ferry_error *err);

/**
 * Sets `is_scale[i]` to whether `entries[i]` is a scale, zero point or code book, or is codes that
 * are packed into floats. No cast should round those. None is, unless some entry is a quantized
 * weight. Only names, dtypes and ranks count.
 */
FERRY_API FERRY_NODISCARD ferry_status ferry_entries_find_scales(const ferry_entry *entries,
                                                                 size_t count, bool *is_scale,
                                                                 ferry_error *err);

FERRY_END_DECLS

#endif
