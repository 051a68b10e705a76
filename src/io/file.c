#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/options.h"
#include "base/pages.h"

/* Values of direct_fd that are not descriptors. */
enum {
    DIRECT_UNTRIED = -1,
    DIRECT_REFUSED = -2,
};

static bool is_resident(const void *page)
{
    unsigned char resident = 1;
    mincore((void *)page, 1, &resident);
    return (resident & 1) != 0;
}

/*
 * To those who may not write to a file, the kernel claims that all of it is cached. It then says
 * the same of a page past the end, which is how we know not to ask.
 */
static void map_window(ferry_file *file)
{
    const size_t past_end = ferry_align_up(file->size, FERRY_HUGE_PAGE) + FERRY_HUGE_PAGE;
    const size_t bytes = past_end + ferry_page_size();
    char *window = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, file->fd, 0);
    if (window == MAP_FAILED)
        return;
    if (is_resident(window + past_end)) {
        munmap(window, bytes);
        return;
    }
    file->window = window;
    file->window_bytes = bytes;
}

static ferry_status examine(int fd, const char *path, struct stat *facts, ferry_error *err)
{
    if (fstat(fd, facts) != 0 || fcntl(fd, F_SETFL, 0) != 0)
        return ferry_fail_errno(err, errno, "cannot open %s", path);
    if (!S_ISREG(facts->st_mode))
        return ferry_fail(err, FERRY_E_IO, "%s is %s", path,
                          S_ISDIR(facts->st_mode) ? "a folder" : "not a regular file");
    return FERRY_OK;
}

ferry_status ferry_file_adopt(int fd, const char *path, const ferry_file_options *options,
                              ferry_file **file, ferry_error *err)
{
    const size_t path_bytes = strlen(path) + 1;
    ferry_file *opened = ferry_calloc(1, sizeof(*opened) + path_bytes, err);
    struct stat facts = {0};
    const ferry_status status = opened != NULL ? examine(fd, path, &facts, err) : FERRY_E_NOMEM;
    if (status != FERRY_OK) {
        ferry_free(opened);
        close(fd);
        return status;
    }

    atomic_init(&opened->references, 1);
    atomic_init(&opened->direct_fd, DIRECT_UNTRIED);
    atomic_init(&opened->size, (uint64_t)facts.st_size);
    opened->fd = fd;
    opened->writable = (options->flags & FERRY_FILE_WRITABLE) != 0;
    opened->read_mode = options->read_mode;
    opened->filesystem = facts.st_dev;
    opened->inode = facts.st_ino;
    memcpy(opened->path, path, path_bytes);
    map_window(opened);
    *file = opened;
    return FERRY_OK;
}

ferry_status ferry_file_open(const char *path, const ferry_file_options *options, ferry_file **file,
                             ferry_error *err)
{
    FERRY_REQUIRE(path, err);
    FERRY_REQUIRE(file, err);
    ferry_file_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_file_options, &chosen, options, err));
    if ((unsigned)chosen.read_mode > FERRY_READ_DIRECT)
        return ferry_fail(err, FERRY_E_INVALID, "%s: %d is not a read mode", path,
                          (int)chosen.read_mode);
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_file_options, chosen.flags, FERRY_FILE_WRITABLE, 0, err));

    /* Without O_NONBLOCK, opening a pipe would hang. */
    const int access = (chosen.flags & FERRY_FILE_WRITABLE) != 0 ? O_RDWR | O_CREAT : O_RDONLY;
    const int fd = open(path, access | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
    if (fd < 0)
        return ferry_fail_errno(err, errno, "cannot open %s", path);
    return ferry_file_adopt(fd, path, &chosen, file, err);
}

ferry_file *ferry_file_retain(ferry_file *file)
{
    if (file != NULL)
        atomic_fetch_add_explicit(&file->references, 1, memory_order_relaxed);
    return file;
}

void ferry_file_close(ferry_file *file)
{
    if (file == NULL || atomic_fetch_sub(&file->references, 1) != 1)
        return;
    if (file->window != NULL)
        munmap(file->window, file->window_bytes);
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    if (file->fd >= 0)
        close(file->fd);
    ferry_free(file->parked_path);
    ferry_free(file);
}

/* Of the limit on descriptors. A new one has the lowest free number, so that many are in use. */
static bool has_used_quarters(int newest, rlim_t quarters)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)newest >= limit.rlim_cur / 4 * quarters;
}

ferry_status ferry_file_park_if_scarce(ferry_file *file, ferry_error *err)
{
    char absolute[PATH_MAX];
    struct stat facts;
    if (!has_used_quarters(file->fd, 2) || realpath(file->path, absolute) == NULL ||
        fstat(file->fd, &facts) != 0)
        return FERRY_OK;
    if ((file->parked_path = ferry_format(err, "%s", absolute)) == NULL)
        return FERRY_E_NOMEM;
    file->parked_mtime = facts.st_mtim;
    file->direct_fd = DIRECT_REFUSED;
    close(file->fd);
    file->fd = -1;
    return FERRY_OK;
}

