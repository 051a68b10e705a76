/*
 * The limits on a checkpoint's headers, and counting JSON against them before it is parsed. Three
 * bytes of text can cost the parser hundreds, so a limit on bytes alone would bound nothing.
 */
#ifndef FERRY_FORMATS_LIMITS_H
#define FERRY_FORMATS_LIMITS_H

#include "formats/json.h"

#define FERRY_METADATA_KEY "__metadata__"
#define FERRY_SHAPE_KEY "shape"
#define FERRY_WEIGHT_MAP_KEY "weight_map"

/* The limits on one header or index. */
enum {
    FERRY_MAX_JSON_BYTES = 100000000, /* the safetensors format's own limit */
    FERRY_MAX_JSON_VALUES = 4000000,  /* keys count too, so a matrix's entry has 12 */
    FERRY_MAX_JSON_DEPTH = 64,
    FERRY_MAX_HEADER_TENSORS = 300000,
    FERRY_MAX_HEADER_BYTES = FERRY_MAX_JSON_BYTES, /* of a GGUF header or a pickle */
    FERRY_MAX_HEADER_ITEMS = 300000, /* GGUF metadata items, or objects that are left out */
    FERRY_MAX_NAME_BYTES = 4096,     /* in a pickle or a zip archive */
    FERRY_MAX_ZIP_DIRECTORY_BYTES = 40000000,
    FERRY_MAX_PICKLE_STEPS = 8000000, /* a tensor takes about 35 */
    FERRY_MAX_PICKLE_DEPTH = 500,     /* a module inside a module takes 3 levels */
    FERRY_MAX_SHARD_NAME_BYTES = 512, /* twice NAME_MAX, and short enough for a message */
};

/* The limits on all of a checkpoint's files together. */
enum {
    FERRY_MAX_TOTAL_BYTES = 200000000,
    FERRY_MAX_TOTAL_VALUES = 16000000,
    FERRY_MAX_TENSORS = 1000000,
    FERRY_MAX_METADATA_ITEMS = 1000000,
    FERRY_MAX_SHARDS = 10000,
};

/* What a checkpoint's headers hold between them. Zero is empty. */
typedef struct ferry_header_counts {
    uint64_t bytes;
    uint64_t values;
    uint64_t tensors;
    uint64_t metadata_items;
} ferry_header_counts;

/*
 * Adds to a checkpoint's counts, and fails past a limit. The message does not name the file.
 * Threads may share the counts.
 */
ferry_status ferry_counts_add(ferry_header_counts *total, const ferry_header_counts *added,
                              ferry_error *err);

/* Fails with "<subject> has over <limit> <things>, which is the limit". */
#define ferry_refuse_past_limit(subject, limit, things, err)                                       \
    ferry_fail((err), FERRY_E_FORMAT, "%s has over %d %s, which is the limit", (subject), (limit), \
               (things))

/* Gives `status`. If that is a fault in the file's content, puts the path before the message. */
ferry_status ferry_blame_file(const ferry_file *file, ferry_status status, ferry_error *err);

/* Checks a safetensors header against the limits, and adds it to `total`. Syntax is not checked. */
ferry_status ferry_json_count_header(ferry_header_counts *total, const ferry_json_range *header,
                                     ferry_error *err);

/*
 * The same check for a shard index, or any other JSON file. If `shards` is not NULL, it gets an
 * object (NULL if empty) for the caller to release, also after a failure. Each key is one way that
 * the index spells a shard's name. Its value is the name, or JSON's null if that could not be
 * decoded.
 */
ferry_status ferry_json_check_index(const ferry_json_range *index, json_t **shards,
                                    ferry_error *err);

#endif
