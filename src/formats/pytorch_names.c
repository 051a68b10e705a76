/*
 * A value that the pickle refers to twice gets two names, so a small pickle can have exponentially
 * many. The walk therefore enters only values that hold a tensor, and counts its steps.
 */
#include "formats/pytorch_names.h"

#include <stdio.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/swapped_file.h"

#define ONLY_TENSOR "tensor" /* the name of a tensor that was saved by itself */
#define ROOT "(root)"        /* the same for anything else */

enum {
    IS_EXAMINED = 1,
    HOLDS_TENSOR = 2,
    HOLDS_QUANTIZED = 4,
    IS_BEING_WALKED = 8,
};

typedef struct walker {
    const ferry_pickle *pickle;
    const ferry_torch_storages *storages;
    ferry_header_counts *total;
    ferry_entry_list *list;
    ferry_error *err;
    uint8_t *flags; /* of each value */
    uint64_t steps;
    int depth;
    int module_depth;
    int name_parts;
    size_t name_length;
    char name[FERRY_MAX_NAME_BYTES + 1];
} walker;

static ferry_status count_steps(walker *w, uint64_t steps)
{
    w->steps += steps;
    if (w->steps <= FERRY_MAX_PICKLE_STEPS)
        return FERRY_OK;
    return ferry_refuse_past_limit("the pickle", FERRY_MAX_PICKLE_STEPS,
                                   "values once its references are followed", w->err);
}

static ferry_status descend(walker *w)
{
    if (++w->depth <= FERRY_MAX_PICKLE_DEPTH)
        return FERRY_OK;
    return ferry_refuse_past_limit("the pickle", FERRY_MAX_PICKLE_DEPTH, "levels of nesting",
                                   w->err);
}

static bool holds_tensor(const walker *w, ferry_pickled_id id)
{
    return (w->flags[id] & HOLDS_TENSOR) != 0;
}

// NOLINTBEGIN(misc-no-recursion): descend() limits the depth

/* Sets the flags of `id` and of all that it holds, and tells its parent what that is. */
static ferry_status examine(walker *w, ferry_pickled_id id, ferry_pickled_id parent)
{
    const ferry_pickle *p = w->pickle;
    if ((w->flags[id] & IS_EXAMINED) == 0) {
        w->flags[id] |= IS_EXAMINED;
        FERRY_TRY(descend(w));
        if (ferry_torch_is_tensor(p, id)) {
            w->flags[id] |= HOLDS_TENSOR | (ferry_torch_is_quantized(p, id) ? HOLDS_QUANTIZED : 0);
            FERRY_TRY(examine(w, ferry_torch_attributes(p, id), id));
        } else if (ferry_pickle_is(p, id, FERRY_PICKLED_OBJECT)) {
            FERRY_TRY(examine(w, p->values[id].arguments, id));
            FERRY_TRY(examine(w, p->values[id].state, id));
        }
        FERRY_FOR_EACH_ITEM (item, p, id)
            FERRY_TRY(examine(w, item->value, id));
        w->depth--;
    }
    w->flags[parent] |= w->flags[id] & (HOLDS_TENSOR | HOLDS_QUANTIZED);
    return FERRY_OK;
}

/* ---- Leaves ---- */

static ferry_status count_left_out(walker *w)
{
    if (json_object_size(w->list->left_out) == FERRY_MAX_HEADER_ITEMS)
        return ferry_refuse_past_limit("the pickle", FERRY_MAX_HEADER_ITEMS,
                                       "objects that are left out", w->err);
    const ferry_header_counts counts = {.bytes = w->name_length, .metadata_items = 1};
    return ferry_counts_add(w->total, &counts, w->err);
}

static ferry_status leave_out_as(walker *w, const char *what)
{
    FERRY_TRY(count_left_out(w));
    return ferry_list_leave_out(w->list, w->name_parts > 0 ? w->name : ROOT, what, w->err);
}

