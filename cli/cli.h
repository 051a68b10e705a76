/* What the parts of the command share. */
#ifndef CLI_CLI_H
#define CLI_CLI_H

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>

#include <tensorferry/ferry.h>

enum {
    CLI_OK = 0,
    CLI_FAILED = 1,
    CLI_MISUSED = 2,
};

typedef struct cli_arguments {
    char **operands;
    int operand_count;
    const char *device;
    const char *folder;
    ferry_read_mode read_mode;
    ferry_dtype float_dtype; /* 0 to keep each tensor's own */
    uint64_t max_shard_bytes;
    bool verify;
    bool json;
} cli_arguments;

/* Each returns the exit status. */
int cli_info(const cli_arguments *arguments);
int cli_inspect(const cli_arguments *arguments);
int cli_load(const cli_arguments *arguments);
int cli_convert(const cli_arguments *arguments);

/* Compares each tensor with its file, read without the library. A cast is redone on the CPU. */
int cli_verify(const ferry_checkpoint *checkpoint, ferry_tensor *const *tensors);

/* ---- output.c ---- */

/* Both return CLI_FAILED. */
int cli_fail(const ferry_error *error);
int cli_fail_for_memory(void);

/* Returns the exit status, having said what is wrong with the name if anything is. */
int cli_find_device(const char *name, ferry_device **device);

typedef struct cli_size {
    char text[32];
} cli_size;

/* "46.8 MB" */
cli_size cli_format_size(uint64_t bytes);

/* Writes text from a file with control characters escaped, and returns its width in characters. */
int cli_print_escaped(FILE *out, const char *text);

/* Prints the report, frees it, and returns the exit status. */
int cli_print_json(json_t *report);

/* The same for a report whose floats are data, and so keep all their digits. */
int cli_print_exact_json(json_t *report);

/* ---- values.c ---- */

/* Gives a metadata item in its own type, for the caller to release. Returns the exit status. */
int cli_read_value(const ferry_checkpoint *checkpoint, const char *key, json_t **json);

/* A new object with the type of each thing that is left out, by its name; NULL without memory. */
json_t *cli_left_out(const ferry_checkpoint *checkpoint);

void cli_print_left_out(json_t *objects);

/* ---- progress.c ---- */

typedef struct cli_progress {
    double began;
    bool is_drawn;
} cli_progress;

double cli_now(void);

/* A ferry_progress_fn that draws a bar on stderr. */
bool cli_progress_draw(void *progress, uint64_t done, uint64_t total);

void cli_progress_erase(const cli_progress *progress);

#endif
