/* A libFuzzer target. The input is the only shard of a checkpoint that ranks have saved. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/pieces.h"
#include "fuzz/invariants.h"

#define SHARD "shard"

/* The planner's way through the pieces, and that of the joined file's reads, must agree. */
static void check_both_ways(const ferry_entry *entry)
{
    char *copied = malloc(2 * entry->bytes + 1);
    HOLDS(copied != NULL);
    char *read = copied + entry->bytes;
    const ferry_view *src = &entry->view;
    const ferry_view dst = {
        .data = copied, .shape = src->shape, .rank = src->rank, .dtype = src->dtype};
    HOLDS(ferry_copy(&dst, src, NULL, NULL) == FERRY_OK);
    HOLDS(ferry_file_read(src->file, src->offset, read, entry->bytes, NULL) == FERRY_OK);
    HOLDS(memcmp(copied, read, entry->bytes) == 0);
    free(copied);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    unlink(SHARD);
    const int fd = open(SHARD, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    HOLDS(fd >= 0 && write(fd, data, bytes) == (ssize_t)bytes);
    close(fd);
    ferry_error error;
    ferry_checkpoint *checkpoint = ferry_checkpoint_create(SHARD, &error);
    HOLDS(checkpoint != NULL);
    if (ferry_checkpoint_open_shards(checkpoint, "./", &(const char *){SHARD}, 1, NULL) ==
            FERRY_OK &&
        ferry_checkpoint_read_shards(checkpoint, NULL, NULL) == FERRY_OK) {
        const ferry_status status = ferry_checkpoint_join_pieces(checkpoint, &error);
        if (status == FERRY_OK) {
            check_entries(checkpoint);
            for (size_t i = 0; i < checkpoint->entry_count; i++)
                check_both_ways(&checkpoint->entries[i]);
        } else {
            HOLDS(status == FERRY_E_FORMAT);
            check_refusal(status, &error, "");
        }
    }
    ferry_checkpoint_close(checkpoint);
    return 0;
}
