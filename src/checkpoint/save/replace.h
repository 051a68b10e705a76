/* Writing a checkpoint beside the old one, and then changing over to it in one step. */
#ifndef FERRY_CHECKPOINT_SAVE_REPLACE_H
#define FERRY_CHECKPOINT_SAVE_REPLACE_H

#include "checkpoint/save/manifest.h"
#include "checkpoint/save/save_lock.h"

/*
 * Saves to the destination of a save lock that is in the queue. This call waits for the lock, and
 * for the saves of other processes.
 */
ferry_status ferry_checkpoint_replace(const ferry_save_lock *save_lock,
                                      const ferry_manifest *manifest, ferry_progress *progress,
                                      ferry_error *err);

#endif
