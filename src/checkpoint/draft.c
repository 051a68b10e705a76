#include "checkpoint/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/writer.h"

/* A smaller file is on the disk as soon by way of the page cache. */
#define SMALLEST_DIRECT_BYTES (4 * FERRY_MIB)

/* A file with no name vanishes if the process is killed. -1 where there can be none. */
static int create_nameless(int folder)
{
    const int fd = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (fd < 0 || access(ferry_path_of_fd(fd).text, F_OK) == 0)
        return fd;
    close(fd); /* without /proc it could never get one */
    return -1;
}

/* A full disk shows now, and direct writes into reserved space do not wait for each other. */
static ferry_status reserve(ferry_file *file, uint64_t bytes, ferry_error *err)
{
    struct rlimit limit;
    int code = EINTR;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        code = EFBIG; /* the kernel would end the process */
    while (code == EINTR)
        code = fallocate(file->fd, 0, 0, (off_t)bytes) == 0 ? 0 : errno;
    if (code == 0 || code == EOPNOTSUPP || code == ENOSYS || code == EINVAL)
        return FERRY_OK;
    return ferry_fail_errno(err, code, "cannot reserve %" PRIu64 " bytes for %s", bytes,
                            file->path);
}

/* A private checkpoint stays private. Some file systems have no permissions to set. */
static void inherit_permissions(const ferry_destination *d, int fd)
{
    struct stat old;
    if (fstatat(d->folder, d->single.text, &old, 0) == 0 ||
        fstatat(d->folder, d->index.text, &old, 0) == 0)
        fchmod(fd, old.st_mode & ACCESSPERMS);
}

static ferry_status write_contents(ferry_file *file, const ferry_contents *contents,
                                   const ferry_copy_options *options, ferry_error *err)
{
    ferry_writer writer = {.file = file};
    const ferry_status status =
        ferry_writer_put(&writer, 0, contents->text, contents->text_bytes, err);
    FERRY_TRY(ferry_writer_finish(&writer, status, err));
    for (size_t i = 0; i < contents->pair_count; i++)
        contents->pairs[i].dst.file = file;
    return ferry_copy_many(contents->pairs, contents->pair_count, options, err);
}

static ferry_status fill(ferry_file *file, const ferry_destination *d,
                         const ferry_contents *contents, const ferry_copy_options *options,
                         ferry_error *err)
{
    const uint64_t bytes = contents->text_bytes + contents->data_bytes;
    FERRY_TRY(reserve(file, bytes, err));
    if (d->is_durable && bytes >= SMALLEST_DIRECT_BYTES)
        FERRY_TRY(ferry_direct_begin(file, err));
    inherit_permissions(d, file->fd);
    return ferry_direct_end(file, write_contents(file, contents, options, err), err);
}

/*
 * A network file system may report a failed write no sooner than at a close(). The engine may hold
 * the file a moment longer than we do, so ours need not be the call that closes it.
 */
static bool flush(const ferry_destination *d, int fd)
{
    if (d->is_durable)
        return fsync(fd) == 0;
    const int twin = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return twin >= 0 && close(twin) == 0;
}

ferry_status ferry_draft_write(const ferry_draft *draft, const ferry_destination *destination,
                               const ferry_contents *contents, const ferry_copy_options *options,
                               ferry_error *err)
{
    const int folder = destination->folder;
    int fd = create_nameless(folder);
    const bool is_nameless = fd >= 0;
    if (!is_nameless)
        fd = openat(folder, draft->hidden.text, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    if (fd < 0)
        return ferry_destination_fail(destination, "create", draft->name.text, err);

    char path[PATH_MAX + sizeof(draft->name)];
    snprintf(path, sizeof(path), "%s/%s", destination->folder_path, draft->name.text);
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_adopt(fd, path, &(ferry_file_options){.flags = FERRY_FILE_WRITABLE}, &file,
                               err));
    ferry_status status = fill(file, destination, contents, options, err);
    if (status == FERRY_OK && is_nameless &&
        linkat(AT_FDCWD, ferry_path_of_fd(fd).text, folder, draft->hidden.text, AT_SYMLINK_FOLLOW))
        status = ferry_destination_fail(destination, "create", draft->name.text, err);
    if (status == FERRY_OK && !flush(destination, fd))
        status = ferry_destination_fail(destination, "flush", draft->name.text, err);
    ferry_file_close(file);
    return status;
}
