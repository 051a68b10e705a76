/* Saves by several ranks, which here take turns in one process; joined tensors; and snapshots. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "io/path.h"
#include "support/child.h"
#include "support/disk.h"
#include "support/failure.h"
#include "support/files.h"
#include "support/weights.h"

#define INDEX "model.safetensors.index.json"

enum {
    RANKS = 2,
    AXES = 3,
    MOST_PIECES = 27,
};

static const ferry_save_options quick = {.struct_size = sizeof(quick),
                                         .flags = FERRY_SAVE_NOT_DURABLE};

/* Rank i gets every second piece from the ith on. */
static ferry_status write_ranks(const char *path, const ferry_piece *pieces, size_t count,
                                const ferry_save_options *options, uint64_t shards[RANKS])
{
    for (size_t rank = 0; rank < RANKS; rank++) {
        ferry_piece own[MOST_PIECES];
        size_t owned = 0;
        for (size_t i = rank; i < count; i += RANKS)
            own[owned++] = pieces[i];
        FERRY_TRY(ferry_sharded_save_write(path, own, owned, options, &shards[rank], &error));
    }
    return FERRY_OK;
}

static ferry_status save_pieces(const char *path, const ferry_piece *pieces, size_t count,
                                const ferry_save_options *options)
{
    ferry_sharded_save *save = NULL;
    uint64_t shards[RANKS];
    FERRY_TRY(ferry_sharded_save_begin(path, options, &save, &error));
    ferry_status status = write_ranks(path, pieces, count, options, shards);
    if (status == FERRY_OK)
        status = ferry_sharded_save_commit(save, shards, RANKS, options, &error);
    ferry_sharded_save_release(save);
    return status;
}

/* ---- Random tilings of a tensor "w" of int16 ---- */

typedef struct tiling {
    buffer values;
    int64_t shape[AXES];
    ferry_view whole;
    size_t count;
    ferry_piece pieces[MOST_PIECES];
    int64_t axes[MOST_PIECES][3][AXES]; /* each piece's start, shape and strides */
} tiling;

