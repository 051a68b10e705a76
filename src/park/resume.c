/* Copying a parking's buffers back. The parking is only read. */
#include "base/alloc.h"
#include "base/options.h"
#include "park/mover.h"
#include "park/parking.h"

typedef struct resume_call {
    const ferry_parking *parking;
    ferry_resume_options options;
    uint64_t gpus; /* whose streams are followed */
    ferry_streams streams;
    ferry_park_progress progress;
    void **destinations;
    size_t known;          /* how many of them have been given and checked */
    bool provider_is_full; /* the last failure was the provider's lack of memory */
    ferry_planner planner; /* has the known destinations, to find any that overlap */
} resume_call;

/* ---- Destinations ---- */

static ferry_status check_destination(resume_call *r, size_t index, ferry_error *err)
{
    const ferry_parked_buffer *buffer = &r->parking->list.buffers[index];
    void *destination = r->destinations[index];
    if (destination == NULL || buffer->bytes == 0)
        return FERRY_OK;
    ferry_device *gpu = NULL;
    FERRY_TRY(ferry_buffer_locate(&r->planner, index, destination, buffer->bytes, true, &gpu,
                                  &r->gpus, err));
    if (gpu != buffer->gpu)
        return ferry_fail(err, FERRY_E_INVALID, "buffer %zu came from %s, and cannot go to %s",
                          index, (buffer->gpu != NULL ? buffer->gpu : ferry_cpu())->info.name,
                          (gpu != NULL ? gpu : ferry_cpu())->info.name);
    if (buffer->dtype != FERRY_U8 &&
        (uintptr_t)destination % ferry_packed_width(buffer->dtype) != 0)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the destination of buffer %zu must be aligned to %d bytes, as the buffer was", index,
            (int)ferry_packed_width(buffer->dtype));
    return FERRY_OK;
}

/* Makes the destinations before `end` known. */
static ferry_status learn_destinations(resume_call *r, size_t end, ferry_error *err)
{
    if (end > r->known && r->options.provide != NULL) {
        ferry_error failure = {.message = "the destinations could not be provided"};
        failure.status = r->options.provide(r->options.provide_context, r->known, end - r->known,
                                            r->destinations + r->known, &failure);
        r->provider_is_full = failure.status == FERRY_E_NOMEM;
        FERRY_TRY(ferry_error_forward(err, &failure));
    }
    for (; r->known < end; r->known++)
        FERRY_TRY(check_destination(r, r->known, err));
    return FERRY_OK;
}

/* ---- Copying ---- */

/* Where a batch that starts at segment `first` ends, if no buffer is left out. */
static size_t end_of_batch(const ferry_parked_list *list, ferry_mover *mover, size_t first)
{
    size_t end = first;
    for (; end < list->segment_count; end++) {
        const ferry_parked_segment *s = &list->segments[end];
        if (list->buffers[s->buffer].gpu == mover->gpu &&
            !ferry_mover_add(mover, (ferry_segment){.bytes = s->bytes}))
            break;
    }
    mover->count = mover->bytes = 0;
    return end;
}

/* Sends the device's segments from `*next` on. After a failure, `*next` is the first unsent one. */
static ferry_status send_all(resume_call *r, ferry_mover *mover, size_t *next, ferry_error *err)
{
    const ferry_parked_list *list = &r->parking->list;
    while (*next < list->segment_count) {
        const size_t end = end_of_batch(list, mover, *next);
        FERRY_TRY(learn_destinations(r, list->segments[end - 1].buffer + 1, err));
        uint64_t bytes = 0;
        for (; *next < end; ++*next) {
            const ferry_parked_segment *s = &list->segments[*next];
            if (list->buffers[s->buffer].gpu != mover->gpu)
                continue;
            bytes += s->bytes;
            const ferry_segment segment = {
                .values = (uintptr_t)r->destinations[s->buffer] + s->offset,
                .packed = ferry_host_pages_address(&r->parking->pages, s->place),
                .bytes = s->bytes,
                .packed_bytes = s->packed_bytes,
                .dtype = s->dtype,
                .joins_values = s->offset > 0};
            if (r->destinations[s->buffer] != NULL)
                ferry_mover_add(mover, segment);
        }
        FERRY_TRY(ferry_mover_send(mover, err));
        FERRY_TRY(ferry_park_progress_add(&r->progress, bytes, err));
    }
    return FERRY_OK;
}

