/*
 * Every file is first written as a draft. Then, with the folder flushed between the steps:
 *
 *     to shards:    rename the shards;  RENAME THE INDEX;  remove the single file
 *     to one file:  RENAME THE FILE;  or where there is an index, rename it and REMOVE THE INDEX
 *
 * A reader follows the index if there is one, so the step in capitals is the change-over. A reader
 * that prefers the single file, as transformers does, changes over at its neighbour. Only after
 * both do the old shards go.
 */
#include "checkpoint/replace.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "checkpoint/draft.h"

typedef struct change {
    const ferry_destination *to;
    const ferry_manifest *manifest;
    ferry_journal journal;
    bool has_index;      /* the new checkpoint; then the last draft is that */
    ferry_draft *drafts; /* one for each shard */
    size_t draft_count;
    size_t renamed;
} change;

static ferry_status note(change *c, ferry_record_kind kind, const char *name, ferry_error *err)
{
    return ferry_journal_add(&c->journal, kind, name, c->to->folder_path, err);
}

static ferry_status lock(change *c, ferry_progress *progress, ferry_error *err)
{
    for (;;) {
        const ferry_status status = ferry_journal_open(&c->journal, c->to->folder_path, err);
        if (status != FERRY_E_BUSY)
            return status;
        FERRY_TRY(ferry_progress_check(progress, err));
        usleep(FERRY_PROGRESS_INTERVAL_NS / FERRY_MICROSECOND);
    }
}

static bool is_new(const change *c, const char *name)
{
    for (size_t i = 0; i < c->draft_count; i++) {
        if (strcmp(c->drafts[i].name.text, name) == 0)
            return true;
    }
    return false;
}

/* A journal that was damaged or planted must not cost anyone another file. */
static bool is_ours_to_remove(const change *c, ferry_record_kind kind, const char *name)
{
    const size_t stem = (size_t)c->to->stem_length;
    if (kind == FERRY_RECORD_DRAFT)
        return name[0] == '.' && ferry_has_suffix(name, ".draft");
    return ferry_is_numbered_shard(name) && strncmp(name, c->to->single.text, stem) == 0 &&
           name[stem] == '-' && strchr(name, '/') == NULL && !is_new(c, name);
}

static bool remove_file(const change *c, const char *name)
{
    return unlinkat(c->to->folder, name, 0) == 0 || errno == ENOENT;
}

/* False if one stays. Without a lock, what other saves have recorded may still be in use. */
static bool remove_recorded(const change *c, ferry_record_kind kind)
{
    bool is_clean = true;
    size_t at = c->journal.is_locked ? 0 : c->journal.inherited_bytes;
    for (const char *name; (name = ferry_journal_next(&c->journal, &at, kind)) != NULL;)
        is_clean &= !is_ours_to_remove(c, kind, name) || remove_file(c, name);
    return is_clean;
}

/* ---- Preparing ---- */

static ferry_status note_old_shards(change *c, const ferry_checkpoint *old, ferry_error *err)
{
    /* One file would overwrite a part of it. */
    c->has_index |= ferry_checkpoint_has_shard(old, c->to->single.text);
    for (size_t i = 0; i < old->shard_count; i++)
        FERRY_TRY(note(c, FERRY_RECORD_OLD, old->shards[i].name, err));
    return FERRY_OK;
}

/* Only the index that is being replaced can prove that a shard belongs to the old checkpoint. */
static ferry_status survey(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    if (!ferry_destination_has(to, to->index.text))
        return FERRY_OK;
    char path[PATH_MAX + sizeof(to->index)];
    snprintf(path, sizeof(path), "%s/%s", to->folder_path, to->index.text);
    ferry_checkpoint *old = NULL;
    ferry_error failure;
    ferry_status status = ferry_checkpoint_open(path, NULL, &old, &failure);
    if (status == FERRY_E_IO) /* a passing fault would strand them for good */
        status = ferry_checkpoint_open(path, NULL, &old, &failure);
    if (status != FERRY_OK)
        return status == FERRY_E_NOMEM ? ferry_error_forward(err, &failure) : FERRY_OK;
    status = note_old_shards(c, old, err);
    ferry_checkpoint_close(old);
    return status;
}

/* It need only differ from those of the saves before. */
static void choose_mark(char *mark, size_t room)
{
    const uint64_t stirred = (ferry_now_ns() + (uint64_t)getpid()) * UINT64_C(0x9e3779b97f4a7c15);
    snprintf(mark, room, "-%08" PRIx64, stirred >> 32);
}

/*
 * Only the first checkpoint at a path gets the usual names. If a name came back, a reader that
 * still had the index from two saves ago would mix the shards of both.
 */
static ferry_status name_shards(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    const size_t count = c->manifest->shard_count;
    char mark[24] = "";
    if (ferry_destination_has(to, to->index.text) || ferry_destination_has(to, to->single.text))
        choose_mark(mark, sizeof(mark));
    for (size_t named = 0; named < count;) {
        char *name = c->drafts[named++].name.text;
        if (snprintf(name, NAME_MAX + 1, "%.*s%s-%05zu-of-%05zu" FERRY_WEIGHTS_SUFFIX,
                     c->to->stem_length, c->to->single.text, mark, named, count) > NAME_MAX)
            return ferry_fail_errno(err, ENAMETOOLONG, "cannot name the shards of %s",
                                    c->to->index.text);
        if (ferry_destination_has(c->to, name)) {
            choose_mark(mark, sizeof(mark));
            named = 0;
        }
    }
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(note(c, FERRY_RECORD_NEW, c->drafts[i].name.text, err));
    return FERRY_OK;
}

