/*
 * Every file is first written as a temporary file. Then, with the folder flushed between the steps:
 *
 *     to shards:    rename the shards;  rename the index;  remove the single file
 *     to one file:  rename the file;  remove the index
 *
 * Readers differ in whether they prefer the single file or the index. Each changes over at one of
 * the last two steps, and sees a whole checkpoint throughout. Only after both do the old shards go.
 */
#include "checkpoint/save/replace.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/alloc.h"
#include "checkpoint/save/cleanup.h"
#include "checkpoint/save/temp_file.h"

typedef struct change {
    const ferry_destination *to;
    const ferry_manifest *manifest;
    ferry_journal *journal;
    bool is_nested;      /* this save interrupted another, which holds the journal open */
    size_t first_record; /* where this save's records begin in the journal */
    size_t records_end;
    ferry_cleanup cleanup;
    bool has_index; /* the new checkpoint has one, which is the last of temp_files */
    bool can_rename;
    ferry_temp_file probe;
    ferry_temp_file *temp_files; /* one for each shard, and for the index */
    size_t temp_file_count;
    size_t placed; /* how many temp_files have their final names */
} change;

/* The progress function may run a nested save, which closes the journal if it opens it. */
static ferry_status lock_journal(change *c, ferry_progress *progress, ferry_error *err)
{
    for (;;) {
        const ferry_status status = ferry_journal_open(c->journal, err);
        if (status != FERRY_E_BUSY)
            return status;
        FERRY_TRY(ferry_progress_check(progress, err));
        usleep(FERRY_PROGRESS_INTERVAL_NS / FERRY_MICROSECOND);
    }
}

/* ---- Preparing ---- */

/* A file of the checkpoint that is being replaced, or NULL if there is none. */
static const char *find_old_file(const ferry_destination *to)
{
    if (ferry_destination_has(to, to->index.text))
        return to->index.text;
    return ferry_destination_has(to, to->single.text) ? to->single.text : NULL;
}

/* Some mounts of object stores have no rename, and only trying one tells. */
static ferry_status probe_rename(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    c->probe.hidden = ferry_temp_file_name(to, "probe", 0);
    c->probe.name = ferry_temp_file_name(to, "probe", 1);
    FERRY_TRY(ferry_journal_add(c->journal, FERRY_RECORD_TEMP_FILE, c->probe.hidden.text, err));
    FERRY_TRY(ferry_journal_add(c->journal, FERRY_RECORD_TEMP_FILE, c->probe.name.text, err));
    FERRY_TRY(ferry_temp_file_try_rename(&c->probe, to, &c->can_rename, err));
    ferry_temp_file_remove(&c->probe, to); /* if this fails, clear_up() tries again */
    const char *old = c->can_rename ? NULL : find_old_file(to);
    if (old == NULL)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_IO,
                      "cannot replace %s/%s safely, since its file system cannot rename: remove "
                      "it first, or save to a new path",
                      to->folder_path, old);
}

/* A tag for the shards' names. It need only differ from the tags of earlier saves. */
static void choose_tag(char *tag, size_t room)
{
    const uint64_t hash = (ferry_now_ns() + (uint64_t)getpid()) * UINT64_C(0x9e3779b97f4a7c15);
    snprintf(tag, room, "-%0*" PRIx64, FERRY_TAG_DIGITS, hash >> 32);
}

/*
 * Only the first checkpoint at a path gets the usual names. If a name came back, a reader that
 * still had the index from two saves ago would mix the shards of both.
 */
static ferry_status name_shards(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    const size_t count = c->manifest->shard_count;
    char tag[24] = "";
    if (c->is_nested || find_old_file(to) != NULL)
        choose_tag(tag, sizeof(tag));
    for (size_t named = 0; named < count;) {
        char *name = c->temp_files[named++].name.text;
        if (snprintf(name, NAME_MAX + 1, "%.*s%s-%05zu-of-%05zu" FERRY_WEIGHTS_SUFFIX,
                     to->stem_length, to->single.text, tag, named, count) > NAME_MAX)
            return ferry_fail_errno(err, ENAMETOOLONG, "cannot name the shards of %s",
                                    to->index.text);
        if (ferry_destination_has(to, name)) {
            choose_tag(tag, sizeof(tag));
            named = 0;
        }
    }
    for (size_t i = 0; i < count; i++) {
        FERRY_TRY(ferry_journal_add(c->journal, FERRY_RECORD_NEW, c->temp_files[i].name.text, err));
        FERRY_TRY(ferry_cleanup_keep(&c->cleanup, c->temp_files[i].name.text, err));
    }
    return FERRY_OK;
}