/* The time is compared too, since a new file may get the inode number of a removed one. */
static int open_parked(const ferry_file *file, int flags)
{
    const int fd = open(file->parked_path, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    struct stat facts;
    if (fd < 0 ||
        (fstat(fd, &facts) == 0 && facts.st_dev == file->filesystem &&
         facts.st_ino == file->inode && facts.st_mtim.tv_sec == file->parked_mtime.tv_sec &&
         facts.st_mtim.tv_nsec == file->parked_mtime.tv_nsec))
        return fd;
    close(fd);
    errno = ESTALE;
    return -1;
}

const char *ferry_file_path(const ferry_file *file)
{
    return file != NULL ? file->path : NULL;
}

ferry_status ferry_file_check_size(ferry_file *file, uint64_t end, ferry_error *err)
{
    struct stat facts;
    if (end > file->size && fstat(file->fd, &facts) == 0)
        file->size = (uint64_t)facts.st_size;
    const uint64_t size = file->size;
    if (end > size)
        return ferry_fail(err, FERRY_E_INVALID,
                          "it ends at byte %" PRIu64 " of %s, which has only %" PRIu64, end,
                          file->path, size);
    return FERRY_OK;
}

static bool is_byte_cached(const ferry_file *file, uint64_t offset)
{
    if (offset < file->window_bytes)
        return is_resident((char *)file->window + ferry_align_down(offset, ferry_page_size()));
    /* Second best, since it starts a little read-ahead and some file systems refuse it. */
    char byte = 0;
    const struct iovec one = {&byte, 1};
    return preadv2(file->fd, &one, 1, (off_t)offset, RWF_NOWAIT) >= 0 || errno != EAGAIN;
}

bool ferry_file_is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    enum {
        SAMPLES = 4
    };
    int misses = 0;
    for (uint64_t i = 0; i < SAMPLES && misses < SAMPLES / 2; i++)
        misses += !is_byte_cached(file, offset + bytes / SAMPLES * i + bytes / SAMPLES / 2);
    return misses < SAMPLES / 2;
}

ferry_fd_path ferry_path_of_fd(int fd)
{
    ferry_fd_path path;
    snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
    return path;
}

int ferry_file_reopen(const ferry_file *file, int flags)
{
    return file->fd >= 0 ? open(ferry_path_of_fd(file->fd).text, O_CLOEXEC | flags)
                         : open_parked(file, flags);
}

bool ferry_file_can_read_direct(ferry_file *file)
{
    int untried = DIRECT_UNTRIED;
    if (file->direct_fd == DIRECT_UNTRIED) {
        int fd = ferry_file_reopen(file, O_RDONLY | O_DIRECT);
        if (fd >= 0 && has_used_quarters(fd, 3)) { /* reading through the cache needs none */
            close(fd);
            fd = -1;
        }
        if (!atomic_compare_exchange_strong(&file->direct_fd, &untried,
                                            fd >= 0 ? fd : DIRECT_REFUSED) &&
            fd >= 0)
            close(fd);
    }
    return file->direct_fd >= 0;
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

ferry_status ferry_file_read_by(const ferry_file *file, int fd, uint64_t offset, void *memory,
                                size_t bytes, ferry_error *err)
{
    if (fd >= 0)
        return read_fully(file, fd, offset, memory, bytes, err);
    fd = open_parked(file, O_RDONLY);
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

ferry_status ferry_file_read_direct(ferry_file *file, uint64_t offset, void *memory, size_t bytes,
                                    ferry_error *err)
{
    const size_t lead = offset % FERRY_DIRECT_ALIGNMENT;
    const ssize_t got =
        pread(file->direct_fd, (char *)memory - lead,
              ferry_align_up(lead + bytes, FERRY_DIRECT_ALIGNMENT), (off_t)(offset - lead));
    /* Whatever went wrong, an ordinary read either gets the rest or names the cause. */
    const size_t done = got > (ssize_t)lead ? ferry_min((size_t)got - lead, bytes) : 0;
    return ferry_file_read(file, offset + done, (char *)memory + done, bytes - done, err);
}

ferry_status ferry_file_write(const ferry_file *file, uint64_t offset, const void *memory,
                              size_t bytes, ferry_error *err)
{
    for (size_t done = 0; done < bytes;) {
        const ssize_t put =
            pwrite(file->fd, (const char *)memory + done, bytes - done, (off_t)(offset + done));
        if (put > 0)
            done += (size_t)put;
        else if (put == 0 || errno != EINTR)
            return ferry_fail_errno(err, put == 0 ? ENOSPC : errno,
                                    "cannot write %s at byte %" PRIu64, file->path, offset + done);
    }
    return FERRY_OK;
}
