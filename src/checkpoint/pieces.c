#include "checkpoint/pieces.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "plan/joined_file.h"
#include "tensor/view.h"

/* ---- Names ---- */

/* What the name of a piece says. */
typedef struct place {
    size_t name_length; /* of the tensor's name */
    int rank;
    int64_t start[FERRY_MAX_RANK];
    int64_t stop[FERRY_MAX_RANK];
    int64_t whole[FERRY_MAX_RANK];
} place;

/* Takes a number and the character after it, which must be one of `ends`. */
static bool take_number(const char **at, const char *ends, int64_t *number)
{
    const char *digits = *at;
    for (*number = 0; isdigit((unsigned char)**at); ++*at) {
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, **at - '0', number))
            return false;
    }
    return *at > digits && **at != '\0' && strchr(ends, *(*at)++) != NULL;
}

static bool parse_name(const char *name, place *p)
{
    const char *at = strrchr(name, '[');
    if (at == NULL)
        return false;
    p->name_length = (size_t)(at++ - name);
    for (p->rank = 0; at[-1] != ']'; p->rank++) {
        if (p->rank == FERRY_MAX_RANK || !take_number(&at, ":", &p->start[p->rank]) ||
            !take_number(&at, "/", &p->stop[p->rank]) ||
            !take_number(&at, ",]", &p->whole[p->rank]))
            return false;
    }
    return *at == '\0';
}

static char *format_name(const ferry_piece *piece, ferry_error *err)
{
    char axes[FERRY_MAX_RANK * (3 * sizeof("9223372036854775807"))] = "";
    for (int axis = 0, used = 0; axis < piece->view.rank; axis++)
        used +=
            snprintf(axes + used, sizeof(axes) - (size_t)used, "%s%" PRId64 ":%" PRId64 "/%" PRId64,
                     axis > 0 ? "," : "", piece->start[axis],
                     piece->start[axis] + piece->view.shape[axis], piece->whole_shape[axis]);
    return ferry_format(err, "%s[%s]", piece->name, axes);
}

static ferry_status check_bounds(const ferry_piece *piece, ferry_error *err)
{
    for (int axis = 0; axis < piece->view.rank; axis++) {
        const int64_t start = piece->start[axis];
        const int64_t size = piece->view.shape[axis];
        if (start < 0 || start > piece->whole_shape[axis] - size)
            return ferry_fail(err, FERRY_E_INVALID,
                              "on axis %d it starts at %" PRId64 " and has size %" PRId64
                              ", which does not fit in the whole tensor's size of %" PRId64,
                              axis, start, size, piece->whole_shape[axis]);
    }
    return FERRY_OK;
}

static bool is_at_origin(const ferry_piece *piece)
{
    for (int axis = 0; axis < piece->view.rank; axis++) {
        if (piece->start[axis] != 0)
            return false;
    }
    return true;
}

ferry_status ferry_piece_entry(const ferry_piece *piece, ferry_entry *entry, ferry_error *err)
{
    if (piece->name == NULL)
        return ferry_fail(err, FERRY_E_INVALID, "its name is NULL");
    if (parse_name(piece->name, &(place){0}))
        return ferry_fail(err, FERRY_E_INVALID,
                          "the format keeps such names for pieces: rename the tensor");
    int64_t elements = 0;
    FERRY_TRY(ferry_view_count(&piece->view, &elements, err));
    int64_t whole_elements = elements;
    *entry = (ferry_entry){.view = piece->view};
    if (piece->whole_shape != NULL) {
        const ferry_view whole =
            ferry_view_of_shape(piece->view.dtype, piece->view.rank, piece->whole_shape);
        FERRY_TRY(ferry_view_count(&whole, &whole_elements, err));
        if (piece->start == NULL)
            return ferry_fail(err, FERRY_E_INVALID, "it has a whole_shape, but no start");
        if (elements > 0)
            FERRY_TRY(check_bounds(piece, err));
        else if (whole_elements == 0 && is_at_origin(piece))
            entry->view = whole;
        else
            return FERRY_OK;
    }
    const bool is_whole = piece->whole_shape == NULL || elements == whole_elements;
    entry->name = is_whole ? ferry_format(err, "%s", piece->name) : format_name(piece, err);
    return entry->name != NULL ? FERRY_OK : FERRY_E_NOMEM;
}

