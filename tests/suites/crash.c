/* A save that is killed, or fails, at each of its calls to the disk in turn. */
#include <dirent.h>
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/disk.h"
#include "support/files.h"
#include "support/weights.h"

#define INDEX "model.safetensors.index.json"

typedef enum form {
    NOTHING,
    ONE_FILE,
    SHARDS,
    SHARDS_WITH_NO_INDEX,
    INDEX_OF_THE_ONE_FILE,
    FORMS
} form;

static weights *old;
static weights *fresh;
static long calls_left;
static bool has_nameless_files;

static void for_each_file(const char *folder, void (*visit)(const char *path))
{
    DIR *listing = opendir(folder);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the listing is this thread's
    for (const struct dirent *file; (file = readdir(listing)) != NULL;) {
        char path[300];
        snprintf(path, sizeof(path), "%s/%s", folder, file->d_name);
        if (file->d_name[strspn(file->d_name, ".")] != '\0')
            visit(path);
    }
    closedir(listing);
}

static void remove_file(const char *path)
{
    unlink(path);
}

static void copy_to_k(const char *path)
{
    char copy[300];
    snprintf(copy, sizeof(copy), "k%s", path + 1);
    size_t bytes = 0;
    unsigned char *data = read_file(path, &bytes);
    write_file(copy, data, bytes);
    free(data);
}

static ferry_status save_quickly(const weights *w, const char *path, form as)
{
    ferry_save_options options = weights_options(w, as == SHARDS || as == SHARDS_WITH_NO_INDEX);
    options.flags = FERRY_SAVE_NOT_DURABLE;
    return ferry_checkpoint_save(path, w->entries, w->count, &options, &error);
}

static void set_up_folder(form as)
{
    for_each_file("m", remove_file);
    for_each_file("k", remove_file);
    if (as != NOTHING)
        OK(save_quickly(old, "m", as));
    if (as == SHARDS_WITH_NO_INDEX)
        unlink("m/" INDEX);
    if (as == INDEX_OF_THE_ONE_FILE)
        write_json("m/" INDEX, "{'weight_map':{'t0':'model.safetensors'}}");
}

/* As transformers reads a folder: the one file if it is there, and otherwise the index. */
static const char *what_others_open(const char *folder)
{
    static char path[64];
    snprintf(path, sizeof(path), "%s/model.safetensors", folder);
    if (access(path, F_OK) != 0)
        snprintf(path, sizeof(path), "%s/" INDEX, folder);
    return path;
}

static void expect_either(const char *path, bool may_be_absent)
{
    if (weights_are_at(old, path) || weights_are_at(fresh, path))
        return;
    if (!may_be_absent)
        fail_msg("%s is neither checkpoint", path);
    REFUSES(path, FERRY_E_NOT_FOUND, "");
}

static void expect_whole_and_mended_by_the_next_save(const char *folder, form was)
{
    expect_either(folder, was == NOTHING);
    expect_either(what_others_open(folder), was == NOTHING || was == SHARDS_WITH_NO_INDEX);
    OK(save_quickly(fresh, folder, SHARDS));
    OK(save_quickly(old, folder, ONE_FILE));
    assert_string_equal(list_folder(folder), was == SHARDS_WITH_NO_INDEX
                                                 ? "model-00001-of-00002.safetensors "
                                                   "model-00002-of-00002.safetensors "
                                                   "model.safetensors"
                                                 : "model.safetensors");
}

/* A kill before a call leaves the folder as it is then, so a copy stands in for it. */
static int copy_the_folder_once(disk_call call)
{
    if (calls_left-- == 0)
        for_each_file("m", copy_to_k);
    return call == DISK_CREATE_NAMELESS && !has_nameless_files ? EOPNOTSUPP : 0;
}

static int fail_once(disk_call call)
{
    if (call == DISK_CREATE_NAMELESS && !has_nameless_files)
        return EOPNOTSUPP;
    return calls_left-- == 0 ? ENOSPC : 0;
}

