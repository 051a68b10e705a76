/*
 * Filling a stash. Each batch of segments becomes one part. A batch is measured first, so that its
 * part can be pinned memory of the exact size.
 */
#include "base/alloc.h"
#include "base/interrupt.h"
#include "base/options.h"
#include "memory/pinned_pool.h"
#include "offload/operands.h"
#include "offload/segments.h"

typedef struct offload_task {
    ferry_thread_task task; /* first, so that a pointer to it is one to this */
    ferry_operands sources;
    ferry_offload_options options;
    uint64_t bytes_done;
    uint64_t bytes_total;
} offload_task;

/* ---- One batch ---- */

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
            ferry_segment_set_size(&segments[i], ferry_pointer(packable[next++].packed));
    }
    ferry_pinned_free(directories, NULL);
    ferry_free(packable);
    return status;
}

static bool is_still_wanted(void *task)
{
    const offload_task *o = task;
    return o->options.progress == NULL || o->bytes_done == o->bytes_total ||
           o->options.progress(o->options.progress_context, o->bytes_done, o->bytes_total);
}

static ferry_status pack_batch(ferry_segment_walk *walk, ferry_error *err)
{
    offload_task *o = walk->context;
    ferry_stash *s = o->sources.stash;

    FERRY_TRY(ferry_job_check(o->task.job, err));
    FERRY_TRY(measure(walk->gpu, walk->segments, walk->count, err));
    FERRY_TRY(FERRY_RESERVE(s->parts, s->part_capacity, s->part_count + 1, err));
    FERRY_TRY(alloc_packed(s->pin_for, walk->segments, walk->count, &s->parts[s->part_count], err));
    s->part_count++;
    FERRY_TRY(ferry_segments_code(walk->gpu, FERRY_PACK, walk->segments, walk->count, err));
    for (size_t i = 0; i < walk->count; i++) {
        ferry_segment *kept = &s->segments[walk->indexes[i]];
        walk->segments[i].values = kept->values;
        *kept = walk->segments[i];
        s->bytes += kept->packed_bytes;
        o->bytes_done += kept->bytes;
    }
    if (is_still_wanted(o))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_CANCELLED, "the offload was cancelled");
}

/* ---- All the batches ---- */

/* Segments are added in the order in which they are walked, so that neighbours share a part. */
static void add_segments(const offload_task *o, const ferry_device *gpu, bool use_window)
{
    ferry_stash *s = o->sources.stash;
    for (size_t i = 0; i < s->count; i++) {
        const ferry_operand *source = &o->sources.items[i];
        const ferry_entry *entry = &s->entries[i];
        if (source->gpu != gpu || (source->address == 0) != use_window)
            continue;
        const bool packs = (o->options.flags & FERRY_OFFLOAD_RAW) == 0 &&
                           ferry_dtype_is_packable(entry->view.dtype);
        for (uint64_t offset = 0; offset < entry->bytes; offset += FERRY_SEGMENT_BYTES) {
            const uint32_t bytes = (uint32_t)ferry_min(entry->bytes - offset, FERRY_SEGMENT_BYTES);
            s->owners[s->segment_count] = i;
            s->segments[s->segment_count++] =
                (ferry_segment){.values = offset,
                                .bytes = bytes,
                                .packed_bytes = ferry_pad(bytes),
                                .dtype = packs ? entry->view.dtype : FERRY_U8,
                                .joins_values = offset > 0};
        }
    }
}

static ferry_status pack_device(offload_task *o, ferry_device *gpu, ferry_error *err)
{
    add_segments(o, gpu, true);
    add_segments(o, gpu, false);
    ferry_segment_walk walk = {.operands = &o->sources,
                               .gpu = gpu,
                               .stream = FERRY_STREAM_NONE,
                               .most_bytes = FERRY_BATCH_BYTES,
                               .code = pack_batch,
                               .context = o};
    /* Filling the window from a remote file may take long. */
    ferry_interrupt interrupt = {.keep_waiting = is_still_wanted, .context = o};
    ferry_interrupt_begin(&interrupt);
    const ferry_status status = ferry_walk_segments(&walk, err);
    ferry_interrupt_end(&interrupt);
    return status;
}

static ferry_status work(ferry_thread_task *task, ferry_error *err)
{
    offload_task *o = (offload_task *)task;
    for (uint64_t gpus = o->sources.gpus; gpus != 0;)
        FERRY_TRY(pack_device(o, ferry_take_gpu(&gpus), err));
    FERRY_TRY(pack_device(o, NULL, err));
    if (o->options.progress != NULL)
        o->options.progress(o->options.progress_context, o->bytes_total, o->bytes_total);
    return FERRY_OK;
}

static void end(ferry_thread_task *task, const ferry_error *outcome)
{
    offload_task *o = (offload_task *)task;
    (void)ferry_error_forward(&o->sources.stash->outcome, outcome);
    o->sources.stash->has_ended = true;
    ferry_operands_free(&o->sources);
    ferry_free(o);
}

/* ---- The calls ---- */

static ferry_status prepare(offload_task *o, const ferry_entry *tensors, size_t count,
                            ferry_stash **stash, ferry_error *err)
{
    FERRY_TRY(ferry_stash_create(tensors, o->options.dtypes, count, stash, err));
    ferry_stash *s = *stash;
    ferry_planner planner;
    FERRY_TRY(ferry_operands_init(&o->sources, s, 0, s->count, false, &planner, err));
    o->sources.may_cast = true;
    for (size_t i = 0; i < s->count; i++) {
        FERRY_TRY(ferry_operands_add(&o->sources, &planner, &tensors[i].view, err));
        o->bytes_total += s->entries[i].bytes;
    }
    uint64_t gpus = o->sources.gpus;
    ferry_device *pin_for = o->options.pin_for;
    if (pin_for != NULL && !pin_for->info.is_gpu && gpus != 0)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "pin_for is the CPU, but some tensors are on a GPU: set it to a GPU, or to NULL");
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

    offload_task *o = ferry_malloc(1, sizeof(*o), err);
    if (o == NULL)
        return FERRY_E_NOMEM;
    *o = (offload_task){.task = {.work = work, .end = end}, .options = chosen};
    o->options.progress = ticket == NULL ? chosen.progress : NULL;
    ferry_stash *s = NULL;
    ferry_status status = prepare(o, tensors, count, &s, err);
    if (status == FERRY_OK) {
        status = ferry_thread_task_run(
            &o->task, FERRY_WAITS(offload_for_stream) ? chosen.stream : FERRY_STREAM_NONE,
            ferry_operands_gpus(&o->sources), ticket, err);
    } else {
        ferry_operands_free(&o->sources);
        ferry_free(o);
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
