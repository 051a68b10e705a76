/* The save calls: blocking, and in the background. */
#include <tensorferry/save.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "base/thread.h"
#include "checkpoint/save/companions.h"
#include "checkpoint/save/replace.h"
#include "checkpoint/save/save_lock.h"
#include "checkpoint/save/snapshot.h"

struct ferry_save {
    atomic_uint references;
    atomic_bool is_cancelled;
    unsigned fork_count;
    ferry_save_lock save_lock;
    ferry_error outcome; /* to be read once the save lock is released */

    ferry_manifest manifest;
    ferry_destination destination;
    ferry_snapshot snapshot;
    ferry_progress progress;
};

/* What the save calls have in common. */
typedef struct request {
    const char *path;
    const ferry_entry *tensors;
    size_t count;
    const ferry_save_options *options;
    const ferry_checkpoint *original; /* may be NULL */
    bool is_async;
} request;

/* The caller then calls finish(), also after a failure. */
static ferry_status set_up(ferry_save *save, const request *r, ferry_error *err)
{
    save->destination.folder = -1;
    save->progress.is_superseded = &save->save_lock.is_superseded;
    const unsigned flags = FERRY_SAVE_NOT_DURABLE | FERRY_SAVE_ONE_FILE | FERRY_SAVE_EMPTY_METADATA;
    save->manifest.original = r->original;
    FERRY_TRY(ferry_manifest_make(&save->manifest, r->tensors, r->count, r->options, flags, err));
    save->progress.copy = save->manifest.copy;
    save->progress.total = save->manifest.data_bytes;
    FERRY_TRY(ferry_destination_open(&save->destination, r->path,
                                     r->original != NULL ? &r->original->origin : NULL,
                                     &save->manifest.options, save->manifest.shard_count, err));
    if (save->destination.differs_in_quantization && !save->manifest.dequantizes)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the config.json in %s differs from the model's in quantization_config, "
                          "so the weights would be misread: remove it, or give a new folder",
                          r->path);
    return ferry_save_lock_enqueue(&save->save_lock, &save->destination, r->is_async, err);
}

static void finish(ferry_save *save)
{
    ferry_snapshot_free(&save->snapshot);
    ferry_manifest_free(&save->manifest);
    ferry_destination_close(&save->destination);
    ferry_save_lock_release(&save->save_lock);
}

static ferry_status write_when_locked(ferry_save *save, ferry_error *err)
{
    return ferry_checkpoint_replace(&save->save_lock, &save->manifest, &save->progress, err);
}

static void report_end(const ferry_progress *progress)
{
    if (progress->copy.progress != NULL)
        progress->copy.progress(progress->copy.progress_context, progress->total, progress->total);
}

static bool is_not_cancelled(void *progress)
{
    return ferry_progress_check(progress, NULL) == FERRY_OK;
}

static ferry_status add_companions(ferry_save *save, const request *r, ferry_error *err)
{
    const bool is_durable = save->destination.is_durable;
    /* The original may be on a server. */
    ferry_interrupt interrupt = {.keep_waiting = is_not_cancelled, .context = &save->progress};
    if (ferry_path_is_local(r->original->origin.folder))
        interrupt.keep_waiting = NULL;
    ferry_interrupt_begin(&interrupt);
    ferry_status status = ferry_companions_copy(&r->original->origin, r->path, is_durable, err);
    ferry_interrupt_end(&interrupt);
    if (status == FERRY_OK && save->manifest.dequantizes)
        status = ferry_companions_retire_quantization(r->path, is_durable, err);
    if (status != FERRY_OK)
        ferry_error_prefix(err, "the weights were saved, but not the files that go with them");
    return status;
}

static ferry_status save_now(const request *r, ferry_error *err)
{
    ferry_save save = {0};
    ferry_status status = set_up(&save, r, err);
    if (status == FERRY_OK)
        status = write_when_locked(&save, err);
    if (status == FERRY_OK && r->original != NULL && save.destination.takes_companions)
        status = add_companions(&save, r, err);
    finish(&save);
    if (status == FERRY_OK)
        report_end(&save.progress);
    return status;
}

ferry_status ferry_checkpoint_save(const char *path, const ferry_entry *tensors, size_t count,
                                   const ferry_save_options *options, ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    return save_now(
        &(request){.path = path, .tensors = tensors, .count = count, .options = options}, err);
}

static bool is_at(const char *path, const struct stat *file)
{
    struct stat found;
    return stat(path, &found) == 0 && found.st_dev == file->st_dev && found.st_ino == file->st_ino;
}