static ferry_status leave_out(walker *w, ferry_pickled_id id)
{
    return leave_out_as(w, ferry_torch_type_name(w->pickle, id).text);
}

/* Kept out of line, so that the recursive functions have small frames. */
__attribute__((noinline)) static ferry_status add_tensor(walker *w, ferry_pickled_id id)
{
    if (w->list->count == FERRY_MAX_HEADER_TENSORS)
        return ferry_refuse_past_limit("the pickle", FERRY_MAX_HEADER_TENSORS, "tensors", w->err);
    const ferry_header_counts counts = {.bytes = w->name_length, .tensors = 1};
    FERRY_TRY(ferry_counts_add(w->total, &counts, w->err));

    const char *name = w->name_parts > 0 ? w->name : ONLY_TENSOR;
    ferry_torch_tensor t;
    ferry_span span;
    ferry_error failure;
    ferry_status status = ferry_torch_read_tensor(w->pickle, id, &t, &failure);
    if (status == FERRY_E_UNSUPPORTED) {
        FERRY_TRY(count_left_out(w));
        return ferry_list_add_unreadable(w->list, name, failure.message, w->err);
    }
    if (status == FERRY_OK)
        status = w->storages->locate(w->storages->context, &t.storage, &span, w->err);
    else
        ferry_error_forward(w->err, &failure);
    if (status == FERRY_OK && span.bytes < t.storage.bytes)
        status = ferry_fail(w->err, FERRY_E_FORMAT,
                            "its storage has %" PRIu64 " bytes, where %" PRIu64 " are needed",
                            span.bytes, t.storage.bytes);
    if (status != FERRY_OK) {
        ferry_error_prefix(w->err, "tensor \"%s\"", ferry_shorten(name).text);
        return status;
    }
    t.view.file = span.derived;
    t.view.offset = span.offset + ferry_min(t.view.offset, INT64_MAX);
    if (w->storages->is_big_endian)
        FERRY_TRY(ferry_view_swap_bytes(&t.view, w->storages->file, w->list, w->err));
    const uint64_t end = span.offset + t.storage.part_offset + t.storage.part_bytes;
    return ferry_list_add(w->list, name, &t.view, end, w->err);
}

/* ---- Names ---- */

/* A key that is neither text nor an integer gives its position, after a "#". */
__attribute__((noinline)) static ferry_status extend_name(walker *w, ferry_pickled_id key,
                                                          size_t position)
{
    const ferry_pickled *value = &w->pickle->values[key];
    char number[32];
    const char *part = number;
    if (value->kind == FERRY_PICKLED_TEXT)
        part = ferry_pickle_text(w->pickle, key);
    else if (value->kind == FERRY_PICKLED_INT)
        snprintf(number, sizeof(number), "%" PRId64, value->integer);
    else
        snprintf(number, sizeof(number), "%s%zu", key != 0 ? "#" : "", position);

    const char *dot = w->name_parts++ > 0 ? "." : "";
    if (part == NULL || w->name_length + strlen(dot) + strlen(part) > FERRY_MAX_NAME_BYTES)
        return ferry_fail(w->err, FERRY_E_FORMAT,
                          "a name in the pickle holds a NUL, or has over %d bytes, which is the "
                          "limit",
                          FERRY_MAX_NAME_BYTES);
    w->name_length = (size_t)(stpcpy(stpcpy(w->name + w->name_length, dot), part) - w->name);
    return FERRY_OK;
}

static ferry_status walk(walker *w, ferry_pickled_id id);

typedef ferry_status visitor(walker *w, ferry_pickled_id id);

static ferry_status visit_child(walker *w, ferry_pickled_id key, size_t position,
                                ferry_pickled_id value, visitor *visit)
{
    const size_t length = w->name_length;
    FERRY_TRY(extend_name(w, key, position));
    FERRY_TRY(visit(w, value));
    w->name[w->name_length = length] = '\0';
    w->name_parts--;
    return FERRY_OK;
}

