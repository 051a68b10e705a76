#include "base/pages.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/thread_pool.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

size_t ferry_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t granule_for(size_t bytes)
{
    return bytes >= FERRY_HUGE_PAGE ? FERRY_HUGE_PAGE : ferry_page_size();
}

size_t ferry_pages_round(size_t bytes)
{
    return bytes > PTRDIFF_MAX ? bytes : ferry_align_up(bytes, granule_for(bytes));
}

void ferry_pages_place(void *memory, size_t bytes, int node)
{
    if (node < 0 || node >= 64)
        return;
    const uint64_t nodes = UINT64_C(1) << node;
    syscall(SYS_mbind, memory, bytes, MPOL_PREFERRED, &nodes, 65UL, MPOL_MF_MOVE);
}

static ferry_status map(size_t bytes, bool is_shared, int node, void **memory, ferry_error *err)
{
    bytes = ferry_pages_round(bytes);
    const size_t slack = granule_for(bytes) - ferry_page_size();
    char *mapped = MAP_FAILED;
    if (bytes <= PTRDIFF_MAX && !ferry_alloc_refused())
        mapped =
            mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot map %zu bytes", bytes);

    const size_t lead = ferry_align_up((uintptr_t)mapped, granule_for(bytes)) - (uintptr_t)mapped;
    if (lead > 0)
        munmap(mapped, lead);
    if (lead < slack)
        munmap(mapped + lead + bytes, slack - lead);

    /*
     * Shared pages can be huge only if their mapping starts on a huge page, so it replaces the
     * private one.
     */
    if (is_shared && mmap(mapped + lead, bytes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        munmap(mapped + lead, bytes);
        return ferry_fail(err, FERRY_E_NOMEM, "out of host memory: cannot map %zu bytes", bytes);
    }

    /* Both are only advice, so a refusal costs nothing but speed. */
    if (bytes >= FERRY_HUGE_PAGE)
        madvise(mapped + lead, bytes, MADV_HUGEPAGE);
    ferry_pages_place(mapped + lead, bytes, node);
    *memory = mapped + lead;
    return FERRY_OK;
}

ferry_status ferry_pages_map(size_t bytes, int node, void **memory, ferry_error *err)
{
    return map(bytes, false, node, memory, err);
}

typedef struct range {
    char *memory;
    size_t bytes;
    size_t step;
} range;

static void populate_step(void *context, size_t index)
{
    const range *r = context;
    const size_t begin = index * r->step;
    madvise(r->memory + begin, ferry_min(r->step, r->bytes - begin), MADV_POPULATE_WRITE);
}

void ferry_pages_populate(void *memory, size_t bytes)
{
    const size_t most_steps = 1024;
    const size_t step = ferry_align_up(bytes / most_steps + 1, FERRY_HUGE_PAGE);
    range r = {.memory = memory, .bytes = bytes, .step = step};
    ferry_threads_for_each((bytes + r.step - 1) / r.step, populate_step, &r);
}

/* Linux makes a huge page only where a small one exists, so this first touches one in each. */
static void collapse_step(void *context, size_t index)
{
    const range *r = context;
    char *begin = r->memory + index * r->step;
    const size_t bytes = ferry_min(r->step, r->bytes - index * r->step);
    for (size_t at = 0; at < bytes; at += FERRY_HUGE_PAGE)
        begin[at] = 0;
    madvise(begin, bytes, MADV_COLLAPSE);
}

/* By default Linux makes shared pages small, and a GPU copies those about 5% more slowly. */
ferry_status ferry_pages_map_shared(size_t bytes, int node, void **memory, ferry_error *err)
{
    FERRY_TRY(map(bytes, true, node, memory, err));
    range r = {.memory = *memory, .bytes = ferry_pages_round(bytes), .step = 16 * FERRY_HUGE_PAGE};
    if (r.bytes >= FERRY_HUGE_PAGE)
        ferry_threads_for_each((r.bytes + r.step - 1) / r.step, collapse_step, &r);
    return FERRY_OK;
}

void ferry_pages_unmap(void *memory, size_t bytes)
{
    munmap(memory, ferry_pages_round(bytes));
}
