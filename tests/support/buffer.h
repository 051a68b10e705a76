/* Memory in any place, with a model of what it should hold. It starts out random. */
#ifndef TESTS_BUFFER_H
#define TESTS_BUFFER_H

#include "support/harness.h"

enum {
    PLACES = FERRY_PLACE_FILE + 1
};

typedef struct buffer {
    ferry_place place;
    size_t bytes;
    unsigned char *memory;
    ferry_file *file;
    unsigned char *model;
} buffer;

buffer buffer_create(ferry_place place, size_t bytes);

/* The buffer must equal its model, byte for byte. */
void buffer_check(const buffer *b);

/* Checks it one last time. */
void buffer_destroy(buffer *b);

/* A vector of `*bytes` bytes. */
ferry_view buffer_view(const buffer *b, size_t offset, const int64_t *bytes);

/* A pair that copies `*bytes` bytes. The destination's model takes the copy at once. */
ferry_pair buffer_pair(buffer *dst, size_t dst_offset, const buffer *src, size_t src_offset,
                       const int64_t *bytes);

/* Memory anywhere must hold these bytes. */
void expect_bytes(const void *memory, const void *expected, size_t bytes);

#endif
