/* A libFuzzer target. The input is a shard index for the folder "model" that seeds.sh makes. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz/invariants.h"

#define FOLDER "model/"
#define INDEX FOLDER "model.safetensors.index.json"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Returns the descriptor that it used, which is the lowest free one. */
static int write_index(const char *lead, const uint8_t *text, size_t bytes, const char *tail)
{
    unlink(INDEX); /* truncating would make some file systems flush it */
    const int fd = open(INDEX, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    HOLDS(fd >= 0);
    HOLDS(write(fd, lead, strlen(lead)) >= 0 && write(fd, text, bytes) == (ssize_t)bytes &&
          write(fd, tail, strlen(tail)) >= 0);
    close(fd);
    return fd;
}

static bool is_file_at(const ferry_file *file, const char *folder, const char *name)
{
    struct stat facts;
    const int fd = open(folder, O_PATH | O_CLOEXEC);
    HOLDS(fstatat(fd, name, &facts, 0) == 0);
    close(fd);
    return file->identity[0] == facts.st_dev && file->identity[1] == facts.st_ino;
}

static void check_weight_map_is_obeyed(const ferry_checkpoint *checkpoint, const uint8_t *text,
                                       size_t bytes)
{
    json_t *root = json_loadb((const char *)text, bytes, JSON_REJECT_DUPLICATES, NULL);
    json_t *weight_map = json_object_get(root, "weight_map");
    HOLDS(json_is_object(weight_map));
    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach (weight_map, tensor, shard) {
        const ferry_entry *entry = ferry_checkpoint_find(checkpoint, tensor);
        HOLDS(entry != NULL && is_file_at(entry->view.file, FOLDER, json_string_value(shard)));
        HOLDS(!is_file_at(entry->view.file, ".", "outside"));
    }
    json_decref(root);
}

/* It means the same as Windows would save it, and by way of its folder. */
static void check_resaved(const ferry_checkpoint *checkpoint, const uint8_t *text, size_t bytes)
{
    write_index(BYTE_ORDER_MARK, text, bytes, "\r\n");
    ferry_checkpoint *again = NULL;
    HOLDS(ferry_checkpoint_open(FOLDER, NULL, &again, NULL) == FERRY_OK);
    check_alike(checkpoint, again);
    ferry_checkpoint_close(again);
}

static void check_accepted(const ferry_checkpoint *checkpoint, const uint8_t *text, size_t bytes)
{
    check_entries(checkpoint);
    /* The input may be a safetensors file itself. */
    if (checkpoint->shard_count == 1 && strcmp(checkpoint->shards[0].name, INDEX) == 0)
        return;
    const size_t mark = strlen(BYTE_ORDER_MARK);
    const size_t skipped = bytes >= mark && memcmp(text, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
    check_weight_map_is_obeyed(checkpoint, text + skipped, bytes - skipped);
    check_resaved(checkpoint, text + skipped, bytes - skipped);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    const int free_fd = write_index("", data, bytes, "");
    ferry_checkpoint *checkpoint = NULL;
    ferry_error error;
    const ferry_status status = ferry_checkpoint_open(INDEX, NULL, &checkpoint, &error);
    if (status == FERRY_OK) {
        check_accepted(checkpoint, data, bytes);
        ferry_checkpoint_close(checkpoint);
    } else {
        HOLDS(status == FERRY_E_FORMAT || status == FERRY_E_NOT_FOUND || status == FERRY_E_IO ||
              status == FERRY_E_UNSUPPORTED);
        HOLDS(checkpoint == NULL);
        check_refusal(status, &error, FOLDER);
    }
    HOLDS(fcntl(free_fd, F_GETFD) < 0 && fcntl(free_fd + 1, F_GETFD) < 0);
    return 0;
}
