/* Finding the one model in a folder. */
#include "checkpoint/checkpoint.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "checkpoint/journal.h"

typedef struct listing {
    const char *path;
    char *prefix; /* the path, ending in a slash */
    struct dirent **files;
    int count;
    ferry_journal journal; /* of a save that is under way, or was killed */
} listing;

/* "<stem>-<number>-of-<total>.safetensors" */
typedef struct shard_name {
    size_t stem_length;
    unsigned long number;
    unsigned long total;
} shard_name;

static bool is_weights(const char *name)
{
    return ferry_has_suffix(name, FERRY_WEIGHTS_SUFFIX);
}

#define INDEX_MARK FERRY_WEIGHTS_SUFFIX ".index."

/* A variant's is "model.safetensors.index.fp16.json". */
static bool is_index(const char *name)
{
    return strstr(name, INDEX_MARK) != NULL && ferry_has_suffix(name, ".json");
}

static bool is_model_file(const char *name)
{
    return strcmp(name, FERRY_MODEL_FILE) == 0;
}

static bool is_of_model(const char *name)
{
    return strncmp(name, FERRY_MODEL_FILE, strcspn(FERRY_MODEL_FILE, ".") + 1) == 0;
}

static bool is_model_index(const char *name)
{
    return is_index(name) && is_of_model(name);
}

static bool is_model_variant(const char *name)
{
    return is_weights(name) && is_of_model(name) && !is_model_file(name);
}

static bool is_pickle(const char *name)
{
    return ferry_has_suffix(name, ".bin") || ferry_has_suffix(name, ".pt") ||
           ferry_has_suffix(name, ".pth") || ferry_has_suffix(name, ".ckpt");
}

static bool is_gguf(const char *name)
{
    return ferry_has_suffix(name, ".gguf");
}

/* The next name of a kind from `*at` on, or NULL. */
static const char *next_name(const listing *folder, int *at, bool (*is_of_kind)(const char *))
{
    while (*at < folder->count) {
        const char *name = folder->files[(*at)++]->d_name;
        if (is_of_kind(name))
            return name;
    }
    return NULL;
}

static const char *digits_before(const char *start, const char *end)
{
    while (end > start && isdigit((unsigned char)end[-1]))
        end--;
    return end;
}

static bool parse_shard_name(const char *name, shard_name *parsed)
{
    const char *end = strrchr(name, '.');
    const char *total = digits_before(name, end);
    if (total == end || total - name < 4 || strncmp(total - 4, "-of-", 4) != 0)
        return false;
    const char *number = digits_before(name, total - 4);
    *parsed =
        (shard_name){(size_t)(number - name), strtoul(number, NULL, 10), strtoul(total, NULL, 10)};
    return number != total - 4;
}

bool ferry_is_numbered_shard(const char *name)
{
    return is_weights(name) && parse_shard_name(name, &(shard_name){0});
}

static ferry_status refuse_ambiguous(const listing *folder, const char *one, const char *other,
                                     ferry_error *err)
{
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s is ambiguous: it holds both %s and %s; give the path of the one to open",
                      folder->path, one, other);
}

bool ferry_checkpoint_has_shard(const ferry_checkpoint *checkpoint, const char *name)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const char *listed = checkpoint->shards[i].name;
        if (strcmp(strncmp(listed, "./", 2) == 0 ? listed + 2 : listed, name) == 0)
            return true;
    }
    return false;
}

/* For the model's index: "model-*" and "model.safetensors-*", but not "model.fp16-*". */
static bool is_named_as_shard_of(const char *index, const char *name)
{
    const size_t stem = (size_t)(strstr(index, INDEX_MARK) - index);
    const size_t file = stem + strlen(FERRY_WEIGHTS_SUFFIX);
    return ferry_is_numbered_shard(name) &&
           ((strncmp(name, index, stem) == 0 && name[stem] != '.') ||
            strncmp(name, index, file) == 0);
}

