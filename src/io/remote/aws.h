/* The settings that the AWS tools share: their variables, and the profiles in their two files. */
#ifndef FERRY_IO_REMOTE_AWS_H
#define FERRY_IO_REMOTE_AWS_H

#include "io/remote/settings.h"

typedef struct ferry_aws {
    ferry_http_settings http; /* with no keys, requests are anonymous */
    char *endpoint;           /* NULL for Amazon's own */
    char *addressing_style;   /* or NULL */
} ferry_aws;

/* It asks no server. The caller frees `aws`, also after a failure. */
ferry_status ferry_aws_read(ferry_aws *aws, ferry_error *err);

void ferry_aws_free(ferry_aws *aws);

/* A new string: the bucket's URL, with no slash at its end. NULL for lack of memory. */
char *ferry_aws_bucket_url(const ferry_aws *aws, const char *bucket, ferry_error *err);

#endif
