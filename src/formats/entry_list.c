#include "formats/entry_list.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "tensor/view.h"

enum {
    FIRST_PAGE_WORDS = 64,
    LARGEST_PAGE_WORDS = 64 << 10,
};

typedef struct ferry_list_page {
    struct ferry_list_page *previous;
    size_t used;
    size_t capacity;
    int64_t words[];
} page;

/* A copy that lasts as long as the list, or NULL. */
static void *keep(ferry_entry_list *list, const void *data, size_t bytes, ferry_error *err)
{
    const size_t words = (bytes + sizeof(int64_t) - 1) / sizeof(int64_t);
    page *last = list->pages;
    if (last == NULL || words > last->capacity - last->used) {
        const size_t usual =
            last == NULL ? FIRST_PAGE_WORDS : ferry_min(2 * last->capacity, LARGEST_PAGE_WORDS);
        const size_t capacity = ferry_max(words, usual);
        last = ferry_malloc(1, sizeof(page) + capacity * sizeof(int64_t), err);
        if (last == NULL)
            return NULL;
        *last = (page){.previous = list->pages, .capacity = capacity};
        list->pages = last;
    }
    last->used += words;
    return memcpy(last->words + last->used - words, data, bytes);
}

static ferry_status check_reach(const ferry_entry *entry, uint64_t end, ferry_error *err)
{
    if (entry->bytes == 0)
        return FERRY_OK;
    ferry_view placed = entry->view;
    placed.file = &(ferry_file){0};
    ferry_extent extent;
    FERRY_TRY(ferry_view_extent(&placed, entry->bytes, &extent, err));
    if (extent.end > end)
        return ferry_fail(err, FERRY_E_FORMAT,
                          "its data is cut short: %" PRIu64
                          " bytes are missing; download or copy the file again",
                          extent.end - end);
    return FERRY_OK;
}

static ferry_status check_entry(ferry_entry *entry, uint64_t end, ferry_error *err)
{
    if (!ferry_is_text(entry->name, strlen(entry->name)))
        return ferry_fail(err, FERRY_E_FORMAT, "its name is not UTF-8");
    if (ferry_view_bytes(&entry->view, &entry->bytes, err) != FERRY_OK ||
        check_reach(entry, end, err) != FERRY_OK) {
        if (err != NULL)
            err->status = FERRY_E_FORMAT; /* a bad argument elsewhere is a bad file here */
        return FERRY_E_FORMAT;
    }
    return FERRY_OK;
}

ferry_status ferry_list_add(ferry_entry_list *list, const char *name, const ferry_view *view,
                            uint64_t end, ferry_error *err)
{
    ferry_entry entry = {.name = name, .view = *view};
    if (check_entry(&entry, end, err) != FERRY_OK) {
        ferry_error_prefix(err, "tensor \"%s\"", ferry_shorten(name).text);
        return FERRY_E_FORMAT;
    }
    entry.view.offset = ferry_min(view->offset, end); /* only an empty tensor's is larger */
    if (entry.bytes == 0 || ferry_view_is_dense(view))
        entry.view.strides = NULL;

    const size_t axes_bytes = (size_t)view->rank * sizeof(int64_t);
    FERRY_TRY(FERRY_RESERVE(list->tensors, list->capacity, list->count + 1, err));
    if ((entry.name = keep(list, name, strlen(name) + 1, err)) == NULL ||
        (view->rank > 0 && (entry.view.shape = keep(list, view->shape, axes_bytes, err)) == NULL) ||
        (entry.view.strides != NULL &&
         (entry.view.strides = keep(list, view->strides, axes_bytes, err)) == NULL))
        return FERRY_E_NOMEM;
    list->tensors[list->count++] = (ferry_listed){.entry = entry};
    return FERRY_OK;
}

static ferry_status put_text(json_t **texts, const char *name, const char *text, ferry_error *err)
{
    const ferry_short_name shortened = ferry_shorten(name);
    return ferry_json_put(texts, ferry_is_text(name, strlen(name)) ? name : shortened.text,
                          json_string_nocheck(text), err);
}

ferry_status ferry_list_leave_out(ferry_entry_list *list, const char *name, const char *what,
                                  ferry_error *err)
{
    return put_text(&list->left_out, name, ferry_shorten(what).text, err);
}

ferry_status ferry_list_add_unreadable(ferry_entry_list *list, const char *name, const char *reason,
                                       ferry_error *err)
{
    FERRY_TRY(put_text(&list->unreadable, name, reason, err));
    return ferry_list_leave_out(list, name, "unreadable tensor", err);
}

ferry_status ferry_list_keep_file(ferry_entry_list *list, ferry_file *file, ferry_error *err)
{
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers
    if (FERRY_RESERVE(list->derived, list->derived_capacity, list->derived_count + 1, err) !=
        FERRY_OK) {
        ferry_file_close(file);
        return FERRY_E_NOMEM;
    }
    list->derived[list->derived_count++] = file;
    return FERRY_OK;
}

static int compare_offsets(const void *left, const void *right)
{
    const ferry_entry *a = &((const ferry_listed *)left)->entry;
    const ferry_entry *b = &((const ferry_listed *)right)->entry;
    if (a->view.offset != b->view.offset)
        return a->view.offset < b->view.offset ? -1 : 1;
    if (a->bytes != b->bytes)
        return a->bytes < b->bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

void ferry_list_sort(ferry_entry_list *list)
{
    if (list->count > 0)
        qsort(list->tensors, list->count, sizeof(*list->tensors), compare_offsets);
}

void ferry_list_drop_tensors(ferry_entry_list *list)
{
    ferry_free(list->tensors);
    list->tensors = NULL;
    list->count = list->capacity = 0;
}

void ferry_list_free(ferry_entry_list *list)
{
    ferry_free(list->tensors);
    json_decref(list->metadata);
    json_decref(list->value_ranges);
    json_decref(list->left_out);
    json_decref(list->unreadable);
    for (size_t i = 0; i < list->derived_count; i++)
        ferry_file_close(list->derived[i]);
    ferry_free(list->derived);
    while (list->pages != NULL) {
        page *last = list->pages;
        list->pages = last->previous;
        ferry_free(last);
    }
}
