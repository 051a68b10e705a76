/* Writing a checkpoint beside the old one, and then changing over to it in one step. */
#ifndef FERRY_CHECKPOINT_SAVE_REPLACE_H
#define FERRY_CHECKPOINT_SAVE_REPLACE_H

#include "checkpoint/save/destination.h"
#include "checkpoint/save/manifest.h"
#include "checkpoint/save/progress.h"

/*
 * The caller holds the save lock. This call waits for the saves of other processes. `journal` is
 * not open, unless this call is nested in the progress function of a save that has opened it.
 */
ferry_status ferry_checkpoint_replace(const ferry_destination *destination, ferry_journal *journal,
                                      const ferry_manifest *manifest, ferry_progress *progress,
                                      ferry_error *err);

#endif