static int64_t random_size(int64_t most)
{
    return 1 + (int64_t)random_below((uint64_t)most);
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static void cut(tiling *t, int axis, ferry_slice *slices)
{
    if (axis == t->whole.rank) {
        int64_t(*own)[AXES] = t->axes[t->count];
        ferry_piece *piece = &t->pieces[t->count++];
        *piece =
            (ferry_piece){.name = "w", .view = t->whole, .whole_shape = t->shape, .start = own[0]};
        for (int i = 0; i < axis; i++) {
            own[0][i] = slices[i].start;
            OK(ferry_view_slice(&piece->view, &slices[i], own[1], own[2], &piece->view, &error));
        }
        return;
    }
    const int64_t size = t->shape[axis];
    for (int64_t start = 0, parts = random_size(3); parts > 0; parts--) {
        const int64_t stop = parts > 1 ? start + random_size(size - start + 1) - 1 : size;
        slices[axis] = (ferry_slice){.axis = axis, .start = start, .stop = stop};
        cut(t, axis + 1, slices);
        start = stop;
    }
}

static tiling *tiling_create(int rank, int64_t most_size)
{
    tiling *t = calloc(1, sizeof(*t));
    size_t bytes = sizeof(int16_t);
    for (int axis = 0; axis < rank; axis++) {
        t->shape[axis] = random_size(most_size);
        bytes *= (size_t)t->shape[axis];
    }
    t->values = buffer_create(FERRY_PLACE_DEVICE, bytes);
    t->whole =
        (ferry_view){.data = t->values.memory, .shape = t->shape, .rank = rank, .dtype = FERRY_I16};
    cut(t, 0, (ferry_slice[AXES]){0});
    return t;
}

static void tiling_destroy(tiling *t)
{
    buffer_destroy(&t->values);
    free(t);
}

/* Copies the same view of the stored tensor and of its model, which must give the same bytes. */
static void expect_part(const tiling *t, const ferry_view *stored, ferry_view part)
{
    const ferry_place places[] = {FERRY_PLACE_PAGEABLE, FERRY_PLACE_DEVICE, FERRY_PLACE_FILE};
    ferry_view dst = {
        .shape = part.shape, .rank = part.rank, .dtype = random_below(2) ? FERRY_I16 : FERRY_I32};
    uint64_t bytes = 0;
    OK(ferry_view_bytes(&dst, &bytes, &error));
    buffer target = buffer_create(places[random_below(3)], bytes);
    part.data = t->values.model;
    dst.data = target.model;
    OK(ferry_copy(&dst, &part, NULL, &error));

    part.data = NULL;
    part.file = stored->file;
    part.offset += stored->offset;
    dst.data = target.memory;
    dst.file = target.file;
    OK(ferry_copy(&dst, &part, NULL, &error));
    buffer_destroy(&target);
}

/* Its axes may be narrowed, stepped, reversed in order or dropped. */
static void expect_random_part(const tiling *t, const ferry_view *stored)
{
    int64_t shape[AXES];
    int64_t strides[AXES];
    ferry_view part = {.dtype = FERRY_I16};
    const bool is_turned = random_below(4) == 0;
    for (int i = 0; i < stored->rank; i++) {
        const int axis = is_turned ? stored->rank - 1 - i : i;
        int64_t stride = sizeof(int16_t);
        for (int inner = axis + 1; inner < stored->rank; inner++)
            stride *= t->shape[inner];
        const int64_t start = random_size(t->shape[axis]) - 1;
        const int64_t step = random_below(8) == 0 ? 2 : 1;
        part.offset += (uint64_t)(start * stride);
        shape[part.rank] = random_size(ferry_divide_up(t->shape[axis] - start, step));
        strides[part.rank] = step * stride;
        part.rank += random_below(6) > 0;
    }
    part.shape = part.rank > 0 ? shape : NULL;
    part.strides = part.rank > 0 ? strides : NULL;
    expect_part(t, stored, part);
}

static void expect_random_bytes(const tiling *t, const ferry_view *stored)
{
    const uint64_t begin = random_below(t->values.bytes);
    const int64_t bytes = random_size((int64_t)(t->values.bytes - begin));
    expect_part(t, stored, (ferry_view){.offset = begin, .shape = &bytes, .rank = 1});
}

static void expect_tiling(const tiling *t, const char *path, ferry_read_mode read_mode)
{
    const ferry_checkpoint_options options = {.struct_size = sizeof(options),
                                              .read_mode = read_mode};
    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open(path, &options, &checkpoint, &error));
    assert_int_equal(ferry_checkpoint_count(checkpoint), 1);
    const ferry_entry *entry = ferry_checkpoint_find(checkpoint, "w");
    assert_int_equal(entry->bytes, t->values.bytes);
    assert_int_equal(entry->view.rank, t->whole.rank);
    assert_memory_equal(entry->view.shape, t->shape, (size_t)t->whole.rank * sizeof(int64_t));
    expect_part(t, &entry->view, t->whole);
    for (int i = 0; i < 4; i++) {
        expect_random_part(t, &entry->view);
        expect_random_bytes(t, &entry->view);
    }
    OK(ferry_checkpoint_save("whole.safetensors", entry, 1, &quick, &error));
    ferry_checkpoint_close(checkpoint);

    OK(ferry_checkpoint_open("whole.safetensors", NULL, &checkpoint, &error));
    expect_part(t, &ferry_checkpoint_find(checkpoint, "w")->view, t->whole);
    ferry_checkpoint_close(checkpoint);
}

TEST(any_part_of_any_tiling)
{
    use_small_staging();
    for (int i = 0; i < 60; i++) {
        const int rank = 1 + i % AXES;
        const int64_t large[] = {2000000, 1500, 100};
        tiling *t = tiling_create(rank, i < 6 ? large[rank - 1] : 12);
        OK(save_pieces("m", t->pieces, t->count, &quick));
        expect_tiling(t, "m", i % 2 ? FERRY_READ_DIRECT : FERRY_READ_AUTO);
        tiling_destroy(t);
    }
}

/* ---- Matrices of 2 x 6, written out ---- */

static const int64_t matrix[] = {2, 6};
static const uint8_t twelve[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};

#define PIECE(type, row, column, rows, columns)                                                    \
    ((ferry_piece){.name = "w",                                                                    \
                   .view = {.data = (void *)twelve,                                                \
                            .shape = (const int64_t[]){rows, columns},                             \
                            .rank = 2,                                                             \
                            .dtype = (type)},                                                      \
                   .whole_shape = matrix,                                                          \
                   .start = (const int64_t[]){row, column}})
