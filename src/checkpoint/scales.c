/*
 * A scale is known by its name, and by a weight of a quantized dtype beside it. Both are needed,
 * since ordinary models also have parameters with names such as "norm.scale" and "logit_scale".
 */
#include "checkpoint/scales.h"

#include <string.h>

#include <tensorferry/checkpoint.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "formats/json.h"
#include "tensor/dtype.h"

/* A companion whose name is its weight's, with one ending in place of another. */
static const struct ending {
    const char *companion;
    const char *weight;
    ferry_quant_role role;
    bool takes_any_dtype; /* bitsandbytes can store its packed codes as floats */
    const char *scheme;
} endings[] = {
    {"_scale", "", FERRY_QUANT_MULTIPLIER, false, NULL},
    {"_scale_inv", "", FERRY_QUANT_MULTIPLIER, false, NULL}, /* the inverse of the quantizer's */
    {"_weight_scale", "", FERRY_QUANT_MULTIPLIER, false, NULL},
    {"_scale_2", "", FERRY_QUANT_GLOBAL_MULTIPLIER, false, "NVFP4"},
    {"_weight_scale_2", "", FERRY_QUANT_SCALE, false, "NVFP4"},
    {"_global_scale", "_packed", FERRY_QUANT_GLOBAL_DIVISOR, false, "NVFP4"},
    {"_scales", "_blocks", FERRY_QUANT_GROUP_SCALE, false, "MXFP4"},
    {".scales", ".blocks", FERRY_QUANT_GROUP_SCALE, false, "MXFP4"},
    {"_scale", "_packed", FERRY_QUANT_GROUP_SCALE, false, "compressed-tensors"},
    {"_scale", "_qdata", FERRY_QUANT_SCALE, false, "torchao"},
    {"_scale_and_zero", "_qdata", FERRY_QUANT_SCALE, false, "torchao"},
    {"._scale", "._data", FERRY_QUANT_SCALE, false, "Quanto"},
    {"._scale", "._data._data", FERRY_QUANT_SCALE, false, "Quanto"},
    {"._shift", "._data._data", FERRY_QUANT_PARAMETER, false, "Quanto"},
    {"_quantizer.scale", "", FERRY_QUANT_SCALE, false, "Quark"},
    {"_quantizer._scale", "", FERRY_QUANT_SCALE, false, "ModelOpt"},
    {".absmax", "", FERRY_QUANT_SCALE, true, "bitsandbytes"},
    {".nested_absmax", "", FERRY_QUANT_SCALE, true, "bitsandbytes"},
    {".quant_map", "", FERRY_QUANT_PARAMETER, true, "bitsandbytes"},
    {".nested_quant_map", "", FERRY_QUANT_PARAMETER, true, "bitsandbytes"},
    {"_scales", "", FERRY_QUANT_SCALE, false, NULL},
    {"_scale", "_weight", FERRY_QUANT_SCALE, false, NULL},
    {".scale", "", FERRY_QUANT_SCALE, false, NULL},
    {"._scale", "", FERRY_QUANT_SCALE, false, NULL},
    {".scale_inv", "", FERRY_QUANT_SCALE, false, NULL},
    {"_global_scale", "", FERRY_QUANT_SCALE, false, NULL},
    {"_zero_point", "", FERRY_QUANT_PARAMETER, false, NULL},
    {"_zero_point", "_packed", FERRY_QUANT_PARAMETER, false, NULL},
    {"_g_idx", "", FERRY_QUANT_PARAMETER, false, NULL},
    {"_offset", "", FERRY_QUANT_PARAMETER, false, NULL},
    {"_activation_scale", "", FERRY_QUANT_ACTIVATION, false, NULL},
    {"_input_scale", "", FERRY_QUANT_ACTIVATION, false, NULL},
};

