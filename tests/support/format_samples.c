#include "support/format_samples.h"

#include <stdio.h>
#include <sys/stat.h>
#include <zip.h>

#include "base/numbers.h"

typedef struct content {
    const char *name; /* in an archive */
    const char *data;
    size_t bytes;
} content;

#define BYTES(text) text, sizeof(text) - 1
#define U32(low) low "\0\0\0"
#define U64(low) low "\0\0\0\0\0\0\0"

#define BY_ROWS "\1\0\2\0\3\0\4\0\5\0\6\0"
#define BY_COLUMNS "\1\0\4\0\2\0\5\0\3\0\6\0"
#define BIG_ENDIAN_BY_COLUMNS "\0\1\0\4\0\2\0\5\0\3\0\6"

// clang-format off
#define GGUF_ITEMS                                                                                 \
    U64("\x11") "general.alignment" U32("\4") U32("\1")                                            \
    U64("\4") "name" U32("\x08") U64("\2") "hi"                                                    \
    U64("\3") "eps" U32("\6") "\xac\xc5\x27\x37"                                                   \
    U64("\3") "low" U32("\3") "\xfe\xff"                                                           \
    U64("\5") "lists" U32("\x09") U32("\x09") U64("\2")                                            \
        U32("\x08") U64("\2") U64("\1") "\xff" U64("\0")                                           \
        U32("\2") U64("\2") "\7\0\0\1"
#define GGUF_TENSORS                                                                               \
    U64("\1") "q" U32("\1") U64("\x20") U32("\2") U64("\x0c")                                      \
    U64("\1") "w" U32("\2") U64("\3") U64("\2") U32("\x19") U64("\0")
#define GGUF "GGUF" U32("\3") U64("\2") U64("\5") GGUF_ITEMS GGUF_TENSORS                          \
    BY_ROWS "\0\x3c" "0123456789abcdef"

/* {"model": OrderedDict(w=transposed, tied=transposed), "step": 7}. `end` ends the storage's id. */
#define PICKLE(end)                                                                                \
    "\x80\2}(U\5modelccollections\nOrderedDict\n)R(U\1wctorch._utils\n_rebuild_tensor_v2\n("       \
    "(U\7storagectorch\nShortStorage\nU\0010U\3cpuK\6" end "Q"                                     \
    "K\0K\2K\3\x86K\1K\2\x86\x89}tRq\1U\4tiedh\1uU\4stepK\7u."
#define LEGACY "\x80\2\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19." "\x80\2M\xe9\3." "\x80\2}." \
    PICKLE("Nt") "\x80\2]U\0010a." U64("\6") BY_COLUMNS

#define NPY "\x93NUMPY\1\0\x37\0{'descr': '<i2','fortran_order': False,'shape': (2,3)}\n" BY_ROWS
#define FORTRAN_NPY "\x93NUMPY\2\0" U32("\x36")                                                    \
    "{'descr': '>i2','fortran_order': True,'shape': (2,3)}\n" BIG_ENDIAN_BY_COLUMNS
// clang-format on

const format_sample format_samples[SAMPLE_COUNT] = {
    {"gguf/model", "w"},           {"pickle/model", "model.w"},
    {"npy/plain", "arr_0"},        {"npy/fortran", "arr_0"},
    {"zip/pytorch", "model.tied"}, {"zip/pytorch-deflated", "model.w"},
    {"zip/numpy", "plain"},        {"zip/numpy-deflated", "fortran"},
};

static bool write_plain(const char *path, const char *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    return file != NULL && (fwrite(data, bytes, 1, file) == 1) + (fclose(file) == 0) == 2;
}

static bool write_archive(const char *path, const content *members, size_t count, int method)
{
    zip_t *archive = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
    bool is_written = archive != NULL;
    for (size_t i = 0; is_written && i < count; i++) {
        zip_source_t *data = zip_source_buffer(archive, members[i].data, members[i].bytes, false);
        is_written = zip_file_add(archive, members[i].name, data, 0) >= 0 &&
                     zip_set_file_compression(archive, i, method, 0) == 0;
    }
    return archive != NULL && zip_close(archive) == 0 && is_written;
}

bool write_format_samples(void)
{
    static const char *const folders[] = {"gguf", "npy", "pickle", "zip"};
    static const content pytorch[] = {{"m/data.pkl", BYTES(PICKLE("t"))},
                                      {"m/byteorder", BYTES("little")},
                                      {"m/data/0", BYTES(BY_COLUMNS)}};
    static const content numpy[] = {{"plain.npy", BYTES(NPY)}, {"fortran.npy", BYTES(FORTRAN_NPY)}};
    for (size_t i = 0; i < FERRY_COUNT_OF(folders); i++)
        mkdir(folders[i], S_IRWXU);
    return write_plain("gguf/model", BYTES(GGUF)) && write_plain("pickle/model", BYTES(LEGACY)) &&
           write_plain("npy/plain", BYTES(NPY)) && write_plain("npy/fortran", BYTES(FORTRAN_NPY)) &&
           write_archive("zip/pytorch", pytorch, FERRY_COUNT_OF(pytorch), ZIP_CM_STORE) &&
           write_archive("zip/pytorch-deflated", pytorch, FERRY_COUNT_OF(pytorch),
                         ZIP_CM_DEFLATE) &&
           write_archive("zip/numpy", numpy, FERRY_COUNT_OF(numpy), ZIP_CM_STORE) &&
           write_archive("zip/numpy-deflated", numpy, FERRY_COUNT_OF(numpy), ZIP_CM_DEFLATE);
}
