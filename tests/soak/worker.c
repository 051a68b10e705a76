#include "soak/worker.h"

#include <math.h>
#include <stdatomic.h>

#include "base/error.h"
#include "support/files.h"

enum {
    PARTS = 16,
    MOST_ROWS = 4 * PARTS
};

static size_t below(worker *w, size_t bound)
{
    return (size_t)rand_r(&w->seed) % bound;
}

static ferry_view matrix_at(const worker *w, const void *memory)
{
    return (ferry_view){.data = (void *)memory, .shape = w->shape, .rank = 2, .dtype = FERRY_F32};
}

static ferry_view matrix_in(const worker *w, ferry_place place)
{
    ferry_view view = matrix_at(w, w->places[place].memory);
    view.file = w->places[place].file;
    return view;
}

static ferry_view matrix_anywhere(worker *w)
{
    return matrix_in(w, (ferry_place)below(w, PLACES));
}

static ferry_status fill(worker *w, const ferry_view *view)
{
    const ferry_view values = matrix_at(w, w->values);
    return ferry_copy(view, &values, &w->copy, &w->error);
}

static ferry_status fetch(worker *w, float *memory, const ferry_view *view)
{
    const ferry_view to = matrix_at(w, memory);
    return ferry_copy(&to, view, &w->copy, &w->error);
}

static ferry_status compare(worker *w, const void *seen)
{
    w->bytes_checked += w->bytes;
    return memcmp(seen, w->values, w->bytes) == 0
               ? FERRY_OK
               : ferry_fail(&w->error, FERRY_E_IO, "the bytes came back wrong");
}

static ferry_status check(worker *w, const ferry_view *view)
{
    FERRY_TRY(fetch(w, w->back, view));
    return compare(w, w->back);
}

static ferry_status check_and_release(worker *w, ferry_tensor *tensor)
{
    const ferry_status status = check(w, ferry_tensor_view(tensor));
    ferry_tensor_release(tensor);
    return status;
}

static ferry_status finish(worker *w, ferry_ticket *ticket)
{
    const ferry_status status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &w->error);
    ferry_ticket_release(ticket);
    return status;
}

/* ---- The operations ---- */

static ferry_status copy_in_parts(worker *w)
{
    const ferry_view from = matrix_anywhere(w);
    const ferry_view to = matrix_at(w, w->spare.memory);
    const int64_t part = w->count / PARTS;
    ferry_pair pairs[PARTS];
    for (size_t i = 0; i < PARTS; i++) {
        pairs[i] = (ferry_pair){.dst = to, .src = from};
        pairs[i].dst.rank = pairs[i].src.rank = 1;
        pairs[i].dst.shape = pairs[i].src.shape = &part;
        pairs[i].dst.offset = pairs[i].src.offset = (PARTS - 1 - i) * (w->bytes / PARTS);
    }
    ferry_ticket *ticket = NULL;
    FERRY_TRY(fill(w, &from));
    FERRY_TRY(ferry_copy_many_async(pairs, PARTS, &w->copy, &ticket, &w->error));
    FERRY_TRY(ferry_ticket_order_stream(ticket, w->stream, &w->error));
    FERRY_TRY(check(w, &to)); /* which only the stream keeps behind the copy */
    return finish(w, ticket);
}

static void count_call(void *calls, const ferry_error *failure)
{
    (void)failure;
    ++*(atomic_uint *)calls;
}

static ferry_status cancel(worker *w)
{
    static atomic_uint calls;
    const ferry_pair pair = {.dst = matrix_anywhere(w), .src = matrix_at(w, w->values)};
    ferry_ticket *ticket = NULL;
    FERRY_TRY(ferry_copy_many_async(&pair, 1, &w->copy, &ticket, &w->error));
    FERRY_TRY(ferry_ticket_on_done(ticket, count_call, &calls, &w->error));
    ferry_ticket_cancel(ticket);
    const ferry_status status = finish(w, ticket);
    FERRY_TRY(status == FERRY_E_CANCELLED ? fill(w, &pair.dst) : status);
    return check(w, &pair.dst);
}