/* A companion that is in the same layer as its weight, by the last part of its name. */
static const struct sibling {
    const char *name;
    ferry_quant_role role;
} siblings[] = {
    {"scale", FERRY_QUANT_MULTIPLIER},         /* DeepSeek's own format */
    {"scale_weight", FERRY_QUANT_MULTIPLIER},  /* ComfyUI */
    {"qscale_weight", FERRY_QUANT_MULTIPLIER}, /* Mistral */
    {"scales", FERRY_QUANT_SCALE},
    {"pre_quant_scale", FERRY_QUANT_SCALE}, /* the weight was divided by it, column by column */
    {"SCB", FERRY_QUANT_SCALE},
    {"s", FERRY_QUANT_SCALE},
    {"suh", FERRY_QUANT_SCALE},
    {"svh", FERRY_QUANT_SCALE},
    {"zero", FERRY_QUANT_PARAMETER},
    {"zeros", FERRY_QUANT_PARAMETER},
    {"qzeros", FERRY_QUANT_PARAMETER},
    {"zero_point", FERRY_QUANT_PARAMETER},
    {"biases", FERRY_QUANT_PARAMETER},
    {"codebooks", FERRY_QUANT_PARAMETER},
    {"input_scale", FERRY_QUANT_ACTIVATION},
    {"input_scale_ub", FERRY_QUANT_ACTIVATION},
    {"input_global_scale", FERRY_QUANT_ACTIVATION},
    {"input_zero_point", FERRY_QUANT_ACTIVATION},
    {"output_scale", FERRY_QUANT_ACTIVATION},
    {"activation_scale", FERRY_QUANT_ACTIVATION},
    {"act_scale", FERRY_QUANT_ACTIVATION},
    {"scale_input", FERRY_QUANT_ACTIVATION},
    {"qscale_act", FERRY_QUANT_ACTIVATION},
    {"q_scale", FERRY_QUANT_ACTIVATION},
    {"k_scale", FERRY_QUANT_ACTIVATION},
    {"v_scale", FERRY_QUANT_ACTIVATION},
    {"kv_scale", FERRY_QUANT_ACTIVATION},
    {"prob_scale", FERRY_QUANT_ACTIVATION},
};

/* What layers call their codes. */
static const struct codes {
    const char *name;
    const char *scheme;
} codes[] = {
    {"weight", NULL},
    {"qweight", "GPTQ or AWQ"},
    {"weight_packed", "compressed-tensors"},
    {"W_q", "HQQ"},
    {"codes", "AQLM"},
    {"q_weight", "EXL2"},
    {"trellis", "EXL3"},
    {"B", "Marlin"},
    {"weight._data", "Quanto"},
    {"_weight_qdata", "torchao"},
    {"kernel", "Flax"},
    {"w", "Haiku or Praxis"},
};

enum {
    LONGEST_ENDING = 32 /* of those in the tables above, with its NUL */
};

/* ---- One name ---- */

static const char *last_part(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot != NULL ? dot + 1 : name;
}

static bool has_ending(const char *name, size_t length, const char *ending)
{
    const size_t ending_length = strlen(ending);
    return length > ending_length &&
           memcmp(name + length - ending_length, ending, ending_length) == 0;
}

static ferry_quant_role role_as_sibling(const char *name)
{
    const char *last = last_part(name);
    for (size_t i = 0; i < FERRY_COUNT_OF(siblings); i++) {
        if (strcmp(last, siblings[i].name) == 0)
            return siblings[i].role;
    }
    return strcasestr(last, "scale") != NULL ? FERRY_QUANT_GUESS : FERRY_QUANT_NONE;
}

static bool may_be_companion(const char *name)
{
    const char *last = last_part(name);
    if (strcmp(last, "weight") == 0 || strcmp(last, "bias") == 0)
        return false; /* a quick answer for nearly every name */
    const size_t length = strlen(name);
    for (size_t i = 0; i < FERRY_COUNT_OF(endings); i++) {
        if (has_ending(name, length, endings[i].companion))
            return true;
    }
    return role_as_sibling(name) != FERRY_QUANT_NONE;
}

static bool may_hold_codes(const ferry_entry *entry)
{
    switch (entry->view.dtype) {
    case FERRY_F8_E4M3FN:
    case FERRY_F8_E5M2:
    case FERRY_F8_E4M3FNUZ:
    case FERRY_F8_E5M2FNUZ:
    case FERRY_F6_E2M3:
    case FERRY_F6_E3M2:
    case FERRY_F4_E2M1:
        return true;
    case FERRY_U8:
    case FERRY_I8:
    case FERRY_U16:
    case FERRY_I16:
    case FERRY_U32:
    case FERRY_I32: /* a vector of integers is more often indexes or counts */
        return entry->view.rank > 1 || strstr(entry->name, "weight") != NULL ||
               strstr(entry->name, "blocks") != NULL;
    default:
        return false;
    }
}

