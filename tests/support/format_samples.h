/* A small file of each format that is only read, made without the format's own library. */
#ifndef TESTS_FORMAT_SAMPLES_H
#define TESTS_FORMAT_SAMPLES_H

#include <stdbool.h>
#include <stddef.h>

enum {
    SAMPLE_ROWS = 2,
    SAMPLE_COLUMNS = 3,
    SAMPLE_COUNT = 8,
};

/* In each, `tensor` is the int16 matrix [[1, 2, 3], [4, 5, 6]]. */
typedef struct format_sample {
    const char *path; /* in a folder that is named for the fuzzer of its format */
    const char *tensor;
} format_sample;

extern const format_sample format_samples[SAMPLE_COUNT];

/* Writes them all under the working directory. */
bool write_format_samples(void);

#endif
