/* Writing one file of a checkpoint under a hidden name. */
#ifndef FERRY_CHECKPOINT_DRAFT_H
#define FERRY_CHECKPOINT_DRAFT_H

#include "checkpoint/destination.h"
#include "checkpoint/manifest.h"

typedef struct ferry_draft {
    ferry_file_name hidden;
    ferry_file_name name; /* that it is going to have */
} ferry_draft;

/* After a failure, the hidden file may be there. */
ferry_status ferry_draft_write(const ferry_draft *draft, const ferry_destination *destination,
                               const ferry_contents *contents, const ferry_copy_options *options,
                               ferry_error *err);

#endif
