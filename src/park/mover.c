#include "park/mover.h"

#include "base/alloc.h"
#include "offload/segments.h"
#include "park/host_pages.h"
#include "plan/planner.h"

#define MOST_BATCH_BYTES (128 * FERRY_MIB)

enum {
    /* The first batch's packing and the last one's unpacking overlap nothing. */
    WANTED_BATCHES = 8,
};

static uint64_t room_for(uint64_t bytes)
{
    return ferry_align_up(bytes, FERRY_PLACE_ALIGNMENT);
}

/* The workspace has the slots, and then this much for the directories of a batch. */
static uint64_t directory_room(uint64_t slot_bytes)
{
    return ferry_min(slot_bytes, sizeof(((ferry_mover *)NULL)->directories));
}

static uint64_t slot_address(const ferry_mover *m, size_t index)
{
    return (uintptr_t)m->workspace.memory + index * m->most_bytes;
}

/* ---- Setting up ---- */

ferry_status ferry_mover_await_streams(ferry_streams *streams, ferry_stream stream,
                                       uint64_t workspace_bytes, uint64_t gpus, ferry_error *err)
{
    if (stream == FERRY_STREAM_NONE)
        return ferry_fail(err, FERRY_E_INVALID, "parking needs a stream, not FERRY_STREAM_NONE");
    if (workspace_bytes != 0 && workspace_bytes < FERRY_LEAST_WORKSPACE)
        return ferry_fail(err, FERRY_E_INVALID,
                          "workspace_bytes is %" PRIu64
                          ", but must be at least %d, or 0 for the default",
                          workspace_bytes, FERRY_LEAST_WORKSPACE);
    FERRY_TRY(ferry_streams_find(streams, stream, gpus, err));
    for (size_t i = 0; i < streams->count && FERRY_WAITS(park_for_stream); i++) {
        ferry_device *gpu = streams->items[i].gpu;
        FERRY_TRY(gpu->backend->stream_sync(gpu, streams->items[i].stream, err));
    }
    return FERRY_OK;
}

ferry_status ferry_mover_create(ferry_device *gpu, ferry_stream stream, ferry_segment_step step,
                                ferry_mover **mover, ferry_error *err)
{
    ferry_mover *m = *mover = ferry_malloc(1, sizeof(*m), err);
    if (m == NULL)
        return FERRY_E_NOMEM;
    memset(m, 0, offsetof(ferry_mover, directories));
    m->gpu = gpu;
    m->stream = stream;
    m->step = step;
    m->most_bytes = MOST_BATCH_BYTES;
    return FERRY_OK;
}

/* Scratch memory would stay in its pool afterwards, on a GPU that the caller wants to empty. */
ferry_status ferry_mover_add_workspace(ferry_mover *mover, uint64_t bytes, uint64_t workspace_bytes,
                                       ferry_error *err)
{
    if (mover->gpu == NULL)
        return FERRY_OK;
    if (!ferry_has_kernels(mover->gpu))
        return ferry_fail_for_kernels(mover->gpu, "unpacking", err);
    const uint64_t allowed = workspace_bytes == 0
                                 ? MOST_BATCH_BYTES
                                 : (workspace_bytes - FERRY_SEGMENT_BYTES) / FERRY_MOVER_SLOTS;
    uint64_t segments =
        ferry_min(bytes / WANTED_BATCHES + FERRY_SEGMENT_BYTES, allowed) / FERRY_SEGMENT_BYTES;
    for (ferry_error failure;; segments /= 2) {
        const uint64_t slot_bytes = ferry_min(segments * FERRY_SEGMENT_BYTES, room_for(bytes));
        mover->workspace = ferry_allocation_begin(
            mover->gpu, FERRY_MOVER_SLOTS * slot_bytes + directory_room(slot_bytes),
            FERRY_STREAM_NONE);
        failure.status = ferry_allocation_make(&mover->workspace, mover->gpu, &failure);
        if (failure.status == FERRY_OK)
            mover->most_bytes = slot_bytes;
        if (failure.status != FERRY_E_NOMEM || segments == 1)
            return ferry_error_forward(err, &failure);
    }
}