/* ---- Joining ---- */

typedef struct listed_piece {
    ferry_entry entry;
    size_t name_length;
    const int64_t *start;
} listed_piece;

static int compare_tensors(const listed_piece *a, const listed_piece *b)
{
    if (a->name_length != b->name_length)
        return a->name_length < b->name_length ? -1 : 1;
    return memcmp(a->entry.name, b->entry.name, a->name_length);
}

/* The first axis on which two pieces start at different indexes, or else the lesser rank. */
static int first_difference(const listed_piece *a, const listed_piece *b)
{
    int axis = 0;
    while (axis < a->entry.view.rank && axis < b->entry.view.rank &&
           a->start[axis] == b->start[axis])
        axis++;
    return axis;
}

static int compare_pieces(const void *left, const void *right)
{
    const listed_piece *a = left;
    const listed_piece *b = right;
    const int by_tensor = compare_tensors(a, b);
    if (by_tensor != 0)
        return by_tensor;
    const int axis = first_difference(a, b);
    if (axis == a->entry.view.rank || axis == b->entry.view.rank)
        return a->entry.view.rank - b->entry.view.rank;
    return a->start[axis] < b->start[axis] ? -1 : 1;
}

static ferry_status check_shape(const ferry_entry *entry, const place *p, ferry_error *err)
{
    bool agrees = p->rank == entry->view.rank;
    for (int axis = 0; agrees && axis < p->rank; axis++)
        agrees = entry->view.shape[axis] == p->stop[axis] - p->start[axis] &&
                 entry->view.shape[axis] > 0 && p->stop[axis] <= p->whole[axis];
    if (agrees)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_FORMAT, "the piece \"%s\" does not have the shape in its name",
                      ferry_shorten(entry->name).text);
}

/* Moves the entries of pieces out of the checkpoint. `starts` has room for all their axes. */
static ferry_status take_pieces(ferry_checkpoint *checkpoint, listed_piece *pieces, size_t *count,
                                int64_t *starts, ferry_error *err)
{
    const size_t entry_count = checkpoint->entry_count;
    checkpoint->entry_count = 0;
    json_object_clear(checkpoint->indexes);
    for (size_t i = 0; i < entry_count; i++) {
        const ferry_entry entry = checkpoint->entries[i];
        place p;
        if (!parse_name(entry.name, &p)) {
            FERRY_TRY(ferry_checkpoint_add_entry(checkpoint, entry.view.file,
                                                 &(ferry_listed){.entry = entry}, err));
            continue;
        }
        FERRY_TRY(check_shape(&entry, &p, err));
        memcpy(starts, p.start, (size_t)p.rank * sizeof(*starts));
        pieces[(*count)++] =
            (listed_piece){.entry = entry, .name_length = p.name_length, .start = starts};
        starts += p.rank;
    }
    return FERRY_OK;
}

/*
 * Whether `b` comes right after `a` in a tiling that cuts the first axis, then each part along the
 * second, and so on. `a` is NULL before the first piece, and `b` after the last.
 */
static bool are_neighbours(const listed_piece *a, const listed_piece *b, const ferry_view *whole)
{
    const int cut = a != NULL && b != NULL ? first_difference(a, b) : -1;
    bool fits = cut < whole->rank;
    for (int axis = 0; fits && axis < whole->rank; axis++) {
        const int64_t stop =
            a != NULL ? a->start[axis] + a->entry.view.shape[axis] : whole->shape[axis];
        const int64_t start = b != NULL ? b->start[axis] : 0;
        if (axis < cut)
            fits = stop == start + b->entry.view.shape[axis];
        else
            fits = axis == cut ? stop == start : stop == whole->shape[axis] && start == 0;
    }
    return fits;
}

