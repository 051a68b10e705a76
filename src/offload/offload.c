/*
 * Filling a stash. The segments on each device make one part, and so does each window of the files.
 * A part is measured first, so that it can be given pinned memory of its exact size.
 */
#include "base/alloc.h"
#include "base/options.h"
#include "base/pages.h"
#include "engine/host_task.h"
#include "engine/user_streams.h"
#include "io/file.h"
#include "memory/pinned_pool.h"
#include "offload/segments.h"
#include "offload/stash.h"
#include "quantize/dense.h"

#define WINDOW_BYTES (128 * FERRY_MIB)

typedef struct source {
    ferry_file *file;
    ferry_device *gpu;
    uint64_t address; /* or offset */
} source;

typedef struct offloading {
    ferry_thread_task task;
    ferry_stash *stash;
    bool packs;
    uint64_t gpus; /* that hold any tensors */
    uint64_t pinning_gpus;
    ferry_progress_fn progress;
    void *progress_context;
    uint64_t bytes_done;
    uint64_t bytes_total;
    source sources[];
} offloading;

/* ---- One part, whose segments are the stash's last, and meanwhile have their real addresses ----
 */

static void take_measure(ferry_segment *segment, const ferry_block_entry *directory)
{
    const uint32_t last = ferry_block_count(segment) - 1;
    const uint32_t raw = ferry_block_bytes(segment->dtype, FERRY_BLOCK_VALUES, FERRY_RAW_BLOCK);
    const uint32_t least = ferry_block_bytes(segment->dtype, FERRY_BLOCK_VALUES, 0);
    uint32_t bytes = ferry_directory_bytes(segment) +
                     ferry_block_bytes(segment->dtype, ferry_block_length(segment, last),
                                       directory[last].escapes);
    /* The link is idle meanwhile, so this is kept short. FERRY_RAW_BLOCK is more than `raw`. */
    for (uint32_t block = 0; block < last; block++)
        bytes += (uint32_t)ferry_min(least + ferry_pad(directory[block].escapes), raw);
    if (bytes < segment->packed_bytes)
        segment->packed_bytes = bytes;
    else
        segment->dtype = FERRY_U8;
}

/* Gives the segments one stretch of pinned memory, in order. */
static ferry_status alloc_packed(ferry_device *pin_for, ferry_segment *segments, size_t count,
                                 void **memory, ferry_error *err)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += segments[i].packed_bytes;
    FERRY_TRY(ferry_pool_alloc(pin_for, bytes, FERRY_INHERIT_SHARED, memory, err));
    for (size_t i = 0; i < count; i++) {
        segments[i].joins_packed = i > 0;
        segments[i].packed =
            i > 0 ? segments[i - 1].packed + segments[i - 1].packed_bytes : (uintptr_t)*memory;
    }
    return FERRY_OK;
}

static ferry_status measure(ferry_device *gpu, ferry_segment *segments, size_t count,
                            ferry_error *err)
{
    ferry_segment *packable = ferry_malloc(count, sizeof(*packable), err);
    if (packable == NULL)
        return FERRY_E_NOMEM;
    size_t listed = 0;
    for (const ferry_segment *segment = segments; segment < segments + count; segment++) {
        packable[listed] = *segment;
        if (segment->dtype != FERRY_U8)
            packable[listed++].packed_bytes = ferry_directory_bytes(segment);
    }
    void *directories = NULL;
    ferry_status status =
        alloc_packed(gpu != NULL ? gpu : ferry_cpu(), packable, listed, &directories, err);
    if (status == FERRY_OK)
        status = ferry_segments_code(gpu, FERRY_MEASURE, packable, listed, err);
    for (size_t i = 0, next = 0; status == FERRY_OK && i < count; i++) {
        if (segments[i].dtype != FERRY_U8)
            take_measure(&segments[i], ferry_pointer(packable[next++].packed));
    }
    ferry_pinned_free(directories, NULL);
    ferry_free(packable);
    return status;
}

static ferry_status report(const offloading *o, ferry_error *err)
{
    if (o->progress == NULL || o->bytes_done == o->bytes_total ||
        o->progress(o->progress_context, o->bytes_done, o->bytes_total))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_CANCELLED, "the offload was cancelled");
}

static ferry_status pack_part(offloading *o, ferry_device *gpu, size_t first, ferry_error *err)
{
    ferry_stash *s = o->stash;
    ferry_segment *segments = s->segments + first;
    const size_t count = s->segment_count - first;
    if (count == 0)
        return FERRY_OK;
    FERRY_TRY(measure(gpu, segments, count, err));
    FERRY_TRY(FERRY_RESERVE(s->parts, s->part_capacity, s->part_count + 1, err));
    FERRY_TRY(alloc_packed(s->pin_for, segments, count, &s->parts[s->part_count], err));
    s->part_count++;
    segments->joins_values = false;
    FERRY_TRY(ferry_segments_code(gpu, FERRY_PACK, segments, count, err));
    for (size_t i = 0; i < count; i++)
        o->bytes_done += segments[i].bytes;
    return report(o, err);
}

