#include "support/files.h"

#include <endian.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void put_json(FILE *out, const char *json)
{
    for (; *json != '\0'; json++)
        fputc(*json == '\'' ? '"' : *json, out);
}

void write_file(const char *path, const void *data, size_t bytes)
{
    FILE *out = fopen(path, "wb");
    assert_int_equal(fwrite(data, 1, bytes, out), bytes);
    assert_int_equal(fclose(out), 0);
}

void write_json(const char *path, const char *json)
{
    FILE *out = fopen(path, "wb");
    put_json(out, json);
    assert_int_equal(fclose(out), 0);
}

unsigned char *read_file(const char *path, size_t *bytes)
{
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    *bytes = (size_t)facts.st_size;
    unsigned char *data = malloc(*bytes);
    FILE *in = fopen(path, "rb");
    assert_int_equal(fread(data, 1, *bytes, in), *bytes);
    fclose(in);
    return data;
}

void write_safetensors(const char *path, const char *json, const void *data, size_t bytes)
{
    FILE *out = fopen(path, "wb");
    const uint64_t length = htole64(strlen(json));
    fwrite(&length, sizeof(length), 1, out);
    put_json(out, json);
    for (size_t i = 0; data == NULL && i < bytes; i++)
        fputc(0, out);
    if (data != NULL)
        fwrite(data, 1, bytes, out);
    assert_int_equal(fclose(out), 0);
}

unsigned char *write_vectors(const char *path, const size_t *sizes, size_t count)
{
    char *json = NULL;
    size_t json_bytes = 0;
    size_t total = 0;
    FILE *text = open_memstream(&json, &json_bytes);
    for (size_t i = 0; i < count; i++) {
        fprintf(text, "%c't%zu':{'dtype':'U8','shape':[%zu],'data_offsets':[%zu,%zu]}",
                i == 0 ? '{' : ',', i, sizes[i], total, total + sizes[i]);
        total += sizes[i];
    }
    fputc('}', text);
    fclose(text);
    unsigned char *data = random_bytes(total);
    write_safetensors(path, json, data, total);
    free(json);
    return data;
}

bool make_cold(const char *path)
{
    const int fd = open(path, O_RDONLY | O_DIRECT);
    if (fd < 0)
        return false;
    fsync(fd);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    unsigned char resident = 1;
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
    mincore(page, 1, &resident);
    munmap(page, 1);
    close(fd);
    return (resident & 1) == 0;
}

void write_under(const char *path, const char *text)
{
    char folder[256];
    for (const char *slash = path; (slash = strchr(slash + 1, '/')) != NULL;) {
        snprintf(folder, sizeof(folder), "%.*s", (int)(slash - path), path);
        mkdir(folder, 0777);
    }
    write_file(path, text, strlen(text));
}

ferry_status read_memory(void *context, uint64_t offset, void *memory, size_t bytes,
                         ferry_error *err)
{
    (void)err;
    memcpy(memory, (const char *)context + offset, bytes);
    return FERRY_OK;
}
