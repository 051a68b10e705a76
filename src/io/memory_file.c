/* The source for bytes that are already in host memory. */
#include "io/file.h"

#include <string.h>

static ferry_status read_memory(const ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                                ferry_error *err)
{
    (void)err;
    memcpy(memory, file->memory + offset, bytes);
    return FERRY_OK;
}

ferry_file ferry_memory_file(const void *data, size_t bytes, const char *name)
{
    static const ferry_source source = {.read = read_memory};
    return (ferry_file){.source = &source,
                        .references = 1,
                        .path = name,
                        .size = bytes,
                        .identity = {(uintptr_t)data},
                        .memory = data};
}
