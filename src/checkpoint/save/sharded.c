/*
 * Each rank writes a hidden file under a random number, and the commit renames them all as any save
 * renames its own shards. No rank holds the journal meanwhile, so a failed save keeps no other out.
 *
 * Instead each save holds a shared lock on the folder. Whoever can lock the folder alone knows that
 * the ranks' hidden files there belong to no save, and removes them.
 */
#include <tensorferry/sharded.h>

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/options.h"
#include "checkpoint/pieces.h"
#include "checkpoint/save/replace.h"
#include "checkpoint/save/temp_file.h"

#define DRAFT_PREFIX ".rank-"

struct ferry_sharded_save {
    ferry_destination destination;
    unsigned fork_count;
};

static ferry_status read_options(const ferry_save_options *options, ferry_save_options *chosen,
                                 ferry_error *err)
{
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_save_options, chosen, options, err));
    if (chosen->max_shard_bytes != 0 || chosen->float_dtype != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a sharded save takes no max_shard_bytes or float_dtype: set both to 0");
    return FERRY_CHECK_FLAGS(ferry_save_options, chosen->flags, FERRY_SAVE_NOT_DURABLE, 0, err);
}

static ferry_file_name draft_name(uint64_t number)
{
    ferry_file_name name;
    snprintf(name.text, sizeof(name.text), DRAFT_PREFIX "%016" PRIx64 FERRY_TEMP_FILE_SUFFIX,
             number);
    return name;
}

static bool is_draft_name(const char *name)
{
    return strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0 &&
           strcmp(name, draft_name(strtoull(name + strlen(DRAFT_PREFIX), NULL, 16)).text) == 0;
}

static ferry_status choose_number(uint64_t *number, ferry_error *err)
{
    if (getentropy(number, sizeof(*number)) != 0)
        return ferry_fail_errno(err, errno, "cannot choose a name for a shard");
    return FERRY_OK;
}

/* ---- Beginning and ending ---- */

/* What this fails to remove, the next save tries again. */
static void remove_drafts(const ferry_destination *to)
{
    ferry_folder folder = {0};
    ferry_folder_list(to->folder_path, &folder, NULL);
    for (size_t i = 0; i < folder.count; i++) {
        if (is_draft_name(folder.entries[i].name))
            ferry_destination_remove(to, folder.entries[i].name);
    }
    ferry_folder_free(&folder);
}

static ferry_status require_rename(const ferry_destination *to, ferry_error *err)
{
    uint64_t number = 0;
    FERRY_TRY(choose_number(&number, err));
    ferry_temp_file probe = {.name = draft_name(number), .hidden = draft_name(~number)};
    bool can_rename = false;
    const ferry_status status = ferry_temp_file_try_rename(&probe, to, &can_rename, err);
    ferry_temp_file_remove(&probe, to);
    if (status != FERRY_OK || can_rename)
        return status;
    return ferry_fail(err, FERRY_E_IO,
                      "several ranks cannot save to %s, since its file system cannot rename",
                      to->folder_path);
}

