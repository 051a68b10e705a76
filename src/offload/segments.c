#include "offload/segments.h"

#include "base/thread_pool.h"
#include "engine/engine.h"
#include "kernels/packing/host.h"

enum {
    MOST_BALES_IN_SLOT = 240,
    MOST_SLOT_BYTES = 16 << 20,
    BALES_FOR_TEAM = 1024, /* well within what it queues */
};

/* ---- On a GPU ---- */

typedef struct crossing {
    ferry_conveyor conveyor;
    ferry_bale_step step;
    const ferry_bale *bales;
    size_t count;
} crossing;

typedef struct slot_load {
    ferry_bale_step step;
    ferry_bale bales[MOST_BALES_IN_SLOT]; /* with `packed` in the slot */
    size_t count;
    uint64_t home;
    uint64_t bytes;
} slot_load;

static ferry_status queue_dma(ferry_conveyor *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    return ferry_conveyor_dma(c, l->bales->packed, l->home, l->bytes, err);
}

/* Measuring again costs far less than the link does, and saves keeping the directories. */
static ferry_status queue_kernels(ferry_conveyor *c, const void *load, ferry_error *err)
{
    const slot_load *l = load;
    const ferry_backend *backend = c->gpu->backend;
    if (l->step == FERRY_PACK)
        FERRY_TRY(
            backend->code_bales(c->gpu, c->kernel_stream, FERRY_MEASURE, l->bales, l->count, err));
    return backend->code_bales(c->gpu, c->kernel_stream, l->step, l->bales, l->count, err);
}

/* A large raw bale is worth a DMA of its own, and needs no slot. */
static bool goes_straight(const ferry_bale *bale)
{
    return bale->dtype == FERRY_U8 && bale->packed_bytes == FERRY_BALE_BYTES &&
           bale->bytes == FERRY_BALE_BYTES;
}

/* Both queue the first of the bales and as many more as they can, and count them. */
static ferry_status send_straight(ferry_conveyor *c, const ferry_bale *bales, size_t *count,
                                  ferry_error *err)
{
    size_t taken = 1;
    while (taken < *count && bales[taken].joins_values && goes_straight(&bales[taken]))
        taken++;
    *count = taken;
    return ferry_conveyor_dma(c, bales->values, bales->packed, taken * FERRY_BALE_BYTES, err);
}

static ferry_status send_by_slot(crossing *x, const ferry_bale *bales, size_t *count,
                                 ferry_error *err)
{
    ferry_conveyor *c = &x->conveyor;
    slot_load l;
    l.step = x->step;
    l.home = bales->packed;
    l.count = l.bytes = 0;
    const ferry_bale *const end = bales + ferry_min(*count, MOST_BALES_IN_SLOT);
    const ferry_bale *next = bales;
    do {
        l.bales[l.count] = *next;
        l.bales[l.count++].packed = ferry_conveyor_slot(c) + l.bytes;
        l.bytes += next->packed_bytes;
    } while (++next < end && next->joins_packed && !goes_straight(next) &&
             l.bytes + next->packed_bytes <= c->slot_bytes);
    *count = l.count;
    return ferry_conveyor_turn(c, queue_dma, queue_kernels, &l, err);
}

static ferry_status queue(ferry_conveyor *c, ferry_error *err)
{
    crossing *x = (crossing *)c;
    for (size_t done = 0, count = 0; done < x->count; done += count) {
        const ferry_bale *next = x->bales + done;
        count = x->count - done;
        FERRY_TRY(goes_straight(next) ? send_straight(c, next, &count, err)
                                      : send_by_slot(x, next, &count, err));
    }
    return FERRY_OK;
}

static ferry_status size_slots(crossing *x, ferry_error *err)
{
    ferry_conveyor *c = &x->conveyor;
    uint64_t total = 0;
    uint64_t largest = 0;
    for (const ferry_bale *b = x->bales; b < x->bales + x->count; b++) {
        total += goes_straight(b) ? 0 : b->packed_bytes;
        largest = ferry_max(largest, goes_straight(b) ? 0 : b->packed_bytes);
    }
    if (total > 0 && !ferry_has_kernels(c->gpu))
        return ferry_fail_for_kernels(c->gpu, "offloading and restoring", err);
    const uint64_t room = c->memory != NULL ? c->slot_bytes : UINT64_MAX;
    if (room < largest)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the workspace has %" PRIu64 " bytes, and needs %" PRIu64, room, largest);
    const uint64_t wanted = ferry_min(
        ferry_clamp(total / FERRY_WANTED_TURNS, FERRY_BALE_BYTES, MOST_SLOT_BYTES), total);
    /* Measuring sends little, and takes many turns only because a load lists so many bales. */
    const bool takes_turns = total > ferry_min(wanted, room) || x->count > MOST_BALES_IN_SLOT;
    c->slots = takes_turns && room / FERRY_RING_SLOTS >= largest ? FERRY_RING_SLOTS : 1;
    c->slot_bytes = ferry_align_down(ferry_min(wanted, room / c->slots), 16);
    return FERRY_OK;
}

ferry_status ferry_bales_convey(const ferry_conveyor *conveyor, ferry_bale_step step,
                                const ferry_bale *bales, size_t count, ferry_ticket **ticket,
                                ferry_error *err)
{
    crossing x = {*conveyor, step, bales, count};
    x.conveyor.is_up = step == FERRY_UNPACK;
    x.conveyor.queue = queue;
    const ferry_status status = size_slots(&x, err);
    if (status == FERRY_OK)
        return ferry_conveyor_run(&x.conveyor, ticket, err);
    if (conveyor->let_go != NULL)
        conveyor->let_go(conveyor->held);
    return status;
}

/* ---- On the host ---- */

typedef struct lot {
    ferry_bale_step step;
    const ferry_bale *bales;
} lot;

static void code_one(void *context, size_t index)
{
    const lot *l = context;
    ferry_code_bale(ferry_isa_best(), l->step, &l->bales[index]);
}

ferry_status ferry_bales_code(ferry_device *gpu, ferry_bale_step step, const ferry_bale *bales,
                              size_t count, ferry_error *err)
{
    if (gpu != NULL && count > 0)
        return ferry_bales_convey(&(ferry_conveyor){gpu, .callers_stream = FERRY_STREAM_NONE}, step,
                                  bales, count, NULL, err);
    FERRY_TRY(ferry_engine_enter(&(ferry_needs){0}, err)); /* so that the team stays as it is */
    for (size_t done = 0; done < count; done += BALES_FOR_TEAM)
        ferry_team_for_each(ferry_min(count - done, BALES_FOR_TEAM), code_one,
                            &(lot){step, bales + done});
    ferry_engine_leave();
    return FERRY_OK;
}