static ferry_status transpose_and_cast(worker *w)
{
    const int64_t strides[] = {2, 2 * w->shape[0]};
    ferry_view turned = matrix_anywhere(w);
    turned.dtype = FERRY_BF16;
    turned.strides = strides;
    FERRY_TRY(fill(w, &turned));
    return check(w, &turned);
}

static ferry_status batch_into_a_layout(worker *w)
{
    const ferry_view from = matrix_anywhere(w);
    ferry_layout layout = {.struct_size = sizeof(layout)};
    const ferry_form form = {.struct_size = sizeof(form), .layout = &layout};
    ferry_batch *batch = NULL;
    ferry_tensor *tensors[2] = {NULL};
    FERRY_TRY(fill(w, &from));
    FERRY_TRY(ferry_layout_get("FRACTAL_NZ", &from, NULL, &layout, &w->error));
    FERRY_TRY(ferry_batch_create(NULL, &batch, &w->error));
    FERRY_TRY(ferry_batch_add(batch, cpu, &from, NULL, &tensors[0], &w->error));
    FERRY_TRY(ferry_batch_add(batch, device, &from, "tiled", &tensors[1], &w->error));
    FERRY_TRY(ferry_batch_set_form(batch, tensors[1], &form, &w->error));
    FERRY_TRY(ferry_batch_apply(batch, &w->copy, &w->error));
    ferry_batch_destroy(batch);
    FERRY_TRY(check_and_release(w, tensors[0]));
    return check_and_release(w, tensors[1]);
}

static ferry_status use_lanes_and_a_plan(worker *w)
{
    const ferry_pair pair = {.dst = matrix_at(w, w->spare.memory), .src = matrix_at(w, w->values)};
    ferry_lane *down = ferry_transferer_downloads(w->transferer);
    void *back = below(w, 2) ? (void *)w->back : w->places[FERRY_PLACE_PINNED].memory;
    ferry_copy_plan *plan = NULL;
    ferry_ticket *mark = NULL;
    FERRY_TRY(ferry_copy_plan_create(&pair, 1, NULL, &plan, &w->error));
    FERRY_TRY(
        ferry_lane_run(ferry_transferer_uploads(w->transferer), plan, 0, 0, &mark, &w->error));
    ferry_copy_plan_release(plan);
    FERRY_TRY(ferry_lane_follow(down, mark, &w->error));
    ferry_ticket_release(mark);
    FERRY_TRY(ferry_lane_copy_bytes(down, back, w->spare.memory, w->bytes, NULL, &w->error));
    FERRY_TRY(ferry_lane_wait(down, FERRY_FOREVER, &w->error));
    return compare(w, back);
}

static ferry_status produce(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    const worker *w = context;
    const ferry_view values = matrix_at(w, w->values);
    void *data = NULL;
    FERRY_TRY(ferry_minibatch_alloc(minibatch, NULL, FERRY_F32, 2, w->shape, NULL, &data, err));
    memcpy(data, w->values, w->bytes);
    return ferry_minibatch_add(minibatch, NULL, &values, NULL, err);
}

static ferry_status prefetch(worker *w)
{
    const ferry_prefetch_options options = {.struct_size = sizeof(options), .depth = 1};
    ferry_prefetcher *p = NULL;
    FERRY_TRY(ferry_prefetcher_create(device, produce, w, &options, &p, &w->error));
    for (size_t left = 1 + below(w, 3); left > 0; left--) {
        ferry_minibatch *minibatch = NULL;
        FERRY_TRY(ferry_prefetcher_next(p, w->stream, FERRY_FOREVER, &minibatch, &w->error));
        FERRY_TRY(check(w, ferry_minibatch_view(minibatch, 0)));
        FERRY_TRY(check(w, ferry_minibatch_view(minibatch, 1)));
        FERRY_TRY(ferry_prefetcher_give_back(p, minibatch, &w->error));
    }
    ferry_prefetcher_destroy(p);
    return FERRY_OK;
}

