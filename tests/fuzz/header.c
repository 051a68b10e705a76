/* A libFuzzer target. The input is a safetensors file. */
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/save/manifest.h"
#include "fuzz/invariants.h"

enum {
    LENGTH_BYTES = sizeof(uint64_t)
};

/* The keys and values inside `json`, which lies `depth` levels deep. */
static uint64_t count_within(json_t *json, int depth) // NOLINT(misc-no-recursion)
{
    HOLDS(depth <= FERRY_MAX_JSON_DEPTH || !(json_is_object(json) || json_is_array(json)));
    uint64_t count = 2 * json_object_size(json) + json_array_size(json);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (json, key, value)
        count += count_within(value, depth + 1);
    for (size_t i = 0; i < json_array_size(json); i++)
        count += count_within(json_array_get(json, i), depth + 1);
    return count;
}

/* The limits bound nothing if the parser can be made to build what the counts did not see. */
static void check_counts(const uint8_t *file, size_t bytes)
{
    const ferry_file source = ferry_memory_file(file, bytes, "");
    ferry_header_counts counts = {0};
    const ferry_file_format *format = NULL;
    if (ferry_file_format_find(&source, &format, NULL) != FERRY_OK ||
        format->survey(&source, &counts, NULL) != FERRY_OK)
        return;
    uint64_t length = 0;
    memcpy(&length, file, LENGTH_BYTES);
    json_t *root = json_loadb(source.memory + LENGTH_BYTES, le64toh(length), 0, NULL);
    HOLDS(count_within(root, 1) <= counts.values);
    json_decref(root);
}

static void check_data_is_tiled(const ferry_checkpoint *checkpoint, const uint8_t *file,
                                size_t bytes)
{
    uint64_t length = 0;
    memcpy(&length, file, LENGTH_BYTES);
    uint64_t end = LENGTH_BYTES + le64toh(length);
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint); i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(checkpoint, i);
        HOLDS(strcmp(entry->name, FERRY_METADATA_KEY) != 0);
        HOLDS(entry->view.data == file && entry->view.offset == end);
        end += entry->bytes;
    }
    HOLDS(end == bytes);
}

/* The header that a save would write for it opens, and means the same. */
static void check_round_trip(const ferry_checkpoint *checkpoint)
{
    const size_t count = ferry_checkpoint_count(checkpoint);
    const ferry_save_options options = {.struct_size = sizeof(options),
                                        .metadata = checkpoint->metadata_items,
                                        .metadata_count = json_object_size(checkpoint->metadata)};
    ferry_manifest manifest = {0};
    HOLDS(ferry_manifest_make(&manifest, checkpoint->entries, count, &options, options.flags,
                              NULL) == FERRY_OK);
    const ferry_contents *saved = manifest.shards;
    const size_t bytes = saved->text_bytes + saved->data_bytes;
    char *file = calloc(bytes, 1);
    HOLDS(file != NULL);
    memcpy(file, saved->text, saved->text_bytes);

    ferry_checkpoint *again = NULL;
    HOLDS(ferry_checkpoint_open_memory(file, bytes, &again, NULL) == FERRY_OK);
    check_alike(checkpoint, again);
    ferry_checkpoint_close(again);
    free(file);
    ferry_manifest_free(&manifest);
}

static void try_file(const uint8_t *file, size_t bytes)
{
    const ferry_file source = ferry_memory_file(file, bytes, "");
    ferry_sniffed sniffed;
    if (ferry_sniff(&source, &sniffed, NULL) != FERRY_OK ||
        (sniffed.format != NULL && sniffed.format != &ferry_safetensors))
        return;
    check_counts(file, bytes);
    ferry_checkpoint *checkpoint = NULL;
    ferry_error error;
    const ferry_status status = ferry_checkpoint_open_memory(file, bytes, &checkpoint, &error);
    if (status != FERRY_OK) {
        HOLDS(status == FERRY_E_FORMAT && checkpoint == NULL);
        check_refusal(status, &error, "the checkpoint in memory");
        return;
    }
    HOLDS(ferry_checkpoint_count(checkpoint) == checkpoint->counts.tensors);
    HOLDS(json_object_size(checkpoint->metadata) == checkpoint->counts.metadata_items);
    check_entries(checkpoint);
    check_data_is_tiled(checkpoint, file, bytes);
    check_round_trip(checkpoint);
    ferry_checkpoint_close(checkpoint);
}

/* Most changes to the JSON make its length wrong, so it is tried again with that put right. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    try_file(data, bytes);
    const uint8_t *last_brace = memrchr(data, '}', bytes);
    if (last_brace == NULL || last_brace - data < LENGTH_BYTES)
        return 0;
    const uint64_t length = htole64((uint64_t)(last_brace + 1 - data) - LENGTH_BYTES);
    if (memcmp(data, &length, LENGTH_BYTES) == 0)
        return 0;
    uint8_t *mended = malloc(bytes);
    HOLDS(mended != NULL);
    memcpy(mended, data, bytes);
    memcpy(mended, &length, LENGTH_BYTES);
    try_file(mended, bytes);
    free(mended);
    return 0;
}
