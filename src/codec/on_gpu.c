/*
 * The quantizer on a GPU. Everything is queued during the call.
 *
 * A packed matrix that the kernels cannot reach passes through a small ring of slots in scratch
 * memory. Kernels run on one stream and DMAs on another: whichever comes first fills a slot, and
 * the other empties it. Pageable memory has a stand-in from the pinned pool, since only the host
 * can copy between the two.
 */
#include "base/alloc.h"
#include "base/team.h"
#include "codec/runners.h"
#include "transfer/copy.h"
#include "transfer/engine.h"
#include "transfer/rails.h"

#include <tensorferry/pinned.h>
#include <tensorferry/scratch.h>

enum {
    RING_SLOTS = 4,
    MOST_SLICES_IN_SLOT = 32,
    SLICE_ALIGNMENT = 16,
    /* What the first or last slot takes is not overlapped, but each slot costs a gap. */
    WANTED_TURNS = 8,
    LEAST_SLOT_BYTES = 256 << 10,
    USUAL_MOST_SLOT_BYTES = 8 << 20, /* unless one column is larger */
};

/* What lasts until the work is over. */
typedef struct voyage {
    ferry_errand errand;
    ferry_device *gpu;
    ferry_stream dma_stream; /* its own, or NULL */
    void *stand_in;
    ferry_event end;
} voyage;

/* Columns whose `packed` is in a slot. */
typedef struct slice {
    ferry_columns columns;
    uint64_t home;     /* where the DMA finds or leaves the bytes */
    uint64_t pageable; /* what that stands in for, or 0 */
} slice;

typedef struct pipeline {
    const ferry_sheaf *sheaf;
    ferry_device *gpu;
    voyage *voyage;
    ferry_stream kernel_stream;
    ferry_stream dma_stream; /* may be the same */
    bool is_synchronous;

    uint64_t workspace_bytes;
    uint64_t slot_bytes;
    uint64_t slots;
    void *scratch; /* the workspace, and then the slots */
    ferry_event emptied[RING_SLOTS];
    ferry_job *last_unstaging; /* of a chain of copies to pageable memory */

    size_t next_leaf;
    int64_t next_column;
    uint64_t staged_bytes;
} pipeline;

/* ---- The voyage ---- */

static void dismiss(ferry_errand *errand)
{
    voyage *v = (voyage *)errand;
    ferry_pinned_free(v->stand_in, NULL);
    if (v->dma_stream != NULL)
        ferry_spare_stream_give(v->gpu, v->dma_stream);
    if (v->end != NULL)
        v->gpu->backend->event_destroy(v->gpu, v->end);
    ferry_free(v);
}

/* A failure of the copies before it drops the job's gate, while the kernels may still be running.
 */
static bool advance(ferry_errand *errand, ferry_job *job)
{
    const voyage *v = (voyage *)errand;
    bool has_ended = false;
    return !job->has_failed || v->gpu->backend->event_query(v->gpu, v->end, &has_ended, NULL) ||
           has_ended;
}

/* ---- Setting up ---- */

static ferry_status choose_kernel_stream(pipeline *p, ferry_error *err)
{
    ferry_stream callers = p->sheaf->options.stream;
    const bool is_dedicated = (p->sheaf->options.flags & FERRY_QUANTIZE_DEDICATED_STREAM) != 0;
    if (callers == FERRY_STREAM_NONE) {
        p->kernel_stream = is_dedicated ? ferry_siding(p->gpu) : ferry_rail_for_kernel(p->gpu, 0);
        return FERRY_OK;
    }
    FERRY_TRY(ferry_stream_check(p->gpu, callers, err));
    p->kernel_stream = is_dedicated ? ferry_siding(p->gpu) : callers;
    return is_dedicated ? ferry_stream_follow(p->gpu, p->kernel_stream, callers, err) : FERRY_OK;
}