bool ferry_mover_add(ferry_mover *mover, ferry_segment segment)
{
    if (mover->count == FERRY_MOVER_SEGMENTS ||
        mover->bytes + room_for(segment.bytes) > mover->most_bytes)
        return false;
    mover->segments[mover->count++] = segment;
    mover->bytes += room_for(segment.bytes);
    return true;
}

/* ---- Coding ---- */

/* On a GPU the work is only queued. */
static ferry_status code(const ferry_mover *m, ferry_segment_step step,
                         const ferry_segment *segments, size_t count, ferry_error *err)
{
    if (count == 0)
        return FERRY_OK;
    if (m->gpu != NULL)
        return m->gpu->backend->code_segments(m->gpu, m->stream, step, segments, count, err);
    return ferry_segments_code(NULL, step, segments, count, err);
}

ferry_status ferry_mover_measure(ferry_mover *m, ferry_error *err)
{
    /* A park has launched a slot's kernels by the time it is sent, so its list is free to use. */
    ferry_segment *packable = m->slots[0].segments;
    const uint64_t directories =
        m->gpu != NULL ? slot_address(m, FERRY_MOVER_SLOTS) : (uintptr_t)m->directories;
    size_t count = 0;
    uint64_t bytes = 0;
    for (ferry_segment *segment = m->segments; segment < m->segments + m->count; segment++) {
        segment->packed_bytes = ferry_pad(segment->bytes);
        if (m->gpu != NULL && m->workspace.memory == NULL)
            segment->dtype = FERRY_U8;
        if (segment->dtype == FERRY_U8)
            continue;
        packable[count] = *segment;
        packable[count].packed = directories + bytes;
        packable[count].packed_bytes = ferry_directory_bytes(segment);
        bytes += packable[count++].packed_bytes;
    }
    FERRY_TRY(code(m, FERRY_MEASURE, packable, count, err));
    const ferry_copy_options after_kernels = {
        .struct_size = sizeof(after_kernels),
        .stream = FERRY_WAITS(park_sizes_for_kernels) ? m->stream : FERRY_STREAM_NONE};
    if (m->gpu != NULL && count > 0)
        FERRY_TRY(ferry_copy_bytes(m->directories, ferry_pointer(directories), bytes,
                                   &after_kernels, err));

    const ferry_block_entry *directory = m->directories;
    for (ferry_segment *segment = m->segments; segment < m->segments + m->count; segment++) {
        if (segment->dtype == FERRY_U8)
            continue;
        const uint32_t entries = ferry_directory_bytes(segment) / sizeof(*directory);
        ferry_segment_set_size(segment, directory);
        directory += entries;
    }
    return FERRY_OK;
}

/* ---- Crossing the link ---- */

/* Bytes that are contiguous on both sides, and within one of the GPU's allocations. */
typedef struct stretch {
    uint64_t on_gpu;
    uint64_t on_host;
    uint64_t bytes;
} stretch;

static ferry_status plan_stretch(const ferry_mover *m, ferry_planner *planner, const stretch *s,
                                 ferry_error *err)
{
    const bool is_down = m->step == FERRY_PACK;
    ferry_pair pair;
    int64_t size = 0;
    FERRY_TRY(ferry_pair_of_bytes(&pair, &size, ferry_pointer(is_down ? s->on_host : s->on_gpu),
                                  ferry_pointer(is_down ? s->on_gpu : s->on_host), s->bytes, err));
    return ferry_planner_add(planner, &pair.dst, &pair.src, NULL, NULL, err);
}

/* Lays the batch's packed segments out in the slot, and plans the copy of all its segments. */
static ferry_status plan_batch(ferry_mover *m, size_t index, ferry_planner *planner,
                               ferry_error *err)
{
    ferry_mover_slot *slot = &m->slots[index];
    uint64_t next_in_slot = slot_address(m, index);
    stretch open = {0};
    bool was_raw = false;
    slot->count = 0;
    for (const ferry_segment *segment = m->segments; segment < m->segments + m->count; segment++) {
        const bool is_raw = segment->dtype == FERRY_U8;
        const stretch own = {.on_gpu = is_raw ? segment->values : next_in_slot,
                             .on_host = segment->packed,
                             .bytes = is_raw ? segment->bytes : room_for(segment->packed_bytes)};
        if (!is_raw) {
            slot->segments[slot->count] = *segment;
            slot->segments[slot->count++].packed = next_in_slot;
            next_in_slot += own.bytes;
        }
        if (is_raw == was_raw && (!is_raw || segment->joins_values) &&
            own.on_gpu == open.on_gpu + open.bytes && own.on_host == open.on_host + open.bytes) {
            open.bytes += own.bytes;
            continue;
        }
        if (open.bytes > 0)
            FERRY_TRY(plan_stretch(m, planner, &open, err));
        open = own;
        was_raw = is_raw;
    }
    FERRY_TRY(plan_stretch(m, planner, &open, err));
    return ferry_planner_end(planner, err);
}

