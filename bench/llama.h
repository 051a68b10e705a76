/* Writes a safetensors file with a Llama model's names and shapes, and random bfloat16 bits. */
#ifndef BENCH_LLAMA_H
#define BENCH_LLAMA_H

#include <stdbool.h>
#include <stdio.h>

typedef struct bench_llama {
    int hidden;
    int intermediate;
    int layers;
    int vocabulary;
} bench_llama;

/* False on failure, with errno set. */
bool bench_write_llama(FILE *out, const bench_llama *model);

#endif
