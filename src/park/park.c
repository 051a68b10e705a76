/* Filling a parking: find the segments that it holds already, and then copy the others. */
#include "base/alloc.h"
#include "base/options.h"
#include "park/changes.h"
#include "park/mover.h"

typedef struct park_call {
    ferry_parking *parking;
    ferry_park_options options;
    ferry_parked_list list; /* replaces the parking's at the end */
    ferry_streams streams;
    ferry_park_progress progress;
    ferry_parked_segment *batch[FERRY_MOVER_SEGMENTS]; /* what the mover's segments stand for */
} park_call;

/* ---- The list ---- */

static ferry_dtype packing_of(const ferry_buffer *buffer)
{
    const bool is_aligned =
        ((uintptr_t)buffer->data | buffer->bytes) % ferry_packed_width(buffer->dtype) == 0;
    return ferry_dtype_is_packable(buffer->dtype) && is_aligned ? buffer->dtype : FERRY_U8;
}

static ferry_status add_buffer(ferry_parked_list *list, ferry_planner *planner,
                               const ferry_buffer *buffer, ferry_error *err)
{
    const size_t index = list->buffer_count++;
    ferry_parked_buffer *added = &list->buffers[index];
    *added = (ferry_parked_buffer){
        .address = (uintptr_t)buffer->data, .bytes = buffer->bytes, .dtype = packing_of(buffer)};
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_buffer, 0, 0, buffer->reserved, err));
    if (buffer->bytes == 0)
        return FERRY_OK;
    FERRY_TRY(ferry_buffer_locate(planner, index, buffer->data, buffer->bytes, false, &added->gpu,
                                  &list->gpus, err));
    list->bytes += buffer->bytes;
    list->segment_count += (buffer->bytes - 1) / FERRY_SEGMENT_BYTES + 1;
    if (list->bytes > INT64_MAX)
        return ferry_fail(err, FERRY_E_INVALID, "the buffers' total size overflows");
    return FERRY_OK;
}

static ferry_status make_list(ferry_parked_list *list, const ferry_buffer *buffers, size_t count,
                              ferry_error *err)
{
    if ((list->buffers = ferry_malloc(ferry_max(count, 1), sizeof(*list->buffers), err)) == NULL)
        return FERRY_E_NOMEM;
    ferry_planner planner;
    ferry_planner_begin(&planner, count, &ferry_this_machine);
    for (size_t i = 0; i < count; i++)
        FERRY_TRY(add_buffer(list, &planner, &buffers[i], err));

    ferry_parked_segment *next = list->segments =
        ferry_malloc(list->segment_count + 1, sizeof(*next), err);
    if (next == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t offset = 0; offset < buffers[i].bytes; offset += FERRY_SEGMENT_BYTES)
            *next++ = (ferry_parked_segment){
                .buffer = i,
                .offset = offset,
                .bytes = (uint32_t)ferry_min(buffers[i].bytes - offset, FERRY_SEGMENT_BYTES)};
    }
    return FERRY_OK;
}

/* ---- Copying ---- */

/* The least that the bytes after the next `skipped` can pack to: bfloat16 with no escapes. */
static uint64_t least_to_come(const park_call *p, uint64_t skipped)
{
    return (p->progress.total - p->progress.done - skipped) / 16 * (8 + FERRY_CODE_PLANES);
}

static bool needs_copying(const park_call *p, const ferry_parked_segment *s,
                          const ferry_device *gpu)
{
    return s->packed_bytes == 0 && p->list.buffers[s->buffer].gpu == gpu;
}

static ferry_status send_batch(park_call *p, ferry_mover *mover, ferry_error *err)
{
    ferry_host_pages *pages = &p->parking->pages;
    const int node = mover->gpu != NULL ? mover->gpu->info.numa_node : -1;
    uint64_t bytes = 0;
    FERRY_TRY(ferry_mover_measure(mover, err));
    for (size_t i = 0; i < mover->count; i++) {
        ferry_segment *segment = &mover->segments[i];
        ferry_parked_segment *parked = p->batch[i];
        FERRY_TRY(ferry_host_pages_take(pages, segment->packed_bytes, node, &parked->place, err));
        segment->packed = ferry_host_pages_address(pages, parked->place);
        parked->packed_bytes = segment->packed_bytes;
        parked->dtype = segment->dtype;
        p->parking->copied_bytes += segment->packed_bytes;
        bytes += segment->bytes;
    }
    FERRY_TRY(ferry_host_pages_populate(pages, least_to_come(p, bytes), err));
    FERRY_TRY(ferry_mover_send(mover, err));
    return ferry_park_progress_add(&p->progress, bytes, err);
}

