/* The parts of hf://[datasets/|spaces/]org/name[@revision][/path]. */
#ifndef FERRY_IO_REMOTE_HUB_PATH_H
#define FERRY_IO_REMOTE_HUB_PATH_H

#include <limits.h>

#include "base/error.h"

#define FERRY_HUB_PREFIX "hf://"

typedef struct ferry_hub_path {
    const char *type;    /* "models", "datasets" or "spaces" */
    char repo[256];      /* "org/name" */
    char address[272];   /* the same as URLs have it: after its type, unless it is a model */
    char revision[256];  /* decoded */
    char file[PATH_MAX]; /* with no slash at either end; empty for the top folder */
} ferry_hub_path;

/* No part of the result leads out of a folder that it is joined to. */
ferry_status ferry_hub_path_parse(const char *path, ferry_hub_path *parsed, ferry_error *err);

bool ferry_hub_is_commit(const char *revision);

#endif
