#include "direct/codec_pipeline.h"

#include <tensorferry/scratch.h>

#include "base/alloc.h"
#include "engine/gpu_streams.h"

/* A call that is not dedicated has streams of its own, so that it waits for no other call. */
enum {
    FOR_KERNELS,
    FOR_DMAS,
    FOR_MORE_DMAS,
    OWN_STREAMS
};

/* What must last until the work is over, which may be after the call. */
typedef struct pipeline_state {
    ferry_device *gpu;
    ferry_stream own_streams[OWN_STREAMS]; /* NULL until taken */
    void (*release)(void *context);
    void *context;
} pipeline_state;

static void release_state(void *context)
{
    pipeline_state *state = context;
    if (state->release != NULL)
        state->release(state->context);
    for (size_t i = 0; i < OWN_STREAMS; i++)
        ferry_spare_stream_give(state->gpu, state->own_streams[i]);
    ferry_free(state);
}

static ferry_status own_stream(const ferry_codec_pipeline *pipeline, int which,
                               ferry_stream *stream, ferry_error *err)
{
    ferry_stream *own = &((pipeline_state *)pipeline->call.context)->own_streams[which];
    if (*own == NULL)
        FERRY_TRY(ferry_spare_stream_take(pipeline->call.gpu, own, err));
    *stream = *own;
    return FERRY_OK;
}

static ferry_status follow(const ferry_codec_pipeline *pipeline, ferry_stream stream,
                           ferry_stream earlier, ferry_error *err)
{
    return stream != earlier ? ferry_stream_follow(pipeline->call.gpu, stream, earlier, err)
                             : FERRY_OK;
}

/* ---- Slots ---- */

static ferry_status end_step(const ferry_codec_pipeline *pipeline, ferry_stream stream,
                             ferry_status status, ferry_error *err)
{
    ferry_device *gpu = pipeline->call.gpu;
    return status == FERRY_OK && pipeline->is_synchronous
               ? gpu->backend->stream_sync(gpu, stream, err)
               : status;
}

ferry_status ferry_pipeline_step(const ferry_codec_pipeline *pipeline, ferry_status status,
                                 ferry_error *err)
{
    return end_step(pipeline, pipeline->call.stream, status, err);
}

ferry_status ferry_pipeline_dma(ferry_codec_pipeline *pipeline, uint64_t gpu_address,
                                uint64_t host_address, uint64_t bytes, ferry_error *err)
{
    ferry_device *gpu = pipeline->call.gpu;
    const uint64_t dst = pipeline->is_up ? gpu_address : host_address;
    const uint64_t src = pipeline->is_up ? host_address : gpu_address;
    pipeline->call.bytes += bytes;
    return end_step(pipeline, pipeline->dma_stream,
                    gpu->backend->copy(gpu, pipeline->dma_stream, dst, src, bytes, err), err);
}

/* Moves the DMAs to another stream now and then; see FERRY_BYTES_BETWEEN_CHANGES. */
static ferry_status let_other_copies_in(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    if (pipeline->dma_stream == pipeline->call.stream ||
        pipeline->call.bytes - pipeline->bytes_at_change < FERRY_BYTES_BETWEEN_CHANGES)
        return FERRY_OK;
    ferry_stream other = pipeline->first_dma_stream;
    if (pipeline->dma_stream == other)
        FERRY_TRY(own_stream(pipeline, FOR_MORE_DMAS, &other, err));
    FERRY_TRY(
        FERRY_WAIT(pipeline_dmas_for_dmas, follow(pipeline, other, pipeline->dma_stream, err)));
    pipeline->dma_stream = other;
    pipeline->bytes_at_change = pipeline->call.bytes;
    return FERRY_OK;
}

ferry_status ferry_pipeline_use_slot(ferry_codec_pipeline *pipeline, ferry_slot_fn dmas,
                                     ferry_slot_fn kernels, const void *load, ferry_error *err)
{
    ferry_device *gpu = pipeline->call.gpu;
    FERRY_TRY(let_other_copies_in(pipeline, err));
    ferry_stream filler = pipeline->is_up ? pipeline->dma_stream : pipeline->call.stream;
    ferry_stream emptier = pipeline->is_up ? pipeline->call.stream : pipeline->dma_stream;
    ferry_event *emptied = &pipeline->emptied[pipeline->slot];
    if (*emptied != NULL) {
        FERRY_TRY(FERRY_WAIT(pipeline_for_empty_slot,
                             gpu->backend->stream_wait(gpu, filler, *emptied, err)));
        gpu->backend->event_destroy(gpu, *emptied);
        *emptied = NULL;
    }
    FERRY_TRY((pipeline->is_up ? dmas : kernels)(pipeline, load, err));
    FERRY_TRY(FERRY_WAIT(pipeline_for_full_slot, follow(pipeline, emptier, filler, err)));
    FERRY_TRY((pipeline->is_up ? kernels : dmas)(pipeline, load, err));
    pipeline->slot = (pipeline->slot + 1) % pipeline->slots;
    return filler != emptier ? gpu->backend->event_record(gpu, emptier, emptied, err) : FERRY_OK;
}

/* ---- Beginning and ending ---- */

/* While the GPU is too full to create the stream, the default one stands in for it. */
static ferry_status dedicated_stream(ferry_device *gpu, ferry_quantizer_role role,
                                     ferry_stream *stream, ferry_error *err)
{
    ferry_error failure;
    ferry_stream found = NULL;
    const ferry_status status = ferry_dedicated_stream(gpu, role, &found, &failure);
    if (status != FERRY_OK && status != FERRY_E_NOMEM)
        return ferry_error_forward(err, &failure);
    FERRY_TRY(ferry_stream_check(gpu, found, err));
    *stream = found;
    return FERRY_OK;
}

