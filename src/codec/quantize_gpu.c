/*
 * The quantizer on a GPU. A packed matrix that the kernels cannot reach goes by a conveyor.
 * Pageable memory has a stand-in from the pinned pool, since only the host can copy between the
 * two.
 */
#include <tensorferry/pinned.h>

#include "codec/conveyor.h"
#include "codec/runners.h"
#include "transfer/copy.h"
#include "transfer/engine.h"

enum {
    MOST_SLICES_IN_SLOT = 32,
    SLICE_ALIGNMENT = 16,
    LEAST_SLOT_BYTES = 256 << 10,
    USUAL_MOST_SLOT_BYTES = 8 << 20, /* unless one column is larger */
};

/* Columns whose `packed` is in a slot. */
typedef struct slice {
    ferry_columns columns;
    uint64_t home;     /* where the DMA finds or leaves the bytes */
    uint64_t pageable; /* what that stands in for, or 0 */
} slice;

typedef struct slot_load {
    slice slices[MOST_SLICES_IN_SLOT];
    size_t count;
} slot_load;

typedef struct pipeline {
    ferry_conveyor conveyor; /* which holds the stand-in */
    const ferry_sheaf *sheaf;
    size_t next_leaf;
    int64_t next_column;
    uint64_t staged_bytes;
} pipeline;

static ferry_status queue_columns(const ferry_conveyor *c, const ferry_columns *columns,
                                  ferry_error *err)
{
    const ferry_status status =
        c->gpu->backend->code_columns(c->gpu, c->kernel_stream, columns, (uintptr_t)c->memory, err);
    return ferry_conveyor_step(c, status, err);
}

static ferry_status queue_kernels(const ferry_conveyor *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(queue_columns(c, &s->columns, err));
    return FERRY_OK;
}

static ferry_status queue_dmas(const ferry_conveyor *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    for (const slice *s = l->slices; s < l->slices + l->count; s++)
        FERRY_TRY(ferry_conveyor_dma(c, s->columns.packed, s->home, ferry_packed_bytes(&s->columns),
                                     err));
    return FERRY_OK;
}

/* Submits a job that starts once the DMAs so far are over, and is done after those before it. */
static ferry_status unstage_later(ferry_conveyor *c, const ferry_work *work, ferry_error *err)
{
    ferry_job *job = NULL;
    FERRY_TRY(ferry_job_create(work, 1, &job, err));
    job->leader = c->last_job;
    ferry_status status = ferry_job_add_gate(job, c->gpu, c->dma_stream, err);
    if (status == FERRY_OK)
        status = ferry_engine_start(job, NULL, err);
    if (status == FERRY_OK)
        c->last_job = job; /* which has taken over the reference to the one before */
    else
        ferry_ticket_release(job);
    return status;
}

/* Copies between pageable memory and its stand-in: now on the way up, and later on the way down. */
static ferry_status stage(ferry_conveyor *c, const slot_load *l, ferry_error *err)
{
    ferry_pair pairs[MOST_SLICES_IN_SLOT];
    int64_t sizes[MOST_SLICES_IN_SLOT];
    size_t used = 0;
    for (const slice *s = l->slices; s < l->slices + l->count; s++) {
        if (s->pageable == 0)
            continue;
        FERRY_TRY(ferry_pair_of_bytes(
            &pairs[used], &sizes[used], ferry_pointer(c->is_up ? s->home : s->pageable),
            ferry_pointer(c->is_up ? s->pageable : s->home), ferry_packed_bytes(&s->columns), err));
        used++;
    }
    const ferry_copy_options at_once = {.struct_size = sizeof(at_once),
                                        .stream = FERRY_STREAM_NONE};
    if (used == 0 || c->is_up || c->is_synchronous)
        return used > 0 ? ferry_copy_many(pairs, used, &at_once, err) : FERRY_OK;

    ferry_planner planner;
    FERRY_TRY(ferry_copy_begin(&planner, used, err));
    ferry_status status = ferry_copy_add_all(&planner, pairs, err);
    if (status == FERRY_OK)
        status = unstage_later(c, &(ferry_work){.plan = &planner.plan}, err);
    ferry_plan_free(&planner.plan);
    return status;
}