static ferry_status begin(ferry_destination *to, const char *path,
                          const ferry_save_options *options, ferry_error *err)
{
    FERRY_TRY(ferry_destination_open_for_shards(to, path, options, err));
    /*
     * Some file systems have no locks, or only within a machine. A save that loses its shards to
     * another for that reason fails at its commit.
     */
    if (flock(to->folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        remove_drafts(to);
    flock(to->folder, LOCK_SH | LOCK_NB);
    return require_rename(to, err);
}

ferry_status ferry_sharded_save_begin(const char *path, const ferry_save_options *options,
                                      ferry_sharded_save **save, ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    FERRY_REQUIRE(save, err);
    ferry_save_options chosen;
    FERRY_TRY(read_options(options, &chosen, err));
    ferry_sharded_save *begun = ferry_calloc(1, sizeof(*begun), err);
    if (begun == NULL)
        return FERRY_E_NOMEM;
    begun->fork_count = ferry_fork_count();
    const ferry_status status = begin(&begun->destination, path, &chosen, err);
    if (status == FERRY_OK)
        *save = begun;
    else
        ferry_sharded_save_release(begun);
    return status;
}

void ferry_sharded_save_release(ferry_sharded_save *save)
{
    if (save == NULL)
        return;
    const ferry_destination *to = &save->destination;
    /* A forked child shares the lock, so only the parent changes it, and a close would not do. */
    if (to->folder_path != NULL && save->fork_count == ferry_fork_count()) {
        if (flock(to->folder, LOCK_EX | LOCK_NB) == 0)
            remove_drafts(to);
        flock(to->folder, LOCK_UN);
    }
    ferry_destination_close(&save->destination);
    ferry_free(save);
}

/* ---- A rank's shard ---- */

static ferry_status write_draft(const ferry_destination *to, const ferry_manifest *manifest,
                                uint64_t *shard, ferry_error *err)
{
    uint64_t number = 0;
    FERRY_TRY(choose_number(&number, err));
    ferry_temp_file draft = {.name = draft_name(number), .hidden = draft_name(number)};
    ferry_copy_options copy = manifest->copy;
    copy.struct_size = sizeof(copy);
    const ferry_status status = ferry_temp_file_write(&draft, to, manifest->shards, &copy, err);
    if (status == FERRY_OK)
        *shard = number;
    else
        ferry_temp_file_remove(&draft, to);
    return status;
}

static ferry_status write_entries(const char *path, const ferry_entry *entries, size_t count,
                                  const ferry_save_options *options, uint64_t *shard,
                                  ferry_error *err)
{
    ferry_manifest manifest = {0};
    ferry_destination to = {.folder = -1};
    ferry_status status =
        ferry_manifest_make(&manifest, entries, count, options, FERRY_SAVE_NOT_DURABLE, err);
    if (status == FERRY_OK)
        status = ferry_destination_open_for_shards(&to, path, &manifest.options, err);
    if (status == FERRY_OK)
        status = write_draft(&to, &manifest, shard, err);
    ferry_destination_close(&to);
    ferry_manifest_free(&manifest);
    return status;
}

ferry_status ferry_sharded_save_write(const char *path, const ferry_piece *pieces, size_t count,
                                      const ferry_save_options *options, uint64_t *shard,
                                      ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    if (count > 0)
        FERRY_REQUIRE(pieces, err);
    FERRY_REQUIRE(shard, err);
    FERRY_TRY(read_options(options, &(ferry_save_options){0}, err));
    ferry_entry *entries = ferry_calloc(count, sizeof(*entries), err);
    if (entries == NULL)
        return FERRY_E_NOMEM;
    size_t stored = 0;
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        status = ferry_piece_entry(&pieces[i], &entries[stored], err);
        if (status != FERRY_OK)
            ferry_error_blame_tensor(err, pieces[i].name, i);
        stored += entries[stored].name != NULL;
    }
    if (status == FERRY_OK)
        status = write_entries(path, entries, stored, options, shard, err);
    for (size_t i = 0; i < stored; i++)
        ferry_free((void *)entries[i].name);
    ferry_free(entries);
    return status;
}

/* ---- Committing ---- */

static ferry_status open_drafts(ferry_checkpoint *drafts, const ferry_destination *to,
                                const uint64_t *shards, size_t count, ferry_error *err)
{
    const ferry_path folder = ferry_path_join(to->folder_path, "");
    for (size_t i = 0; i < count; i++) {
        const ferry_file_name name = draft_name(shards[i]);
        const ferry_status status =
            ferry_checkpoint_open_shards(drafts, folder.text, &(const char *){name.text}, 1, err);
        if (status == FERRY_E_NOT_FOUND)
            return ferry_fail(err, status,
                              "%s lacks shard %zu of %zu: its rank wrote to another folder or "
                              "disk, or the file was removed",
                              to->folder_path, i + 1, count);
        FERRY_TRY(status);
    }
    return ferry_checkpoint_read_shards(drafts, NULL, err);
}

/* A shard with no tensors is left out, since the index could not list it. */
static ferry_status list_drafts(ferry_manifest *manifest, const ferry_checkpoint *drafts,
                                const ferry_destination *to, ferry_error *err)
{
    const ferry_entry *entry = drafts->entries;
    size_t left = drafts->entry_count;
    for (size_t i = 0; i < drafts->shard_count; i++) {
        const ferry_shard *shard = &drafts->shards[i];
        size_t count = 0;
        while (count < left && entry[count].view.file == shard->file)
            count++;
        if (count == 0) {
            ferry_destination_remove(to, shard->name);
            continue;
        }
        FERRY_TRY(ferry_manifest_add_written(manifest, shard->name, entry, count, err));
        entry += count;
        left -= count;
    }
    return FERRY_OK;
}

static ferry_status survey_drafts(ferry_manifest *manifest, const ferry_destination *to,
                                  const uint64_t *shards, size_t count, ferry_error *err)
{
    ferry_checkpoint *drafts = ferry_checkpoint_create(to->folder_path, err);
    if (drafts == NULL)
        return FERRY_E_NOMEM;
    ferry_status status = open_drafts(drafts, to, shards, count, err);
    if (status == FERRY_OK)
        status = list_drafts(manifest, drafts, to, err);
    if (status == FERRY_OK)
        status = ferry_checkpoint_read_section(drafts, manifest->section, err);
    ferry_checkpoint_close(drafts);
    if (status == FERRY_E_FORMAT)
        ferry_error_prefix(err, "cannot save to %s", to->folder_path);
    return ferry_as_writers_fault(status, err);
}

static ferry_status replace(const ferry_destination *to, const ferry_manifest *manifest,
                            ferry_error *err)
{
    ferry_save_lock save_lock = {0};
    ferry_progress progress = {.copy = manifest->copy, .is_superseded = &save_lock.is_superseded};
    ferry_status status = ferry_save_lock_enqueue(&save_lock, to, false, err);
    if (status == FERRY_OK)
        status = ferry_checkpoint_replace(&save_lock, manifest, &progress, err);
    ferry_save_lock_release(&save_lock);
    return status;
}

ferry_status ferry_sharded_save_commit(ferry_sharded_save *save, const uint64_t *shards,
                                       size_t count, const ferry_save_options *options,
                                       ferry_error *err)
{
    FERRY_REQUIRE(save, err);
    if (count > 0)
        FERRY_REQUIRE(shards, err);
    FERRY_TRY(ferry_fork_check(save->fork_count, "save", err));
    ferry_manifest manifest = {0};
    ferry_status status = read_options(options, &manifest.options, err);
    if (status == FERRY_OK)
        status = ferry_manifest_make_for_written(&manifest, err);
    if (status == FERRY_OK)
        status = survey_drafts(&manifest, &save->destination, shards, count, err);
    if (status == FERRY_OK) {
        save->destination.is_durable = (manifest.options.flags & FERRY_SAVE_NOT_DURABLE) == 0;
        status = replace(&save->destination, &manifest, err);
    }
    ferry_manifest_free(&manifest);
    return status;
}
