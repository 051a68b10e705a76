/* What the files that are computed from another file have in common. */
#ifndef FERRY_FORMATS_DERIVED_FILE_H
#define FERRY_FORMATS_DERIVED_FILE_H

#include "io/file.h"

/* A hold on a file that may outlast the checkpoint. It must not be moved. */
typedef struct ferry_parent {
    ferry_file *file;
    ferry_file in_memory; /* a file in memory is part of its checkpoint, and so is copied */
} ferry_parent;

static inline void ferry_parent_hold(ferry_parent *parent, ferry_file *file)
{
    if (file->memory != NULL)
        parent->in_memory = ferry_memory_file(file->memory, file->size, "the checkpoint in memory");
    parent->file = file->memory != NULL ? &parent->in_memory : ferry_file_retain(file);
}

static inline void ferry_parent_release(ferry_parent *parent)
{
    ferry_file_close(parent->file);
}

#endif
