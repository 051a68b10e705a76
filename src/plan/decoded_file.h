/*
 * A decoded file holds the true values of quantized tensors, as float32, end to end. It stores
 * nothing. So a view of it says "these values, decoded" to every call that takes a view.
 *
 * The planner knows the file, and moves the blocks themselves wherever it can (decode_runs.h). For
 * any other use it is an ordinary source, whose reads decode on the calling thread.
 */
#ifndef FERRY_PLAN_DECODED_FILE_H
#define FERRY_PLAN_DECODED_FILE_H

#include "plan/encoded.h"

/* Makes an empty one, which the caller closes. `name` is copied, for messages. */
ferry_status ferry_decoded_file_create(const char *name, ferry_file **file, ferry_error *err);

/*
 * Appends a tensor that is not empty, and sets its offset. The file takes over that allocation,
 * also on failure, and retains the tensor's files. No other thread may use the file meanwhile.
 */
ferry_status ferry_decoded_file_add(ferry_file *file, ferry_encoded *tensor, ferry_error *err);

/* The tensor that has the byte at `offset`, which is inside the file. */
ferry_encoded *ferry_decoded_file_find(const ferry_file *file, uint64_t offset);

/* The `read` of every decoded file's source. */
ferry_read_fn ferry_decoded_file_read;

static inline bool ferry_file_is_decoded(const ferry_file *file)
{
    return file != NULL && file->source->read == ferry_decoded_file_read;
}

/* Where the tensor's values end in its decoded file. */
static inline uint64_t ferry_encoded_end(const ferry_encoded *tensor)
{
    return tensor->offset +
           (uint64_t)(tensor->block_count * tensor->scheme.elements) * sizeof(float);
}

#endif
