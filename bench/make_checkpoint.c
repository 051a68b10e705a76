/* Writes the 540 MB checkpoint that `make demo` loads when it is given no model. */
#include "bench/llama.h"

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s OUT.safetensors\n", argv[0]);
        return 2;
    }
    const bench_llama model = {
        .hidden = 1024, .intermediate = 2816, .layers = 16, .vocabulary = 32000};
    FILE *out = fopen(argv[1], "wb");
    const bool wrote = out != NULL && bench_write_llama(out, &model);
    if (out != NULL && fclose(out) == 0 && wrote)
        return 0;
    perror(argv[1]);
    return 1;
}
