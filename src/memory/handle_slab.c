#include "memory/handle_slab.h"

#include <stdatomic.h>

#include "base/alloc.h"
#include "base/numbers.h"

enum {
    LARGEST_SHEET = 32 << 10
};

/* The carver's share of the count. It exceeds any number of holders, so they are added up late. */
#define CARVER_SHARE (SIZE_MAX / 2)

struct ferry_sheet {
    atomic_size_t references;
    size_t carver_share;
    size_t bytes;
    ferry_sheet *older;
    uint64_t memory[];
};

static void settle_newest(ferry_sheets *sheets)
{
    if (sheets->newest != NULL)
        sheets->newest->carver_share -= sheets->holders;
    sheets->holders = 0;
}

/* Sheets double in size, so a lone tensor takes only what it needs. */
static bool add_sheet(ferry_sheets *sheets, size_t needed, ferry_error *err)
{
    const size_t doubled = sheets->newest != NULL ? 2 * sheets->newest->bytes : 0;
    const size_t bytes = ferry_max(needed, ferry_min(doubled, LARGEST_SHEET));
    ferry_sheet *sheet = ferry_malloc(1, sizeof(*sheet) + bytes, err);
    if (sheet == NULL)
        return false;
    settle_newest(sheets);
    atomic_init(&sheet->references, CARVER_SHARE);
    sheet->carver_share = CARVER_SHARE;
    sheet->bytes = bytes;
    sheet->older = sheets->newest;
    *sheets = (ferry_sheets){.newest = sheet, .next = (char *)sheet->memory, .room = bytes};
    return true;
}

void *ferry_sheets_carve(ferry_sheets *sheets, size_t bytes, ferry_error *err)
{
    bytes = ferry_align_up(bytes, sizeof(uint64_t));
    if (bytes > sheets->room && !add_sheet(sheets, bytes, err))
        return NULL;
    void *carved = sheets->next;
    sheets->next += bytes;
    sheets->room -= bytes;
    return carved;
}

ferry_sheet *ferry_sheets_hold(ferry_sheets *sheets)
{
    sheets->holders++;
    return sheets->newest;
}

static void release(ferry_sheet *sheet, size_t references)
{
    if (atomic_fetch_sub(&sheet->references, references) == references)
        ferry_free(sheet);
}

void ferry_sheet_release(ferry_sheet *sheet)
{
    release(sheet, 1);
}

void ferry_sheets_close(ferry_sheets *sheets)
{
    settle_newest(sheets);
    for (ferry_sheet *sheet = sheets->newest, *older; sheet != NULL; sheet = older) {
        older = sheet->older;
        release(sheet, sheet->carver_share);
    }
    *sheets = (ferry_sheets){0};
}