#define SAVE(...)                                                                                  \
    save_pieces("m", (const ferry_piece[]){__VA_ARGS__},                                           \
                sizeof((const ferry_piece[]){__VA_ARGS__}) / sizeof(ferry_piece), &quick)

static void expect_w(const void *expected, size_t bytes)
{
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensor = NULL;
    OK(ferry_checkpoint_open("m", NULL, &checkpoint, &error));
    assert_int_equal(ferry_checkpoint_entry(checkpoint, 0)->bytes, bytes);
    OK(ferry_checkpoint_load(checkpoint, device, NULL, 1, NULL, &tensor, &error));
    expect_bytes(ferry_tensor_view(tensor)->data, expected, bytes);
    ferry_tensor_release(tensor);
    ferry_checkpoint_close(checkpoint);
}

TEST(a_packed_dtype)
{
    OK(SAVE(PIECE(FERRY_F4_E2M1, 0, 0, 2, 2), PIECE(FERRY_F4_E2M1, 0, 2, 2, 4)));
    expect_w((const uint8_t[]){1, 1, 2, 2, 3, 4}, 6);
    FAILS(SAVE(PIECE(FERRY_F4_E2M1, 0, 0, 2, 3), PIECE(FERRY_F4_E2M1, 0, 3, 2, 3)), FERRY_E_INVALID,
          "split a byte");
}

