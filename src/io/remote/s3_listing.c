#include "io/remote/s3_listing.h"

#include <expat.h>
#include <string.h>

#include "base/alloc.h"

enum {
    LONGEST_VALUE = 8192, /* a key has at most 1024 bytes */
    MOST_DEPTH = 16,
};

typedef struct page {
    XML_Parser parser;
    const char *prefix;
    ferry_folder *folder;
    char **next_page;
    ferry_status status;
    ferry_error *err;
    int depth;
    size_t length;
    char text[LONGEST_VALUE + 1]; /* of the element that is open */
} page;

static void refuse(page *p)
{
    XML_StopParser(p->parser, XML_FALSE);
}

static void on_start(void *context, const char *element, const char **attributes)
{
    (void)attributes;
    page *p = context;
    p->length = 0;
    if (p->depth++ == 0 ? strcmp(element, "ListBucketResult") != 0 : p->depth > MOST_DEPTH)
        refuse(p);
}

static void on_text(void *context, const char *text, int length)
{
    page *p = context;
    if ((size_t)length > LONGEST_VALUE - p->length) {
        refuse(p);
        return;
    }
    memcpy(p->text + p->length, text, (size_t)length);
    p->length += (size_t)length;
}

/* A listing has no DTD, and so no entity that could expand. */
static void on_doctype(void *context, const char *name, const char *system, const char *public,
                       int has_subset)
{
    (void)name, (void)system, (void)public, (void)has_subset;
    refuse(context);
}

/* A console makes an empty object to stand for a folder, whose name here is empty. */
static ferry_status add(page *p)
{
    if (strncmp(p->text, p->prefix, strlen(p->prefix)) != 0)
        return FERRY_OK;
    const char *name = p->text + strlen(p->prefix);
    const size_t length = strcspn(name, "/");
    const ferry_path_kind kind = name[length] == '/' ? FERRY_PATH_FOLDER : FERRY_PATH_FILE;
    return length > 0 ? ferry_folder_add(p->folder, name, length, kind, 0, p->err) : FERRY_OK;
}

static void on_end(void *context, const char *element)
{
    page *p = context;
    p->text[p->length] = '\0';
    if (p->status != FERRY_OK)
        return;
    if (p->depth == 3 && (strcmp(element, "Key") == 0 || strcmp(element, "Prefix") == 0)) {
        p->status = add(p);
    } else if (p->depth == 2 && strcmp(element, "NextContinuationToken") == 0 && p->length > 0) {
        ferry_free(*p->next_page);
        if ((*p->next_page = ferry_format(p->err, "%s", p->text)) == NULL)
            p->status = FERRY_E_NOMEM;
    }
    p->depth--;
    p->length = 0;
}

ferry_status ferry_s3_listing_parse(const char *xml, size_t bytes, const char *prefix,
                                    const char *name, ferry_folder *folder, char **next_page,
                                    ferry_error *err)
{
    *next_page = NULL;
    page p = {.parser = XML_ParserCreate(NULL),
              .prefix = prefix,
              .folder = folder,
              .next_page = next_page,
              .err = err};
    if (p.parser == NULL)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory while listing %s", name);
    XML_SetUserData(p.parser, &p);
    XML_SetElementHandler(p.parser, on_start, on_end);
    XML_SetCharacterDataHandler(p.parser, on_text);
    XML_SetStartDoctypeDeclHandler(p.parser, on_doctype);
    const bool is_parsed = XML_Parse(p.parser, xml, (int)bytes, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(p.parser);
    FERRY_TRY(p.status);
    return is_parsed ? FERRY_OK
                     : ferry_fail(err, FERRY_E_IO,
                                  "cannot list %s: the server's answer is not an S3 listing", name);
}