/* ---- Containers ---- */

/* A place among the items of a container. */
typedef struct iterator {
    uint32_t next;
    bool is_of_pairs;
    size_t position;
    ferry_pickled_id key;
    ferry_pickled_id value;
} iterator;

static bool is_call_of(const ferry_pickle *p, ferry_pickled_id id, const char *module,
                       const char *name)
{
    const char *called = ferry_pickle_is(p, id, FERRY_PICKLED_OBJECT)
                             ? ferry_pickle_global_in(p, p->values[id].callable, module)
                             : NULL;
    return called != NULL && strcmp(called, name) == 0;
}

/* Python 2 passes an OrderedDict its items as a list of pairs, and old protocols a set its list. */
static bool takes_its_items(const ferry_pickle *p, ferry_pickled_id id)
{
    return p->values[id].count == 0 &&
           (is_call_of(p, id, "collections", "OrderedDict") ||
            is_call_of(p, id, "__builtin__", "set") || is_call_of(p, id, "builtins", "set"));
}

static iterator items_of(const ferry_pickle *p, ferry_pickled_id id)
{
    const ferry_pickled_id holder =
        takes_its_items(p, id) ? ferry_pickle_item(p, p->values[id].arguments, 0) : id;
    return (iterator){.next = p->values[holder].first,
                      .is_of_pairs =
                          holder != id && is_call_of(p, id, "collections", "OrderedDict"),
                      .position = SIZE_MAX};
}

static bool advance(walker *w, iterator *it)
{
    if (it->next == 0)
        return false;
    const ferry_pickled_item *item = &w->pickle->items[it->next];
    it->next = item->next;
    it->position++;
    it->key = it->is_of_pairs ? ferry_pickle_item(w->pickle, item->value, 0) : item->key;
    it->value = it->is_of_pairs ? ferry_pickle_item(w->pickle, item->value, 1) : item->value;
    w->steps++;
    return true;
}

static ferry_pickled_id look_up(walker *w, ferry_pickled_id dict, const char *key)
{
    for (iterator it = items_of(w->pickle, dict); advance(w, &it);) {
        if (ferry_pickle_text_is(w->pickle, it.key, key))
            return it.value;
    }
    return 0;
}

static bool set_has(walker *w, ferry_pickled_id set, ferry_pickled_id text)
{
    const char *wanted = ferry_pickle_text(w->pickle, text);
    for (iterator it = items_of(w->pickle, set); wanted != NULL && advance(w, &it);) {
        w->steps += strlen(wanted) / FERRY_CACHE_LINE;
        if (ferry_pickle_text_is(w->pickle, it.value, wanted))
            return true;
    }
    return false;
}

/*
 * For what a module holds that is no parameter or persistent buffer. A quantized module keeps its
 * weights so, and its state_dict() has them.
 */
static ferry_status pass_over(walker *w, ferry_pickled_id id)
{
    if ((w->flags[id] & HOLDS_QUANTIZED) != 0)
        return walk(w, id);
    return leave_out_as(w, "not in the state dict");
}

static ferry_status walk_group(walker *w, ferry_pickled_id group, ferry_pickled_id unsaved)
{
    for (iterator it = items_of(w->pickle, group); advance(w, &it);) {
        if (holds_tensor(w, it.value))
            FERRY_TRY(visit_child(w, it.key, it.position, it.value,
                                  set_has(w, unsaved, it.key) ? pass_over : walk));
        FERRY_TRY(count_steps(w, 0));
    }
    return FERRY_OK;
}