TEST(pieces_that_do_not_make_a_tensor)
{
    const ferry_piece top = PIECE(FERRY_U8, 0, 0, 1, 6);
    const ferry_piece bottom = PIECE(FERRY_U8, 1, 0, 1, 6);
    ferry_piece other = bottom;
    OK(SAVE(top, bottom));
    FAILS(SAVE(top), FERRY_E_INVALID, "after the piece \"w[0:1/2,0:6/6]\", its tensor has a gap");
    FAILS(SAVE(bottom), FERRY_E_INVALID, "before the piece");
    FAILS(SAVE(top, bottom, bottom), FERRY_E_INVALID, "is in both");
    FAILS(SAVE(top, bottom, top), FERRY_E_INVALID, "used twice");
    FAILS(SAVE(top, bottom, PIECE(FERRY_U8, 1, 0, 1, 2)), FERRY_E_INVALID, "an overlap");
    FAILS(SAVE(top, PIECE(FERRY_U8, 1, 0, 1, 4), PIECE(FERRY_U8, 1, 3, 1, 3)), FERRY_E_INVALID,
          "an overlap");
    FAILS(
        SAVE(PIECE(FERRY_U8, 0, 0, 2, 3), PIECE(FERRY_U8, 0, 3, 1, 3), PIECE(FERRY_U8, 1, 3, 1, 3)),
        FERRY_E_INVALID, "one axis after another");
    FAILS(SAVE(top, PIECE(FERRY_I8, 1, 0, 1, 6)), FERRY_E_INVALID, "dtype or shape");
    FAILS(SAVE(top, bottom, PIECE(FERRY_U8, 0, 0, 2, 6)), FERRY_E_INVALID, "whole and in pieces");
    FAILS(SAVE(PIECE(FERRY_U8, 2, 0, 1, 6)), FERRY_E_INVALID,
          "does not fit in the whole tensor's size of 2");
    FAILS(SAVE(PIECE(FERRY_U8, 0, -1, 1, 6)), FERRY_E_INVALID, "starts at -1");
    other.whole_shape = (const int64_t[]){3, 6};
    FAILS(SAVE(top, other), FERRY_E_INVALID, "dtype or shape");
    other.start = NULL;
    FAILS(SAVE(other), FERRY_E_INVALID, "no start");
    other.name = "w[0:1/2]";
    FAILS(SAVE(other), FERRY_E_INVALID, "keeps such names");
    other.name = NULL;
    FAILS(SAVE(other), FERRY_E_INVALID, "its name is NULL");
    const ferry_save_options casting = {.struct_size = sizeof(casting), .float_dtype = FERRY_F16};
    FAILS(save_pieces("m", &top, 1, &casting), FERRY_E_INVALID, "float_dtype");

    expect_w((const uint8_t[]){1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 6}, 12);
    assert_string_equal(list_folder("m"),
                        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors " INDEX);
}

static void write_folder(const char *section, const char *name)
{
    char json[300];
    mkdir("m", 0777);
    snprintf(json, sizeof(json), "{'%s':{'dtype':'U8','shape':[2],'data_offsets':[0,2]}}", name);
    write_safetensors("m/a", json, twelve, 2);
    snprintf(json, sizeof(json), "{%s 'weight_map':{'%s':'a'}}", section, name);
    write_json("m/" INDEX, json);
}

TEST(indexes_and_names_from_elsewhere)
{
    const char *known = "'tensorferry':{'version':1},";
    const char *plain_names[] = {"w[]",
                                 "w[0:2]",
                                 "w[0:2/4]x",
                                 "w[0:2/4,]",
                                 "w[-1:1/4]",
                                 "w[0:2/4",
                                 "w[0:2/9223372036854775808]"};
    for (size_t i = 0; i < FERRY_COUNT_OF(plain_names); i++) {
        write_folder(known, plain_names[i]);
        expect_w(twelve, 2);
    }
    write_folder("", "w[0:2/4]");
    expect_w(twelve, 2);

    write_folder("'tensorferry':{'version':2},", "w");
    REFUSES("m", FERRY_E_UNSUPPORTED, "version 2 of the format");
    const char *faults[][3] = {
        {"'tensorferry':1,", "w", "has no version"},
        {"'tensorferry':{'version':1,'metadata':[]},", "w", "not an object"},
        {"'tensorferry':{'version':1,'metadata':{'a':1}},", "w", "not a string"},
        {known, "w[0:2/9223372036854775807]", "a gap"},
        {known, "w[0:2/1]", "the shape in its name"},
        {known, "w[2:0/2]", "the shape in its name"},
        {known, "w[0:2/2,0:1/1]", "the shape in its name"},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(faults); i++) {
        write_folder(faults[i][0], faults[i][1]);
        REFUSES("m", FERRY_E_FORMAT, faults[i][2]);
    }
}

TEST(the_commits_metadata_overrides_the_shards)
{
    ferry_metadata_item items[] = {{"from", "a rank"}, {"only", "a rank"}};
    ferry_save_options options = quick;
    options.metadata = items;
    options.metadata_count = 2;
    ferry_sharded_save *save = NULL;
    uint64_t shards[RANKS];
    OK(ferry_sharded_save_begin("m.1", NULL, &save, &error));
    OK(write_ranks("m.1", &PIECE(FERRY_U8, 0, 0, 2, 6), 1, &options, shards));
    items[0].value = "the commit";
    options.metadata_count = 1;
    OK(ferry_sharded_save_commit(save, shards, RANKS, &options, &error));
    ferry_sharded_save_release(save);

    ferry_checkpoint *checkpoint = NULL;
    OK(ferry_checkpoint_open("m.1", NULL, &checkpoint, &error));
    for (size_t i = 0; i < 2; i++) {
        ferry_value *value = NULL;
        OK(ferry_checkpoint_read_value(checkpoint, items[i].key, &value, &error));
        assert_string_equal(value->data, items[i].value);
        ferry_value_free(value);
    }
    ferry_checkpoint_close(checkpoint);
}

/* ---- Saves that overlap, fail or are killed. Each is of a vector in two pieces. ---- */

typedef struct halves {
    weights *w;
    int64_t starts[RANKS];
    int64_t size;
    ferry_piece pieces[RANKS];
} halves;

static halves old;
static halves fresh;

static void halves_create(halves *t)
{
    t->w = weights_create(FERRY_PLACE_DEVICE, 1, 300);
    t->size = t->w->size / RANKS;
    for (int rank = 0; rank < RANKS; rank++) {
        t->starts[rank] = rank * t->size;
        t->pieces[rank] =
            (ferry_piece){.name = t->w->names[0],
                          .view = buffer_view(&t->w->b, (size_t)t->starts[rank], &t->size),
                          .whole_shape = &t->w->size,
                          .start = &t->starts[rank]};
    }
}

static void create_both(void)
{
    halves_create(&old);
    halves_create(&fresh);
}

static void destroy_both(void)
{
    weights_destroy(old.w);
    weights_destroy(fresh.w);
}

static size_t count_files(const char *path)
{
    size_t count = 0;
    for (const char *at = list_folder(path); at != NULL; at = strchr(at + 1, ' '))
        count++;
    return count;
}

TEST(saves_that_overlap)
{
    create_both();
    ferry_sharded_save *saves[2];
    uint64_t shards[2][RANKS];
    OK(ferry_sharded_save_begin("m", &quick, &saves[0], &error));
    OK(write_ranks("m", old.pieces, RANKS, &quick, shards[0]));
    OK(ferry_sharded_save_begin("m", &quick, &saves[1], &error));
    OK(write_ranks("m", fresh.pieces, RANKS, &quick, shards[1]));
    if (is_child()) {
        ferry_sharded_save_release(saves[0]);
        ferry_sharded_save_release(saves[1]);
        _exit(0);
    }
    OK(weights_save(fresh.w, "m", 0));

    OK(ferry_sharded_save_commit(saves[0], shards[0], RANKS, &quick, &error));
    FAILS(ferry_sharded_save_commit(saves[0], shards[0], RANKS, &quick, &error), FERRY_E_NOT_FOUND,
          "lacks shard 1 of 2");
    ferry_sharded_save_release(saves[0]);
    assert_true(weights_are_at(old.w, "m"));
    OK(ferry_sharded_save_commit(saves[1], shards[1], RANKS, &quick, &error));
    ferry_sharded_save_release(saves[1]);
    assert_true(weights_are_at(fresh.w, "m"));
    assert_int_equal(count_files("m"), RANKS + 1);
    destroy_both();
}

static long calls_left;
static bool has_nameless_files;

static void remove_folder(const char *path)
{
    ferry_folder folder = {0};
    ferry_folder_list(path, &folder, NULL);
    for (size_t i = 0; i < folder.count; i++) {
        char name[300];
        snprintf(name, sizeof(name), "%s/%s", path, folder.entries[i].name);
        unlink(name);
    }
    ferry_folder_free(&folder);
    rmdir(path);
}

static int exit_at_a_call(disk_call call)
{
    if (calls_left-- == 0)
        _exit(1);
    return call == DISK_CREATE_NAMELESS && !has_nameless_files ? EOPNOTSUPP : 0;
}

/* False once the save needs no more calls than that. */
static bool is_killed_after(long calls)
{
    const pid_t child = fork();
    if (child == 0) {
        calls_left = calls;
        disk_set_hook(exit_at_a_call);
        _exit(save_pieces("m", fresh.pieces, RANKS, NULL) == FERRY_OK ? 0 : 2);
    }
    int outcome = 0;
    waitpid(child, &outcome, 0);
    assert_true(WIFEXITED(outcome) && WEXITSTATUS(outcome) < 2);
    return WEXITSTATUS(outcome) == 1;
}

TEST(a_kill_at_any_call)
{
    /* The child starts threads, and has no GPU. */
    skip_unless(!rig->is_gpu && !UNDER_TSAN && !UNDER_EMULATOR);
    create_both();
    for (int was = 0; was < 3; was++) {
        has_nameless_files = was % 2 == 0;
        long calls = 0;
        for (bool is_killed = true; is_killed; calls++) {
            remove_folder("m");
            if (was > 0)
                OK(was == 1 ? weights_save(old.w, "m", 0)
                            : save_pieces("m", old.pieces, RANKS, &quick));
            is_killed = is_killed_after(calls);
            if (!weights_are_at(fresh.w, "m")) {
                assert_true(is_killed && (was == 0 || weights_are_at(old.w, "m")));
                if (was == 0)
                    REFUSES("m", FERRY_E_NOT_FOUND, "");
            }
            OK(save_pieces("m", old.pieces, RANKS, &quick));
            assert_int_equal(count_files("m"), RANKS + 1);
        }
        assert_true(calls > 20);
    }
    destroy_both();
}

static char trace[64];

static int record(disk_call call)
{
    if (strchr("fFrx", (int)call) != NULL)
        trace[strlen(trace)] = (char)call;
    return 0;
}

static int refuse_to_rename(disk_call call)
{
    return call == DISK_RENAME ? ENOSYS : 0;
}

TEST(what_it_asks_of_the_disk)
{
    create_both();
    OK(save_pieces("m", old.pieces, RANKS, &quick));
    memset(trace, 0, sizeof(trace));
    disk_set_hook(record);
    OK(save_pieces("m", fresh.pieces, RANKS, NULL));
    disk_set_hook(refuse_to_rename);
    FAILS(save_pieces("m", old.pieces, RANKS, NULL), FERRY_E_IO, "cannot rename");
    disk_set_hook(NULL);
    /* The probe; the shards, the index and the journal flushed; two steps of renames; removals. */
    assert_memory_equal(trace, "rxffffFrrFrFxx", 14);
    assert_true(weights_are_at(fresh.w, "m"));
    assert_int_equal(count_files("m"), RANKS + 1);
    destroy_both();
}

static ferry_status save_afresh(void)
{
    const ferry_metadata_item item = {"step", "1"};
    ferry_save_options options = quick;
    options.metadata = &item;
    options.metadata_count = 1;
    const ferry_status status = save_pieces("m", fresh.pieces, RANKS, &options);
    stop_failing();
    assert_true(weights_are_at(fresh.w, "m"));
    return status;
}

TEST(saving_with_each_call_failing)
{
    create_both();
    OK(weights_save(fresh.w, "m", 0));
    fail_each_call(save_afresh);
    assert_int_equal(count_files("m"), RANKS + 1);
    destroy_both();
}

/* The rows are read from the pieces, and the vector of bytes through the joined file. */
static ferry_status load_columns(void)
{
    const uint8_t expected[] = {1, 2, 1, 2, 3, 4, 3, 4, 5, 6, 7, 8};
    uint8_t got[2][sizeof(expected)];
    ferry_checkpoint *checkpoint = NULL;
    FERRY_TRY(ferry_checkpoint_open("m", NULL, &checkpoint, &error));
    ferry_pair pairs[2] = {{.src = ferry_checkpoint_find(checkpoint, "w")->view}};
    pairs[1].src = pairs[0].src;
    pairs[1].src.shape = &(const int64_t){sizeof(expected)};
    pairs[1].src.rank = 1;
    for (int i = 0; i < 2; i++)
        pairs[i].dst =
            (ferry_view){.data = got[i], .shape = pairs[i].src.shape, .rank = pairs[i].src.rank};
    const ferry_status status = ferry_copy_many(pairs, 2, NULL, &error);
    ferry_checkpoint_close(checkpoint);
    for (int i = 0; i < 2 && status == FERRY_OK; i++)
        assert_memory_equal(got[i], expected, sizeof(expected));
    return status;
}

TEST(loading_with_each_call_failing)
{
    OK(SAVE(PIECE(FERRY_U8, 0, 0, 2, 2), PIECE(FERRY_U8, 0, 2, 2, 4)));
    fail_each_call(load_columns);
}

/* ---- Snapshots ---- */

static ferry_status take_snapshot(void)
{
    const ferry_entry entries[] = {old.w->entries[0],
                                   {.view = {.shape = &(const int64_t){0}, .rank = 1}},
                                   fresh.w->entries[0]};
    ferry_snapshot *snapshot = NULL;
    FERRY_TRY(ferry_snapshot_create(entries, 3, NULL, &snapshot, &error));
    assert_memory_equal(ferry_snapshot_data(snapshot, 0), old.w->b.model, (size_t)old.w->size);
    assert_memory_equal(ferry_snapshot_data(snapshot, 2), fresh.w->b.model, (size_t)fresh.w->size);
    assert_null(ferry_snapshot_data(snapshot, 1));
    assert_null(ferry_snapshot_data(snapshot, 3));
    ferry_snapshot_destroy(snapshot);
    return FERRY_OK;
}

TEST(snapshots)
{
    create_both();
    fail_each_call(take_snapshot);
    const uint64_t reuses = pool_stats().reuses;
    OK(take_snapshot());
    assert_int_equal(pool_stats().reuses, reuses + 1);
    const ferry_entry bad = {.name = "bad", .view = {.rank = 2}};
    FAILS(ferry_snapshot_create(&bad, 1, NULL, &(ferry_snapshot *){NULL}, &error), FERRY_E_INVALID,
          "\"bad\"");
    destroy_both();
}

SUITE(sharded, CASE(any_part_of_any_tiling), CASE(a_packed_dtype),
      CASE(pieces_that_do_not_make_a_tensor), CASE(indexes_and_names_from_elsewhere),
      CASE(the_commits_metadata_overrides_the_shards), CASE(saves_that_overlap),
      CASE(a_kill_at_any_call), CASE(what_it_asks_of_the_disk), CASE(saving_with_each_call_failing),
      CASE(loading_with_each_call_failing), CASE(snapshots))
