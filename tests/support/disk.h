/* Watches, or fails, the calls by which the library reads and changes the disk. */
#ifndef TESTS_DISK_H
#define TESTS_DISK_H

#include <stdbool.h>

typedef enum disk_call {
    DISK_CREATE_NAMELESS = 'n',
    DISK_CREATE = 'c',
    DISK_RESERVE = 'a',
    DISK_WRITE = 'w',
    DISK_LINK = 'l',
    DISK_FLUSH_FILE = 'f',
    DISK_FLUSH_FOLDER = 'F',
    DISK_RENAME = 'r',
    DISK_REMOVE = 'x',
} disk_call;

/* Runs before each call, one at a time. It returns an errno to fail the call with, or 0. */
void disk_set_hook(int (*hook)(disk_call call));

/* The same for reads, which may be on many threads at once. True fails one with EIO. */
void disk_set_read_hook(bool (*refuse)(void));

/* The same for asking whether a page is cached. */
void disk_set_cache_hook(bool (*refuse)(void));

#endif
