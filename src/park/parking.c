#include "park/parking.h"

#include "base/alloc.h"
#include "base/fork.h"
#include "base/options.h"
#include "copy/copy.h"

ferry_status ferry_parking_create(ferry_parking **parking, ferry_error *err)
{
    FERRY_REQUIRE(parking, err);
    ferry_parking *made = ferry_calloc(1, sizeof(*made), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->fork_count = ferry_fork_count();
    *parking = made;
    return FERRY_OK;
}

void ferry_parked_list_free(ferry_parked_list *list)
{
    ferry_free(list->buffers);
    ferry_free(list->segments);
    *list = (ferry_parked_list){0};
}

void ferry_parking_clear(ferry_parking *parking)
{
    ferry_parked_list_free(&parking->list);
    ferry_host_pages_free(&parking->pages, parking->fork_count != ferry_fork_count());
    ferry_free(parking->key);
    parking->key = NULL;
    parking->copied_bytes = 0;
}

void ferry_parking_destroy(ferry_parking *parking)
{
    /* A child that was forked during a call has lists that are half changed. */
    if (parking != NULL && !parking->is_busy)
        ferry_parking_clear(parking);
    ferry_free(parking);
}

ferry_status ferry_parking_enter(ferry_parking *parking, ferry_error *err)
{
    FERRY_TRY(ferry_fork_check(parking->fork_count, "parked memory", err));
    if (atomic_exchange(&parking->is_busy, true))
        return ferry_fail(err, FERRY_E_BUSY,
                          "another call is using the parked memory: wait until it returns");
    return FERRY_OK;
}

void ferry_parking_leave(ferry_parking *parking)
{
    parking->is_busy = false;
}

ferry_status ferry_parking_get_stats(ferry_parking *parking, ferry_park_stats *stats,
                                     ferry_error *err)
{
    FERRY_REQUIRE(parking, err);
    FERRY_REQUIRE(stats, err);
    FERRY_TRY(ferry_parking_enter(parking, err));
    ferry_park_stats now = {.unpacked_bytes = parking->list.bytes,
                            .copied_bytes = parking->copied_bytes,
                            .host_bytes = ferry_host_pages_bytes(&parking->pages)};
    for (size_t i = 0; i < parking->list.segment_count; i++)
        now.packed_bytes += parking->list.segments[i].packed_bytes;
    ferry_parking_leave(parking);
    return FERRY_WRITE_RESULT(ferry_park_stats, stats, &now, err);
}

ferry_status ferry_buffer_locate(ferry_planner *planner, size_t index, void *data, uint64_t bytes,
                                 bool is_written, ferry_device **gpu, uint64_t *gpus,
                                 ferry_error *err)
{
    const int64_t size = (int64_t)ferry_min(bytes, INT64_MAX);
    const ferry_view view = {.data = data, .shape = &size, .rank = 1};
    planner->is_exact = true;
    planner->pairs_added = index; /* so that messages count the buffers that were passed over */
    FERRY_TRY(ferry_planner_add_view(planner, &view, is_written, NULL, err));
    const ferry_side *side = is_written ? &planner->dst : &planner->src;
    *gpu = side->space.gpu;
    *gpus |= ferry_gpu_bit(*gpu) | ferry_gpu_bit(side->location.pinned_by);
    return FERRY_OK;
}

ferry_status ferry_park_progress_add(ferry_park_progress *progress, uint64_t bytes,
                                     ferry_error *err)
{
    progress->done += bytes;
    if (progress->report == NULL || progress->done == progress->total ||
        ferry_now_ns() < progress->due_ns)
        return FERRY_OK;
    progress->due_ns = ferry_deadline(FERRY_PROGRESS_INTERVAL_NS);
    if (progress->report(progress->context, progress->done, progress->total))
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_CANCELLED, "the call was cancelled");
}

void ferry_park_progress_end(const ferry_park_progress *progress)
{
    if (progress->report != NULL)
        progress->report(progress->context, progress->total, progress->total);
}