static ferry_status equip(pipeline *p, ferry_error *err)
{
    uint64_t crossing_bytes = 0;
    uint64_t pageable_bytes = 0;
    uint64_t column_bytes = 0;
    for (const ferry_leaf *l = p->sheaf->leaves; l < p->sheaf->leaves + p->sheaf->count; l++) {
        p->workspace_bytes =
            ferry_max(p->workspace_bytes, p->gpu->backend->columns_workspace(p->gpu, &l->columns));
        if (l->reach == FERRY_REACH_DIRECT)
            continue;
        crossing_bytes += ferry_align_up(ferry_packed_bytes(&l->columns), SLICE_ALIGNMENT);
        pageable_bytes += l->reach == FERRY_REACH_BY_STAGING ? ferry_packed_bytes(&l->columns) : 0;
        column_bytes = ferry_max(column_bytes, (uint64_t)ferry_column_bytes(&l->columns));
    }
    const uint64_t wanted =
        ferry_clamp(crossing_bytes / WANTED_TURNS, LEAST_SLOT_BYTES, USUAL_MOST_SLOT_BYTES);
    p->slot_bytes = ferry_align_up(ferry_max(ferry_min(wanted, crossing_bytes), column_bytes),
                                   FERRY_DEVICE_ALIGNMENT);
    p->slots = crossing_bytes > p->slot_bytes ? RING_SLOTS : 1;
    p->workspace_bytes = ferry_align_up(p->workspace_bytes, FERRY_DEVICE_ALIGNMENT);

    FERRY_TRY(ferry_pinned_alloc(p->gpu, pageable_bytes, &p->voyage->stand_in, err));
    FERRY_TRY(ferry_scratch_alloc(p->gpu, p->workspace_bytes + p->slots * p->slot_bytes,
                                  p->kernel_stream, &p->scratch, err));
    if (p->slots == 1 || p->is_synchronous)
        return FERRY_OK;
    /* One that calls shared would make each wait for the others' streams. */
    FERRY_TRY(ferry_spare_stream_take(p->gpu, &p->voyage->dma_stream, err));
    p->dma_stream = p->voyage->dma_stream;
    return p->sheaf->is_decoding ? ferry_stream_follow(p->gpu, p->dma_stream, p->kernel_stream, err)
                                 : FERRY_OK;
}

/* ---- Steps ---- */

static ferry_status after_step(const pipeline *p, ferry_status status, ferry_error *err)
{
    return status == FERRY_OK && p->is_synchronous
               ? p->gpu->backend->stream_sync(p->gpu, p->kernel_stream, err)
               : status;
}

static ferry_status queue_kernels(const pipeline *p, const ferry_columns *columns, ferry_error *err)
{
    return after_step(p,
                      p->gpu->backend->code_columns(p->gpu, p->kernel_stream, columns,
                                                    (uintptr_t)p->scratch, err),
                      err);
}

static ferry_status queue_dma(const pipeline *p, const slice *s, ferry_error *err)
{
    const uint64_t slot = s->columns.packed;
    const bool is_up = p->sheaf->is_decoding;
    return after_step(p,
                      p->gpu->backend->copy(p->gpu, p->dma_stream, is_up ? slot : s->home,
                                            is_up ? s->home : slot, ferry_packed_bytes(&s->columns),
                                            err),
                      err);
}

static ferry_status queue_all(const pipeline *p, const slice *slices, size_t count, bool are_dmas,
                              ferry_error *err)
{
    for (const slice *s = slices; s < slices + count; s++)
        FERRY_TRY(are_dmas ? queue_dma(p, s, err) : queue_kernels(p, &s->columns, err));
    return FERRY_OK;
}

/* Submits a job that starts once the DMAs so far are over, and is done after those before it. */
static ferry_status unstage_later(pipeline *p, const ferry_work *work, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(work, 1, &job, err));
    job->leader = p->last_unstaging;
    ferry_status status = ferry_job_add_gate(job, p->gpu, p->dma_stream, err);
    if (status == FERRY_OK)
        status = ferry_engine_start(job, NULL, err);
    if (status == FERRY_OK)
        p->last_unstaging = job; /* which has taken over the reference to the one before */
    else
        ferry_ticket_release(job);
    return status;
}

