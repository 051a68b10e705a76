/* Faulting in the caller's own pageable memory. */
#include <sys/mman.h>

#include <tensorferry/pinned.h>

#include "base/pages.h"

void ferry_host_prefault(void *memory, size_t bytes)
{
    const size_t lead = -(uintptr_t)memory % FERRY_HUGE_PAGE;
    if (memory == NULL || bytes < lead + FERRY_HUGE_PAGE)
        return;
    char *begin = (char *)memory + lead;
    const size_t length = (bytes - lead) / FERRY_HUGE_PAGE * FERRY_HUGE_PAGE;
    madvise(begin, length, MADV_HUGEPAGE);
    ferry_pages_populate(begin, length);
}
