/* The progress bar. */
#include "cli/cli.h"

#include <time.h>

double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

bool cli_progress_draw(void *progress, uint64_t done, uint64_t total)
{
    static const char full[] = "##############################";
    const int width = sizeof(full) - 1;
    cli_progress *p = progress;
    const double share = total > 0 ? (double)done / (double)total : 1;
    fprintf(stderr, "\r[%-*.*s] %3.0f%%  %s of %s  %s/s\033[K", width, (int)(share * width), full,
            share * 100, cli_format_size(done).text, cli_format_size(total).text,
            cli_format_size((uint64_t)((double)done / (cli_now() - p->began + 1e-9))).text);
    p->is_drawn = true;
    return true;
}

void cli_progress_erase(const cli_progress *progress)
{
    if (progress->is_drawn)
        fputs("\r\033[K", stderr);
}
