#include "io/local_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "io/page_cache.h"
#include "io/path.h"

enum {
    /* Values of direct_fd that are not descriptors. */
    DIRECT_UNTRIED = -1,
    DIRECT_REFUSED = -2,
    /* For a shorter read, most of a huge page might go unused. */
    SHORTEST_HUGE_READ = 1 << 20,
};

typedef struct local_file {
    ferry_file base;      /* its identity is the file system and the inode */
    int fd;               /* -1 once the file is parked */
    atomic_int direct_fd; /* for O_DIRECT reads, opened on first need */
    char *parked_path;    /* absolute */
    struct timespec parked_mtime;
    struct timespec opened_mtime;
    off_t opened_size;
    ferry_page_cache cache;
    char path[];
} local_file;

extern const ferry_source ferry_local_source;

static local_file *local(const ferry_file *file)
{
    return (local_file *)file;
}

/* ---- Opening and closing ---- */

/* Closes `fd` if it fails. */
static local_file *create(int fd, const char *path, ferry_error *err)
{
    const size_t path_bytes = strlen(path) + 1;
    local_file *file = ferry_calloc(1, sizeof(*file) + path_bytes, err);
    if (file == NULL) {
        close(fd);
        return NULL;
    }
    file->base = (ferry_file){.source = &ferry_local_source, .references = 1, .path = file->path};
    file->fd = fd;
    atomic_init(&file->direct_fd, DIRECT_UNTRIED);
    memcpy(file->path, path, path_bytes);
    return file;
}

static void destroy(ferry_file *base)
{
    local_file *file = local(base);
    ferry_page_cache_close(&file->cache);
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    if (file->fd >= 0)
        close(file->fd);
    ferry_free(file->parked_path);
    ferry_free(file);
}

static ferry_status examine(local_file *file, const ferry_file_options *options, ferry_error *err)
{
    struct stat facts;
    if (fstat(file->fd, &facts) != 0 || fcntl(file->fd, F_SETFL, 0) != 0)
        return ferry_fail_errno(err, errno, "cannot open %s", file->path);
    if (!S_ISREG(facts.st_mode))
        return ferry_fail(err, FERRY_E_IO, "%s is %s", file->path,
                          S_ISDIR(facts.st_mode) ? "a folder" : "not a regular file");
    file->base.size = (uint64_t)facts.st_size;
    file->opened_mtime = facts.st_mtim;
    file->opened_size = facts.st_size;
    file->base.identity[0] = facts.st_dev;
    file->base.identity[1] = facts.st_ino;
    file->base.read_mode = options->read_mode;
    file->base.writable = (options->flags & FERRY_FILE_WRITABLE) != 0;
    file->cache = ferry_page_cache_open(file->fd, file->base.size);
    return FERRY_OK;
}

ferry_status ferry_file_adopt(int fd, const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    local_file *opened = create(fd, path, err);
    if (opened == NULL)
        return FERRY_E_NOMEM;
    const ferry_status status = examine(opened, options, err);
    if (status == FERRY_OK)
        *file = &opened->base;
    else
        destroy(&opened->base);
    return status;
}

static ferry_status open_path(const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    /* Without O_NONBLOCK, opening a pipe would hang. */
    const int access = (options->flags & FERRY_FILE_WRITABLE) != 0 ? O_RDWR | O_CREAT : O_RDONLY;
    const int fd = open(path, access | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
    if (fd < 0 && errno == ENOENT && ferry_path_scheme_length(path) > 0)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "cannot open a URL of %.*s://: only http, https, s3 and hf are supported",
                          ferry_path_scheme_length(path), path);
    if (fd < 0)
        return ferry_fail_errno(err, errno, "cannot open %s", path);
    return ferry_file_adopt(fd, path, options, file, err);
}

/* ---- Folders ---- */

static ferry_status resolve(const char *path, char **resolved, bool *is_folder, ferry_error *err)
{
    (void)resolved;
    struct stat facts;
    const bool exists = stat(path, &facts) == 0;
    /* pathlib and its like make "s3:/bucket" of a URL. */
    const size_t scheme = strcspn(path, ":/");
    if (!exists && strncmp(path + scheme, ":/", 2) == 0 && ferry_path_scheme_length(path) == 0 &&
        scheme > 1)
        return ferry_fail(err, FERRY_E_NOT_FOUND,
                          "cannot open a path that starts with \"%.*s:/\": there is no such file, "
                          "and a URL has two slashes",
                          (int)scheme, path);
    *is_folder = exists && S_ISDIR(facts.st_mode);
    return FERRY_OK;
}

