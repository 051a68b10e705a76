#include "checkpoint/names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/numbers.h"

#define INDEX_MARK FERRY_WEIGHTS_SUFFIX ".index."

ferry_file_name ferry_name_join(const char *stem, const char *ending)
{
    ferry_file_name name;
    snprintf(name.text, sizeof(name.text), "%s%s", stem, ending);
    return name;
}

bool ferry_has_suffix(const char *text, const char *suffix)
{
    const size_t length = strlen(text);
    return length >= strlen(suffix) && strcmp(text + length - strlen(suffix), suffix) == 0;
}

bool ferry_is_json_name(const char *name)
{
    const char *extension = strrchr(name, '.');
    return extension != NULL && strcasecmp(extension, ".json") == 0;
}

bool ferry_is_weights_name(const char *name)
{
    return ferry_has_suffix(name, FERRY_WEIGHTS_SUFFIX);
}

bool ferry_is_index_name(const char *name)
{
    return strcasestr(name, INDEX_MARK) != NULL && ferry_is_json_name(name);
}

bool ferry_is_other_weights_name(const char *name)
{
    static const char *const trainer_files[] = {"optimizer.", "rng_state", "scaler.pt",
                                                "scheduler.", "training_args.bin"};
    static const char *const suffixes[] = {
        FERRY_PICKLE_SUFFIX, ".ckpt", ".gguf", ".npy", ".npz", ".pt", ".pth"};
    for (size_t i = 0; i < FERRY_COUNT_OF(trainer_files); i++) {
        if (strncmp(name, trainer_files[i], strlen(trainer_files[i])) == 0)
            return false;
    }
    const char *extension = strrchr(name, '.');
    for (size_t i = 0; extension != NULL && i < FERRY_COUNT_OF(suffixes); i++) {
        if (strcasecmp(extension, suffixes[i]) == 0)
            return true;
    }
    return false;
}

bool ferry_is_pickle_index_name(const char *name)
{
    return strcasestr(name, FERRY_PICKLE_SUFFIX ".index.") != NULL && ferry_is_json_name(name);
}

size_t ferry_stem_length(const char *name)
{
    const char *suffix = strcasestr(name, FERRY_WEIGHTS_SUFFIX);
    return suffix != NULL ? (size_t)(suffix - name) : strlen(name);
}

static const char *digits_before(const char *start, const char *end)
{
    while (end > start && isdigit((unsigned char)end[-1]))
        end--;
    return end;
}

bool ferry_shard_name_parse(const char *name, ferry_shard_name *parsed)
{
    return ferry_is_weights_name(name) && ferry_numbered_name_parse(name, parsed);
}

bool ferry_numbered_name_parse(const char *name, ferry_shard_name *parsed)
{
    const char *end = strrchr(name, '.');
    if (end == NULL)
        return false;
    const char *total = digits_before(name, end);
    if (total == end || total - name < 4 || strncmp(total - 4, "-of-", 4) != 0)
        return false;
    const char *number = digits_before(name, total - 4);
    *parsed = (ferry_shard_name){.prefix_length = (size_t)(number - name),
                                 .number = strtoul(number, NULL, 10),
                                 .total = strtoul(total, NULL, 10)};
    return number != total - 4;
}

ferry_file_name ferry_name_renumber(const char *name, unsigned long number)
{
    ferry_shard_name parsed = {0};
    ferry_numbered_name_parse(name, &parsed);
    const int digits = (int)strspn(name + parsed.prefix_length, "0123456789");
    ferry_file_name renumbered;
    snprintf(renumbered.text, sizeof(renumbered.text), "%.*s%0*lu%s", (int)parsed.prefix_length,
             name, digits, number, name + parsed.prefix_length + digits);
    return renumbered;
}

int ferry_folder_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash != NULL ? (int)(slash + 1 - path) : 0;
}

const char *ferry_without_dot_slash(const char *name)
{
    return strncmp(name, "./", 2) == 0 ? name + 2 : name;
}

/* Links are not resolved: in a Hugging Face cache, every shard is a link out of its folder. */
bool ferry_stays_in_folder(const char *name)
{
    if (name[0] == '\0' || name[0] == '/')
        return false;
    for (const char *part = name; *part != '\0'; part += strspn(part, "/")) {
        const size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", length) == 0)
            return false;
        part += length;
    }
    return true;
}
