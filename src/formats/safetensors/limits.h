/*
 * The limits on a checkpoint's JSON, and counting a text against them before it is parsed. Three
 * bytes of text can cost the parser hundreds, so a limit on bytes alone would bound nothing.
 */
#ifndef FERRY_FORMATS_SAFETENSORS_LIMITS_H
#define FERRY_FORMATS_SAFETENSORS_LIMITS_H

#include "formats/safetensors/json.h"

#define FERRY_METADATA_KEY "__metadata__"
#define FERRY_SHAPE_KEY "shape"
#define FERRY_WEIGHT_MAP_KEY "weight_map"

/* Of one header or index. */
enum {
    FERRY_MAX_JSON_BYTES = 100000000, /* the safetensors format's own limit */
    FERRY_MAX_JSON_VALUES = 4000000,  /* keys count too, so a matrix has 12 */
    FERRY_MAX_JSON_DEPTH = 64,
    FERRY_MAX_HEADER_TENSORS = 300000,
    FERRY_MAX_SHARD_NAME_BYTES = 512, /* twice what a file's name can have; a message holds it */
};

/* Of a checkpoint. */
enum {
    FERRY_MAX_TOTAL_BYTES = 200000000,
    FERRY_MAX_TOTAL_VALUES = 16000000,
    FERRY_MAX_TENSORS = 1000000,
    FERRY_MAX_METADATA_ITEMS = 1000000,
    FERRY_MAX_SHARDS = 10000,
};

/* What a checkpoint's headers hold between them. Zero is empty. */
typedef struct ferry_json_counts {
    uint64_t bytes;
    uint64_t values;
    uint64_t tensors;
    uint64_t metadata_items;
} ferry_json_counts;

/* Is given each distinct spelling of a shard's name, with its quotes, if the index passes. */
typedef struct ferry_shard_visitor {
    ferry_status (*visit)(void *context, const char *quoted, size_t bytes, ferry_error *err);
    void *context;
} ferry_shard_visitor;

/* Both fail with FERRY_E_FORMAT past a limit, and leave the syntax to the parser. */
ferry_status ferry_json_count_header(ferry_json_counts *total, const ferry_json_range *header,
                                     ferry_error *err);
ferry_status ferry_json_check_index(const ferry_json_range *index,
                                    const ferry_shard_visitor *visitor /* may be NULL */,
                                    ferry_error *err);

#endif