static ferry_status copy_from(resume_call *r, ferry_device *gpu, ferry_stream stream,
                              uint64_t workspace_bytes, size_t *next, ferry_error *err)
{
    const ferry_parked_list *list = &r->parking->list;
    uint64_t bytes = 0;
    bool unpacks = false;
    for (size_t i = *next; i < list->segment_count; i++) {
        const ferry_parked_segment *s = &list->segments[i];
        if (list->buffers[s->buffer].gpu == gpu) {
            bytes += s->bytes;
            unpacks |= s->dtype != FERRY_U8;
        }
    }
    if (bytes == 0)
        return FERRY_OK;
    ferry_mover *mover = NULL;
    FERRY_TRY(ferry_mover_create(gpu, stream, FERRY_UNPACK, &mover, err));
    ferry_status status =
        unpacks ? ferry_mover_add_workspace(mover, bytes, workspace_bytes, err) : FERRY_OK;
    if (status == FERRY_OK)
        status = send_all(r, mover, next, err);
    const ferry_status finished = ferry_mover_finish(mover, FERRY_OK, err);
    r->provider_is_full &= finished == FERRY_OK;
    return finished != FERRY_OK ? finished : status;
}

/* The workspace may be just what the last destinations lack, and then the rest goes with less. */
static ferry_status copy_device(resume_call *r, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    size_t next = 0;
    ferry_error first;
    first.status = copy_from(r, gpu, stream, r->options.workspace_bytes, &next, &first);
    if (!r->provider_is_full || gpu == NULL)
        return ferry_error_forward(err, &first);
    return copy_from(r, gpu, stream, FERRY_LEAST_WORKSPACE, &next, err);
}

/* ---- The call ---- */

static ferry_status copy_all(resume_call *r, ferry_error *err)
{
    const ferry_parked_list *list = &r->parking->list;
    r->gpus = list->gpus;
    if (r->options.provide == NULL) {
        FERRY_TRY(learn_destinations(r, list->buffer_count, err));
        FERRY_TRY(ferry_planner_end(&r->planner, err));
    }
    FERRY_TRY(ferry_mover_await_streams(&r->streams, r->options.stream, r->options.workspace_bytes,
                                        r->gpus, err));
    for (size_t i = 0; i < r->streams.count; i++)
        FERRY_TRY(copy_device(r, r->streams.items[i].gpu, r->streams.items[i].stream, err));
    FERRY_TRY(copy_device(r, NULL, NULL, err));
    FERRY_TRY(learn_destinations(r, list->buffer_count, err));
    return r->options.provide != NULL ? ferry_planner_end(&r->planner, err) : FERRY_OK;
}

static ferry_status resume(resume_call *r, void *const *destinations, size_t count,
                           ferry_error *err)
{
    const ferry_parked_list *list = &r->parking->list;
    if (count != list->buffer_count)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%zu buffers are parked, but the count given is %zu: give a destination, "
                          "or NULL, for each",
                          list->buffer_count, count);
    if (count > 0 && (destinations == NULL) == (r->options.provide == NULL))
        return ferry_fail(err, FERRY_E_INVALID,
                          "give either destinations or a provider of them, but %s given",
                          destinations == NULL ? "neither was" : "both were");
    if ((r->destinations = ferry_calloc(count + 1, sizeof(void *), err)) == NULL)
        return FERRY_E_NOMEM;
    for (size_t i = 0; destinations != NULL && i < count; i++)
        r->destinations[i] = destinations[i];
    r->progress = (ferry_park_progress){.report = r->options.progress,
                                        .context = r->options.progress_context,
                                        .total = list->bytes};
    ferry_planner_begin(&r->planner, count, &ferry_this_machine);
    const ferry_status status = copy_all(r, err);
    ferry_plan_free(&r->planner.plan);
    ferry_free(r->destinations);
    return status;
}

ferry_status ferry_resume(ferry_parking *parking, void *const *destinations, size_t count,
                          const ferry_resume_options *options, ferry_error *err)
{
    FERRY_REQUIRE(parking, err);
    resume_call r = {.parking = parking};
    FERRY_TRY(FERRY_READ_OPTIONS(ferry_resume_options, &r.options, options, err));
    FERRY_TRY(ferry_parking_enter(parking, err));
    const ferry_status status = resume(&r, destinations, count, err);
    ferry_parking_leave(parking);
    if (status == FERRY_OK)
        ferry_park_progress_end(&r.progress);
    return status;
}