static bool belongs_to(const listed_piece *piece, const ferry_view *whole)
{
    place p;
    return parse_name(piece->entry.name, &p) && piece->entry.view.dtype == whole->dtype &&
           p.rank == whole->rank &&
           memcmp(p.whole, whole->shape, (size_t)p.rank * sizeof(*p.whole)) == 0;
}

static ferry_status check_tiling(const listed_piece *pieces, size_t count, const ferry_view *whole,
                                 ferry_error *err)
{
    for (size_t i = 1; i < count; i++) {
        if (!belongs_to(&pieces[i], whole))
            return ferry_fail(
                err, FERRY_E_FORMAT,
                "the pieces \"%s\" and \"%s\" differ in their tensor's dtype or shape",
                ferry_shorten(pieces->entry.name).text, ferry_shorten(pieces[i].entry.name).text);
    }
    for (size_t i = 0; i <= count; i++) {
        if (!are_neighbours(i > 0 ? &pieces[i - 1] : NULL, i < count ? &pieces[i] : NULL, whole))
            return ferry_fail(err, FERRY_E_FORMAT,
                              "%s the piece \"%s\", its tensor has a gap or an overlap, or is not "
                              "cut one axis after another",
                              i < count ? "before" : "after",
                              ferry_shorten(pieces[ferry_min(i, count - 1)].entry.name).text);
    }
    return FERRY_OK;
}

/* A dtype of under a byte is joined as bytes. False if an index of the last axis splits a byte. */
static bool count_in_bytes(ferry_joined *t)
{
    const int bits = ferry_dtype_bits(t->dtype);
    const int last = t->rank - 1;
    if (bits >= 8)
        return true;
    t->dtype = FERRY_U8;
    t->shape[last] = t->shape[last] * bits / 8;
    for (ferry_stored_piece *piece = t->pieces; piece < t->pieces + t->piece_count; piece++) {
        if (piece->shape[last] * bits % 8 != 0)
            return false;
        piece->start[last] = piece->start[last] * bits / 8;
        piece->shape[last] = piece->shape[last] * bits / 8;
    }
    return true;
}

static ferry_status add_to_file(const listed_piece *pieces, size_t count, ferry_view *whole,
                                ferry_error *err)
{
    uint64_t bytes = 0; /* at most that of the shards, so the whole's size cannot overflow */
    for (size_t i = 0; i < count; i++)
        bytes += pieces[i].entry.bytes;
    ferry_joined *t = ferry_joined_create(whole->rank, count, err);
    if (t == NULL)
        return FERRY_E_NOMEM;
    const size_t axes_bytes = (size_t)whole->rank * sizeof(int64_t);
    t->bytes = bytes;
    t->dtype = whole->dtype;
    memcpy(t->shape, whole->shape, axes_bytes);
    for (size_t i = 0; i < count; i++) {
        t->pieces[i].file = pieces[i].entry.view.file;
        t->pieces[i].offset = pieces[i].entry.view.offset;
        memcpy(t->pieces[i].start, pieces[i].start, axes_bytes);
        memcpy(t->pieces[i].shape, pieces[i].entry.view.shape, axes_bytes);
    }
    if (!count_in_bytes(t)) {
        ferry_free(t);
        return ferry_fail(err, FERRY_E_FORMAT, "the rows of \"%s\" or a neighbour split a byte",
                          ferry_shorten(pieces->entry.name).text);
    }
    whole->offset = whole->file->size;
    return ferry_joined_file_add(whole->file, t, err);
}

