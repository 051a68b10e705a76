/*
 * A libFuzzer target for the formats that are only read. The input is a file, which is opened and
 * loaded. Each format is fuzzed apart from the others, and FORMAT is the one of this build.
 */
#include <stdlib.h>
#include <string.h>

#include "fuzz/invariants.h"

enum {
    LARGEST_LOADED = 1 << 16
};

/* Only inflating can find a fault after the file has opened. */
static void load_entry(const ferry_entry *entry)
{
    static char memory[LARGEST_LOADED];
    if (entry->bytes > sizeof(memory))
        return;
    const ferry_view *view = &entry->view;
    const ferry_view dense = {
        .data = memory, .shape = view->shape, .rank = view->rank, .dtype = view->dtype};
    ferry_error error;
    const ferry_status status = ferry_copy(&dense, view, NULL, &error);
    HOLDS(status == FERRY_OK || (status == FERRY_E_FORMAT && view->file != NULL));
}

static void check_other_content(const ferry_checkpoint *checkpoint)
{
    const char *key = NULL;
    const char *text = NULL;
    for (size_t i = 0; ferry_checkpoint_metadata(checkpoint, i, &key, &text); i++) {
        HOLDS(ferry_is_text(key, strlen(key)) && ferry_is_text(text, strlen(text)));
        ferry_value *value = NULL;
        HOLDS(ferry_checkpoint_read_value(checkpoint, key, &value, NULL) == FERRY_OK);
        ferry_value_free(value);
    }
    for (size_t i = 0; ferry_checkpoint_left_out(checkpoint, i, &key, &text); i++)
        HOLDS(ferry_is_text(key, strlen(key)) && ferry_is_text(text, strlen(text)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    const ferry_file file = ferry_memory_file(data, bytes, "");
    ferry_sniffed sniffed;
    if (bytes == 0 || ferry_sniff(&file, &sniffed, NULL) != FERRY_OK || sniffed.format != &FORMAT)
        return 0;

    ferry_checkpoint *checkpoint = NULL;
    ferry_error error;
    const ferry_status status = ferry_checkpoint_open_memory(data, bytes, &checkpoint, &error);
    if (status != FERRY_OK) {
        HOLDS((status == FERRY_E_FORMAT || status == FERRY_E_UNSUPPORTED) && checkpoint == NULL);
        check_refusal(status, &error, "the checkpoint in memory");
        return 0;
    }
    check_entries(checkpoint);
    check_other_content(checkpoint);
    for (size_t i = 0; i < ferry_checkpoint_count(checkpoint); i++)
        load_entry(ferry_checkpoint_entry(checkpoint, i));
    ferry_checkpoint_close(checkpoint);
    return 0;
}
