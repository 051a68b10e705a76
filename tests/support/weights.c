#include "support/weights.h"

#include <dirent.h>

weights *weights_create(ferry_place place, size_t count, size_t size)
{
    weights *w = malloc(sizeof(*w));
    *w = (weights){.b = buffer_create(place, count * size), .count = count, .size = (int64_t)size};
    for (size_t i = 0; i < count; i++) {
        snprintf(w->names[i], sizeof(w->names[i]), "t%u", (unsigned char)i);
        w->entries[i] = (ferry_entry){w->names[i], buffer_view(&w->b, i * size, &w->size), 0};
    }
    return w;
}

void weights_destroy(weights *w)
{
    buffer_destroy(&w->b);
    free(w);
}

ferry_save_options weights_options(const weights *w, size_t per_shard)
{
    return (ferry_save_options){.struct_size = sizeof(ferry_save_options),
                                .max_shard_bytes = per_shard * (uint64_t)w->size};
}

ferry_status weights_save(const weights *w, const char *path, size_t per_shard)
{
    const ferry_save_options options = weights_options(w, per_shard);
    return ferry_checkpoint_save(path, w->entries, w->count, &options, &error);
}

bool weights_are_at(const weights *w, const char *path)
{
    ferry_checkpoint *checkpoint = NULL;
    if (ferry_checkpoint_open(path, NULL, &checkpoint, NULL) != FERRY_OK)
        return false;
    const size_t size = (size_t)w->size;
    const ferry_view seen = {.data = malloc(size), .shape = &w->size, .rank = 1};
    bool is_same = ferry_checkpoint_count(checkpoint) == w->count;
    for (size_t i = 0; i < w->count && is_same; i++) {
        const ferry_entry *entry = ferry_checkpoint_find(checkpoint, w->names[i]);
        is_same = entry != NULL && ferry_copy(&seen, &entry->view, NULL, NULL) == FERRY_OK &&
                  memcmp(seen.data, w->b.model + i * size, size) == 0;
    }
    free(seen.data);
    ferry_checkpoint_close(checkpoint);
    return is_same;
}

const char *list_folder(const char *path)
{
    static char names[4096];
    struct dirent **files = NULL;
    const int count = scandir(path, &files, NULL, alphasort);
    int length = 0;
    names[1] = '\0';
    for (int i = 0; i < count; i++) {
        if (files[i]->d_name[strspn(files[i]->d_name, ".")] != '\0')
            length += sprintf(names + length, " %s", files[i]->d_name);
        free(files[i]);
    }
    free(files);
    return names + 1;
}
