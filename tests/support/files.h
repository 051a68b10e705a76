/* Making files and checkpoints. In JSON given here, a single quote stands for a double one. */
#ifndef TESTS_FILES_H
#define TESTS_FILES_H

#include "support/harness.h"

void write_file(const char *path, const void *data, size_t bytes);

void write_json(const char *path, const char *json);

/* Makes the folders of the path too. */
void write_under(const char *path, const char *text);

unsigned char *read_file(const char *path, size_t *bytes);

/* Writes the header exactly as given, unpadded. `data` may be NULL for zeros. */
void write_safetensors(const char *path, const char *json, const void *data, size_t bytes);

/* U8 vectors named "t0", "t1" and so on. Returns their data, one after another. */
unsigned char *write_vectors(const char *path, const size_t *sizes, size_t count);

/* False if the file system will not drop the file from the page cache, or has no direct reads. */
bool make_cold(const char *path);

/* Opening `path` must fail like this. */
#define REFUSES(path, status, words)                                                               \
    FAILS(ferry_checkpoint_open((path), NULL, &(ferry_checkpoint *){NULL}, &error), (status),      \
          (words))

/* A ferry_file_reader's `read`, whose context is the bytes. */
ferry_status read_memory(void *context, uint64_t offset, void *memory, size_t bytes,
                         ferry_error *err);

#endif