/* Takes the next columns that must cross, as many as fit the slot. False if there are none. */
static bool take_slices(pipeline *p, slot_load *l)
{
    const ferry_conveyor *c = &p->conveyor;
    uint64_t used = 0;
    l->count = 0;
    while (p->next_leaf < p->sheaf->count && l->count < MOST_SLICES_IN_SLOT) {
        const ferry_leaf *leaf = &p->sheaf->leaves[p->next_leaf];
        if (leaf->reach == FERRY_REACH_DIRECT ||
            p->next_column >= ferry_column_count(&leaf->columns)) {
            p->next_leaf++;
            p->next_column = 0;
            continue;
        }
        const int64_t room = (int64_t)(c->slot_bytes - used) / ferry_column_bytes(&leaf->columns);
        if (room == 0)
            break;
        slice *s = &l->slices[l->count++];
        s->columns = ferry_columns_slice(&leaf->columns, p->next_column, room);
        s->pageable = leaf->reach == FERRY_REACH_BY_STAGING ? s->columns.packed : 0;
        s->home = s->pageable ? (uintptr_t)c->held + p->staged_bytes : s->columns.packed;
        s->columns.packed = ferry_conveyor_slot(c) + used;
        p->staged_bytes += s->pageable ? ferry_packed_bytes(&s->columns) : 0;
        p->next_column += room;
        used += ferry_align_up(ferry_packed_bytes(&s->columns), SLICE_ALIGNMENT);
    }
    return l->count > 0;
}

static ferry_status queue(ferry_conveyor *c, ferry_error *err)
{
    pipeline *p = (pipeline *)c;
    for (const ferry_leaf *l = p->sheaf->leaves; l < p->sheaf->leaves + p->sheaf->count; l++) {
        if (l->reach == FERRY_REACH_DIRECT)
            FERRY_TRY(queue_columns(c, &l->columns, err));
    }
    for (slot_load load; take_slices(p, &load);) {
        if (c->is_up)
            FERRY_TRY(stage(c, &load, err));
        FERRY_TRY(ferry_conveyor_turn(c, queue_dmas, queue_kernels, &load, err));
        if (!c->is_up)
            FERRY_TRY(stage(c, &load, err));
    }
    return FERRY_OK;
}

static void free_stand_in(void *memory)
{
    ferry_pinned_free(memory, NULL);
}

static ferry_status equip(ferry_conveyor *c, const ferry_sheaf *sheaf, ferry_error *err)
{
    uint64_t crossing_bytes = 0;
    uint64_t pageable_bytes = 0;
    uint64_t column_bytes = 0;
    for (const ferry_leaf *l = sheaf->leaves; l < sheaf->leaves + sheaf->count; l++) {
        c->workspace_bytes =
            ferry_max(c->workspace_bytes, c->gpu->backend->columns_workspace(c->gpu, &l->columns));
        if (l->reach == FERRY_REACH_DIRECT)
            continue;
        crossing_bytes += ferry_align_up(ferry_packed_bytes(&l->columns), SLICE_ALIGNMENT);
        pageable_bytes += l->reach == FERRY_REACH_BY_STAGING ? ferry_packed_bytes(&l->columns) : 0;
        column_bytes = ferry_max(column_bytes, (uint64_t)ferry_column_bytes(&l->columns));
    }
    const uint64_t wanted =
        ferry_clamp(crossing_bytes / FERRY_WANTED_TURNS, LEAST_SLOT_BYTES, USUAL_MOST_SLOT_BYTES);
    c->slot_bytes = ferry_align_up(ferry_max(ferry_min(wanted, crossing_bytes), column_bytes),
                                   FERRY_DEVICE_ALIGNMENT);
    c->slots = crossing_bytes > c->slot_bytes ? FERRY_RING_SLOTS : 1;
    c->workspace_bytes = ferry_align_up(c->workspace_bytes, FERRY_DEVICE_ALIGNMENT);
    return ferry_pinned_alloc(c->gpu, pageable_bytes, &c->held, err);
}

ferry_status ferry_sheaf_run_on_gpu(ferry_sheaf *sheaf, ferry_ticket **ticket, ferry_error *err)
{
    const unsigned flags = sheaf->options.flags;
    pipeline p = {.sheaf = sheaf,
                  .conveyor = {.gpu = sheaf->gpu,
                               .callers_stream = sheaf->options.stream,
                               .is_dedicated = (flags & FERRY_QUANTIZE_DEDICATED_STREAM) != 0,
                               .is_synchronous = (flags & FERRY_QUANTIZE_SYNCHRONOUS) != 0,
                               .is_up = sheaf->is_decoding,
                               .queue = queue,
                               .let_go = free_stand_in}};
    if (!ferry_has_kernels(sheaf->gpu))
        return ferry_fail_for_kernels(sheaf->gpu, "the quantizer", err);
    FERRY_TRY(equip(&p.conveyor, sheaf, err));
    return ferry_conveyor_run(&p.conveyor, ticket, err);
}
