#include "checkpoint/names.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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
    if (!ferry_is_weights_name(name))
        return false;
    const char *end = strrchr(name, '.');
    const char *total = digits_before(name, end);
    if (total == end || total - name < 4 || strncmp(total - 4, "-of-", 4) != 0)
        return false;
    const char *number = digits_before(name, total - 4);
    *parsed = (ferry_shard_name){.prefix_length = (size_t)(number - name),
                                 .number = strtoul(number, NULL, 10),
                                 .total = strtoul(total, NULL, 10)};
    return number != total - 4;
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