/* These are scales even if nothing else is quantized, or their weight is in another file. */
static bool is_surely_scale(const ferry_entry *entry)
{
    const char *last = last_part(entry->name);
    const ferry_view *view = &entry->view;
    const bool is_one_value =
        view->rank == 0 || (view->rank == 1 && view->shape != NULL && view->shape[0] == 1);
    const bool is_for_cache = strcmp(last, "k_scale") == 0 || strcmp(last, "v_scale") == 0 ||
                              strcmp(last, "kv_scale") == 0;
    return strcmp(last, "weight_scale") == 0 || strcmp(last, "weight_scale_inv") == 0 ||
           (is_for_cache && is_one_value);
}

/* ---- Linking ---- */

typedef struct search {
    ferry_scales *scales;
    char *name; /* room for any tensor's name with another ending */
} search;

static ferry_quant_tensor *find(const ferry_scales *scales, const char *name)
{
    const json_t *index = name != NULL ? json_object_get(scales->indexes, name) : NULL;
    return index != NULL ? &scales->tensors[json_integer_value(index)] : NULL;
}

static ferry_quant_tensor *find_renamed(const search *s, const char *name, size_t kept,
                                        const char *ending)
{
    memcpy(s->name, name, kept);
    memcpy(s->name + kept, ending, strlen(ending) + 1);
    ferry_quant_tensor *found = find(s->scales, s->name);
    return found != NULL && found->block_type == NULL ? found
                                                      : NULL; /* blocks have no companions */
}

static void link_to(ferry_quant_tensor *weight, ferry_quant_tensor *companion,
                    ferry_quant_role role, const char *scheme)
{
    companion->role = role;
    companion->weight = weight;
    if (weight->scheme == NULL)
        weight->scheme = scheme;
}

static bool link_by_ending(const search *s, ferry_quant_tensor *companion)
{
    const char *name = companion->entry->name;
    const size_t length = strlen(name);
    for (const struct ending *e = endings; e < endings + FERRY_COUNT_OF(endings); e++) {
        if (!has_ending(name, length, e->companion))
            continue;
        ferry_quant_tensor *weight =
            find_renamed(s, name, length - strlen(e->companion), e->weight);
        if (weight != NULL && (e->takes_any_dtype || may_hold_codes(weight->entry))) {
            link_to(weight, companion, e->role, e->scheme);
            return true;
        }
    }
    return false;
}

static void link_by_layer(const search *s, ferry_quant_tensor *companion)
{
    const ferry_entry *entry = companion->entry;
    const ferry_quant_role role = role_as_sibling(entry->name);
    const size_t layer_length = (size_t)(last_part(entry->name) - entry->name);
    if (role == FERRY_QUANT_NONE)
        return;
    for (const struct codes *c = codes; c < codes + FERRY_COUNT_OF(codes); c++) {
        ferry_quant_tensor *weight = find_renamed(s, entry->name, layer_length, c->name);
        if (weight == NULL || !may_hold_codes(weight->entry))
            continue;
        /* A model that was simply cast to float8 has its own "scale" parameters in that dtype. */
        if (weight->entry->view.dtype != entry->view.dtype ||
            ferry_dtype_is_integer(entry->view.dtype)) {
            const bool is_foreign = role == FERRY_QUANT_MULTIPLIER && c->scheme != NULL;
            link_to(weight, companion, is_foreign ? FERRY_QUANT_SCALE : role, c->scheme);
            return;
        }
    }
}

/* Records the companion in its weight. Companions are attached in the order of their roles. */
static void attach(ferry_scales *scales, ferry_quant_tensor *companion)
{
    ferry_quant_tensor *weight = companion->weight;
    const bool is_known_already = weight->scale != NULL && weight->scale->role != FERRY_QUANT_GUESS;
    if (companion->role == FERRY_QUANT_GUESS && is_known_already &&
        !ferry_dtype_is_integer(weight->entry->view.dtype) &&
        strstr(last_part(companion->entry->name), "weight") == NULL) {
        *companion = (ferry_quant_tensor){.entry = companion->entry}; /* such as "logit_scale" */
    } else if (weight->scale == NULL) {
        weight->role = FERRY_QUANT_WEIGHT;
        weight->scale = companion;
        scales->has_weights = true;
    } else if (weight->extra == NULL) {
        weight->extra = companion;
    } else {
        weight->has_more_extras = true;
    }
}

