/* The line that shows a remote load's progress on a terminal. It needs no GIL. */
#include "native.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

/* A shorter wait needs no explanation. */
#define QUIET_SECONDS 0.3

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void progress_follow(progress_line *line, const ferry_checkpoint *checkpoint)
{
    if (line->began != 0 || !ferry_checkpoint_is_remote(checkpoint) || !isatty(STDERR_FILENO))
        return;
    const char *setting = getenv("TENSORFERRY_PROGRESS"); // NOLINT(concurrency-mt-unsafe)
    if (setting == NULL || strcmp(setting, "0") != 0)
        line->began = now();
}

void progress_draw(progress_line *line, uint64_t done, uint64_t total)
{
    if (line->began == 0 || done >= total || now() - line->began < QUIET_SECONDS)
        return;
    dprintf(STDERR_FILENO, "\rtensorferry: %3.0f%%  %.1f of %.1f MB  %.1f MB/s\033[K",
            100 * (double)done / (double)total, (double)done / 1e6, (double)total / 1e6,
            (double)done / 1e6 / (now() - line->began));
    line->is_drawn = true;
}

void progress_erase(const progress_line *line)
{
    if (line->is_drawn)
        dprintf(STDERR_FILENO, "\r\033[K");
}