static ferry_status list(const char *path, ferry_folder *folder, ferry_error *err)
{
    struct dirent **found = NULL;
    const int count = scandir(path, &found, NULL, NULL);
    if (count < 0)
        return ferry_fail_errno(err, errno, "cannot list %s", path);
    ferry_status status = FERRY_OK;
    for (int i = 0; i < count; i++) {
        if (status == FERRY_OK)
            status = ferry_folder_add(folder, found[i]->d_name, strlen(found[i]->d_name),
                                      FERRY_PATH_UNKNOWN, found[i]->d_ino, err);
        free(found[i]);
    }
    free(found);
    return status;
}

/* ---- Descriptors ---- */

/*
 * Whether the process has used this many quarters of its limit on descriptors. A new descriptor
 * gets the lowest free number, so its number tells how many are in use.
 */
static bool has_used_quarters(int newest_fd, rlim_t quarters)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           (rlim_t)newest_fd >= limit.rlim_cur / 4 * quarters;
}

ferry_status ferry_file_park_if_scarce(ferry_file *file, ferry_error *err)
{
    local_file *f = local(file);
    char absolute[PATH_MAX];
    struct stat facts;
    if (file->source != &ferry_local_source || !has_used_quarters(f->fd, 2) ||
        realpath(f->path, absolute) == NULL || fstat(f->fd, &facts) != 0)
        return FERRY_OK;
    if ((f->parked_path = ferry_format(err, "%s", absolute)) == NULL)
        return FERRY_E_NOMEM;
    f->parked_mtime = facts.st_mtim;
    f->direct_fd = DIRECT_REFUSED;
    close(f->fd);
    f->fd = -1;
    return FERRY_OK;
}

ferry_fd_path ferry_path_of_fd(int fd)
{
    ferry_fd_path path;
    snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
    return path;
}

int ferry_file_descriptor(const ferry_file *file)
{
    return local(file)->fd;
}

int ferry_file_reopen(const ferry_file *file, int flags)
{
    const local_file *f = local(file);
    if (f->fd >= 0)
        return open(ferry_path_of_fd(f->fd).text, O_CLOEXEC | flags);
    const int fd = open(f->parked_path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    struct stat facts;
    /* The time is compared too, since a new file may get the inode number of a removed one. */
    if (fd < 0 ||
        (fstat(fd, &facts) == 0 && facts.st_dev == file->identity[0] &&
         facts.st_ino == file->identity[1] && facts.st_mtim.tv_sec == f->parked_mtime.tv_sec &&
         facts.st_mtim.tv_nsec == f->parked_mtime.tv_nsec))
        return fd;
    close(fd);
    errno = ESTALE;
    return -1;
}

/* The time of the last status change would also count a harmless rename or link. */
static ferry_status check_unchanged(const ferry_file *file, ferry_error *err)
{
    const local_file *f = local(file);
    struct stat facts;
    if ((f->fd >= 0 ? fstat(f->fd, &facts) : stat(f->parked_path, &facts)) != 0)
        return ferry_fail_errno(err, errno, "cannot examine %s", file->path);
    if (facts.st_size != f->opened_size || facts.st_mtim.tv_sec != f->opened_mtime.tv_sec ||
        facts.st_mtim.tv_nsec != f->opened_mtime.tv_nsec)
        return ferry_fail(err, FERRY_E_IO, "%s has changed since it was opened: open it again",
                          file->path);
    return FERRY_OK;
}

/* Threads contend for a shared descriptor, which makes short reads three times as slow. */
static ferry_file *duplicate(const ferry_file *file)
{
    const int fd = ferry_file_reopen(file, O_RDONLY);
    return fd >= 0 ? (ferry_file *)create(fd, file->path, NULL) : NULL;
}

/* ---- The page cache ---- */

static bool is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    return ferry_page_cache_has(&local(file)->cache, local(file)->fd, offset, bytes);
}

static void fill_cache(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    const bool is_parked = local(file)->fd < 0; /* the read itself then needs a descriptor */
    if (!local(file)->cache.may_be_huge || bytes < SHORTEST_HUGE_READ || is_parked)
        return;
    const int fd = ferry_file_reopen(file, O_RDONLY);
    if (fd >= 0) {
        ferry_page_cache_fill(fd, offset, bytes);
        close(fd);
    }
}