static ferry_status save_and_load(worker *w)
{
    char path[32];
    snprintf(path, sizeof(path), "worker-%d", w->number);
    const ferry_entry entries[] = {{"a", matrix_anywhere(w), 0}, {"b", matrix_at(w, w->values), 0}};
    const ferry_save_options options = {sizeof(options), &w->copy,
                                        .max_shard_bytes = below(w, 2) * w->bytes,
                                        .flags = FERRY_SAVE_NOT_DURABLE};
    FERRY_TRY(fill(w, &entries[0].view));
    if (below(w, 2)) {
        FERRY_TRY(ferry_checkpoint_save(path, entries, 2, &options, &w->error));
    } else {
        ferry_save *save = NULL;
        FERRY_TRY(ferry_checkpoint_save_async(path, entries, 2, &options, &save, &w->error));
        FERRY_TRY(ferry_save_wait(save, FERRY_FOREVER, &w->error));
        ferry_save_release(save);
    }
    const ferry_load_options loading = {.struct_size = sizeof(loading), .copy = &w->copy};
    ferry_checkpoint *checkpoint = NULL;
    ferry_tensor *tensors[2];
    FERRY_TRY(ferry_checkpoint_open(path, NULL, &checkpoint, &w->error));
    FERRY_TRY(ferry_checkpoint_load(checkpoint, device, NULL, 2, &loading, tensors, &w->error));
    ferry_checkpoint_close(checkpoint);
    FERRY_TRY(check_and_release(w, tensors[0]));
    return check_and_release(w, tensors[1]);
}

static ferry_status copy_on_the_stream(worker *w)
{
    const ferry_pair pair = {.dst = matrix_at(w, w->spare.memory), .src = matrix_anywhere(w)};
    FERRY_TRY(fill(w, &pair.src));
    FERRY_TRY(ferry_copy_many_on_stream(&pair, 1, w->stream, &w->error));
    return check(w, &pair.dst);
}

/* A gather turns the rows round, and a scatter by the same index turns them back. */
static ferry_status gather_and_scatter(worker *w)
{
    int32_t rows[MOST_ROWS];
    const int64_t shift = (int64_t)below(w, MOST_ROWS);
    for (int64_t i = 0; i < w->shape[0]; i++)
        rows[i] = (int32_t)((i + shift) % w->shape[0]);
    const ferry_view index = ferry_view_of(rows, FERRY_I32, 1, w->shape);
    const ferry_view from = matrix_anywhere(w);
    const ferry_view between = matrix_at(w, w->spare.memory);
    const ferry_view to = matrix_at(w, w->back);
    FERRY_TRY(fill(w, &from));
    FERRY_TRY(ferry_copy_rows(&between, NULL, &from, &index, &w->copy, &w->error));
    FERRY_TRY(ferry_copy_rows(&to, &index, &between, NULL, &w->copy, &w->error));
    return compare(w, w->back);
}

static ferry_status iterate_and_close(worker *w, ferry_checkpoint *checkpoint)
{
    const ferry_load_options options = {.struct_size = sizeof(options), .copy = &w->copy};
    const size_t count = ferry_checkpoint_count(checkpoint);
    ferry_load_iterator *iterator = NULL;
    FERRY_TRY(ferry_load_iterator_create(checkpoint, device, NULL, count, &options,
                                         below(w, 3) * w->bytes, &iterator, &w->error));
    for (size_t left = 1 + below(w, count); left > 0; left--) {
        const char *name = NULL;
        ferry_tensor *tensor = NULL;
        FERRY_TRY(ferry_load_iterator_next(iterator, &name, &tensor, &w->error));
        FERRY_TRY(check_and_release(w, tensor));
    }
    ferry_load_iterator_destroy(iterator);
    ferry_checkpoint_close(checkpoint);
    return FERRY_OK;
}

