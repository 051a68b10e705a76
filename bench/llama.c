#include "bench/llama.h"

#include <endian.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "bench/random.h"

typedef struct layout {
    json_t *header;
    json_int_t bytes;
} layout;

/* No columns make a vector. */
static void add(layout *l, const char *name, int rows, int columns)
{
    const json_int_t begin = l->bytes;
    l->bytes += (json_int_t)2 * rows * (columns > 0 ? columns : 1);
    json_t *shape = columns > 0 ? json_pack("[ii]", rows, columns) : json_pack("[i]", rows);
    json_object_set_new(l->header, name,
                        json_pack("{ss so s[II]}", "dtype", "BF16", "shape", shape, "data_offsets",
                                  begin, l->bytes));
}

static void add_layer(layout *l, const bench_llama *m, int layer)
{
    const struct {
        const char *name;
        int rows;
        int columns;
    } parts[] = {
        {"input_layernorm", m->hidden, 0},
        {"mlp.down_proj", m->hidden, m->intermediate},
        {"mlp.gate_proj", m->intermediate, m->hidden},
        {"mlp.up_proj", m->intermediate, m->hidden},
        {"post_attention_layernorm", m->hidden, 0},
        {"self_attn.k_proj", m->hidden, m->hidden},
        {"self_attn.o_proj", m->hidden, m->hidden},
        {"self_attn.q_proj", m->hidden, m->hidden},
        {"self_attn.v_proj", m->hidden, m->hidden},
    };
    for (size_t i = 0; i < sizeof(parts) / sizeof(parts[0]); i++) {
        char name[80];
        snprintf(name, sizeof(name), "model.layers.%d.%s.weight", layer, parts[i].name);
        add(l, name, parts[i].rows, parts[i].columns);
    }
}

/* Padded to 8 bytes, as the reference writer does. */
static bool write_header(FILE *out, const json_t *header)
{
    char *text = json_dumps(header, JSON_COMPACT);
    const int length = text != NULL ? (int)(strlen(text) + 7) / 8 * 8 : 0;
    const uint64_t prefix = htole64((uint64_t)length);
    const bool wrote = text != NULL && fwrite(&prefix, sizeof(prefix), 1, out) == 1 &&
                       fprintf(out, "%-*s", length, text) == length;
    free(text);
    return wrote;
}

static bool write_data(FILE *out, size_t bytes)
{
    enum {
        STEP = 4 << 20
    };
    char *buffer = malloc(STEP);
    bool wrote = buffer != NULL;
    for (size_t at = 0; at < bytes && wrote; at += STEP) {
        const size_t here = bytes - at < STEP ? bytes - at : STEP;
        bench_randomise(buffer, here, at);
        wrote = fwrite(buffer, here, 1, out) == 1;
    }
    free(buffer);
    return wrote;
}

bool bench_write_llama(FILE *out, const bench_llama *model)
{
    layout l = {json_pack("{s{ss}}", "__metadata__", "format", "pt"), 0};
    add(&l, "lm_head.weight", model->vocabulary, model->hidden);
    add(&l, "model.embed_tokens.weight", model->vocabulary, model->hidden);
    for (int layer = 0; layer < model->layers; layer++)
        add_layer(&l, model, layer);
    add(&l, "model.norm.weight", model->hidden, 0);
    const bool wrote = write_header(out, l.header) && write_data(out, (size_t)l.bytes);
    json_decref(l.header);
    return wrote && fflush(out) == 0;
}