static ferry_status choose_dma_stream(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    const ferry_quantizer_role role =
        pipeline->is_up ? FERRY_QUANTIZER_UPLOADS : FERRY_QUANTIZER_DOWNLOADS;
    pipeline->dma_stream = pipeline->call.stream;
    if (pipeline->is_dedicated && pipeline->slot_bytes > 0)
        FERRY_TRY(dedicated_stream(pipeline->call.gpu, role, &pipeline->dma_stream, err));
    else if (pipeline->slots > 1 && !pipeline->is_synchronous)
        FERRY_TRY(own_stream(pipeline, FOR_DMAS, &pipeline->dma_stream, err));
    pipeline->first_dma_stream = pipeline->dma_stream;
    return FERRY_OK;
}

static ferry_status choose_streams(ferry_codec_pipeline *pipeline, ferry_error *err)
{
    const bool follows_callers = pipeline->callers_stream != FERRY_STREAM_NONE;
    if (follows_callers)
        FERRY_TRY(ferry_stream_check(pipeline->call.gpu, pipeline->callers_stream, err));
    if (pipeline->is_dedicated)
        FERRY_TRY(dedicated_stream(pipeline->call.gpu, FERRY_QUANTIZER_KERNELS,
                                   &pipeline->call.stream, err));
    else if (follows_callers)
        pipeline->call.stream = pipeline->callers_stream;
    else
        FERRY_TRY(own_stream(pipeline, FOR_KERNELS, &pipeline->call.stream, err));
    FERRY_TRY(choose_dma_stream(pipeline, err));
    return follows_callers ? FERRY_WAIT(pipeline_for_caller, follow(pipeline, pipeline->call.stream,
                                                                    pipeline->callers_stream, err))
                           : FERRY_OK;
}

ferry_status ferry_pipeline_overlap(ferry_codec_pipeline *pipeline, ferry_pipeline_fn queue,
                                    ferry_error *err)
{
    FERRY_TRY(FERRY_WAIT(pipeline_dmas_for_start,
                         follow(pipeline, pipeline->dma_stream, pipeline->call.stream, err)));
    ferry_status status = queue(pipeline, err);
    if (status == FERRY_OK && pipeline->is_dedicated)
        status = FERRY_WAIT(dedicated_stream_for_dmas, follow(pipeline, pipeline->first_dma_stream,
                                                              pipeline->dma_stream, err));
    if (status == FERRY_OK)
        status = FERRY_WAIT(pipeline_end_for_dmas,
                            follow(pipeline, pipeline->call.stream, pipeline->dma_stream, err));
    if (status != FERRY_OK) /* then the kernels' stream is not waiting for the DMAs */
        (void)pipeline->call.gpu->backend->stream_sync(pipeline->call.gpu, pipeline->dma_stream,
                                                       NULL);
    return status;
}

static ferry_status queue_call(ferry_direct_call *call, ferry_error *err)
{
    ferry_codec_pipeline *pipeline = (ferry_codec_pipeline *)call;
    ferry_device *gpu = call->gpu;
    FERRY_TRY(choose_streams(pipeline, err));
    void *scratch = NULL;
    if (pipeline->memory == NULL) {
        FERRY_TRY(ferry_scratch_alloc(
            gpu, pipeline->workspace_bytes + pipeline->slots * pipeline->slot_bytes, call->stream,
            &scratch, err));
        pipeline->memory = scratch;
    }
    ferry_status status = pipeline->queue(pipeline, err);
    for (size_t i = 0; i < FERRY_RING_SLOTS; i++) {
        if (pipeline->emptied[i] != NULL)
            gpu->backend->event_destroy(gpu, pipeline->emptied[i]);
    }
    if (status == FERRY_OK)
        status = ferry_scratch_free(gpu, scratch, call->stream, err);
    if (status != FERRY_OK)
        (void)ferry_scratch_free(gpu, scratch, call->stream, NULL);
    return status;
}

ferry_status ferry_pipeline_run(ferry_codec_pipeline *pipeline, ferry_ticket **ticket,
                                ferry_error *err)
{
    ferry_direct_call *call = &pipeline->call;
    pipeline_state *state = ferry_malloc(1, sizeof(*state), err);
    if (state == NULL) {
        if (pipeline->release != NULL)
            pipeline->release(pipeline->context);
        return FERRY_E_NOMEM;
    }
    *state = (pipeline_state){
        .gpu = call->gpu, .release = pipeline->release, .context = pipeline->context};
    *call = (ferry_direct_call){.gpu = call->gpu,
                                .queue = queue_call,
                                .uses_engine_streams = true,
                                .stream = FERRY_STREAM_NONE,
                                .routes = UINT64_C(1) << FERRY_ROUTE_DMA,
                                .release = release_state,
                                .context = state};
    return ferry_direct_run(call, ticket, err);
}

ferry_status ferry_quantizer_stream(ferry_device *device, ferry_quantizer_role role,
                                    ferry_stream *stream, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(stream, err);
    if ((unsigned)role > FERRY_QUANTIZER_DOWNLOADS)
        return ferry_fail(err, FERRY_E_INVALID,
                          "%d is not a role: use FERRY_QUANTIZER_KERNELS, FERRY_QUANTIZER_UPLOADS "
                          "or FERRY_QUANTIZER_DOWNLOADS",
                          (int)role);
    if (!device->info.is_gpu) {
        *stream = FERRY_STREAM_NONE;
        return FERRY_OK;
    }
    FERRY_TRY(ferry_device_open(device, err));
    return ferry_dedicated_stream(device, role, stream, err);
}