static ferry_status serialize_and_read(worker *w)
{
    const ferry_entry entries[] = {{"a", matrix_anywhere(w), 0}, {"b", matrix_at(w, w->values), 0}};
    const ferry_save_options options = {.struct_size = sizeof(options), .copy = &w->copy};
    size_t bytes = 0;
    FERRY_TRY(fill(w, &entries[0].view));
    FERRY_TRY(ferry_checkpoint_save_memory(NULL, 0, entries, 2, &options, &bytes, &w->error));
    const ferry_file_reader reader = {.struct_size = sizeof(reader),
                                      .size = bytes,
                                      .read = read_memory,
                                      .close = free,
                                      .context = malloc(bytes),
                                      .concurrency = below(w, 4)};
    ferry_file *file = NULL;
    ferry_checkpoint *checkpoint = NULL;
    FERRY_TRY(ferry_file_open_reader(&reader, &file, &w->error));
    FERRY_TRY(ferry_checkpoint_save_memory(reader.context, bytes, entries, 2, &options, &bytes,
                                           &w->error));
    FERRY_TRY(ferry_checkpoint_open_file(file, NULL, &checkpoint, &w->error));
    ferry_file_close(file);
    return iterate_and_close(w, checkpoint);
}

/* Two ranks each write half of the rows of a snapshot. */
static ferry_status save_in_pieces(worker *w)
{
    char path[32];
    snprintf(path, sizeof(path), "pieces-%d", w->number);
    const ferry_entry whole = {.name = "a", .view = matrix_anywhere(w)};
    const ferry_save_options options = {sizeof(options), &w->copy, .flags = FERRY_SAVE_NOT_DURABLE};
    const int64_t half[] = {w->shape[0] / 2, w->shape[1]};
    ferry_snapshot *snapshot = NULL;
    ferry_sharded_save *save = NULL;
    ferry_checkpoint *checkpoint = NULL;
    uint64_t shards[2];
    FERRY_TRY(fill(w, &whole.view));
    FERRY_TRY(ferry_snapshot_create(&whole, 1, &w->copy, &snapshot, &w->error));
    FERRY_TRY(ferry_sharded_save_begin(path, &options, &save, &w->error));
    for (int64_t rank = 0; rank < 2; rank++) {
        const float *data = (float *)ferry_snapshot_data(snapshot, 0) + rank * w->count / 2;
        const ferry_piece piece = {.name = whole.name,
                                   .view = ferry_view_of(data, FERRY_F32, 2, half),
                                   .whole_shape = w->shape,
                                   .start = (int64_t[]){rank * half[0], 0}};
        FERRY_TRY(ferry_sharded_save_write(path, &piece, 1, &options, &shards[rank], &w->error));
    }
    ferry_snapshot_destroy(snapshot);
    FERRY_TRY(ferry_sharded_save_commit(save, shards, 2, &options, &w->error));
    ferry_sharded_save_release(save);
    FERRY_TRY(ferry_checkpoint_open(path, NULL, &checkpoint, &w->error));
    return iterate_and_close(w, checkpoint);
}

static ferry_status borrow_scratch(worker *w)
{
    const ferry_placement_options options = {sizeof(options), w->stream, FERRY_PLACEMENT_TEMPORARY,
                                             0};
    void *scratch = NULL;
    ferry_tensor *tensor = NULL;
    FERRY_TRY(ferry_pinned_alloc(device, w->bytes, &scratch, &w->error));
    const ferry_view pinned = matrix_at(w, memcpy(scratch, w->values, w->bytes));
    FERRY_TRY(ferry_ensure_on_device(device, &pinned, &options, &tensor, &w->error));
    FERRY_TRY(ferry_scratch_alloc(device, w->bytes, w->stream, &scratch, &w->error));
    const ferry_view copy = matrix_at(w, scratch);
    FERRY_TRY(ferry_copy_out(&copy, tensor, &w->copy, &w->error));
    ferry_tensor_release(tensor);
    FERRY_TRY(ferry_pinned_free(pinned.data, &w->error));
    FERRY_TRY(check(w, &copy));
    return ferry_scratch_free(device, scratch, w->stream, &w->error);
}

