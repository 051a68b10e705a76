#include "checkpoint/save/companions.h"

#include <string.h>

#include "base/alloc.h"
#include "base/numbers.h"
#include "checkpoint/save/temp_file.h"

/* Whether a file holds weights, in any format. A copy of such a file would be stale, and large. */
static bool holds_weights(const char *name)
{
    static const char *const suffixes[] = {FERRY_WEIGHTS_SUFFIX,
                                           FERRY_INDEX_SUFFIX,
                                           ".bin",
                                           ".pt",
                                           ".pth",
                                           ".ckpt",
                                           ".gguf",
                                           ".h5",
                                           ".msgpack",
                                           ".onnx",
                                           ".onnx_data",
                                           ".ot",
                                           ".tflite",
                                           ".distcp"};
    for (size_t i = 0; i < FERRY_COUNT_OF(suffixes); i++) {
        if (ferry_has_suffix(name, suffixes[i]))
            return true;
    }
    return ferry_is_index_name(name) || ferry_is_pickle_index_name(name);
}

/* transformers fails on a model's adapter_config.json if the adapter's weights are not there. */
static bool is_companion(const ferry_origin *origin, const char *name)
{
    const bool is_adapter = strcmp(name, "adapter_model" FERRY_WEIGHTS_SUFFIX) == 0 ||
                            strcmp(name, "adapter_model.bin") == 0;
    if (is_adapter)
        return origin->facts.convention != &ferry_peft;
    return !holds_weights(name) && strcmp(name, origin->only_file.text) != 0;
}

static ferry_status write_file(const ferry_destination *to, const char *name,
                               const ferry_contents *contents, ferry_error *err)
{
    ferry_temp_file probe = {.hidden = ferry_temp_file_name(to, "probe", 0),
                             .name = ferry_temp_file_name(to, "probe", 1)};
    bool can_rename = false;
    const ferry_status probed = ferry_temp_file_try_rename(&probe, to, &can_rename, err);
    ferry_temp_file_remove(&probe, to);
    FERRY_TRY(probed);

    ferry_temp_file temp_file = {.name = ferry_name_join(name, "")};
    if (can_rename)
        temp_file.hidden = ferry_temp_file_name(to, "copy", 0);
    ferry_status status = ferry_temp_file_write(&temp_file, to, contents, NULL, err);
    if (status == FERRY_OK)
        status = ferry_temp_file_place(&temp_file, to, err);
    if (status != FERRY_OK)
        ferry_temp_file_remove(&temp_file, to);
    return status;
}

static ferry_status copy_file(const char *from, const ferry_destination *to, const char *name,
                              ferry_error *err)
{
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(from, NULL, &file, err));
    const int64_t size = (int64_t)file->size;
    ferry_pair pair = {.dst = {.shape = &size, .rank = 1, .dtype = FERRY_U8},
                       .src = {.file = file, .shape = &size, .rank = 1, .dtype = FERRY_U8}};
    const ferry_contents contents = {
        .pairs = &pair, .pair_count = size > 0, .data_bytes = (uint64_t)size};
    const ferry_status status = write_file(to, name, &contents, err);
    ferry_file_close(file);
    return status;
}

static ferry_status copy_files(const ferry_origin *origin, const ferry_listing *from,
                               const char *path, bool is_durable, ferry_error *err)
{
    ferry_destination to = {.folder = -1};
    ferry_status status = FERRY_OK;
    for (int i = 0; i < from->count && status == FERRY_OK; i++) {
        const char *name = ferry_listing_name(from, i);
        const ferry_path source = ferry_path_join(from->path, name);
        if (!is_companion(origin, name) || ferry_listing_kind(from, name) != FERRY_PATH_FILE)
            continue;
        if (to.folder < 0)
            status = ferry_destination_open_folder(&to, path, is_durable, err);
        if (status == FERRY_OK && !ferry_destination_has(&to, name))
            status = copy_file(source.text, &to, name, err);
    }
    if (status == FERRY_OK && to.folder >= 0)
        status = ferry_destination_sync(&to, err);
    ferry_destination_close(&to);
    return status;
}

/*
 * Chat templates and pooling settings are in subfolders. A subfolder with weights is another model.
 */
static ferry_status copy_subfolder(const ferry_origin *origin, const ferry_listing *parent,
                                   const char *name, const char *path, bool is_durable,
                                   ferry_error *err)
{
    const ferry_path source = ferry_path_join(origin->folder, name);
    if (ferry_listing_kind(parent, name) != FERRY_PATH_FOLDER ||
        !ferry_listing_may_read(parent, name))
        return FERRY_OK;
    ferry_listing from;
    ferry_status status = ferry_listing_open(&from, source.text, err);
    if (status == FERRY_OK && ferry_listing_first(&from, holds_weights) == NULL)
        status = copy_files(origin, &from, ferry_path_join(path, name).text, is_durable, err);
    ferry_listing_close(&from);
    return status;
}

ferry_status ferry_companions_copy(const ferry_origin *origin, const char *path, bool is_durable,
                                   ferry_error *err)
{
    ferry_listing from;
    ferry_status status = ferry_listing_open(&from, origin->folder, err);
    if (status == FERRY_OK)
        status = copy_files(origin, &from, path, is_durable, err);
    for (int i = 0; i < from.count && status == FERRY_OK; i++)
        status = copy_subfolder(origin, &from, ferry_listing_name(&from, i), path, is_durable, err);
    ferry_listing_close(&from);
    return status;
}

/* Editing the text keeps all else as it was, including numbers that only Python can parse. */
static bool rename_quantization_keys(char *text)
{
    static const char key[] = "\"quantization_config\"";
    static const char retired[sizeof(key)] = "\"former_quantization\"";
    bool has_any = false;
    for (char *at = text; (at = strstr(at, key)) != NULL; has_any = true)
        memcpy(at, retired, sizeof(key) - 1);
    return has_any;
}

static ferry_status edit_config(const ferry_destination *to, ferry_file *file, ferry_error *err)
{
    const size_t bytes = file->size;
    const ferry_contents config = {.text = ferry_calloc(1, bytes + 1, err), .text_bytes = bytes};
    if (config.text == NULL)
        return FERRY_E_NOMEM;
    ferry_status status = ferry_file_read(file, 0, config.text, bytes, err);
    if (status == FERRY_OK && rename_quantization_keys(config.text))
        status = write_file(to, FERRY_CONFIG_FILE, &config, err);
    ferry_free(config.text);
    return status == FERRY_OK ? ferry_destination_sync(to, err) : status;
}

ferry_status ferry_companions_retire_quantization(const char *path, bool is_durable,
                                                  ferry_error *err)
{
    const ferry_path config = ferry_path_join(path, FERRY_CONFIG_FILE);
    struct stat facts;
    if (stat(config.text, &facts) != 0 || !S_ISREG(facts.st_mode))
        return FERRY_OK;
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_open(config.text, NULL, &file, err));
    ferry_destination to;
    ferry_status status = ferry_destination_open_folder(&to, path, is_durable, err);
    if (status == FERRY_OK)
        status = edit_config(&to, file, err);
    ferry_destination_close(&to);
    ferry_file_close(file);
    return status;
}