/* Copies between pageable memory and its stand-in: now on the way up, and later on the way down. */
static ferry_status stage(pipeline *p, const slice *slices, size_t count, ferry_error *err)
{
    const bool is_up = p->sheaf->is_decoding;
    ferry_pair pairs[MOST_SLICES_IN_SLOT];
    int64_t sizes[MOST_SLICES_IN_SLOT];
    size_t used = 0;
    for (const slice *s = slices; s < slices + count; s++) {
        if (s->pageable == 0)
            continue;
        FERRY_TRY(ferry_pair_of_bytes(
            &pairs[used], &sizes[used], ferry_pointer(is_up ? s->home : s->pageable),
            ferry_pointer(is_up ? s->pageable : s->home), ferry_packed_bytes(&s->columns), err));
        used++;
    }
    const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                        .stream = FERRY_STREAM_NONE};
    if (used == 0 || is_up || p->is_synchronous)
        return used > 0 ? ferry_copy_many(pairs, used, &at_once, err) : FERRY_OK;

    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, used, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = unstage_later(p, &(ferry_work){.plan = &planner.plan}, err);
    ferry_plan_free(&planner.plan);
    return status;
}

/* ---- Turns ---- */

/* Takes the next columns that must cross, as many as fit the slot. Gives the number of slices. */
static size_t take_slices(pipeline *p, uint64_t slot, slice *slices)
{
    size_t count = 0;
    uint64_t used = 0;
    while (p->next_leaf < p->sheaf->count && count < MOST_SLICES_IN_SLOT) {
        const ferry_leaf *leaf = &p->sheaf->leaves[p->next_leaf];
        if (leaf->reach == FERRY_REACH_DIRECT ||
            p->next_column >= ferry_column_count(&leaf->columns)) {
            p->next_leaf++;
            p->next_column = 0;
            continue;
        }
        const int64_t room = (int64_t)(p->slot_bytes - used) / ferry_column_bytes(&leaf->columns);
        if (room == 0)
            break;
        slice *s = &slices[count++];
        s->columns = ferry_columns_slice(&leaf->columns, p->next_column, room);
        s->pageable = leaf->reach == FERRY_REACH_BY_STAGING ? s->columns.packed : 0;
        s->home =
            s->pageable ? (uintptr_t)p->voyage->stand_in + p->staged_bytes : s->columns.packed;
        s->columns.packed = slot + used;
        p->staged_bytes += s->pageable ? ferry_packed_bytes(&s->columns) : 0;
        p->next_column += room;
        used += ferry_align_up(ferry_packed_bytes(&s->columns), SLICE_ALIGNMENT);
    }
    return count;
}

static ferry_status pass_through_slot(pipeline *p, const slice *slices, size_t count,
                                      ferry_event *emptied, ferry_error *err)
{
    const ferry_backend *backend = p->gpu->backend;
    const bool is_up = p->sheaf->is_decoding;
    ferry_stream filler = is_up ? p->dma_stream : p->kernel_stream;
    ferry_stream emptier = is_up ? p->kernel_stream : p->dma_stream;
    if (is_up)
        FERRY_TRY(stage(p, slices, count, err));
    if (*emptied != NULL) {
        FERRY_TRY(backend->stream_wait(p->gpu, filler, *emptied, err));
        backend->event_destroy(p->gpu, *emptied);
        *emptied = NULL;
    }
    FERRY_TRY(queue_all(p, slices, count, is_up, err));
    if (filler != emptier)
        FERRY_TRY(ferry_stream_follow(p->gpu, emptier, filler, err));
    FERRY_TRY(queue_all(p, slices, count, !is_up, err));
    if (filler != emptier)
        FERRY_TRY(backend->event_record(p->gpu, emptier, emptied, err));
    return is_up ? FERRY_OK : stage(p, slices, count, err);
}

static ferry_status queue_work(pipeline *p, ferry_error *err)
{
    for (const ferry_leaf *l = p->sheaf->leaves; l < p->sheaf->leaves + p->sheaf->count; l++) {
        if (l->reach == FERRY_REACH_DIRECT)
            FERRY_TRY(queue_kernels(p, &l->columns, err));
    }
    slice slices[MOST_SLICES_IN_SLOT];
    for (uint64_t slot = 0;; slot = (slot + 1) % p->slots) {
        const size_t count = take_slices(
            p, (uintptr_t)p->scratch + p->workspace_bytes + slot * p->slot_bytes, slices);
        if (count == 0)
            break;
        FERRY_TRY(pass_through_slot(p, slices, count, &p->emptied[slot], err));
    }
    if (p->dma_stream != p->kernel_stream && !p->sheaf->is_decoding)
        FERRY_TRY(ferry_stream_follow(p->gpu, p->kernel_stream, p->dma_stream, err));
    FERRY_TRY(ferry_scratch_free(p->gpu, p->scratch, p->kernel_stream, err));
    p->scratch = NULL;
    return FERRY_OK;
}

