/*
 * The journal of a save is a hidden file beside the checkpoint. Its lock keeps out the saves of
 * other processes. It names each file before that is created or replaced, so that after a kill a
 * reader can tell which checkpoint is whole, and the next save can remove what is left.
 *
 * A record is its kind, a file name and a NUL.
 */
#ifndef FERRY_CHECKPOINT_SAVE_JOURNAL_H
#define FERRY_CHECKPOINT_SAVE_JOURNAL_H

#include "base/error.h"
#include "checkpoint/names.h"

typedef enum ferry_record_kind {
    FERRY_RECORD_TEMP_FILE = '~', /* a hidden file that was being written */
    FERRY_RECORD_NEW = '+',       /* a shard, which counts only once an index lists it */
    FERRY_RECORD_OLD = '-',       /* a shard of the checkpoint that was being replaced */
} ferry_record_kind;

typedef struct ferry_journal {
    int folder;              /* borrowed */
    const char *folder_path; /* borrowed, for messages */
    ferry_file_name name;
    int fd;
    struct ferry_journal *next_open;
    bool is_locked; /* some file systems have no locks */
    char *records;
    size_t bytes;
    size_t capacity;
    size_t inherited_bytes; /* of the records that earlier saves left */
} ferry_journal;

/* ".<name>.<ending>", with a long name cut short. */
ferry_file_name ferry_hidden_name(const char *name, const char *ending);

/* A journal that is not open yet, for the file called `name`. */
ferry_journal ferry_journal_for(int folder, const char *folder_path, const char *name);

/*
 * Creates, locks and reads the file. Gives FERRY_E_BUSY, with no message, while another process
 * holds the lock.
 */
ferry_status ferry_journal_open(ferry_journal *journal, ferry_error *err);

/* Reads the file without locking it. `records` stays NULL if there is no file. */
ferry_status ferry_journal_peek(ferry_journal *journal, ferry_error *err);

ferry_status ferry_journal_add(ferry_journal *journal, ferry_record_kind kind, const char *name,
                               ferry_error *err);

/* The name in the next record of a kind from byte `*at` on, or NULL. */
const char *ferry_journal_next(const ferry_journal *journal, size_t *at, ferry_record_kind kind);

/*
 * Frees the records, after which the journal can be opened again. If its file is open, that is cut
 * to `kept_bytes`, or removed if `kept_bytes` is 0.
 */
void ferry_journal_close(ferry_journal *journal, size_t kept_bytes);

#endif