/* A safetensors file cannot hold all that another format does, and would have a misleading name. */
static ferry_status protect_original(const ferry_checkpoint *original, const char *path,
                                     ferry_error *err)
{
    struct stat replaced;
    if (stat(path, &replaced) != 0 || !S_ISREG(replaced.st_mode))
        return FERRY_OK;
    const bool is_opened_path = is_at(original->name, &replaced);
    for (size_t i = 0; i < original->shard_count; i++) {
        const ferry_shard *shard = &original->shards[i];
        if (shard->format != &ferry_safetensors &&
            (is_opened_path || is_at(shard->file->path, &replaced)))
            return ferry_fail(err, FERRY_E_INVALID,
                              "%s is the original, which safetensors would replace: give another "
                              "path",
                              path);
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_save_like(const ferry_checkpoint *original, const char *path,
                                        const ferry_entry *tensors, size_t count,
                                        const ferry_save_options *options, ferry_error *err)
{
    FERRY_REQUIRE(original, err);
    FERRY_REQUIRE(path, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    FERRY_TRY(protect_original(original, path, err));
    const request r = {
        .path = path, .tensors = tensors, .count = count, .options = options, .original = original};
    return save_now(&r, err);
}

/* ---- In the background ---- */

static bool is_still_wanted(void *save, uint64_t done, uint64_t total)
{
    (void)done;
    (void)total;
    return !((ferry_save *)save)->is_cancelled;
}

static void *run(void *argument)
{
    ferry_save *save = argument;
    save->outcome.status = write_when_locked(save, &save->outcome);
    finish(save);
    ferry_save_release(save);
    return NULL;
}

static ferry_status take_snapshot(ferry_save *save, ferry_error *err)
{
    FERRY_TRY(ferry_save_locks_await_room(save->manifest.data_bytes, &save->progress, err));
    const ferry_copy_options options = ferry_progress_options(&save->progress);
    FERRY_TRY(ferry_snapshot_take(&save->snapshot, &save->manifest, &options, err));
    save->progress.done = save->progress.total;
    return ferry_progress_check(&save->progress, err);
}

static ferry_status start_thread(ferry_save *save, ferry_error *err)
{
    save->progress = (ferry_progress){.copy = {.stream = FERRY_STREAM_NONE,
                                               .progress = is_still_wanted,
                                               .progress_context = save},
                                      .is_superseded = &save->save_lock.is_superseded};
    save->fork_count = ferry_fork_count();
    atomic_init(&save->references, 2);
    FERRY_TRY(ferry_save_lock_move_to_background(&save->save_lock, err));
    pthread_t thread;
    FERRY_TRY(ferry_thread_start(&thread, "ferry-save", run, save, err));
    pthread_detach(thread);
    return FERRY_OK;
}

static ferry_status start(ferry_save *save, ferry_error *err)
{
    const ferry_progress callers = save->progress;
    /* The interrupted save goes on when this call returns, so a nested save must end first. */
    if (ferry_save_lock_is_nested(&save->save_lock)) {
        FERRY_TRY(write_when_locked(save, err));
        atomic_init(&save->references, 1);
        finish(save);
    } else {
        FERRY_TRY(ferry_unless_superseded(&save->progress, take_snapshot(save, err)));
        FERRY_TRY(start_thread(save, err));
    }
    report_end(&callers);
    return FERRY_OK;
}

ferry_status ferry_checkpoint_save_async(const char *path, const ferry_entry *tensors, size_t count,
                                         const ferry_save_options *options, ferry_save **save,
                                         ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);
    FERRY_REQUIRE(save, err);
    ferry_save *started = ferry_calloc(1, sizeof(*started), err);
    if (started == NULL)
        return FERRY_E_NOMEM;
    const request r = {
        .path = path, .tensors = tensors, .count = count, .options = options, .is_async = true};
    ferry_status status = set_up(started, &r, err);
    if (status == FERRY_OK)
        status = start(started, err);
    if (status == FERRY_OK) {
        *save = started;
        return FERRY_OK;
    }
    finish(started);
    ferry_free(started);
    return status;
}

ferry_status ferry_save_wait(ferry_save *save, uint64_t timeout_ns, ferry_error *err)
{
    FERRY_REQUIRE(save, err);
    if (!save->save_lock.is_released) {
        FERRY_TRY(ferry_fork_check(save->fork_count, "save", err));
        if (!ferry_save_lock_await_release(&save->save_lock, ferry_deadline(timeout_ns)))
            return ferry_fail(err, FERRY_E_TIMEOUT, "the save is still under way");
    }
    return ferry_error_forward(err, &save->outcome);
}

void ferry_save_cancel(ferry_save *save)
{
    if (save != NULL)
        save->is_cancelled = true;
}

void ferry_save_release(ferry_save *save)
{
    if (save != NULL && atomic_fetch_sub(&save->references, 1) == 1)
        ferry_free(save);
}