/* The codes and the residual must add up to the values. */
static ferry_status quantize(worker *w)
{
    const ferry_view residual = matrix_in(w, FERRY_PLACE_DEVICE);
    const ferry_quantize_options options = {sizeof(options), 1 << below(w, 4),
                                            (ferry_range_rule)below(w, 3), .stream = w->stream};
    int64_t packed_shape[2];
    ferry_matrix matrix = {
        .values = matrix_at(w, w->spare.memory),
        .packed = {.data = w->places[below(w, 2)].memory, .shape = packed_shape, .rank = 2},
        .new_residual = &residual,
    };
    ferry_ticket *ticket = NULL;
    FERRY_TRY(ferry_packed_shape(&matrix.values, options.bits, 0, packed_shape, &w->error));
    FERRY_TRY(fill(w, &matrix.values));
    FERRY_TRY(ferry_quantize_async(&matrix, 1, &options, &ticket, &w->error));
    FERRY_TRY(finish(w, ticket));
    matrix.new_residual = NULL;
    FERRY_TRY(ferry_unquantize(&matrix, 1, &options, &w->error));
    FERRY_TRY(fetch(w, w->back, &matrix.values));
    FERRY_TRY(fetch(w, w->other, &residual));
    for (int64_t i = 0; i < w->count; i++) {
        const float sum = w->back[i] + w->other[i];
        w->back[i] = fabsf(sum - w->values[i]) < 1e-5F ? w->values[i] : NAN;
    }
    return compare(w, w->back);
}

static ferry_status offload(worker *w)
{
    const ferry_entry entry = {.view = matrix_anywhere(w)};
    const ferry_offload_options out = {sizeof(out), w->stream, .pin_for = device};
    const ferry_restore_options in = {sizeof(in), .stream = w->stream};
    const ferry_view to = matrix_at(w, below(w, 2) ? (void *)w->spare.memory : w->other);
    ferry_stash *stash = NULL;
    ferry_ticket *ticket = NULL;
    FERRY_TRY(fill(w, &entry.view));
    FERRY_TRY(ferry_offload_async(&entry, 1, &out, &stash, &ticket, &w->error));
    FERRY_TRY(finish(w, ticket));
    FERRY_TRY(ferry_restore_async(stash, &to, 1, &in, &ticket, &w->error));
    ferry_stash_release(stash);
    FERRY_TRY(finish(w, ticket));
    return check(w, &to);
}

/* The worker's parking still has the last values, which must not be taken for these. */
static ferry_status park(worker *w)
{
    const ferry_view from = matrix_in(w, (ferry_place)below(w, FERRY_PLACE_FILE));
    const ferry_buffer parked = {.data = from.data, .bytes = w->bytes, .dtype = FERRY_F32};
    const ferry_park_options out = {sizeof(out), w->stream, .flags = FERRY_PARK_KEEP};
    const ferry_resume_options in = {sizeof(in), .stream = w->stream};
    const ferry_view spoilt = matrix_at(w, w->numbers);
    FERRY_TRY(fill(w, &from));
    FERRY_TRY(ferry_park(w->parking, &parked, 1, &out, &w->error));
    FERRY_TRY(ferry_copy(&from, &spoilt, &w->copy, &w->error));
    FERRY_TRY(ferry_resume(w->parking, &parked.data, 1, &in, &w->error));
    return check(w, &from);
}

