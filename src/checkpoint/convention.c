#include "checkpoint/convention.h"

#include <ctype.h>
#include <string.h>

#include "base/numbers.h"
#include "formats/limits.h"

const ferry_convention ferry_transformers = {
    .library = "transformers",
    .stem = "model",
    .pickle_stem = "pytorch_model",
    .reads_shards = true,
};

const ferry_convention ferry_diffusers = {
    .library = "diffusers",
    .stem = "diffusion_pytorch_model",
    .pickle_stem = "diffusion_pytorch_model",
    .reads_shards = true,
    .prefers_index = true,
};

const ferry_convention ferry_peft = {
    .library = "peft",
    .stem = "adapter_model",
    .pickle_stem = "adapter_model",
};

/* `*config` stays NULL if the file is absent, unreadable or not JSON. */
static ferry_status read_config(const ferry_listing *folder, json_t **config, ferry_error *err)
{
    const ferry_path path = ferry_path_join(folder->path, FERRY_CONFIG_FILE);
    if (ferry_listing_kind(folder, FERRY_CONFIG_FILE) != FERRY_PATH_FILE ||
        !ferry_listing_may_read(folder, FERRY_CONFIG_FILE))
        return FERRY_OK;
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(path.text, NULL, &file, err));
    ferry_error failure;
    const ferry_json_range text = {.file = file, .bytes = file->size, .what = "the config"};
    ferry_status status = ferry_json_check_index(&text, NULL, &failure);
    if (status == FERRY_OK)
        status = ferry_json_parse_python(&text, config, &failure);
    ferry_file_close(file);
    return status == FERRY_OK || status == FERRY_E_FORMAT ? FERRY_OK
                                                          : ferry_error_forward(err, &failure);
}

/* "<stem>.*" or "<stem>-<number>*", which covers variants and shards but not "<stem>-ema". */
static bool has_stem(const char *name, const char *stem)
{
    const size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 &&
           (name[length] == '.' ||
            (name[length] == '-' && isdigit((unsigned char)name[length + 1])));
}

static bool has_weights_for(const ferry_listing *folder, const ferry_convention *convention)
{
    for (int i = 0; i < folder->count; i++) {
        const char *name = ferry_listing_name(folder, i);
        if (ferry_has_suffix(name, ".bin")
                ? has_stem(name, convention->pickle_stem)
                : has_stem(name, convention->stem) &&
                      (ferry_is_weights_name(name) || ferry_is_index_name(name)))
            return true;
    }
    return false;
}

/* An adapter beside a config.json is an addition to a whole model, so it does not decide. */
static const ferry_convention *declared_by_config(const ferry_listing *folder, const json_t *config)
{
    if (!ferry_listing_has(folder, FERRY_CONFIG_FILE))
        return ferry_listing_has(folder, "adapter_config.json") ? &ferry_peft : NULL;
    if (json_object_get(config, "_diffusers_version") != NULL ||
        json_object_get(config, "_class_name") != NULL)
        return &ferry_diffusers;
    return json_object_get(config, "model_type") != NULL ? &ferry_transformers : NULL;
}

/* The weights that are there decide. The config breaks a tie, and decides if there are none. */
static const ferry_convention *choose(const ferry_listing *folder, const ferry_convention *declared)
{
    const ferry_convention *candidates[] = {declared, &ferry_transformers, &ferry_diffusers,
                                            &ferry_peft};
    for (size_t i = 0; i < FERRY_COUNT_OF(candidates); i++) {
        if (candidates[i] != NULL && has_weights_for(folder, candidates[i]))
            return candidates[i];
    }
    return declared;
}

static bool names_a_checkpoint(const char *name)
{
    return name != NULL && strlen(name) <= NAME_MAX && ferry_stays_in_folder(name) &&
           (ferry_is_weights_name(name) ||
            ferry_has_suffix(name, FERRY_WEIGHTS_SUFFIX FERRY_INDEX_SUFFIX));
}

/* transformers also looks in the config of a multimodal model's text part. */
static bool declares_quantization(const json_t *config)
{
    const json_t *text = json_object_get(config, "text_config");
    return json_is_object(json_object_get(config, "quantization_config")) ||
           json_is_object(json_object_get(text, "quantization_config"));
}

ferry_status ferry_folder_examine(const ferry_listing *folder, ferry_folder_facts *facts,
                                  ferry_error *err)
{
    json_t *config = NULL;
    FERRY_TRY(read_config(folder, &config, err));
    *facts = (ferry_folder_facts){
        .convention = choose(folder, declared_by_config(folder, config)),
        .has_config = config != NULL,
        .is_quantized = declares_quantization(config),
    };
    const char *configured = json_string_value(json_object_get(config, "transformers_weights"));
    if (names_a_checkpoint(configured))
        facts->configured = ferry_name_join(configured, "");
    json_decref(config);
    return FERRY_OK;
}