/* Waits for the slot's job. What has come up is then unpacked, before the stream's next job. */
static ferry_status free_slot(ferry_mover *m, ferry_mover_slot *slot, ferry_error *err)
{
    ferry_job *job = slot->job;
    if (job == NULL)
        return FERRY_OK;
    slot->job = NULL;
    const ferry_status status =
        FERRY_WAIT(park_for_slot, ferry_ticket_wait(job, FERRY_DONE, FERRY_FOREVER, err));
    ferry_ticket_release(job);
    FERRY_TRY(status);
    return m->step == FERRY_UNPACK ? code(m, FERRY_UNPACK, slot->segments, slot->count, err)
                                   : FERRY_OK;
}

/* The job follows the stream: the kernels that fill its slot, or that emptied it last time. */
static ferry_status start_job(ferry_mover *m, size_t index, ferry_plan *plan, ferry_error *err)
{
    ferry_mover_slot *slot = &m->slots[index];
    if (m->step == FERRY_PACK) {
        /* Measuring again costs far less than the link does, and puts the directories in place. */
        FERRY_TRY(code(m, FERRY_MEASURE, slot->segments, slot->count, err));
        FERRY_TRY(code(m, FERRY_PACK, slot->segments, slot->count, err));
    }
    ferry_streams streams;
    const ferry_job_spec spec = {
        .streams = FERRY_WAITS(park_job_for_kernels) ? ferry_one_stream(&streams, m->gpu, m->stream)
                                                     : NULL,
        .previous = m->slots[(index + FERRY_MOVER_SLOTS - 1) % FERRY_MOVER_SLOTS].job,
        .start = FERRY_START_AFTER_LAUNCH,
        .work = &(ferry_work){.plan = plan}};
    return ferry_submit(&spec, &slot->job, err);
}

static ferry_status send_across(ferry_mover *m, ferry_error *err)
{
    const size_t index = m->batches++ % FERRY_MOVER_SLOTS;
    FERRY_TRY(free_slot(m, &m->slots[index], err));
    ferry_planner planner;
    ferry_planner_begin(&planner, m->count, &ferry_this_machine);
    ferry_status status = plan_batch(m, index, &planner, err);
    if (status == FERRY_OK)
        status = start_job(m, index, &planner.plan, err);
    ferry_plan_free(&planner.plan);
    return status;
}

ferry_status ferry_mover_send(ferry_mover *m, ferry_error *err)
{
    const ferry_status status = m->gpu != NULL && m->count > 0
                                    ? send_across(m, err)
                                    : code(m, m->step, m->segments, m->count, err);
    m->count = m->bytes = 0;
    return status;
}

ferry_status ferry_mover_finish(ferry_mover *m, ferry_status status, ferry_error *err)
{
    ferry_error first = {.status = FERRY_OK};
    for (size_t i = 0; i < FERRY_MOVER_SLOTS; i++) {
        ferry_mover_slot *slot = &m->slots[(m->batches + i) % FERRY_MOVER_SLOTS];
        (void)free_slot(m, slot, first.status == FERRY_OK ? &first : NULL);
    }
    if (m->gpu != NULL && FERRY_WAITS(park_end_for_kernels))
        (void)m->gpu->backend->stream_sync(m->gpu, m->stream,
                                           first.status == FERRY_OK ? &first : NULL);
    if (m->workspace.memory != NULL)
        ferry_allocation_free(&m->workspace, m->gpu);
    ferry_free(m);
    return first.status != FERRY_OK ? ferry_error_forward(err, &first) : status;
}
