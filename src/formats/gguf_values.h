/* The numbers, strings and arrays of a GGUF header. */
#ifndef FERRY_FORMATS_GGUF_VALUES_H
#define FERRY_FORMATS_GGUF_VALUES_H

#include <tensorferry/metadata.h>

#include "formats/json.h"
#include "formats/reader.h"

/* Messages do not name the file. */
typedef struct ferry_gguf_reader {
    ferry_reader bytes;
    bool is_big_endian;
    ferry_error *err;
} ferry_gguf_reader;

/* A metadata value in brief. */
typedef struct ferry_gguf_summary {
    json_t *text;  /* the caller releases it; NULL if memory ran out */
    bool is_count; /* an integer, 0 or more */
    uint64_t count;
} ferry_gguf_summary;

/* An unsigned number of 1, 2, 4 or 8 bytes. */
ferry_status ferry_gguf_number(ferry_gguf_reader *r, size_t bytes, uint64_t *number);

/* `*text` has no NUL at its end, and lasts until the next call. */
ferry_status ferry_gguf_string(ferry_gguf_reader *r, const char **text, uint64_t *bytes);

/* Checks a value, which starts with its type, and passes over it. */
ferry_status ferry_gguf_summarise(ferry_gguf_reader *r, ferry_gguf_summary *summary);

/* Reads such a value from all of a file in memory, into one allocation. */
ferry_status ferry_gguf_decode(ferry_gguf_reader *r, ferry_value **value);

#endif