/* Files that the index does not list are ignored, unless one is named as a variant of its model. */
static ferry_status add_indexed(ferry_checkpoint *checkpoint, const listing *folder,
                                const char *index, ferry_error *err)
{
    char *path = ferry_format(err, "%s%s", folder->prefix, index);
    if (path == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = ferry_checkpoint_add_index(checkpoint, path, err);
    ferry_free(path);
    FERRY_TRY(status);

    int at = 0;
    for (const char *name = NULL; (name = next_name(folder, &at, is_weights)) != NULL;) {
        /* A save that changes between one file and many has both for a moment. */
        const bool is_leftover = is_named_as_shard_of(index, name) ||
                                 (is_model_file(name) && folder->journal.records != NULL);
        if (strncmp(name, index, strcspn(index, ".") + 1) == 0 && !is_leftover &&
            !ferry_checkpoint_has_shard(checkpoint, name))
            return refuse_ambiguous(folder, index, name, err);
    }
    return FERRY_OK;
}

/* With no index, the weights must be one file, or one whole set of numbered shards. */
static ferry_status check_one_model(const listing *folder, const char *first, ferry_error *err)
{
    shard_name set;
    const bool is_sharded = parse_shard_name(first, &set);
    unsigned long present = 0;
    int at = 0;
    for (const char *name = NULL; (name = next_name(folder, &at, is_weights)) != NULL;) {
        shard_name shard;
        const bool is_of_set = is_sharded && parse_shard_name(name, &shard) &&
                               shard.total == set.total && shard.stem_length == set.stem_length &&
                               strncmp(name, first, set.stem_length) == 0;
        if (!is_of_set && name != first)
            return refuse_ambiguous(folder, first, name, err);
        present += is_of_set && shard.number == present + 1;
    }
    if (is_sharded && present < set.total)
        return ferry_fail(err, FERRY_E_NOT_FOUND, "%s has %s but lacks shard %lu of %lu",
                          folder->path, first, present + 1, set.total);
    return FERRY_OK;
}

static ferry_status refuse_empty(const listing *folder, ferry_error *err)
{
    const char *gguf = next_name(folder, &(int){0}, is_gguf);
    const char *other = gguf != NULL ? gguf : next_name(folder, &(int){0}, is_pickle);
    if (other != NULL)
        return ferry_fail(err, FERRY_E_NOT_FOUND,
                          "%s holds no safetensors file; %s looks like %s, which cannot be read",
                          folder->path, other, gguf != NULL ? "a GGUF file" : "a PyTorch pickle");
    return ferry_fail(err, FERRY_E_NOT_FOUND, "%s holds no safetensors file", folder->path);
}

/* Shards that no index lists yet are no part of the folder's model. */
static void hide_new_shards(const listing *folder)
{
    size_t at = 0;
    for (const char *name; (name = ferry_journal_next(&folder->journal, &at, FERRY_RECORD_NEW));) {
        for (int i = 0; i < folder->count; i++) {
            if (strcmp(folder->files[i]->d_name, name) == 0)
                folder->files[i]->d_name[0] = '\0';
        }
    }
}

/* What is called "model" comes before anything else, so that a save need not touch the rest. */
static ferry_status add_model(ferry_checkpoint *checkpoint, const listing *folder, ferry_error *err)
{
    const char *single = next_name(folder, &(int){0}, is_model_file);
    const bool has_model = single != NULL || next_name(folder, &(int){0}, is_model_index) != NULL;
    int at = 0;
    const char *index = next_name(folder, &at, has_model ? is_model_index : is_index);
    const char *second_index = next_name(folder, &at, has_model ? is_model_index : is_index);
    if (index != NULL)
        return second_index != NULL ? refuse_ambiguous(folder, index, second_index, err)
                                    : add_indexed(checkpoint, folder, index, err);
    if (single != NULL) {
        const char *variant = next_name(folder, &(int){0}, is_model_variant);
        return variant != NULL ? refuse_ambiguous(folder, variant, single, err)
                               : ferry_checkpoint_add_file(checkpoint, folder->prefix, single, err);
    }

    hide_new_shards(folder);
    at = 0;
    const char *name = next_name(folder, &at, is_weights);
    if (name == NULL)
        return refuse_empty(folder, err);
    FERRY_TRY(check_one_model(folder, name, err));
    for (; name != NULL; name = next_name(folder, &at, is_weights))
        FERRY_TRY(ferry_checkpoint_add_shard(checkpoint, folder->prefix, name, err));
    return ferry_checkpoint_read_shards(checkpoint, NULL, err);
}

/* Leaves out the "._name" files that macOS puts beside the real ones. */
static int is_visible(const struct dirent *file)
{
    return file->d_name[0] != '.';
}

ferry_status ferry_checkpoint_add_folder(ferry_checkpoint *checkpoint, const char *path,
                                         ferry_error *err)
{
    listing folder = {.path = path};
    folder.count = scandir(path, &folder.files, is_visible, versionsort);
    if (folder.count < 0)
        return ferry_fail_errno(err, errno, "cannot list %s", path);

    const int fd = open(path, O_PATH | O_CLOEXEC);
    folder.journal = ferry_journal_for(fd, FERRY_MODEL_FILE);
    folder.prefix = ferry_format(err, "%s%s", path, ferry_has_suffix(path, "/") ? "" : "/");
    ferry_status status =
        folder.prefix != NULL ? ferry_journal_peek(&folder.journal, path, err) : FERRY_E_NOMEM;
    if (fd >= 0)
        close(fd);
    if (status == FERRY_OK)
        status = add_model(checkpoint, &folder, err);
    ferry_journal_close(&folder.journal, 0);
    ferry_free(folder.prefix);
    for (int i = 0; i < folder.count; i++)
        free(folder.files[i]);
    free(folder.files);
    return status;
}