/* ---- Where the segments come from ---- */

static void add_segment(const offloading *o, size_t tensor, uint64_t offset, uint64_t address)
{
    ferry_stash *s = o->stash;
    const ferry_entry *entry = &s->entries[tensor];
    const ferry_dtype dtype = entry->view.dtype;
    const bool packs =
        o->packs && (dtype == FERRY_F16 || dtype == FERRY_BF16 || dtype == FERRY_F32);
    const uint32_t bytes = (uint32_t)ferry_min(entry->bytes - offset, FERRY_SEGMENT_BYTES);
    s->owners[s->segment_count] = tensor;
    s->segments[s->segment_count++] =
        (ferry_segment){address, .bytes = bytes, ferry_pad(bytes), packs ? dtype : FERRY_U8,
                        .joins_values = offset > 0};
}

static ferry_status pack_device(offloading *o, ferry_device *gpu, ferry_error *err)
{
    const size_t first = o->stash->segment_count;
    for (size_t i = 0; i < o->stash->count; i++) {
        const source *from = &o->sources[i];
        const uint64_t bytes =
            from->file == NULL && from->gpu == gpu ? o->stash->entries[i].bytes : 0;
        for (uint64_t offset = 0; offset < bytes; offset += FERRY_SEGMENT_BYTES)
            add_segment(o, i, offset, from->address + offset);
    }
    return pack_part(o, gpu, first, err);
}

typedef struct window {
    void *memory;
    uint64_t bytes;
    uint64_t used;
    size_t first_segment;
    size_t count;
    ferry_pair pairs[WINDOW_BYTES / FERRY_SEGMENT_BYTES * 8];
    int64_t sizes[WINDOW_BYTES / FERRY_SEGMENT_BYTES * 8];
} window;

static ferry_status pack_window(offloading *o, window *w, ferry_error *err)
{
    const ferry_copy_options at_once = {sizeof(at_once), .stream = FERRY_STREAM_NONE};
    FERRY_TRY(ferry_copy_many(w->pairs, w->count, &at_once, err));
    FERRY_TRY(pack_part(o, NULL, w->first_segment, err));
    w->first_segment = o->stash->segment_count;
    w->used = w->count = 0;
    return FERRY_OK;
}

static ferry_status pack_through(offloading *o, window *w, ferry_error *err)
{
    for (size_t i = 0; i < o->stash->count; i++) {
        const source *from = &o->sources[i];
        const ferry_entry *entry = &o->stash->entries[i];
        for (uint64_t at = 0; from->file != NULL && at < entry->bytes; at += FERRY_SEGMENT_BYTES) {
            const uint32_t bytes = (uint32_t)ferry_min(entry->bytes - at, FERRY_SEGMENT_BYTES);
            if (w->used + bytes > w->bytes || w->count == FERRY_COUNT_OF(w->pairs))
                FERRY_TRY(pack_window(o, w, err));
            const int64_t *size = &w->sizes[w->count];
            w->sizes[w->count] = bytes;
            w->pairs[w->count++] = (ferry_pair){
                {w->memory, .offset = w->used, .shape = size, .rank = 1},
                {.file = from->file, .offset = from->address + at, .shape = size, .rank = 1},
                .name = entry->name};
            add_segment(o, i, at, (uintptr_t)w->memory + w->used);
            w->used += ferry_pad(bytes);
        }
    }
    return pack_window(o, w, err);
}

static ferry_status pack_files(offloading *o, ferry_error *err)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < o->stash->count && bytes < WINDOW_BYTES; i++)
        bytes += o->sources[i].file != NULL ? ferry_align_up(o->stash->entries[i].bytes, 16) : 0;
    if (bytes == 0)
        return FERRY_OK;
    window *w = ferry_calloc(1, sizeof(*w), err);
    if (w == NULL)
        return FERRY_E_NOMEM;
    w->bytes = ferry_min(bytes, WINDOW_BYTES);
    w->first_segment = o->stash->segment_count;
    ferry_status status = ferry_pages_map(w->bytes, -1, &w->memory, err);
    if (status == FERRY_OK) {
        status = pack_through(o, w, err);
        ferry_pages_unmap(w->memory, w->bytes);
    }
    ferry_free(w);
    return status;
}

static ferry_status work(ferry_thread_task *task, ferry_error *err)
{
    offloading *o = (offloading *)task;
    ferry_stash *s = o->stash;
    for (uint64_t gpus = o->gpus; gpus != 0;)
        FERRY_TRY(pack_device(o, ferry_take_gpu(&gpus), err));
    FERRY_TRY(pack_device(o, NULL, err));
    FERRY_TRY(pack_files(o, err));
    for (size_t i = 0; i < s->segment_count; i++) {
        const bool continues = i > 0 && s->owners[i] == s->owners[i - 1];
        s->segments[i].values = continues ? s->segments[i - 1].values + FERRY_SEGMENT_BYTES : 0;
        s->bytes += s->segments[i].packed_bytes;
    }
    if (o->progress != NULL)
        o->progress(o->progress_context, o->bytes_total, o->bytes_total);
    return FERRY_OK;
}

