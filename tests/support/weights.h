/* Tensors to save, and checks on what a save has left. */
#ifndef TESTS_WEIGHTS_H
#define TESTS_WEIGHTS_H

#include "support/buffer.h"

enum {
    MOST_WEIGHTS = 64
};

/* Random U8 vectors of one size, named "t0", "t1" and so on. It lives on the heap. */
typedef struct weights {
    buffer b;
    size_t count;
    int64_t size;
    char names[MOST_WEIGHTS][8];
    ferry_entry entries[MOST_WEIGHTS];
} weights;

weights *weights_create(ferry_place place, size_t count, size_t size);

void weights_destroy(weights *w);

/* With `per_shard` tensors in each file, or 0 for all in one. */
ferry_save_options weights_options(const weights *w, size_t per_shard);

ferry_status weights_save(const weights *w, const char *path, size_t per_shard);

/* Whether the checkpoint opens, and holds these and nothing else. */
bool weights_are_at(const weights *w, const char *path);

/* All the names in a folder, sorted, with spaces between. Valid until the next call. */
const char *list_folder(const char *path);

#endif