static ferry_status send_all(park_call *p, ferry_mover *mover, ferry_error *err)
{
    for (size_t i = 0; i < p->list.segment_count; i++) {
        ferry_parked_segment *s = &p->list.segments[i];
        if (!needs_copying(p, s, mover->gpu))
            continue;
        const ferry_parked_buffer *buffer = &p->list.buffers[s->buffer];
        const ferry_segment segment = {.values = buffer->address + s->offset,
                                       .bytes = s->bytes,
                                       .dtype = buffer->dtype,
                                       .joins_values = s->offset > 0};
        while (!ferry_mover_add(mover, segment))
            FERRY_TRY(send_batch(p, mover, err));
        p->batch[mover->count - 1] = s;
    }
    return send_batch(p, mover, err);
}

static ferry_status copy_device(park_call *p, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    uint64_t bytes = 0;
    bool packs = false;
    for (size_t i = 0; i < p->list.segment_count; i++) {
        const ferry_parked_segment *s = &p->list.segments[i];
        if (needs_copying(p, s, gpu)) {
            bytes += s->bytes;
            packs |= p->list.buffers[s->buffer].dtype != FERRY_U8;
        }
    }
    if (bytes == 0)
        return FERRY_OK;
    ferry_mover *mover = NULL;
    FERRY_TRY(ferry_mover_create(gpu, stream, FERRY_PACK, &mover, err));
    /* A GPU that is too full for a workspace needs parking most of all, and goes unpacked. */
    if (packs)
        (void)ferry_mover_add_workspace(mover, bytes, p->options.workspace_bytes, NULL);
    return ferry_mover_finish(mover, send_all(p, mover, err), err);
}

/* Finds at once most parks that cannot fit, before they have pushed out the page cache. */
static ferry_status check_least_room(const park_call *p, ferry_error *err)
{
    const uint64_t held = ferry_host_pages_bytes(&p->parking->pages);
    const uint64_t least = least_to_come(p, 0);
    return ferry_check_host_room(least - ferry_min(least, held), err);
}

static ferry_status copy_changes(park_call *p, ferry_error *err)
{
    ferry_keyed *claims = ferry_malloc(2 * p->list.segment_count + 1, sizeof(*claims), err);
    if (claims == NULL)
        return FERRY_E_NOMEM;
    size_t count = 0;
    for (size_t i = 0; i < p->list.segment_count; i++) {
        const ferry_parked_segment *s = &p->list.segments[i];
        if (s->packed_bytes != 0) {
            claims[count++] = (ferry_keyed){.key = s->place, .index = s->packed_bytes};
            p->progress.done += s->bytes;
        }
    }
    ferry_sort(claims, claims + count, count);
    ferry_host_pages_begin(&p->parking->pages, claims, count);
    p->parking->copied_bytes = 0;
    ferry_status status = check_least_room(p, err);
    for (size_t i = 0; status == FERRY_OK && i < p->streams.count; i++)
        status = copy_device(p, p->streams.items[i].gpu, p->streams.items[i].stream, err);
    if (status == FERRY_OK)
        status = copy_device(p, NULL, NULL, err);
    ferry_host_pages_end(&p->parking->pages);
    ferry_free(claims);
    return status;
}

/* ---- The call ---- */

static ferry_status replace_contents(park_call *p, ferry_error *err)
{
    if ((p->options.flags & FERRY_PARK_KEEP) != 0 || p->parking->key != NULL) {
        FERRY_TRY(ferry_parked_list_hash(&p->list, p->parking, &p->streams, err));
        FERRY_TRY(ferry_parked_list_match(&p->list, &p->parking->list, err));
    }
    FERRY_TRY(copy_changes(p, err));
    const ferry_parked_list old = p->parking->list;
    p->parking->list = p->list;
    p->list = old;
    return FERRY_OK;
}

static ferry_status park(park_call *p, const ferry_buffer *buffers, size_t count, ferry_error *err)
{
    FERRY_TRY(make_list(&p->list, buffers, count, err));
    FERRY_TRY(ferry_mover_await_streams(&p->streams, p->options.stream, p->options.workspace_bytes,
                                        p->list.gpus, err));
    p->progress = (ferry_park_progress){.report = p->options.progress,
                                        .context = p->options.progress_context,
                                        .total = p->list.bytes};
    const ferry_status status = replace_contents(p, err);
    if (status != FERRY_OK)
        ferry_parking_clear(p->parking);
    return status;
}

ferry_status ferry_park(ferry_parking *parking, const ferry_buffer *buffers, size_t count,
                        const ferry_park_options *options, ferry_error *err)
{
    FERRY_REQUIRE(parking, err);
    if (count > 0)
        FERRY_REQUIRE(buffers, err);
    park_call p = {.parking = parking};
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_park_options, &p.options, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_park_options, p.options.flags, FERRY_PARK_KEEP,
                                p.options.reserved, err));
    FERRY_TRY(ferry_parking_enter(parking, err));
    const ferry_status status = park(&p, buffers, count, err);
    ferry_parked_list_free(&p.list);
    ferry_parking_leave(parking);
    if (status == FERRY_OK)
        ferry_park_progress_end(&p.progress);
    return status;
}
