#include "checkpoint/save/temp_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "checkpoint/save/transposed.h"
#include "io/direct_writer.h"
#include "io/local_file.h"

/* A smaller file reaches the disk just as soon through the page cache. */
#define SMALLEST_DIRECT_BYTES (4 * FERRY_MIB)

/* A file with no name vanishes if the process is killed. Gives -1 where that is not supported. */
static int create_nameless(int folder)
{
    const int fd = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (fd < 0 || access(ferry_path_of_fd(fd).text, F_OK) == 0)
        return fd;
    close(fd); /* without /proc the file could never be given a name */
    return -1;
}

/* A full disk shows now, and direct writes into reserved space do not wait for each other. */
static ferry_status reserve(ferry_file *file, uint64_t bytes, ferry_error *err)
{
    struct rlimit limit;
    int code = bytes > 0 ? EINTR : 0;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        code = EFBIG; /* the kernel would end the process */
    while (code == EINTR)
        code = fallocate(ferry_file_descriptor(file), 0, 0, (off_t)bytes) == 0 ? 0 : errno;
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

static ferry_status write_tensors(ferry_file *file, const ferry_contents *contents,
                                  const ferry_copy_options *options, ferry_error *err)
{
    for (size_t i = 0; i < contents->pair_count; i++)
        contents->pairs[i].dst.file = file;
    return ferry_write_pairs(contents->pairs, contents->pair_count, FERRY_TRANSPOSE_WINDOW_BYTES,
                             options, err);
}

static ferry_status fill_hidden(ferry_file *file, const ferry_destination *d,
                                const ferry_contents *contents, const ferry_copy_options *options,
                                ferry_error *err)
{
    if (d->is_durable && contents->text_bytes + contents->data_bytes >= SMALLEST_DIRECT_BYTES)
        FERRY_TRY(ferry_direct_writes_begin(file, err));
    ferry_writer writer = {.file = file};
    ferry_status status = FERRY_OK;
    if (contents->text_bytes > 0)
        status = ferry_writer_put(&writer, 0, contents->text, contents->text_bytes, err);
    status = ferry_writer_finish(&writer, status, err);
    if (status == FERRY_OK)
        status = write_tensors(file, contents, options, err);
    return ferry_direct_writes_end(file, status, err);
}

/* For a file that readers can see. The header comes last, so they refuse it until it is whole. */
static ferry_status fill_visible(ferry_file *file, const ferry_destination *d,
                                 const ferry_contents *contents, const ferry_copy_options *options,
                                 ferry_error *err)
{
    FERRY_TRY(write_tensors(file, contents, options, err));
    if (d->is_durable && fsync(ferry_file_descriptor(file)) != 0)
        return ferry_fail_errno(err, errno, "cannot flush %s", file->path);
    return ferry_file_write(file, 0, contents->text, contents->text_bytes, err);
}

/*
 * A network file system may report a failed write no sooner than at a close(). The engine may hold
 * the file a moment longer than we do, so this closes a duplicate descriptor to get that report.
 */
static bool flush(const ferry_destination *d, int fd)
{
    if (d->is_durable)
        return fsync(fd) == 0;
    const int duplicate = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return duplicate >= 0 && close(duplicate) == 0;
}

ferry_file_name ferry_temp_file_name(const ferry_destination *destination, const char *purpose,
                                     size_t number)
{
    char ending[52];
    snprintf(ending, sizeof(ending), "%" PRIx64 "-%.8s%zu" FERRY_TEMP_FILE_SUFFIX, ferry_now_ns(),
             purpose, number);
    return ferry_hidden_name(destination->single.text, ending);
}

static bool is_in_place(const ferry_temp_file *temp_file)
{
    return temp_file->hidden.text[0] == '\0';
}

/* Creates the file under its first name, or gives that name to `nameless_fd`. -1 on failure. */
static int create_named(ferry_temp_file *temp_file, int folder, int nameless_fd)
{
    const char *name = is_in_place(temp_file) ? temp_file->name.text : temp_file->hidden.text;
    int fd = nameless_fd;
    if (fd < 0)
        fd = openat(folder, name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    else if (linkat(AT_FDCWD, ferry_path_of_fd(fd).text, folder, name, AT_SYMLINK_FOLLOW) != 0)
        fd = -1;
    if (fd >= 0)
        temp_file->state = is_in_place(temp_file) ? FERRY_TEMP_FILE_PLACED : FERRY_TEMP_FILE_HIDDEN;
    return fd;
}

ferry_status ferry_temp_file_write(ferry_temp_file *temp_file, const ferry_destination *destination,
                                   const ferry_contents *contents,
                                   const ferry_copy_options *options, ferry_error *err)
{
    const int folder = destination->folder;
    int fd = create_nameless(folder);
    const bool is_nameless = fd >= 0;
    if (!is_nameless)
        fd = create_named(temp_file, folder, -1);
    if (fd < 0)
        return ferry_destination_fail(destination, "create", temp_file->name.text, err);

    char path[PATH_MAX + sizeof(temp_file->name)];
    snprintf(path, sizeof(path), "%s/%s", destination->folder_path, temp_file->name.text);
    ferry_file *file = NULL;
    FERRY_TRY(ferry_file_adopt(fd, path, &(ferry_file_options){.flags = FERRY_FILE_WRITABLE}, &file,
                               err));
    /* A new file overlaps no source, even a removed one whose inode number it has been given. */
    file->identity[0] = UINT64_MAX;
    inherit_permissions(destination, fd);
    ferry_status status = reserve(file, contents->text_bytes + contents->data_bytes, err);
    if (status == FERRY_OK)
        status = temp_file->state == FERRY_TEMP_FILE_PLACED
                     ? fill_visible(file, destination, contents, options, err)
                     : fill_hidden(file, destination, contents, options, err);
    if (status == FERRY_OK && is_nameless && create_named(temp_file, folder, fd) < 0)
        status = ferry_destination_fail(destination, "create", temp_file->name.text, err);
    if (status == FERRY_OK && !flush(destination, fd))
        status = ferry_destination_fail(destination, "flush", temp_file->name.text, err);
    ferry_file_close(file);
    return status;
}

static bool rename_hidden(ferry_temp_file *temp_file, int folder)
{
    if (renameat(folder, temp_file->hidden.text, folder, temp_file->name.text) != 0)
        return false;
    temp_file->state = FERRY_TEMP_FILE_PLACED;
    return true;
}

ferry_status ferry_temp_file_place(ferry_temp_file *temp_file, const ferry_destination *destination,
                                   ferry_error *err)
{
    if (is_in_place(temp_file) || rename_hidden(temp_file, destination->folder))
        return FERRY_OK;
    return ferry_destination_fail(destination, "put in place", temp_file->name.text, err);
}

ferry_status ferry_temp_file_try_rename(ferry_temp_file *probe,
                                        const ferry_destination *destination, bool *can_rename,
                                        ferry_error *err)
{
    const int fd = create_named(probe, destination->folder, -1);
    if (fd < 0)
        return ferry_destination_fail(destination, "create", probe->hidden.text, err);
    close(fd);
    *can_rename = rename_hidden(probe, destination->folder);
    if (*can_rename || errno == ENOSYS || errno == EOPNOTSUPP)
        return FERRY_OK;
    return ferry_destination_fail(destination, "rename", probe->hidden.text, err);
}

bool ferry_temp_file_remove(ferry_temp_file *temp_file, const ferry_destination *destination)
{
    const char *name =
        temp_file->state == FERRY_TEMP_FILE_PLACED ? temp_file->name.text : temp_file->hidden.text;
    if (temp_file->state != FERRY_TEMP_FILE_ABSENT && ferry_destination_remove(destination, name))
        temp_file->state = FERRY_TEMP_FILE_ABSENT;
    return temp_file->state == FERRY_TEMP_FILE_ABSENT;
}