static ferry_status join_tensor(ferry_checkpoint *checkpoint, ferry_file *file,
                                const listed_piece *pieces, size_t count, ferry_error *err)
{
    place p = {0};
    parse_name(pieces->entry.name, &p);
    ferry_view whole = {
        .file = file, .shape = p.whole, .rank = p.rank, .dtype = pieces->entry.view.dtype};
    FERRY_TRY(check_tiling(pieces, count, &whole, err));
    if (ferry_view_bytes(&whole, &(uint64_t){0}, NULL) != FERRY_OK)
        return ferry_fail(err, FERRY_E_FORMAT, "the tensor of the piece \"%s\" is too large",
                          ferry_shorten(pieces->entry.name).text);
    FERRY_TRY(add_to_file(pieces, count, &whole, err));

    char *name = ferry_format(err, "%.*s", (int)p.name_length, pieces->entry.name);
    if (name == NULL)
        return FERRY_E_NOMEM;
    ferry_entry_list *list = &checkpoint->joined;
    ferry_status status = ferry_list_add(list, name, &whole, file->size, err);
    if (status == FERRY_OK && ferry_checkpoint_find(checkpoint, name) != NULL)
        status = ferry_fail(err, FERRY_E_FORMAT, "tensor \"%s\" is stored both whole and in pieces",
                            ferry_shorten(name).text);
    ferry_free(name);
    FERRY_TRY(status);
    return ferry_checkpoint_add_entry(checkpoint, file, &list->tensors[list->count - 1], err);
}

static ferry_status join_all(ferry_checkpoint *checkpoint, listed_piece *pieces, size_t count,
                             ferry_error *err)
{
    qsort(pieces, count, sizeof(*pieces), compare_pieces);
    ferry_file *file = NULL;
    FERRY_TRY(ferry_joined_file_create(checkpoint->name, &file, err));
    FERRY_TRY(ferry_list_keep_file(&checkpoint->joined, file, err));
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && compare_tensors(&pieces[first], &pieces[end]) == 0)
            end++;
        FERRY_TRY(join_tensor(checkpoint, file, pieces + first, end - first, err));
    }
    ferry_list_drop_tensors(&checkpoint->joined);
    return FERRY_OK;
}

ferry_status ferry_checkpoint_join_pieces(ferry_checkpoint *checkpoint, ferry_error *err)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        if (checkpoint->shards[i].format != &ferry_safetensors)
            return ferry_fail(err, FERRY_E_FORMAT, "its shard %s is not a safetensors file",
                              checkpoint->shards[i].name);
    }
    size_t axes = 0;
    for (size_t i = 0; i < checkpoint->entry_count; i++)
        axes += (size_t)checkpoint->entries[i].view.rank;
    listed_piece *pieces = ferry_malloc(checkpoint->entry_count, sizeof(*pieces), err);
    int64_t *starts = ferry_malloc(axes, sizeof(*starts), err);
    size_t count = 0;
    ferry_status status = pieces != NULL && starts != NULL
                              ? take_pieces(checkpoint, pieces, &count, starts, err)
                              : FERRY_E_NOMEM;
    if (status == FERRY_OK && count > 0)
        status = join_all(checkpoint, pieces, count, err);
    ferry_free(starts);
    ferry_free(pieces);
    return status;
}

/* ---- The index's section ---- */

static ferry_status take_metadata(ferry_checkpoint *checkpoint, json_t *metadata, ferry_error *err)
{
    if (metadata != NULL && !json_is_object(metadata))
        return ferry_fail(err, FERRY_E_FORMAT, "its metadata is not an object");
    const ferry_header_counts added = {.metadata_items = json_object_size(metadata)};
    FERRY_TRY(ferry_counts_add(&checkpoint->counts, &added, err));
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (metadata, key, value) {
        if (!json_is_string(value))
            return ferry_fail(err, FERRY_E_FORMAT, "its metadata \"%s\" is not a string",
                              ferry_shorten(key).text);
        FERRY_TRY(ferry_json_put(&checkpoint->metadata, key, json_incref(value), err));
    }
    return FERRY_OK;
}

ferry_status ferry_checkpoint_read_section(ferry_checkpoint *checkpoint, const json_t *section,
                                           ferry_error *err)
{
    const json_int_t version = json_integer_value(json_object_get(section, "version"));
    if (version > FERRY_SECTION_VERSION)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "it has version %" JSON_INTEGER_FORMAT
                          " of the format, which needs a newer TensorFerry",
                          version);
    if (version != FERRY_SECTION_VERSION)
        return ferry_fail(err, FERRY_E_FORMAT, "its \"" FERRY_SECTION_KEY "\" has no version");
    FERRY_TRY(take_metadata(checkpoint, json_object_get(section, "metadata"), err));
    return ferry_checkpoint_join_pieces(checkpoint, err);
}