/* A file that fits in the page cache is read through it, so that the next load finds it there. */
static bool is_worth_caching(const ferry_file *file)
{
    return file->read_mode == FERRY_READ_AUTO &&
           file->size + file->sibling_bytes <= ferry_free_memory_bytes();
}

/* It is decided at the first cold read, for as long as the file is open. */
static bool can_read_direct(ferry_file *file)
{
    atomic_int *direct_fd = &local(file)->direct_fd;
    int untried = DIRECT_UNTRIED;
    if (*direct_fd == DIRECT_UNTRIED) {
        const int fd = is_worth_caching(file) ? -1 : ferry_file_reopen(file, O_RDONLY | O_DIRECT);
        /* If descriptors are scarce, the file is read through the cache, which needs no more. */
        const int kept = fd >= 0 && !has_used_quarters(fd, 3) ? fd : DIRECT_REFUSED;
        const bool is_first = atomic_compare_exchange_strong(direct_fd, &untried, kept);
        if (fd >= 0 && (kept != fd || !is_first))
            close(fd);
    }
    return *direct_fd >= 0;
}

/* ---- Reading and writing ---- */

static uint64_t current_size(const ferry_file *file)
{
    struct stat facts;
    return fstat(local(file)->fd, &facts) == 0 ? (uint64_t)facts.st_size : file->size;
}

static ferry_status read_fully(const ferry_file *file, int fd, uint64_t offset, void *memory,
                               size_t bytes, ferry_error *err)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = pread(fd, (char *)memory + done, bytes - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return ferry_fail(err, FERRY_E_IO,
                              "%s was cut short while in use: it has no byte %" PRIu64, file->path,
                              offset + done);
        else if (errno != EINTR)
            return ferry_fail_errno(err, errno, "cannot read %s at byte %" PRIu64, file->path,
                                    offset + done);
    }
    return FERRY_OK;
}

static ferry_status read_buffered(const ferry_file *file, uint64_t offset, void *memory,
                                  size_t bytes, ferry_error *err)
{
    if (local(file)->fd >= 0)
        return read_fully(file, local(file)->fd, offset, memory, bytes, err);
    const int fd = ferry_file_reopen(file, O_RDONLY);
    if (fd < 0 && (errno == ENOENT || errno == ESTALE))
        return ferry_fail(err, FERRY_E_IO,
                          "%s was replaced or removed while in use; a higher limit on open files "
                          "would have kept it readable",
                          file->path);
    if (fd < 0)
        return ferry_fail_errno(err, errno, "cannot open %s again", file->path);
    const ferry_status status = read_fully(file, fd, offset, memory, bytes, err);
    close(fd);
    return status;
}

static ferry_status read_direct(const ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                                ferry_error *err)
{
    const size_t lead = offset % FERRY_DIRECT_ALIGNMENT;
    const ssize_t got =
        pread(local(file)->direct_fd, (char *)memory - lead,
              ferry_align_up(lead + bytes, FERRY_DIRECT_ALIGNMENT), (off_t)(offset - lead));
    /* Whatever went wrong, an ordinary read either gets the rest or names the cause. */
    const size_t done = got > (ssize_t)lead ? ferry_min((size_t)got - lead, bytes) : 0;
    return read_buffered(file, offset + done, (char *)memory + done, bytes - done, err);
}

static ferry_status write_fully(const ferry_file *file, uint64_t offset, const void *memory,
                                size_t bytes, ferry_error *err)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = pwrite(local(file)->fd, (const char *)memory + done, bytes - done,
                                   (off_t)(offset + done));
        if (put > 0)
            done += (size_t)put;
        else if (put == 0 || errno != EINTR)
            return ferry_fail_errno(err, put == 0 ? ENOSPC : errno,
                                    "cannot write %s at byte %" PRIu64, file->path, offset + done);
    }
    return FERRY_OK;
}

const ferry_source ferry_local_source = {
    .prefix = "",
    .open = open_path,
    .destroy = destroy,
    .resolve = resolve,
    .list = list,
    .read = read_buffered,
    .write = write_fully,
    .size = current_size,
    .check_unchanged = check_unchanged,
    .is_cached = is_cached,
    .cold_read_bytes = 2 << 20,
    .cold_gap_bytes = 2 * FERRY_DIRECT_ALIGNMENT, /* a shorter gap holds at most one whole page */
    .fill_cache = fill_cache,
    .read_direct = read_direct,
    .can_read_direct = can_read_direct,
    .duplicate = duplicate,
};