/* A module gives the names that its state_dict() has, and its other tensors are left out. */
static ferry_status walk_module(walker *w, ferry_pickled_id module, ferry_pickled_id state)
{
    const ferry_pickled_id unsaved = look_up(w, state, "_non_persistent_buffers_set");
    const ferry_pickled_id parameters = look_up(w, state, "_parameters");
    const ferry_pickled_id buffers = look_up(w, state, "_buffers");
    const ferry_pickled_id modules = look_up(w, state, "_modules");
    if (w->module_depth++ == 0)
        FERRY_TRY(leave_out(w, module));
    FERRY_TRY(walk_group(w, parameters, 0));
    FERRY_TRY(walk_group(w, buffers, unsaved));
    FERRY_TRY(walk_group(w, modules, 0));
    for (iterator it = items_of(w->pickle, state); advance(w, &it);) {
        const bool is_group = it.value == parameters || it.value == buffers || it.value == modules;
        if (!is_group && holds_tensor(w, it.value))
            FERRY_TRY(visit_child(w, it.key, it.position, it.value, pass_over));
    }
    w->module_depth--;
    return count_steps(w, 0);
}

/* An object's arguments and attributes are named as if they were its items. */
static ferry_status walk_part(walker *w, ferry_pickled_id part)
{
    return holds_tensor(w, part) ? walk(w, part) : FERRY_OK;
}

static ferry_status walk_inside(walker *w, ferry_pickled_id id)
{
    const ferry_pickle *p = w->pickle;
    if (ferry_torch_is_tensor(p, id)) {
        FERRY_TRY(add_tensor(w, id));
        return walk_part(w, ferry_torch_attributes(p, id));
    }
    const bool is_object = ferry_pickle_is(p, id, FERRY_PICKLED_OBJECT);
    const ferry_pickled_id state = is_object ? p->values[id].state : 0;
    if (look_up(w, state, "_parameters") != 0 && look_up(w, state, "_modules") != 0)
        return walk_module(w, id, state);
    for (iterator it = items_of(p, id); advance(w, &it);)
        FERRY_TRY(visit_child(w, it.key, it.position, it.value, walk));
    if (is_object && !takes_its_items(p, id))
        FERRY_TRY(walk_part(w, p->values[id].arguments));
    return walk_part(w, state);
}

static ferry_status walk(walker *w, ferry_pickled_id id)
{
    FERRY_TRY(count_steps(w, 1));
    const bool is_root_dict =
        w->depth == 0 && (ferry_pickle_is(w->pickle, id, FERRY_PICKLED_DICT) ||
                          is_call_of(w->pickle, id, "collections", "OrderedDict"));
    if ((!holds_tensor(w, id) && !is_root_dict) || (w->flags[id] & IS_BEING_WALKED) != 0)
        return leave_out(w, id);
    FERRY_TRY(descend(w));
    w->flags[id] ^= IS_BEING_WALKED;
    FERRY_TRY(walk_inside(w, id));
    w->flags[id] ^= IS_BEING_WALKED;
    w->depth--;
    return FERRY_OK;
}

// NOLINTEND(misc-no-recursion)

ferry_status ferry_torch_list(const ferry_pickle *pickle, ferry_pickled_id root,
                              const ferry_torch_storages *storages, ferry_header_counts *total,
                              ferry_entry_list *list, ferry_error *err)
{
    walker w = {.pickle = pickle,
                .storages = storages,
                .total = total,
                .list = list,
                .err = err,
                .flags = ferry_calloc(pickle->value_count, sizeof(*w.flags), err)};
    if (w.flags == NULL)
        return FERRY_E_NOMEM;
    w.flags[0] = IS_EXAMINED;
    ferry_status status = examine(&w, root, root);
    if (status == FERRY_OK)
        status = walk(&w, root);
    ferry_free(w.flags);
    FERRY_TRY(status);
    FERRY_TRY(ferry_counts_add(total, &(ferry_header_counts){.values = w.steps}, err));
    /* Libraries look for this in a safetensors file that is converted from the pickle. */
    return ferry_json_put(&list->metadata, "format", json_string("pt"), err);
}