static int fail_from_then_on(disk_call call)
{
    (void)call;
    return calls_left-- <= 0 ? EIO : 0;
}

/* Returns false once the save needs no more than `n` calls. */
static bool disturb(int (*hook)(disk_call), long n, form was, form to)
{
    set_up_folder(was);
    calls_left = n;
    disk_set_hook(hook);
    const ferry_status status = weights_save(fresh, "m", to == SHARDS);
    disk_set_hook(NULL);
    if (status == FERRY_OK)
        assert_true(weights_are_at(fresh, "m"));
    else
        FAILS(status, FERRY_E_IO, hook == fail_once ? "No space left" : "Input/output error");
    if (calls_left >= 0)
        return false;
    expect_whole_and_mended_by_the_next_save(hook == copy_the_folder_once ? "k" : "m", was);
    return true;
}

static void disturb_each_call(int (*hook)(disk_call))
{
    old = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    fresh = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    mkdir("m", 0777);
    mkdir("k", 0777);
    for (int change = 0; change < 4 * FORMS; change++) {
        has_nameless_files = change % 2 == 0;
        long n = 0;
        while (disturb(hook, n, (form)(change / 4), change / 2 % 2 == 0 ? ONE_FILE : SHARDS))
            n++;
        assert_true(n > 8);
    }
    weights_destroy(old);
    weights_destroy(fresh);
}

TEST(a_kill_at_any_call)
{
    disturb_each_call(copy_the_folder_once);
}

TEST(a_full_disk_at_any_call)
{
    disturb_each_call(fail_once);
}

TEST(a_disk_that_dies_at_any_call)
{
    disturb_each_call(fail_from_then_on);
}

static char trace[64];

static int record(disk_call call)
{
    if (strchr("fFrx", (int)call) != NULL)
        trace[strlen(trace)] = (char)call;
    return 0;
}

static void expect_calls(const weights *w, const char *path, size_t per_shard, const char *calls)
{
    memset(trace, 0, sizeof(trace));
    disk_set_hook(record);
    OK(weights_save(w, path, per_shard));
    disk_set_hook(NULL);
    assert_string_equal(trace, calls);
}

/*
 * What a power cut leaves depends on this order. See disk.h for the letters. The first rename and
 * removal are of the empty file that shows whether the file system can rename.
 */
TEST(all_that_a_step_relies_on_is_flushed_before_it)
{
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    expect_calls(w, "m", 0, "FrxfrFx");
    expect_calls(w, "m", 1, "rxffffFrrFrFxFx");
    expect_calls(w, "m", 1, "rxffffFrrFrFxxx");
    expect_calls(w, "m", 0, "rxffFrFxFxxx");
    weights_destroy(w);
}

TEST(a_planted_journal_removes_nothing_else)
{
    static const char records[] = "-notes.txt\0~notes.txt\0+../model-00001-of-00001.safetensors\0"
                                  "-other-00001-of-00001.safetensors\0-cut";
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    OK(weights_save(w, "m", 0));
    write_file("m/.model.safetensors.journal", records, sizeof(records) - 1);
    write_json("m/notes.txt", "");
    write_json("m/other-00001-of-00001.safetensors", "");
    write_json("model-00001-of-00001.safetensors", "");
    OK(weights_save(w, "m", 0));
    assert_string_equal(list_folder("m"),
                        "model.safetensors notes.txt other-00001-of-00001.safetensors");
    assert_string_equal(list_folder("."), "m model-00001-of-00001.safetensors");
    weights_destroy(w);
}

