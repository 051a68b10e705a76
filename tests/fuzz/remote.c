/* A libFuzzer target. The input is a hub's path, a URL, an S3 listing and an AWS config in turn. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/alloc.h"
#include "fuzz/invariants.h"
#include "io/local_file.h"
#include "io/remote/aws.h"
#include "io/remote/hub_path.h"
#include "io/remote/s3_listing.h"
#include "io/remote/url.h"

static void check_hub_path(const char *text)
{
    char *path = ferry_format(NULL, FERRY_HUB_PREFIX "%s", text);
    ferry_hub_path parsed;
    if (ferry_hub_path_parse(path, &parsed, NULL) == FERRY_OK) {
        HOLDS(ferry_stays_in_folder(parsed.repo) && ferry_stays_in_folder(parsed.revision));
        HOLDS(parsed.file[0] == '\0' || ferry_stays_in_folder(parsed.file));
        HOLDS(strpbrk(parsed.address, "?#%@: ") == NULL);
    }
    ferry_free(path);
}

/* Whatever the name, it stays a name, and the secrets around it are not shown. */
static void check_url(const char *name)
{
    char *url = ferry_url_beside("https://user:password@host/a/b?query", name, NULL);
    char *shown = ferry_url_redact(url, NULL);
    char *expected = ferry_format(NULL, "https://host/a/%s", name);
    HOLDS(strcmp(shown, expected) == 0 && strcmp(strchr(url, '?'), "?query") == 0);
    ferry_free(expected);
    ferry_free(shown);
    ferry_free(url);
    ferry_free(ferry_url_redact(name, NULL));
    ferry_free(ferry_url_beside(name, "name", NULL));
}

static void check_listing(const char *xml, size_t bytes)
{
    ferry_folder folder = {0};
    char *next_page = NULL;
    ferry_error error;
    const ferry_status status =
        ferry_s3_listing_parse(xml, bytes, "p/", "it", &folder, &next_page, &error);
    HOLDS(status == FERRY_OK || status == FERRY_E_IO);
    for (size_t i = 0; i < folder.count; i++)
        HOLDS(folder.entries[i].name[0] != '\0' && strchr(folder.entries[i].name, '/') == NULL);
    ferry_free(next_page);
    ferry_folder_free(&folder);
}

/* Reading the settings and building an address send nothing. */
static void check_config(const char *text, size_t bytes)
{
    const int fd = memfd_create("config", MFD_CLOEXEC);
    HOLDS(write(fd, text, bytes) == (ssize_t)bytes);
    setenv("AWS_CONFIG_FILE", ferry_path_of_fd(fd).text, true);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", true);
    ferry_aws aws;
    if (ferry_aws_read(&aws, NULL) == FERRY_OK) {
        char *url = ferry_aws_bucket_url(&aws, "bucket", NULL);
        HOLDS(strstr(url, "bucket") != NULL);
        HOLDS(aws.http.session_token == NULL || strpbrk(aws.http.session_token, "\r\n") == NULL);
        ferry_free(url);
    }
    ferry_aws_free(&aws);
    close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    char *text = strndup((const char *)data, bytes);
    check_hub_path(text);
    check_url(text);
    check_listing((const char *)data, bytes);
    check_config((const char *)data, bytes);
    free(text);
    return 0;
}