static ferry_status prepare(change *c, ferry_error *err)
{
    remove_recorded(c, FERRY_RECORD_DRAFT); /* first, since they may fill the disk */
    c->has_index = c->manifest->shard_count > 1 || c->to->kind == FERRY_TO_INDEX;
    if (c->to->kind != FERRY_TO_FILE)
        FERRY_TRY(survey(c, err));

    const size_t count = c->manifest->shard_count + c->has_index;
    c->drafts = ferry_calloc(count, sizeof(*c->drafts), err);
    if (c->drafts == NULL)
        return FERRY_E_NOMEM;
    c->draft_count = count;
    c->drafts[count - 1].name = c->has_index ? c->to->index : c->to->single;
    const uint64_t stamp = ferry_now_ns();
    for (size_t i = 0; i < count; i++) {
        char ending[48];
        snprintf(ending, sizeof(ending), "%" PRIx64 "-%zu.draft", stamp, i);
        c->drafts[i].hidden = ferry_hidden_name(c->to->single.text, ending);
        FERRY_TRY(note(c, FERRY_RECORD_DRAFT, c->drafts[i].hidden.text, err));
    }
    return c->has_index ? name_shards(c, err) : FERRY_OK;
}

/* ---- Writing ---- */

static ferry_status write_index(const change *c, ferry_error *err)
{
    const size_t count = c->manifest->shard_count;
    char **names = ferry_malloc(count, sizeof(*names), err);
    if (names == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < count; i++)
        names[i] = c->drafts[i].name.text;
    ferry_contents index = {0};
    ferry_status status = ferry_manifest_index(c->manifest, names, &index, err);
    if (status == FERRY_OK)
        status = ferry_draft_write(&c->drafts[count], c->to, &index, NULL, err);
    ferry_free(index.text);
    ferry_free(names);
    return status;
}

static ferry_status write_drafts(const change *c, ferry_progress *progress, ferry_error *err)
{
    if (c->has_index)
        FERRY_TRY(write_index(c, err));
    const ferry_copy_options options = ferry_progress_options(progress);
    for (size_t i = 0; i < c->manifest->shard_count; i++) {
        const ferry_contents *shard = &c->manifest->shards[i];
        FERRY_TRY(ferry_draft_write(&c->drafts[i], c->to, shard, &options, err));
        progress->done += shard->data_bytes;
        FERRY_TRY(ferry_progress_check(progress, err));
    }
    return FERRY_OK;
}

/* ---- Changing over ---- */

static ferry_status rename_next(change *c, ferry_error *err)
{
    const ferry_draft *draft = &c->drafts[c->renamed];
    if (renameat(c->to->folder, draft->hidden.text, c->to->folder, draft->name.text) != 0)
        return ferry_destination_fail(c->to, "put in place", draft->name.text, err);
    c->renamed++;
    return FERRY_OK;
}

static ferry_status change_over(change *c, ferry_error *err)
{
    const ferry_destination *to = c->to;
    const char *rival = c->has_index ? to->single.text : to->index.text;
    const bool has_rival = to->kind == FERRY_TO_FOLDER && ferry_destination_has(to, rival);
    if (c->has_index || has_rival) { /* then a reader may need the journal */
        if (to->is_durable && fsync(c->journal.fd) != 0)
            return ferry_destination_fail(to, "flush", c->journal.name.text, err);
        FERRY_TRY(ferry_destination_sync(to, err));
    }
    while (c->renamed + 1 < c->draft_count)
        FERRY_TRY(rename_next(c, err));
    if (c->has_index)
        FERRY_TRY(ferry_destination_sync(to, err));
    FERRY_TRY(rename_next(c, err));
    FERRY_TRY(ferry_destination_sync(to, err));
    if (!has_rival)
        return FERRY_OK;
    if (unlinkat(to->folder, rival, 0) != 0)
        return ferry_destination_fail(to, "remove", rival, err);
    return ferry_destination_sync(to, err);
}

/* Returns how much of the journal the next save still needs. */
static size_t clear_up(const change *c, ferry_status status)
{
    if (status == FERRY_OK && c->to->kind == FERRY_TO_FILE)
        return 0;
    if (status == FERRY_OK) {
        const bool has_no_old = remove_recorded(c, FERRY_RECORD_OLD);
        return remove_recorded(c, FERRY_RECORD_NEW) && has_no_old ? 0 : c->journal.bytes;
    }
    /* Either checkpoint may be the one that lasts, so both stay. */
    if (c->renamed > 0 && c->renamed == c->draft_count)
        return c->to->kind != FERRY_TO_FILE ? c->journal.bytes : 0;

    bool is_clean = true;
    for (size_t i = 0; c->drafts != NULL && i < c->draft_count; i++) {
        const ferry_draft *draft = &c->drafts[i];
        is_clean &= remove_file(c, i < c->renamed ? draft->name.text : draft->hidden.text);
    }
    return is_clean ? c->journal.inherited_bytes : c->journal.bytes;
}

ferry_status ferry_checkpoint_replace(const ferry_destination *destination,
                                      const ferry_manifest *manifest, ferry_progress *progress,
                                      ferry_error *err)
{
    change c = {.to = destination,
                .manifest = manifest,
                .journal = ferry_journal_for(destination->folder, destination->single.text)};
    ferry_status status = lock(&c, progress, err);
    if (status == FERRY_OK)
        status = prepare(&c, err);
    if (status == FERRY_OK)
        status = write_drafts(&c, progress, err);
    if (status == FERRY_OK)
        status = change_over(&c, err);
    ferry_journal_close(&c.journal, clear_up(&c, status));
    ferry_free(c.drafts);
    return status;
}
