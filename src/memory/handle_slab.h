/*
 * Sheets: small heap allocations that many handles share. With an allocation for each, making the
 * handles of 10,000 tensors takes longer than uploading them.
 */
#ifndef FERRY_MEMORY_HANDLE_SLAB_H
#define FERRY_MEMORY_HANDLE_SLAB_H

#include "base/error.h"

typedef struct ferry_sheet ferry_sheet;

/* What one thread has carved so far. Zero is empty. */
typedef struct ferry_sheets {
    ferry_sheet *newest;
    char *next;
    size_t room;
    size_t holders; /* of the newest sheet, not yet added to its count */
} ferry_sheets;

/* Uninitialised memory, aligned to 8 bytes, that lasts until the sheets are closed. */
void *ferry_sheets_carve(ferry_sheets *sheets, size_t bytes, ferry_error *err);

/* Makes the memory carved last also last until ferry_sheet_release(), which any thread may call. */
ferry_sheet *ferry_sheets_hold(ferry_sheets *sheets);

void ferry_sheet_release(ferry_sheet *sheet);

void ferry_sheets_close(ferry_sheets *sheets);

#endif
