#include "support/buffer.h"

#include <unistd.h>

#include "support/files.h"

buffer buffer_create(ferry_place place, size_t bytes)
{
    static int files_made;
    buffer b = {.place = place, .bytes = bytes, .model = random_bytes(bytes)};
    if (place == FERRY_PLACE_FILE) {
        char path[32];
        snprintf(path, sizeof(path), "buffer-%d", files_made++);
        write_file(path, b.model, bytes);
        const ferry_file_options options = {.struct_size = sizeof(options),
                                            .flags = FERRY_FILE_WRITABLE};
        OK(ferry_file_open(path, &options, &b.file, &error));
        return b;
    }
    void *memory = NULL;
    if (place == FERRY_PLACE_PINNED)
        OK(ferry_pinned_alloc(device, bytes, &memory, &error));
    else
        memory = place == FERRY_PLACE_DEVICE ? rig->alloc(bytes) : malloc(bytes);
    b.memory = memory;
    if (place == FERRY_PLACE_DEVICE)
        rig->copy(memory, b.model, bytes);
    else
        memcpy(memory, b.model, bytes);
    return b;
}

static void expect_same(const unsigned char *seen, const unsigned char *expected, size_t bytes)
{
    if (memcmp(seen, expected, bytes) == 0)
        return;
    size_t at = 0;
    while (seen[at] == expected[at])
        at++;
    fail_msg("byte %zu of %zu is 0x%02x, not 0x%02x", at, bytes, seen[at], expected[at]);
}

void expect_bytes(const void *memory, const void *expected, size_t bytes)
{
    if (bytes == 0)
        return;
    unsigned char *seen = malloc(bytes);
    rig->copy(seen, memory, bytes);
    expect_same(seen, expected, bytes);
    free(seen);
}

void buffer_check(const buffer *b)
{
    if (b->place == FERRY_PLACE_DEVICE) {
        expect_bytes(b->memory, b->model, b->bytes);
    } else if (b->place == FERRY_PLACE_FILE) {
        size_t bytes = 0;
        unsigned char *seen = read_file(ferry_file_path(b->file), &bytes);
        assert_int_equal(bytes, b->bytes);
        expect_same(seen, b->model, bytes);
        free(seen);
    } else {
        expect_same(b->memory, b->model, b->bytes);
    }
}

void buffer_destroy(buffer *b)
{
    buffer_check(b);
    if (b->place == FERRY_PLACE_FILE)
        unlink(ferry_file_path(b->file));
    else if (b->place == FERRY_PLACE_PINNED)
        OK(ferry_pinned_free(b->memory, &error));
    else if (b->place == FERRY_PLACE_DEVICE)
        rig->free(b->memory);
    else
        free(b->memory);
    ferry_file_close(b->file);
    free(b->model);
}

ferry_view buffer_view(const buffer *b, size_t offset, const int64_t *bytes)
{
    return (ferry_view){
        .data = b->memory, .file = b->file, .offset = offset, .shape = bytes, .rank = 1};
}

ferry_pair buffer_pair(buffer *dst, size_t dst_offset, const buffer *src, size_t src_offset,
                       const int64_t *bytes)
{
    memcpy(dst->model + dst_offset, src->model + src_offset, (size_t)*bytes);
    return (ferry_pair){.dst = buffer_view(dst, dst_offset, bytes),
                        .src = buffer_view(src, src_offset, bytes)};
}
