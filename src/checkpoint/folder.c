/* Opening a folder: the checkpoint that its library would read, or else the only one there. */
#include "checkpoint/checkpoint.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "checkpoint/save/journal.h"

static ferry_status add_named(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                              const char *name, ferry_error *err)
{
    return ferry_checkpoint_read_file(checkpoint, ferry_path_join(folder->path, name).text, err);
}

static bool exists(const ferry_listing *folder, const char *name)
{
    return ferry_listing_kind(folder, name) != FERRY_PATH_UNKNOWN;
}

/* ---- A folder that no library would open ---- */

static ferry_status refuse_ambiguous(const ferry_listing *folder, const char *one,
                                     const char *other, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_INVALID,
                      "%s is ambiguous: it holds both %s and %s; give the path of the one to open",
                      folder->path, one, other);
}

static bool has_shard(const ferry_checkpoint *checkpoint, const char *name)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        if (strcmp(ferry_without_dot_slash(checkpoint->shards[i].name), name) == 0)
            return true;
    }
    return false;
}

/* "ema.fp16.safetensors" is a variant of "ema.safetensors.index.json". A leftover shard is not. */
static bool is_variant_of(const char *index, const char *name)
{
    const size_t file_length = ferry_stem_length(index) + strlen(FERRY_WEIGHTS_SUFFIX);
    const bool is_shard = ferry_shard_name_parse(name, &(ferry_shard_name){0}) &&
                          strncmp(name, index, file_length) == 0;
    return strncmp(name, index, strcspn(index, ".") + 1) == 0 && !is_shard;
}

static ferry_status add_only_index(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                                   const char *index, ferry_error *err)
{
    FERRY_TRY(add_named(checkpoint, folder, index, err));
    int at = 0;
    for (const char *name; (name = ferry_listing_next(folder, &at, ferry_is_weights_name));) {
        if (is_variant_of(index, name) && !has_shard(checkpoint, name))
            return refuse_ambiguous(folder, index, name, err);
    }
    return FERRY_OK;
}

/* With no index, the weights must be one file, or one whole set of numbered shards. */
static ferry_status check_one_model(const ferry_listing *folder, const char *first,
                                    ferry_name_filter *is_weights, ferry_error *err)
{
    ferry_shard_name set = {0};
    const bool is_sharded = ferry_numbered_name_parse(first, &set);
    unsigned long present = 0;
    int at = 0;
    for (const char *name; (name = ferry_listing_next(folder, &at, is_weights));) {
        ferry_shard_name shard = {0};
        const bool is_of_set = is_sharded && ferry_numbered_name_parse(name, &shard) &&
                               shard.total == set.total &&
                               shard.prefix_length == set.prefix_length &&
                               strncmp(name, first, set.prefix_length) == 0 &&
                               strcmp(strrchr(name, '.'), strrchr(first, '.')) == 0;
        if (!is_of_set && name != first)
            return refuse_ambiguous(folder, first, name, err);
        present += is_of_set && shard.number == present + 1;
    }
    if (is_sharded && present < set.total)
        return ferry_fail(err, FERRY_E_NOT_FOUND, "%s has %s but lacks shard %lu of %lu",
                          folder->path, first, present + 1, set.total);
    return FERRY_OK;
}

/* The shards of a save that is under way, or was killed, count only once an index lists them. */
static ferry_status hide_new_shards(const ferry_listing *folder, const char *single,
                                    ferry_error *err)
{
    if (!ferry_path_is_local(folder->path))
        return FERRY_OK;
    const int fd = open(folder->path, O_PATH | O_CLOEXEC);
    ferry_journal journal = ferry_journal_for(fd, folder->path, single);
    const ferry_status status = ferry_journal_peek(&journal, err);
    size_t at = 0;
    for (const char *name; (name = ferry_journal_next(&journal, &at, FERRY_RECORD_NEW));)
        ferry_listing_hide(folder, name);
    ferry_journal_close(&journal, 0);
    if (fd >= 0)
        close(fd);
    return status;
}

static void record_stem(ferry_checkpoint *checkpoint, const char *name)
{
    size_t length = ferry_stem_length(name);
    ferry_shard_name shard;
    if (ferry_shard_name_parse(name, &shard) && shard.prefix_length <= length)
        length = shard.prefix_length - (shard.prefix_length > 0);
    ferry_file_name *stem = &checkpoint->origin.stem;
    snprintf(stem->text, sizeof(stem->text), "%.*s", (int)length, name);
    /* An adapter beside a variant of a pickled model must not pass for that model. */
    if (strcmp(stem->text, ferry_peft.stem) == 0)
        checkpoint->origin.facts.convention = &ferry_peft;
}

