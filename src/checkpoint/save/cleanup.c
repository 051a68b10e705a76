#include "checkpoint/save/cleanup.h"

#include <fcntl.h>
#include <string.h>

/* A file that cannot be read as an index lists nothing. */
static ferry_status list_shards(const ferry_destination *to, const char *index, json_t **shards,
                                ferry_error *err)
{
    const ferry_path path = ferry_path_join(to->folder_path, index);
    ferry_error failure;
    ferry_status status = ferry_index_list_shards(path.text, shards, &failure);
    if (status == FERRY_E_IO) /* or a brief fault would leave the old shards for ever */
        status = ferry_index_list_shards(path.text, shards, &failure);
    return status == FERRY_E_NOMEM ? ferry_error_forward(err, &failure) : FERRY_OK;
}

/* A file with no shard number in its name may well be a checkpoint in its own right. */
static bool is_numbered(const char *name)
{
    return ferry_is_weights_name(name) && strstr(name, "-of-") != NULL && strchr(name, '/') == NULL;
}

static ferry_status record_old_shards(ferry_cleanup *c, ferry_error *err)
{
    if (!ferry_destination_has(c->to, c->to->index.text))
        return FERRY_OK;
    json_t *shards = NULL;
    ferry_status status = list_shards(c->to, c->to->index.text, &shards, err);
    c->is_single_a_shard = json_object_get(shards, c->to->single.text) != NULL;
    const char *name = NULL;
    json_t *unused = NULL;
    json_object_foreach (shards, name, unused) {
        if (status == FERRY_OK && is_numbered(name))
            status = ferry_journal_add(c->journal, FERRY_RECORD_OLD, name, err);
    }
    json_decref(shards);
    return status;
}

/* A symbolic link to the index will lead to the new checkpoint, so it needs no old shard. */
static bool is_the_index(const ferry_destination *to, const char *name)
{
    struct stat index;
    struct stat link;
    struct stat target;
    return strcmp(name, to->index.text) == 0 ||
           (fstatat(to->folder, name, &link, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(link.st_mode) &&
            fstatat(to->folder, name, &target, 0) == 0 &&
            fstatat(to->folder, to->index.text, &index, AT_SYMLINK_NOFOLLOW) == 0 &&
            target.st_dev == index.st_dev && target.st_ino == index.st_ino);
}

static ferry_status keep_shards_of_others(ferry_cleanup *c, ferry_error *err)
{
    ferry_listing folder;
    ferry_status status = ferry_listing_open(&folder, c->to->folder_path, err);
    int at = 0;
    for (const char *name;
         status == FERRY_OK && (name = ferry_listing_next(&folder, &at, ferry_is_json_name));) {
        if (!is_the_index(c->to, name))
            status = list_shards(c->to, name, &c->kept, err);
    }
    ferry_listing_close(&folder);
    return status;
}

ferry_status ferry_cleanup_survey(ferry_cleanup *cleanup, ferry_error *err)
{
    FERRY_TRY(record_old_shards(cleanup, err));
    return cleanup->journal->bytes > 0 ? keep_shards_of_others(cleanup, err) : FERRY_OK;
}

ferry_status ferry_cleanup_keep(ferry_cleanup *cleanup, const char *name, ferry_error *err)
{
    if (cleanup->kept == NULL)
        cleanup->kept = json_object();
    if (json_object_set_new_nocheck(cleanup->kept, name, json_null()) != 0)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while listing the old shards");
    return FERRY_OK;
}

/* "<stem>-<number>-of-<total>.safetensors", with or without "-<tag>" after the stem. */
static bool is_named_as_we_name_shards(const ferry_destination *to, const char *name)
{
    const size_t stem = (size_t)to->stem_length;
    ferry_shard_name shard;
    if (!ferry_shard_name_parse(name, &shard) || strncmp(name, to->single.text, stem) != 0 ||
        name[stem] != '-')
        return false;
    const char *tag = name + stem + 1;
    return shard.prefix_length == stem + 1 || (shard.prefix_length == stem + FERRY_TAG_DIGITS + 2 &&
                                               strspn(tag, "0123456789abcdef") == FERRY_TAG_DIGITS);
}

/* What an earlier save left in the journal may be damaged, or wrong, so it is checked. */
static bool may_remove(const ferry_cleanup *c, ferry_record_kind kind, const char *name,
                       bool is_inherited)
{
    if (kind == FERRY_RECORD_TEMP_FILE)
        return name[0] == '.' && ferry_has_suffix(name, FERRY_TEMP_FILE_SUFFIX);
    return json_object_get(c->kept, name) == NULL &&
           (!is_inherited || is_named_as_we_name_shards(c->to, name));
}

bool ferry_cleanup_remove(const ferry_cleanup *cleanup, ferry_record_kind kind)
{
    const ferry_journal *journal = cleanup->journal;
    bool is_clean = true;
    /* Without a lock, what other saves have recorded may still be in use. */
    size_t at = journal->is_locked ? 0 : journal->inherited_bytes;
    for (const char *name; (name = ferry_journal_next(journal, &at, kind)) != NULL;) {
        if (may_remove(cleanup, kind, name, at <= journal->inherited_bytes))
            is_clean &= ferry_destination_remove(cleanup->to, name);
    }
    return is_clean;
}

void ferry_cleanup_free(ferry_cleanup *cleanup)
{
    json_decref(cleanup->kept);
}