static void discard(offloading *o)
{
    for (size_t i = 0; o != NULL && i < o->stash->count; i++)
        ferry_file_close(o->sources[i].file);
    ferry_free(o);
}

static void end(ferry_thread_task *task, const ferry_error *outcome)
{
    offloading *o = (offloading *)task;
    ferry_stash *s = o->stash;
    (void)ferry_error_forward(&s->outcome, outcome); /* which may be a part of `o` */
    s->has_ended = true;
    discard(o);
    ferry_stash_release(s);
}

/* ---- The calls ---- */

static ferry_status locate(offloading *o, const ferry_view *view, uint64_t bytes, source *from,
                           ferry_error *err)
{
    ferry_extent extent;
    ferry_region region = {.place = FERRY_PLACE_FILE};
    if (view->file != NULL && view->layout == NULL && ferry_view_is_dense(view))
        FERRY_TRY(ferry_view_extent(view, bytes, &extent, err));
    else
        FERRY_TRY(ferry_dense_locate(view, &extent, &region, err));
    *from = (source){ferry_file_retain(view->file), ferry_region_gpu(&region), extent.begin};
    if (region.place == FERRY_PLACE_DEVICE || region.place == FERRY_PLACE_PINNED)
        *(from->gpu != NULL ? &o->gpus : &o->pinning_gpus) |= UINT64_C(1) << region.gpu;
    return FERRY_OK;
}

static ferry_status prepare(offloading *o, const ferry_entry *tensors, ferry_device *pin_for,
                            ferry_error *err)
{
    ferry_stash *s = o->stash;
    for (size_t i = 0; i < s->count; i++) {
        const uint64_t bytes = s->entries[i].bytes;
        const ferry_status status =
            bytes > 0 ? locate(o, &tensors[i].view, bytes, &o->sources[i], err) : FERRY_OK;
        if (status != FERRY_OK) {
            ferry_error_blame_tensor(err, tensors[i].name, i);
            return status;
        }
        o->bytes_total += bytes;
    }
    uint64_t gpus = o->gpus;
    if (pin_for != NULL && !pin_for->info.is_gpu && gpus != 0)
        return ferry_fail(err, FERRY_E_INVALID,
                          "a GPU's tensors need memory that is pinned for one");
    s->pin_for = pin_for != NULL ? pin_for : gpus != 0 ? ferry_take_gpu(&gpus) : NULL;
    if (s->pin_for != NULL)
        return FERRY_OK;
    FERRY_TRY(ferry_device_get(NULL, &s->pin_for, err));
    if (ferry_device_open(s->pin_for, NULL) != FERRY_OK)
        s->pin_for = ferry_cpu(); /* another process may have the GPU to itself */
    return FERRY_OK;
}

static ferry_status offload(const ferry_entry *tensors, size_t count,
                            const ferry_offload_options *options, ferry_stash **stash,
                            ferry_ticket **ticket, ferry_error *err)
{
    ferry_offload_options chosen;
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_offload_options, &chosen, options, err));
    FERRY_TRY(FERRY_CHECK_FLAGS(ferry_offload_options, chosen.flags, FERRY_OFFLOAD_RAW,
                                chosen.reserved, err));
    FERRY_REQUIRE(stash, err);
    if (count > 0)
        FERRY_REQUIRE(tensors, err);

    ferry_stash *s = NULL;
    FERRY_TRY(ferry_stash_create(tensors, count, &s, err));
    offloading *o = ferry_calloc(1, sizeof(*o) + count * sizeof(source), err);
    ferry_status status = FERRY_E_NOMEM;
    if (o != NULL) {
        o->task.work = work;
        o->task.end = end;
        o->stash = s;
        o->packs = (chosen.flags & FERRY_OFFLOAD_RAW) == 0;
        o->progress = ticket == NULL ? chosen.progress : NULL;
        o->progress_context = chosen.progress_context;
        status = prepare(o, tensors, chosen.pin_for, err);
    }
    if (status == FERRY_OK) {
        ferry_stash_retain(s);
        status = ferry_thread_task_run(&o->task, chosen.stream,
                                       o->gpus != 0 ? o->gpus : o->pinning_gpus, ticket, err);
    } else {
        discard(o);
    }
    if (status == FERRY_OK)
        *stash = s;
    else
        ferry_stash_release(s);
    return status;
}

ferry_status ferry_offload(const ferry_entry *tensors, size_t count,
                           const ferry_offload_options *options, ferry_stash **stash,
                           ferry_error *err)
{
    return offload(tensors, count, options, stash, NULL, err);
}

ferry_status ferry_offload_async(const ferry_entry *tensors, size_t count,
                                 const ferry_offload_options *options, ferry_stash **stash,
                                 ferry_ticket **ticket, ferry_error *err)
{
    FERRY_REQUIRE(ticket, err);
    return offload(tensors, count, options, stash, ticket, err);
}