static ferry_status open_all(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                             ferry_name_filter *filter, ferry_error *err)
{
    const char **names = ferry_malloc((size_t)folder->count + 1, sizeof(*names), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    size_t count = 0;
    for (int at = 0; (names[count] = ferry_listing_next(folder, &at, filter)) != NULL;)
        count++;
    const ferry_status status =
        ferry_checkpoint_open_shards(checkpoint, folder->prefix, names, count, err);
    ferry_free(names);
    return status;
}

static ferry_status add_only_safetensors(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                                         ferry_error *err)
{
    int at = 0;
    const char *index = ferry_listing_next(folder, &at, ferry_is_index_name);
    if (index != NULL) {
        const char *second = ferry_listing_next(folder, &at, ferry_is_index_name);
        record_stem(checkpoint, index);
        return second != NULL ? refuse_ambiguous(folder, index, second, err)
                              : add_only_index(checkpoint, folder, index, err);
    }

    const char *name = ferry_listing_first(folder, ferry_is_weights_name);
    FERRY_TRY(check_one_model(folder, name, ferry_is_weights_name, err));
    record_stem(checkpoint, name);
    FERRY_TRY(open_all(checkpoint, folder, ferry_is_weights_name, err));
    return ferry_checkpoint_read_shards(checkpoint, NULL, err);
}

static ferry_status add_only_other(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                                   ferry_error *err)
{
    int at = 0;
    const char *index = ferry_listing_next(folder, &at, ferry_is_pickle_index_name);
    if (index != NULL) {
        const char *second = ferry_listing_next(folder, &at, ferry_is_pickle_index_name);
        return second != NULL ? refuse_ambiguous(folder, index, second, err)
                              : add_named(checkpoint, folder, index, err);
    }

    const char *name = ferry_listing_first(folder, ferry_is_other_weights_name);
    if (name == NULL)
        return ferry_fail(err, FERRY_E_NOT_FOUND,
                          "%s holds no safetensors file, nor weights of PyTorch, GGUF or NumPy; "
                          "for those in a subfolder or under another name, give their path",
                          folder->path);
    FERRY_TRY(check_one_model(folder, name, ferry_is_other_weights_name, err));
    checkpoint->origin.only_file = ferry_name_join(name, "");
    FERRY_TRY(open_all(checkpoint, folder, ferry_is_other_weights_name, err));
    FERRY_TRY(ferry_checkpoint_complete_split(checkpoint, err));
    return ferry_checkpoint_read_shards(checkpoint, NULL, err);
}

/* ---- A library's folder ---- */

/* A library that saves one file over shards removes the shards, but leaves their index. */
static ferry_status check_for_shards(const ferry_listing *folder, const char *index, bool *has_all,
                                     ferry_error *err)
{
    json_t *shards = NULL;
    const ferry_status status =
        ferry_index_list_shards(ferry_path_join(folder->path, index).text, &shards, err);
    *has_all = true;
    for (void *at = json_object_iter(shards); at != NULL; at = json_object_iter_next(shards, at))
        *has_all &= exists(folder, json_object_iter_key(at));
    json_decref(shards);
    return status;
}

static bool has_file_or_index(const ferry_listing *folder, const char *single)
{
    return ferry_listing_has(folder, single) ||
           ferry_listing_has(folder, ferry_name_join(single, FERRY_INDEX_SUFFIX).text);
}

static ferry_status add_file_or_index(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                                      const ferry_convention *convention, const char *single,
                                      ferry_error *err)
{
    const ferry_file_name index = ferry_name_join(single, FERRY_INDEX_SUFFIX);
    bool follows_index = !ferry_listing_has(folder, single);
    if (!follows_index && convention->prefers_index && ferry_listing_has(folder, index.text))
        FERRY_TRY(check_for_shards(folder, index.text, &follows_index, err));
    return add_named(checkpoint, folder, follows_index ? index.text : single, err);
}

static ferry_status add_model(ferry_checkpoint *checkpoint, const ferry_listing *folder,
                              ferry_error *err)
{
    ferry_folder_facts *facts = &checkpoint->origin.facts;
    FERRY_TRY(ferry_folder_examine(folder, facts, err));
    if (facts->configured.text[0] != '\0' && exists(folder, facts->configured.text))
        return add_named(checkpoint, folder, facts->configured.text, err);

    const ferry_convention *convention =
        facts->convention != NULL ? facts->convention : &ferry_transformers;
    const ferry_file_name single = ferry_name_join(convention->stem, FERRY_WEIGHTS_SUFFIX);
    if (has_file_or_index(folder, single.text))
        return add_file_or_index(checkpoint, folder, convention, single.text, err);

    /* The library reads its pickle, and not an adapter or a head that is stored beside it. */
    const ferry_file_name pickle = ferry_name_join(convention->pickle_stem, FERRY_PICKLE_SUFFIX);
    if (has_file_or_index(folder, pickle.text))
        return add_file_or_index(checkpoint, folder, convention, pickle.text, err);

    const bool has_index = ferry_listing_first(folder, ferry_is_index_name) != NULL;
    if (!has_index)
        FERRY_TRY(hide_new_shards(folder, single.text, err));
    if (has_index || ferry_listing_first(folder, ferry_is_weights_name) != NULL)
        return add_only_safetensors(checkpoint, folder, err);
    return add_only_other(checkpoint, folder, err);
}

ferry_status ferry_checkpoint_read_folder(ferry_checkpoint *checkpoint, const char *path,
                                          ferry_error *err)
{
    ferry_path absolute;
    const bool has_absolute = ferry_path_is_local(path) && realpath(path, absolute.text) != NULL;
    checkpoint->origin.folder = ferry_format(err, "%s", has_absolute ? absolute.text : path);
    if (checkpoint->origin.folder == NULL)
        return FERRY_E_NOMEM;
    ferry_listing folder;
    ferry_status status = ferry_listing_open(&folder, path, err);
    if (status == FERRY_OK)
        status = add_model(checkpoint, &folder, err);
    ferry_listing_close(&folder);
    return status;
}