static ferry_status name_temp_files(change *c, ferry_error *err)
{
    const size_t count = c->manifest->shard_count + c->has_index;
    c->temp_files = ferry_calloc(count, sizeof(*c->temp_files), err);
    if (c->temp_files == NULL)
        return FERRY_E_NOMEM;
    c->temp_file_count = count;
    c->temp_files[count - 1].name = c->has_index ? c->to->index : c->to->single;
    if (c->has_index)
        FERRY_TRY(name_shards(c, err));
    for (size_t i = 0; i < count && c->can_rename; i++) {
        const char *written = i < c->manifest->shard_count ? c->manifest->shards[i].written : NULL;
        c->temp_files[i].hidden =
            written != NULL ? ferry_name_join(written, "") : ferry_temp_file_name(c->to, "file", i);
        c->temp_files[i].state = written != NULL ? FERRY_TEMP_FILE_HIDDEN : FERRY_TEMP_FILE_ABSENT;
        FERRY_TRY(ferry_journal_add(c->journal, FERRY_RECORD_TEMP_FILE,
                                    c->temp_files[i].hidden.text, err));
    }
    return FERRY_OK;
}

static ferry_status prepare(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    if (!c->is_nested) /* first, since the files of a killed save may fill the disk */
        ferry_cleanup_remove(&c->cleanup, FERRY_RECORD_TEMP_FILE);
    if (to->kind != FERRY_TO_FILE)
        FERRY_TRY(ferry_cleanup_survey(&c->cleanup, err));
    c->can_rename = c->manifest->section != NULL; /* that was tried before the ranks wrote */
    if (!c->can_rename)
        FERRY_TRY(probe_rename(c, err));
    /* One file must not overwrite a part of the checkpoint that readers are following. */
    const bool is_single_in_use =
        c->cleanup.is_single_a_shard && to->convention != NULL && to->convention->prefers_index;
    c->has_index = c->manifest->shard_count > 1 || c->manifest->section != NULL ||
                   to->kind == FERRY_TO_INDEX || is_single_in_use;
    return name_temp_files(c, err);
}

/* ---- Writing ---- */

static ferry_status make_index(const change *c, ferry_contents *index, ferry_error *err)
{
    const size_t count = c->manifest->shard_count;
    char **names = ferry_malloc(count, sizeof(*names), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < count; i++)
        names[i] = c->temp_files[i].name.text;
    const ferry_status status = ferry_manifest_index(c->manifest, names, index, err);
    ferry_free(names);
    return status;
}

static ferry_status write_shards(const change *c, ferry_progress *progress, ferry_error *err)
{
    const ferry_copy_options options = ferry_progress_options(progress);
    for (size_t i = 0; i < c->manifest->shard_count; i++) {
        const ferry_contents *shard = &c->manifest->shards[i];
        progress->under_way = shard->data_bytes;
        FERRY_TRY(ferry_temp_file_write(&c->temp_files[i], c->to, shard, &options, err));
        progress->done += shard->data_bytes;
        FERRY_TRY(ferry_progress_check(progress, err));
    }
    return FERRY_OK;
}

/*
 * The index is made first, so that one which exceeds a limit fails early. It is written last,
 * because where there is no rename, readers see it at once.
 */
static ferry_status write_temp_files(const change *c, ferry_progress *progress, ferry_error *err)
{
    ferry_contents index = {0};
    ferry_status status = c->has_index ? make_index(c, &index, err) : FERRY_OK;
    if (status == FERRY_OK && c->manifest->section == NULL)
        status = write_shards(c, progress, err);
    if (status == FERRY_OK && c->has_index)
        status =
            ferry_temp_file_write(&c->temp_files[c->temp_file_count - 1], c->to, &index, NULL, err);
    ferry_free(index.text);
    return status;
}

/* ---- Changing over ---- */

static ferry_status place_next(change *c, ferry_error *err)
{
    FERRY_TRY(ferry_temp_file_place(&c->temp_files[c->placed], c->to, err));
    c->placed++;
    return FERRY_OK;
}

