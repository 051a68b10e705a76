#include "formats/swapped_file.h"

#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/derived_file.h"
#include "formats/reader.h"

typedef struct swapped_file {
    ferry_file file;
    ferry_source source; /* its own, since the limits on its reads are the parent's */
    ferry_parent parent;
    size_t word_bytes;
    size_t phase; /* the remainder of each word's offset */
} swapped_file;

#define SWAP_ALL(bits, at, end)                                                                    \
    for (uint##bits##_t word; (at) < (end); (at) += sizeof(word)) {                                \
        memcpy(&word, (at), sizeof(word));                                                         \
        word = __builtin_bswap##bits(word);                                                        \
        memcpy((at), &word, sizeof(word));                                                         \
    }

void ferry_swap_words(void *memory, size_t bytes, size_t word_bytes)
{
    char *at = memory;
    const char *end = at + bytes;
    if (word_bytes == sizeof(uint16_t)) {
        SWAP_ALL(16, at, end)
    } else if (word_bytes == sizeof(uint32_t)) {
        SWAP_ALL(32, at, end)
    } else if (word_bytes == sizeof(uint64_t)) {
        SWAP_ALL(64, at, end)
    }
}

static ferry_status read_parent(const swapped_file *f, uint64_t offset, void *memory, size_t bytes,
                                ferry_error *err)
{
    const ferry_file_range range = {.offset = offset, .memory = memory, .bytes = bytes};
    return ferry_file_fetch(f->parent.file, &range, 1, err);
}

/* Reads `bytes` that lie within one word, from `skipped` bytes into it. */
static ferry_status read_part_of_word(const swapped_file *f, uint64_t offset, size_t skipped,
                                      char *memory, size_t bytes, ferry_error *err)
{
    char word[sizeof(uint64_t)] = "";
    /* A word that an end of the file cuts belongs to no tensor. */
    if (offset >= skipped && offset - skipped + f->word_bytes <= f->file.size)
        FERRY_TRY(read_parent(f, offset - skipped, word, f->word_bytes, err));
    ferry_swap_words(word, f->word_bytes, f->word_bytes);
    memcpy(memory, word + skipped, bytes);
    return FERRY_OK;
}

static ferry_status read_swapped(const ferry_file *file, uint64_t offset, void *memory,
                                 size_t bytes, ferry_error *err)
{
    const swapped_file *f = (const swapped_file *)file;
    char *to = memory;
    while (bytes > 0) {
        const size_t skipped = (offset + f->word_bytes - f->phase) % f->word_bytes;
        size_t step = ferry_align_down(bytes, f->word_bytes);
        if (skipped == 0 && step > 0) {
            FERRY_TRY(read_parent(f, offset, to, step, err));
            ferry_swap_words(to, step, f->word_bytes);
        } else {
            step = ferry_min(bytes, f->word_bytes - skipped);
            FERRY_TRY(read_part_of_word(f, offset, skipped, to, step, err));
        }
        offset += step;
        to += step;
        bytes -= step;
    }
    return FERRY_OK;
}

static bool is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    return !ferry_file_is_slow(((const swapped_file *)file)->parent.file, offset, bytes);
}

static void destroy(ferry_file *file)
{
    ferry_parent_release(&((swapped_file *)file)->parent);
    ferry_free(file);
}

static swapped_file *create(ferry_file *parent, size_t word_bytes, size_t phase, ferry_error *err)
{
    swapped_file *f = ferry_calloc(1, sizeof(*f), err);
    if (f == NULL)
        return NULL;
    ferry_parent_hold(&f->parent, parent);
    f->word_bytes = word_bytes;
    f->phase = phase;
    f->source = (ferry_source){.destroy = destroy,
                               .read = read_swapped,
                               .is_derived = true,
                               .is_cached = is_cached,
                               .cold_read_bytes = parent->source->cold_read_bytes,
                               .cold_gap_bytes = parent->source->cold_gap_bytes,
                               .depth = parent->source->depth};
    f->file = (ferry_file){
        .source = &f->source, .references = 1, .path = f->parent.file->path, .size = parent->size};
    return f;
}

ferry_status ferry_view_swap_bytes(ferry_view *view, ferry_file *listed, ferry_entry_list *list,
                                   ferry_error *err)
{
    const size_t word_bytes =
        view->dtype == FERRY_C64 ? sizeof(float) : (size_t)ferry_dtype_bits(view->dtype) / 8;
    if (word_bytes < 2)
        return FERRY_OK;
    swapped_file *f = create(view->file != NULL ? view->file : listed, word_bytes,
                             view->offset % word_bytes, err);
    if (f == NULL)
        return FERRY_E_NOMEM;
    view->file = &f->file;
    return ferry_list_keep_file(list, &f->file, err);
}