/* ---- Ending ---- */

static ferry_status hand_over(pipeline *p, ferry_ticket **ticket, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(p->gpu->backend->event_record(p->gpu, p->kernel_stream, &p->voyage->end, err));
    FERRY_TRY(ferry_job_create(NULL, 1, &job, err));
    job->gpus = UINT64_C(1) << p->gpu->index;
    job->gates[job->gate_count++] = (ferry_gate){p->gpu, p->voyage->end, .is_borrowed = true};
    ferry_job_give_errand(job, &p->voyage->errand);
    job->leader = p->last_unstaging;
    if (job->leader != NULL)
        job->starts_after = FERRY_IS_DONE;
    else
        job->moments = FERRY_IS_QUEUED;
    ferry_engine_submit(job);
    ferry_team_rouse();
    p->voyage = NULL;
    *ticket = job;
    return FERRY_OK;
}

/* Waits for all that was queued, even after a failure, and gives the first. */
static ferry_status see_out(pipeline *p, ferry_status status, ferry_error *err)
{
    const ferry_backend *backend = p->gpu->backend;
    if (p->last_unstaging != NULL) {
        const ferry_status copied = ferry_ticket_wait(p->last_unstaging, FERRY_DONE, FERRY_FOREVER,
                                                      status == FERRY_OK ? err : NULL);
        status = status != FERRY_OK ? status : copied;
        ferry_ticket_release(p->last_unstaging);
    }
    if (status != FERRY_OK && p->dma_stream != p->kernel_stream)
        (void)backend->stream_sync(p->gpu, p->dma_stream, NULL);
    const ferry_status synced =
        backend->stream_sync(p->gpu, p->kernel_stream, status == FERRY_OK ? err : NULL);
    (void)ferry_scratch_free(p->gpu, p->scratch, p->kernel_stream, NULL);
    return status != FERRY_OK ? status : synced;
}

static ferry_status run(pipeline *p, ferry_ticket **ticket, ferry_error *err)
{
    FERRY_TRY(choose_kernel_stream(p, err));
    p->dma_stream = p->kernel_stream;
    p->voyage = ferry_malloc(1, sizeof(*p->voyage), err);
    if (p->voyage == NULL)
        return FERRY_E_NOMEM;
    *p->voyage = (voyage){.errand = {advance, dismiss}, .gpu = p->gpu};

    ferry_status status = equip(p, err);
    if (status == FERRY_OK)
        status = queue_work(p, err);
    if (status == FERRY_OK && ticket != NULL)
        status = hand_over(p, ticket, err);
    if (p->voyage != NULL) {
        status = see_out(p, status, err);
        dismiss(&p->voyage->errand);
    }
    for (size_t i = 0; i < RING_SLOTS; i++) {
        if (p->emptied[i] != NULL)
            p->gpu->backend->event_destroy(p->gpu, p->emptied[i]);
    }
    return status;
}

ferry_status ferry_sheaf_run_on_gpu(ferry_sheaf *sheaf, ferry_ticket **ticket, ferry_error *err)
{
    pipeline p = {.sheaf = sheaf,
                  .gpu = sheaf->gpu,
                  .is_synchronous = (sheaf->options.flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0};
    if (!ferry_has_kernels(p.gpu))
        return ferry_fail_for_kernels(p.gpu, "the quantizer", err);
    const ferry_needs needs = {.gpus = UINT64_C(1) << p.gpu->index, .copiers = ticket != NULL};
    FERRY_TRY(ferry_engine_enter(&needs, err));
    const ferry_status status = run(&p, ticket, err);
    ferry_engine_leave();
    return status;
}
