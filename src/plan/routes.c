#include "plan/routes.h"

#include "base/numbers.h"

enum {
    CHUNK_BYTES = 8 << 20,
    /* GPU memory is so fast that small chunks would only add launches. */
    DEVICE_CHUNK_BYTES = 256 << 20,
    /* With whole slots, 256 MiB takes up to a tenth longer to download. */
    DOWNLOAD_CHUNK_BYTES = 4 << 20,
};

// clang-format off
static const ferry_route_row rows[] = {
    /* Network threads fill a slot from a remote file, and the GPU fetches it. */
    {.when = FERRY_REMOTE_FILE | FERRY_TO_GPU, .counted_as = FERRY_ROUTE_UPLOAD,
     .stages = {FERRY_THREADS, FERRY_GPU}, .slot = FERRY_REMOTE_SLOT,
     .most_chunk_bytes = CHUNK_BYTES, .fits_slot = true},
    /* Network threads fill a slot from a remote file, and disk threads write it. */
    {.when = FERRY_REMOTE_FILE | FERRY_WRITES_FILE, .unless = FERRY_CONVERTS,
     .counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS, FERRY_THREADS},
     .slot = FERRY_REMOTE_SLOT, .most_chunk_bytes = CHUNK_BYTES, .fits_slot = true},
    /* Network threads convert a remote file into a local one. Each has a buffer for both ends. */
    {.when = FERRY_REMOTE_FILE | FERRY_WRITES_FILE, .counted_as = FERRY_ROUTE_HOST,
     .stages = {FERRY_THREADS}, .most_chunk_bytes = CHUNK_BYTES / 2},
    /* Network threads read or convert a remote file straight into host memory. */
    {.when = FERRY_REMOTE_FILE, .counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS},
     .most_chunk_bytes = CHUNK_BYTES},
    /* Kernels convert within one GPU. */
    {.when = FERRY_WITHIN_GPU | FERRY_CONVERTS, .counted_as = FERRY_ROUTE_SHUFFLE,
     .stages = {FERRY_GPU}, .direct = FERRY_ALWAYS_DIRECT, .most_chunk_bytes = DEVICE_CHUNK_BYTES},
    /* DMAs copy within one GPU, or between peers. */
    {.when = FERRY_FROM_GPU | FERRY_TO_GPU | FERRY_SUITS_DMA, .counted_as = FERRY_ROUTE_DMA,
     .stages = {FERRY_GPU}, .direct = FERRY_ALWAYS_DIRECT, .most_chunk_bytes = DEVICE_CHUNK_BYTES},
    /* One kernel copies many small runs within one GPU. The slot holds only their table. */
    {.when = FERRY_WITHIN_GPU, .counted_as = FERRY_ROUTE_SHUFFLE, .stages = {FERRY_GPU},
     .slot = FERRY_UPLOAD_SLOT, .most_chunk_bytes = CHUNK_BYTES, .is_capped = true},
    /* One GPU fills a slot, and another fetches it. */
    {.when = FERRY_FROM_GPU | FERRY_TO_GPU, .counted_as = FERRY_ROUTE_RELAY,
     .stages = {FERRY_GPU, FERRY_GPU}, .slot = FERRY_DOWNLOAD_SLOT, .most_chunk_bytes = CHUNK_BYTES,
     .fits_slot = true, .scales_chunks = true, .is_capped = true},
    /* DMAs copy between pinned memory and a convert buffer, which is as large as a slot. */
    {.when = FERRY_SUITS_DMA | FERRY_CONVERTS, .counted_as = FERRY_ROUTE_DMA, .stages = {FERRY_GPU},
     .most_chunk_bytes = CHUNK_BYTES, .fits_slot = true, .is_capped = true},
    /* DMAs copy between pinned memory and a GPU. */
    {.when = FERRY_SUITS_DMA, .counted_as = FERRY_ROUTE_DMA, .stages = {FERRY_GPU},
     .direct = FERRY_ALWAYS_DIRECT, .most_chunk_bytes = CHUNK_BYTES, .is_capped = true},
    /* Threads fill a slot with blocks, and the GPU fetches and decodes them. */
    {.when = FERRY_TO_GPU | FERRY_DECODES, .counted_as = FERRY_ROUTE_UPLOAD,
     .stages = {FERRY_THREADS, FERRY_GPU}, .slot = FERRY_UPLOAD_SLOT,
     .most_chunk_bytes = CHUNK_BYTES, .fits_slot = true, .scales_chunks = true, .is_capped = true},
    /* Threads fill a slot from host memory or a file, and the GPU fetches it. */
    {.when = FERRY_TO_GPU, .counted_as = FERRY_ROUTE_UPLOAD, .stages = {FERRY_THREADS, FERRY_GPU},
     .slot = FERRY_UPLOAD_SLOT, .direct = FERRY_DIRECT_IF_SMALL, .most_chunk_bytes = CHUNK_BYTES,
     .fits_slot = true, .scales_chunks = true, .is_capped = true, .is_tuned = true},
    /* The GPU fills a slot, and threads empty it into host memory or a file. */
    {.when = FERRY_FROM_GPU, .counted_as = FERRY_ROUTE_DOWNLOAD,
     .stages = {FERRY_GPU, FERRY_THREADS}, .slot = FERRY_DOWNLOAD_SLOT,
     .direct = FERRY_DIRECT_IF_SMALL, .most_chunk_bytes = DOWNLOAD_CHUNK_BYTES, .fits_slot = true,
     .scales_chunks = true, .is_capped = true, .rotates_slot = true},
    /* Threads read a cached file straight into host memory. A cold chunk takes the next row. */
    {.when = FERRY_READS_FILE, .unless = FERRY_CONVERTS | FERRY_WRITES_FILE | FERRY_COLD_FILE,
     .counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS}, .most_chunk_bytes = CHUNK_BYTES,
     .fits_slot = true},
    /* Threads read a file into a slot, whose alignment allows direct reads, and copy it out. */
    {.when = FERRY_READS_FILE, .unless = FERRY_CONVERTS, .counted_as = FERRY_ROUTE_HOST,
     .stages = {FERRY_THREADS, FERRY_THREADS}, .slot = FERRY_UPLOAD_SLOT,
     .most_chunk_bytes = CHUNK_BYTES, .fits_slot = true, .is_capped = true},
    /* Threads write a file. */
    {.when = FERRY_WRITES_FILE, .counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS},
     .most_chunk_bytes = CHUNK_BYTES, .is_capped = true},
    /* Threads decode blocks into host memory. */
    {.when = FERRY_DECODES, .counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS},
     .most_chunk_bytes = CHUNK_BYTES},
    /* Threads copy or convert into host memory. */
    {.counted_as = FERRY_ROUTE_HOST, .stages = {FERRY_THREADS}, .direct = FERRY_DIRECT_IF_SMALL,
     .most_chunk_bytes = CHUNK_BYTES},
};
// clang-format on

static const char *const names[FERRY_ROUTE_COUNT] = {
    [FERRY_ROUTE_HOST] = "host copy",           [FERRY_ROUTE_UPLOAD] = "staged upload",
    [FERRY_ROUTE_DOWNLOAD] = "staged download", [FERRY_ROUTE_RELAY] = "staged relay",
    [FERRY_ROUTE_DMA] = "direct DMA",           [FERRY_ROUTE_SHUFFLE] = "device shuffle",
};

const ferry_route_row *ferry_route_for(unsigned facts)
{
    const ferry_route_row *row = rows;
    while ((facts & (row->when | row->unless)) != row->when)
        row++;
    return row;
}

const char *ferry_route_name(ferry_route route)
{
    return (unsigned)route < FERRY_ROUTE_COUNT ? names[route] : NULL;
}

const char *ferry_routes_label(uint64_t routes)
{
    return __builtin_popcountll(routes) == 1 ? names[ferry_log2(routes)] : "mixed routes";
}