static ferry_status change_over(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    const char *other_form = c->has_index ? to->single.text : to->index.text;
    const bool has_other_form =
        to->kind == FERRY_TO_FOLDER && ferry_destination_has(to, other_form);
    if (c->has_index || has_other_form) { /* then a reader or the next save may need the journal */
        if (to->is_durable && fsync(c->journal->fd) != 0)
            return ferry_destination_fail(to, "flush", c->journal->name.text, err);
        FERRY_TRY(ferry_destination_sync(to, err));
    }
    while (c->placed + 1 < c->temp_file_count)
        FERRY_TRY(place_next(c, err));
    if (c->has_index)
        FERRY_TRY(ferry_destination_sync(to, err));
    FERRY_TRY(place_next(c, err));
    FERRY_TRY(ferry_destination_sync(to, err));
    if (!has_other_form)
        return FERRY_OK;
    if (unlinkat(to->folder, other_form, 0) != 0)
        return ferry_destination_fail(to, "remove", other_form, err);
    return ferry_destination_sync(to, err);
}

/* ---- Clearing up. Each function returns false if the next save still needs our records. ---- */

static bool remove_old_files(const change *c)
{
    bool is_clean = !c->is_nested || ferry_cleanup_remove(&c->cleanup, FERRY_RECORD_TEMP_FILE);
    if (c->to->kind != FERRY_TO_FILE) {
        is_clean &= ferry_cleanup_remove(&c->cleanup, FERRY_RECORD_OLD);
        is_clean &= ferry_cleanup_remove(&c->cleanup, FERRY_RECORD_NEW);
    }
    return is_clean;
}

static bool remove_new_files(const change *c)
{
    /* The new files are in place, but a crash could still undo that. So both checkpoints stay. */
    if (c->placed > 0 && c->placed == c->temp_file_count)
        return c->to->kind == FERRY_TO_FILE;
    bool is_clean = c->journal->bytes == c->records_end; /* or a nested save has left files */
    for (size_t i = c->temp_file_count; i > 0; i--)
        is_clean &= ferry_temp_file_remove(&c->temp_files[i - 1], c->to);
    return is_clean;
}

static void clear_up(change *c, ferry_status status)
{
    bool is_clean = ferry_temp_file_remove(&c->probe, c->to);
    is_clean &= status == FERRY_OK ? remove_old_files(c) : remove_new_files(c);
    /* An interrupted save goes on using the journal, unless the nested one has superseded it. */
    if (status == FERRY_OK)
        ferry_journal_close(c->journal, is_clean ? 0 : c->journal->bytes);
    else if (!c->is_nested)
        ferry_journal_close(c->journal, is_clean ? c->first_record : c->journal->bytes);
    ferry_cleanup_free(&c->cleanup);
    ferry_free(c->temp_files);
}

/* `journal` is not open, unless this call is nested in a save that has opened it. */
static ferry_status replace(const ferry_destination *destination, ferry_journal *journal,
                            const ferry_manifest *manifest, ferry_progress *progress,
                            ferry_error *err)
{
    change c = {.to = destination,
                .manifest = manifest,
                .journal = journal,
                .is_nested = journal->fd >= 0,
                .cleanup = {.to = destination, .journal = journal}};
    ferry_status status = c.is_nested ? FERRY_OK : lock_journal(&c, progress, err);
    c.first_record = journal->bytes;
    if (status == FERRY_OK)
        status = prepare(&c, err);
    c.records_end = journal->bytes;
    if (status == FERRY_OK)
        status = write_temp_files(&c, progress, err);
    if (status == FERRY_OK)
        status = change_over(&c, err);
    clear_up(&c, status);
    return status;
}

ferry_status ferry_checkpoint_replace(const ferry_save_lock *save_lock,
                                      const ferry_manifest *manifest, ferry_progress *progress,
                                      ferry_error *err)
{
    ferry_status status = ferry_save_lock_acquire(save_lock, progress, err);
    if (status == FERRY_OK && !save_lock->is_superseded)
        status = replace(save_lock->destination, save_lock->journal, manifest, progress, err);
    if (status == FERRY_OK && ferry_save_lock_is_nested(save_lock))
        ferry_save_lock_supersede(save_lock);
    return ferry_unless_superseded(progress, status);
}
