/* The linker sends each call of NAME to __wrap_NAME, and of __real_NAME to the C library. */
#include "support/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static int (*_Atomic watcher)(disk_call call);

void disk_set_hook(int (*hook)(disk_call call))
{
    watcher = hook;
}

static bool (*_Atomic refuse_read)(void);

void disk_set_read_hook(bool (*refuse)(void))
{
    refuse_read = refuse;
}

static bool (*_Atomic refuse_cache)(void);

void disk_set_cache_hook(bool (*refuse)(void))
{
    refuse_cache = refuse;
}

static bool may(disk_call call)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int (*hook)(disk_call) = watcher;
    if (hook == NULL)
        return true;
    const int before = errno;
    pthread_mutex_lock(&lock);
    const int code = hook(call);
    pthread_mutex_unlock(&lock);
    errno = code != 0 ? code : before;
    return code == 0;
}

__typeof__(openat64) __real_openat64, __wrap_openat64;
__typeof__(fallocate64) __real_fallocate64, __wrap_fallocate64;
__typeof__(pread64) __real_pread64, __wrap_pread64;
__typeof__(pwrite64) __real_pwrite64, __wrap_pwrite64;
__typeof__(mincore) __real_mincore, __wrap_mincore;
__typeof__(linkat) __real_linkat, __wrap_linkat;
__typeof__(fsync) __real_fsync, __wrap_fsync;
__typeof__(renameat) __real_renameat, __wrap_renameat;
__typeof__(unlinkat) __real_unlinkat, __wrap_unlinkat;

int __wrap_openat64(int folder, const char *name, int flags, ...)
{
    const bool is_nameless = (flags & O_TMPFILE) == O_TMPFILE;
    if (!is_nameless && (flags & O_CREAT) == 0)
        return __real_openat64(folder, name, flags);
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return may(is_nameless ? DISK_CREATE_NAMELESS : DISK_CREATE)
               ? __real_openat64(folder, name, flags, mode)
               : -1;
}

int __wrap_fallocate64(int fd, int mode, off_t offset, off_t bytes)
{
    return may(DISK_RESERVE) ? __real_fallocate64(fd, mode, offset, bytes) : -1;
}

ssize_t __wrap_pread64(int fd, void *data, size_t bytes, off_t offset)
{
    bool (*const refuse)(void) = refuse_read;
    if (refuse == NULL || !refuse())
        return __real_pread64(fd, data, bytes, offset);
    errno = EIO;
    return -1;
}

int __wrap_mincore(void *memory, size_t bytes, unsigned char *resident)
{
    bool (*const refuse)(void) = refuse_cache;
    return refuse != NULL && refuse() ? -1 : __real_mincore(memory, bytes, resident);
}

ssize_t __wrap_pwrite64(int fd, const void *data, size_t bytes, off_t offset)
{
    return may(DISK_WRITE) ? __real_pwrite64(fd, data, bytes, offset) : -1;
}

int __wrap_linkat(int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    return may(DISK_LINK) ? __real_linkat(from_folder, from, to_folder, to, flags) : -1;
}

int __wrap_fsync(int fd)
{
    struct stat facts;
    const bool is_folder = fstat(fd, &facts) == 0 && S_ISDIR(facts.st_mode);
    return may(is_folder ? DISK_FLUSH_FOLDER : DISK_FLUSH_FILE) ? __real_fsync(fd) : -1;
}

int __wrap_renameat(int from_folder, const char *from, int to_folder, const char *to)
{
    return may(DISK_RENAME) ? __real_renameat(from_folder, from, to_folder, to) : -1;
}

int __wrap_unlinkat(int folder, const char *name, int flags)
{
    return may(DISK_REMOVE) ? __real_unlinkat(folder, name, flags) : -1;
}
