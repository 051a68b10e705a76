#include "checkpoint/save/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/fork.h"
#include "base/numbers.h"

enum {
    MOST_BYTES = 64 << 20,
    OPEN_FLAGS = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK,
};

/*
 * The open journals, for a forked child to close. A lock belongs to an open file, so a child that
 * kept its descriptor would keep the journal locked.
 */
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static ferry_journal *first_open;

static void close_all_in_child(void)
{
    for (; first_open != NULL; first_open = first_open->next_open) {
        close(first_open->fd);
        first_open->fd = -1;
    }
}

FERRY_AT_LOAD set_up(void)
{
    ferry_fork_register(FERRY_FORK_JOURNALS, &list_lock, close_all_in_child);
}

static bool open_file(ferry_journal *journal)
{
    pthread_mutex_lock(&list_lock);
    journal->fd = openat(journal->folder, journal->name.text, O_RDWR | O_CREAT | OPEN_FLAGS, 0666);
    if (journal->fd >= 0) {
        journal->next_open = first_open;
        first_open = journal;
    }
    pthread_mutex_unlock(&list_lock);
    return journal->fd >= 0;
}

static void close_file(ferry_journal *journal)
{
    pthread_mutex_lock(&list_lock);
    ferry_journal **link = &first_open;
    while (*link != journal)
        link = &(*link)->next_open;
    *link = journal->next_open;
    close(journal->fd);
    journal->fd = -1;
    pthread_mutex_unlock(&list_lock);
}

ferry_file_name ferry_hidden_name(const char *name, const char *ending)
{
    ferry_file_name hidden;
    snprintf(hidden.text, sizeof(hidden.text), ".%.200s.%s", name, ending);
    return hidden;
}

ferry_journal ferry_journal_for(int folder, const char *folder_path, const char *name)
{
    return (ferry_journal){.folder = folder,
                           .folder_path = folder_path,
                           .name = ferry_hidden_name(name, "journal"),
                           .fd = -1};
}

static ferry_status fail(const ferry_journal *journal, const char *verb, ferry_error *err)
{
    return ferry_fail_errno(err, errno, "cannot %s %s/%s", verb, journal->folder_path,
                            journal->name.text);
}

static ferry_status read_records(ferry_journal *journal, int fd, ferry_error *err)
{
    struct stat facts;
    if (fstat(fd, &facts) != 0)
        return fail(journal, "read", err);
    const size_t size = ferry_min((size_t)facts.st_size, MOST_BYTES);
    FERRY_TRY(FERRY_RESERVE(journal->records, journal->capacity, size + 1, err));
    const ssize_t got = pread(fd, journal->records, size, 0);
    if (got < 0)
        return fail(journal, "read", err);
    const char *last = memrchr(journal->records, '\0', (size_t)got); /* the rest was cut short */
    journal->bytes = last != NULL ? (size_t)(last + 1 - journal->records) : 0;
    journal->inherited_bytes = journal->bytes;
    return FERRY_OK;
}

/* The lock's last holder may have removed the file after we opened it and before we locked it. */
static bool is_still_there(const ferry_journal *journal, int fd)
{
    struct stat ours;
    struct stat named;
    return fstat(fd, &ours) == 0 && fstatat(journal->folder, journal->name.text, &named, 0) == 0 &&
           ours.st_ino == named.st_ino;
}

ferry_status ferry_journal_open(ferry_journal *journal, ferry_error *err)
{
    if (!open_file(journal))
        return fail(journal, "create", err);
    const int fd = journal->fd;
    /* A lock from F_SETLK would end as soon as a reader in this process closed the file. */
    journal->is_locked = fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0;
    const bool is_busy =
        journal->is_locked ? !is_still_there(journal, fd) : errno == EAGAIN || errno == EACCES;
    const ferry_status status = is_busy ? FERRY_E_BUSY : read_records(journal, fd, err);
    if (status == FERRY_OK)
        return FERRY_OK;
    if (!is_busy && lseek(fd, 0, SEEK_END) == 0)
        unlinkat(journal->folder, journal->name.text, 0);
    close_file(journal);
    return status;
}

ferry_status ferry_journal_peek(ferry_journal *journal, ferry_error *err)
{
    const int fd = openat(journal->folder, journal->name.text, O_RDONLY | OPEN_FLAGS);
    if (fd < 0)
        return FERRY_OK;
    const ferry_status status = read_records(journal, fd, err);
    close(fd);
    return status;
}

ferry_status ferry_journal_add(ferry_journal *journal, ferry_record_kind kind, const char *name,
                               ferry_error *err)
{
    const size_t bytes = strlen(name) + 2;
    FERRY_TRY(FERRY_RESERVE(journal->records, journal->capacity, journal->bytes + bytes, err));
    char *record = journal->records + journal->bytes;
    record[0] = (char)kind;
    memcpy(record + 1, name, bytes - 1);
    errno = ENOSPC; /* for a short write */
    if (pwrite(journal->fd, record, bytes, (off_t)journal->bytes) != (ssize_t)bytes)
        return fail(journal, "write", err);
    journal->bytes += bytes;
    return FERRY_OK;
}

const char *ferry_journal_next(const ferry_journal *journal, size_t *at, ferry_record_kind kind)
{
    while (*at < journal->bytes) {
        const char *record = journal->records + *at;
        *at += strlen(record) + 1;
        if (record[0] == (char)kind && strchr(record, '/') == NULL)
            return record + 1;
    }
    return NULL;
}

void ferry_journal_close(ferry_journal *journal, size_t kept_bytes)
{
    if (journal->fd >= 0) {
        /* If this fails, the journal goes on naming files that are gone, which does no harm. */
        (void)!(kept_bytes > 0 ? ftruncate(journal->fd, (off_t)kept_bytes)
                               : unlinkat(journal->folder, journal->name.text, 0));
        close_file(journal);
    }
    ferry_free(journal->records);
    *journal = (ferry_journal){.folder = journal->folder,
                               .folder_path = journal->folder_path,
                               .name = journal->name,
                               .fd = -1};
}