/* A save of version 1.0.0, from two shards to two, that was killed after renaming the first. */
TEST(what_the_first_release_left_opens_and_is_cleared_up)
{
    static const char records[] = "-model-00001-of-00002.safetensors\0"
                                  "-model-00002-of-00002.safetensors\0"
                                  "-model-ema-00001-of-00001.safetensors\0"
                                  "~.model.safetensors.1b2c3d4e5f-0.draft\0"
                                  "~.model.safetensors.1b2c3d4e5f-1.draft\0"
                                  "~.model.safetensors.1b2c3d4e5f-2.draft\0"
                                  "+model-9e3779b9-00001-of-00002.safetensors\0"
                                  "+model-9e3779b9-00002-of-00002.safetensors";
    weights *w = weights_create(FERRY_PLACE_PAGEABLE, 2, 4);
    mkdir("m", 0777);
    write_safetensors("m/model-00001-of-00002.safetensors",
                      "{'t0':{'dtype':'U8','shape':[4],'data_offsets':[0,4]}}  ", w->b.model, 4);
    write_safetensors("m/model-00002-of-00002.safetensors",
                      "{'t1':{'dtype':'U8','shape':[4],'data_offsets':[0,4]}}  ", w->b.model + 4,
                      4);
    write_json("m/" INDEX, "{\n  'metadata': {\n    'total_size': 8\n  },\n  'weight_map': {\n"
                           "    't0': 'model-00001-of-00002.safetensors',\n"
                           "    't1': 'model-00002-of-00002.safetensors'\n  }\n}   ");
    write_file("m/.model.safetensors.journal", records, sizeof(records));
    write_json("m/model-9e3779b9-00001-of-00002.safetensors", "");
    write_json("m/.model.safetensors.1b2c3d4e5f-1.draft", "");
    write_json("m/.model.safetensors.1b2c3d4e5f-2.draft", "");
    write_json("m/model-ema-00001-of-00001.safetensors", "");
    assert_true(weights_are_at(w, "m"));
    OK(weights_save(w, "m", 0));
    assert_string_equal(list_folder("m"), "model-ema-00001-of-00001.safetensors model.safetensors");
    weights_destroy(w);
}

static int reservations;

static int refuse_to_rename(disk_call call)
{
    reservations += call == DISK_RESERVE;
    return call == DISK_RENAME ? ENOSYS : copy_the_folder_once(call);
}

TEST(without_rename_a_new_checkpoint_is_written_in_place_and_an_old_one_is_not_replaced)
{
    old = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    fresh = weights_create(FERRY_PLACE_PAGEABLE, 2, 100);
    mkdir("m", 0777);
    mkdir("k", 0777);
    for (size_t way = 0; way < 4; way++) {
        has_nameless_files = way / 2 == 0;
        long n = 0;
        do {
            set_up_folder(NOTHING);
            calls_left = n++;
            disk_set_hook(refuse_to_rename);
            OK(weights_save(old, "m", way % 2));
            disk_set_hook(NULL);
            /* What a kill leaves is whole, or does not open. */
            ferry_checkpoint *killed = NULL;
            if (ferry_checkpoint_open("k", NULL, &killed, NULL) == FERRY_OK)
                assert_true(weights_are_at(old, "k"));
            ferry_checkpoint_close(killed);
        } while (calls_left < 0);

        calls_left = -1;
        reservations = 0;
        disk_set_hook(refuse_to_rename);
        FAILS(weights_save(fresh, "m", 0), FERRY_E_IO, "cannot rename");
        FAILS(weights_save(fresh, "m", 1), FERRY_E_IO, "cannot rename");
        disk_set_hook(NULL);
        assert_int_equal(reservations, 0);
        assert_true(weights_are_at(old, "m") && list_folder("m")[0] != '.');
    }
    weights_destroy(old);
    weights_destroy(fresh);
}

SUITE(crash, CASE(a_kill_at_any_call), CASE(a_full_disk_at_any_call),
      CASE(a_disk_that_dies_at_any_call), CASE(all_that_a_step_relies_on_is_flushed_before_it),
      CASE(a_planted_journal_removes_nothing_else),
      CASE(what_the_first_release_left_opens_and_is_cleared_up),
      CASE(without_rename_a_new_checkpoint_is_written_in_place_and_an_old_one_is_not_replaced))
