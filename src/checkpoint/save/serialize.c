/* Saving one safetensors file into the caller's memory. */
#include <tensorferry/save.h>

#include <string.h>

#include "checkpoint/save/manifest.h"

static ferry_status write_contents(const ferry_contents *contents, void *data,
                                   const ferry_copy_options *options, ferry_error *err)
{
    ferry_place place = FERRY_PLACE_PAGEABLE;
    FERRY_TRY(ferry_locate(data, &place, NULL, err));
    if (place == FERRY_PLACE_DEVICE)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a checkpoint cannot be saved in GPU memory: give host memory");
    for (size_t i = 0; i < contents->pair_count; i++)
        contents->pairs[i].dst.data = data;
    FERRY_TRY(ferry_copy_many(contents->pairs, contents->pair_count, options, err));
    memcpy(data, contents->text, contents->text_bytes);
    return FERRY_OK;
}

static ferry_status serialize(const ferry_manifest *manifest, void *data, size_t capacity,
                              size_t *bytes, ferry_error *err)
{
    if (manifest->shard_count > 1)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a checkpoint in memory is one file, but the shard size makes %zu: leave "
                          "max_shard_bytes at 0",
                          manifest->shard_count);
    const size_t needed = manifest->shards[0].text_bytes + manifest->data_bytes;
    if (data != NULL && capacity < needed)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the checkpoint takes %zu bytes, but the capacity is %zu", needed,
                          capacity);
    if (data != NULL)
        FERRY_TRY(write_contents(&manifest->shards[0], data, manifest->options.copy, err));
    *bytes = needed;
    return FERRY_OK;
}

ferry_status ferry_checkpoint_save_memory(void *data, size_t capacity, const ferry_entry *tensors,
                                          size_t count, const ferry_save_options *options,
                                          size_t *bytes, ferry_error *err)
{
    if (capacity > 0)
        FERRY_REQUIRE(data, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    FERRY_REQUIRE(bytes, err);
    ferry_manifest manifest = {0};
    ferry_status status =
        ferry_manifest_make(&manifest, tensors, count, options, FERRY_SAVE_EMPTY_METADATA, err);
    if (status == FERRY_OK)
        status = serialize(&manifest, data, capacity, bytes, err);
    ferry_manifest_free(&manifest);
    return status;
}
