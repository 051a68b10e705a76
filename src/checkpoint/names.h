/* How the files of a checkpoint are named, by a convention that other readers share. */
#ifndef FERRY_CHECKPOINT_NAMES_H
#define FERRY_CHECKPOINT_NAMES_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define FERRY_WEIGHTS_SUFFIX ".safetensors"
#define FERRY_PICKLE_SUFFIX ".bin"
#define FERRY_INDEX_SUFFIX ".index.json"
#define FERRY_TEMP_FILE_SUFFIX ".draft"

/* Shards that replace a checkpoint have this many hex digits after the stem, new each time. */
enum {
    FERRY_TAG_DIGITS = 8
};

typedef struct ferry_file_name {
    char text[NAME_MAX + 1];
} ferry_file_name;

/* The parts of "<stem>-<number>-of-<total>.safetensors". */
typedef struct ferry_shard_name {
    size_t prefix_length; /* of all that comes before the number */
    unsigned long number;
    unsigned long total;
} ferry_shard_name;

/* `stem` followed by `ending`, cut short if it is too long for a file's name. */
ferry_file_name ferry_name_join(const char *stem, const char *ending);

bool ferry_has_suffix(const char *text, const char *suffix);

/* Ignores case. */
bool ferry_is_json_name(const char *name);

bool ferry_is_weights_name(const char *name);

/* "<stem>.safetensors.index.json", or a variant's "<stem>.safetensors.index.fp16.json". */
bool ferry_is_index_name(const char *name);

/* Weights in a format that is only read: PyTorch's, GGUF or NumPy's. A trainer's state is not. */
bool ferry_is_other_weights_name(const char *name);

/* "<stem>.bin.index.json", or a variant's "<stem>.bin.index.fp16.json". */
bool ferry_is_pickle_index_name(const char *name);

/* The length of what comes before ".safetensors" in a weights file's or an index's name. */
size_t ferry_stem_length(const char *name);

/* False if `name` does not have that form. */
bool ferry_shard_name_parse(const char *name, ferry_shard_name *parsed);

/* The same with any extension. */
bool ferry_numbered_name_parse(const char *name, ferry_shard_name *parsed);

/* A name that passes ferry_numbered_name_parse(), with another number of as many digits. */
ferry_file_name ferry_name_renumber(const char *name, unsigned long number);

/* The length of a path up to and with its last slash; 0 if it has none. */
int ferry_folder_length(const char *path);

const char *ferry_without_dot_slash(const char *name);

/* Whether a relative path has no way out of its folder, going by the name alone. */
bool ferry_stays_in_folder(const char *name);

#endif