static ferry_status park_a_region(worker *w)
{
    if (!rig->is_gpu)
        return park(w);
    ferry_gpu_region *region = NULL;
    void *memory = NULL;
    FERRY_TRY(ferry_gpu_region_create(device, &region, &w->error));
    FERRY_TRY(ferry_gpu_region_alloc(region, w->bytes, FERRY_F32, &memory, &w->error));
    const ferry_view matrix = matrix_at(w, memory);
    FERRY_TRY(fill(w, &matrix));
    FERRY_TRY(ferry_gpu_region_park(region, NULL, &w->error));
    FERRY_TRY(ferry_gpu_region_resume(region, &w->error));
    FERRY_TRY(check(w, &matrix));
    ferry_gpu_region_destroy(region);
    return FERRY_OK;
}

#define OPERATION(name)                                                                            \
    {                                                                                              \
#name, name                                                                                \
    }

static const struct {
    const char *name;
    ferry_status (*run)(worker *w);
} operations[] = {
    OPERATION(copy_in_parts),
    OPERATION(cancel),
    OPERATION(transpose_and_cast),
    OPERATION(batch_into_a_layout),
    OPERATION(use_lanes_and_a_plan),
    OPERATION(prefetch),
    OPERATION(save_and_load),
    OPERATION(copy_on_the_stream),
    OPERATION(gather_and_scatter),
    OPERATION(serialize_and_read),
    OPERATION(save_in_pieces),
    OPERATION(borrow_scratch),
    OPERATION(quantize),
    OPERATION(offload),
    OPERATION(park),
    OPERATION(park_a_region),
};

ferry_status worker_step(worker *w)
{
    /* Each order of magnitude is as likely as the next, since each takes its own route. */
    const size_t most = (size_t)SOAK_VALUES >> below(w, 10);
    w->shape[0] = PARTS * (1 + (int64_t)below(w, MOST_ROWS / PARTS));
    w->shape[1] = 8 + (int64_t)below(w, most / (size_t)w->shape[0] - 8);
    w->count = w->shape[0] * w->shape[1];
    w->bytes = (size_t)w->count * sizeof(float);
    w->values = w->numbers + below(w, SOAK_VALUES);

    const size_t chosen = below(w, FERRY_COUNT_OF(operations));
    const ferry_status status = operations[chosen].run(w);
    if (status != FERRY_OK)
        ferry_error_prefix(&w->error, "worker %d, %s of %zu bytes", w->number,
                           operations[chosen].name, w->bytes);
    return status;
}

void worker_open(worker *w, int number, unsigned seed, const float *numbers)
{
    *w = (worker){
        .number = number,
        .seed = seed,
        .numbers = numbers,
        .spare = buffer_create(FERRY_PLACE_DEVICE, SOAK_BYTES),
        .back = malloc(SOAK_BYTES),
        .other = malloc(SOAK_BYTES),
        .stream = rig->is_gpu && number > 1 ? rig->stream_create() : NULL,
    };
    w->copy = on_stream(w->stream);
    for (int place = 0; place < PLACES; place++)
        w->places[place] = buffer_create((ferry_place)place, SOAK_BYTES);
    OK(ferry_transferer_create(device, &w->transferer, &error));
    OK(ferry_parking_create(&w->parking, &error));
}

static void discard(buffer *b)
{
    const int64_t bytes = SOAK_BYTES;
    const ferry_view view = buffer_view(b, 0, &bytes);
    OK(ferry_copy(&view, &(ferry_view){.data = b->model, .shape = &bytes, .rank = 1}, NULL,
                  &error));
    buffer_destroy(b);
}

void worker_close(worker *w)
{
    ferry_transferer_destroy(w->transferer);
    ferry_parking_destroy(w->parking);
    if (rig->is_gpu)
        rig->stream_sync(w->stream);
    if (w->stream != NULL)
        rig->stream_destroy(w->stream);
    for (int place = 0; place < PLACES; place++)
        discard(&w->places[place]);
    discard(&w->spare);
    free(w->back);
    free(w->other);
}
