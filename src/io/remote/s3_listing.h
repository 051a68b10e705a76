/* One page of the XML that answers S3's ListObjectsV2. */
#ifndef FERRY_IO_REMOTE_S3_LISTING_H
#define FERRY_IO_REMOTE_S3_LISTING_H

#include "io/path.h"

/*
 * Adds the page's objects and prefixes to `folder`, each without `prefix`. `*next_page` gets the
 * token that asks for more, or NULL; the caller frees it, also after a failure. `name` is for
 * messages.
 */
ferry_status ferry_s3_listing_parse(const char *xml, size_t bytes, const char *prefix,
                                    const char *name, ferry_folder *folder, char **next_page,
                                    ferry_error *err);

#endif