static void link_all(const search *s, size_t count)
{
    ferry_quant_tensor *const first = s->scales->tensors;
    ferry_quant_tensor *const end = first + count;
    for (ferry_quant_tensor *t = first; t < end; t++) {
        if (t->role == FERRY_QUANT_NONE && t->entry->name != NULL &&
            may_be_companion(t->entry->name) && !link_by_ending(s, t))
            link_by_layer(s, t);
    }
    for (ferry_quant_role role = FERRY_QUANT_MULTIPLIER; role <= FERRY_QUANT_GUESS; role++) {
        for (ferry_quant_tensor *t = first; t < end; t++) {
            if (t->role == role)
                attach(s->scales, t);
        }
    }
    for (ferry_quant_tensor *t = first; t < end; t++) {
        if (t->role != FERRY_QUANT_NONE || t->entry->name == NULL)
            continue;
        if (s->scales->has_weights && role_as_sibling(t->entry->name) == FERRY_QUANT_ACTIVATION)
            t->role = FERRY_QUANT_ACTIVATION;
        else if (is_surely_scale(t->entry))
            t->role = FERRY_QUANT_SCALE;
    }
}

static bool may_have_roles(const ferry_entry *entries, const ferry_block_type *const *block_types,
                           size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if ((block_types != NULL && block_types[i] != NULL) ||
            (entries[i].name != NULL && may_be_companion(entries[i].name)))
            return true;
    }
    return false;
}

ferry_status ferry_scales_find(ferry_scales *scales, const ferry_entry *entries,
                               const ferry_block_type *const *block_types, size_t count,
                               ferry_error *err)
{
    *scales = (ferry_scales){0};
    if (!may_have_roles(entries, block_types, count))
        return FERRY_OK;

    scales->tensors = ferry_calloc(count, sizeof(*scales->tensors), err);
    if (scales->tensors == NULL)
        return FERRY_E_NOMEM;
    scales->count = count;
    size_t longest = 0;
    for (size_t i = 0; i < count; i++) {
        const char *name = entries[i].name;
        const ferry_block_type *type = block_types != NULL ? block_types[i] : NULL;
        scales->tensors[i] =
            (ferry_quant_tensor){.entry = &entries[i],
                                 .role = type != NULL ? FERRY_QUANT_WEIGHT : FERRY_QUANT_NONE,
                                 .block_type = type};
        scales->has_weights |= type != NULL;
        if (name == NULL)
            continue;
        FERRY_TRY(ferry_json_put(&scales->indexes, name, json_integer((json_int_t)i), err));
        longest = ferry_max(longest, strlen(name));
    }
    const search s = {.scales = scales, .name = ferry_malloc(1, longest + LONGEST_ENDING, err)};
    if (s.name == NULL)
        return FERRY_E_NOMEM;
    link_all(&s, count);
    ferry_free(s.name);
    return FERRY_OK;
}

void ferry_scales_free(ferry_scales *scales)
{
    for (size_t i = 0; i < scales->count; i++)
        ferry_free(scales->tensors[i].decoded);
    ferry_file_close(scales->decoded_file);
    ferry_free(scales->tensors);
    json_decref(scales->indexes);
    *scales = (ferry_scales){0};
}

const ferry_quant_tensor *ferry_scales_get(const ferry_scales *scales, const char *name)
{
    const ferry_quant_tensor *tensor = find(scales, name);
    return tensor != NULL && tensor->role != FERRY_QUANT_NONE ? tensor : NULL;
}

/* A weight of a dtype that holds no codes has them packed into its bytes. */
static bool must_keep_bits(const ferry_quant_tensor *tensor)
{
    return tensor->role == FERRY_QUANT_WEIGHT ? !may_hold_codes(tensor->entry)
                                              : tensor->role > FERRY_QUANT_WEIGHT;
}

ferry_status ferry_entries_find_scales(const ferry_entry *entries, size_t count, bool *is_scale,
                                       ferry_error *err)
{
    if (count > 0) {
        FERRY_REQUIRE(entries, err);
        FERRY_REQUIRE(is_scale, err);
    }
    ferry_scales scales;
    const ferry_status status = ferry_scales_find(&scales, entries, NULL, count, err);
    for (size_t i = 0; i < count && status == FERRY_OK; i++)
        is_scale[i] = scales.has_weights && must_keep_bits(&scales.tensors[i]);
    ferry_scales_free(&scales);
    return status;
}
