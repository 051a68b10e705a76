/* The strict device as the library sees it. */
#include "support/strict.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "backend/device.h"
#include "base/alloc.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t owner;
static _Atomic(bool (*)(void)) hook;
static atomic_bool is_broken;
static atomic_bool heeds_memlock;
static atomic_bool are_gpus_full;
static atomic_bool fills_at_launch;
static const char *first_violation;

void strict_lock(void)
{
    if (owner == 0)
        owner = getpid();
    if (owner != getpid()) {
        fputs("the strict device was called in a forked child\n", stderr);
        _exit(3);
    }
    pthread_mutex_lock(&lock);
}

void strict_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool strict_require(bool condition, const char *violation)
{
    if (!condition && first_violation == NULL)
        first_violation = violation;
    return condition;
}

const char *strict_take_violation(void)
{
    const char *violation = first_violation;
    first_violation = NULL;
    return violation;
}

void strict_set_hook(bool (*refuse)(void))
{
    hook = refuse;
}

void strict_break(void)
{
    is_broken = true;
}

void strict_heed_memlock(bool heeds)
{
    heeds_memlock = heeds;
}

void strict_set_full(bool is_full)
{
    are_gpus_full = is_full;
}

static ferry_status check_room(const ferry_device *gpu, ferry_error *err)
{
    return are_gpus_full ? ferry_fail(err, FERRY_E_NOMEM, "%s is out of memory", gpu->info.name)
                         : FERRY_OK;
}

void strict_fill_at_next_launch(void)
{
    fills_at_launch = true;
}

static ferry_status check_launch(ferry_device *gpu, ferry_error *err)
{
    if (atomic_exchange(&fills_at_launch, false)) {
        are_gpus_full = true;
        ferry_suspend_kernels(gpu);
    }
    return gpu->may_load_kernels ? check_room(gpu, err) : FERRY_OK;
}

static bool is_refused(void)
{
    bool (*const refuse)(void) = hook;
    return is_broken || (refuse != NULL && refuse());
}

/* Begins a call, and says whether it is to succeed. */
static bool enter(void)
{
    strict_lock();
    strict_tick();
    return !is_refused();
}

static ferry_status leave(bool succeeded, ferry_error *err)
{
    strict_unlock();
    return succeeded ? FERRY_OK
                     : ferry_fail(err, FERRY_E_DEVICE, "the strict device failed a call");
}

static ferry_status count_gpus(int *count, ferry_error *err)
{
    *count = STRICT_GPUS;
    return leave(enter(), err);
}

static ferry_status describe(int index, ferry_device_info *info, ferry_error *err)
{
    *info = (ferry_device_info){.memory_bytes = UINT64_C(16) << 30, .numa_node = -1};
    snprintf(info->model, sizeof(info->model), "strict device %d", index);
    return leave(enter(), err);
}

static ferry_status open_gpu(ferry_device *gpu, ferry_error *err)
{
    gpu->has_pools = gpu->has_virtual_memory = gpu->index < 2;
    return leave(enter(), err);
}

static ferry_status load_kernels(ferry_device *gpu, ferry_error *err)
{
    if (gpu->index >= 2)
        return ferry_fail(err, FERRY_E_UNSUPPORTED, "it has no kernels");
    FERRY_TRY(check_room(gpu, err));
    gpu->can_move = true;
    return FERRY_OK;
}

static ferry_status connect_peer(ferry_device *gpu, ferry_device *peer)
{
    return gpu->index < 2 && peer->index < 2 ? check_room(gpu, NULL) : FERRY_E_UNSUPPORTED;
}

static ferry_status relax_capture_mode(ferry_device *gpu, ferry_error *err)
{
    const bool ok = enter();
    strict_require(gpu->is_open, "a GPU was used before it was opened");
    return leave(ok, err);
}

static ferry_status locate(uint64_t address, ferry_region *region, ferry_error *err)
{
    const bool ok = enter() || is_broken; /* it asks no GPU */
    strict_locate(address, region);
    return leave(ok, err);
}

static ferry_status alloc(ferry_device *gpu, size_t bytes, void **memory, ferry_error *err)
{
    FERRY_TRY(check_room(gpu, err));
    void *allocated = enter() && !ferry_alloc_refused() ? strict_alloc(gpu->index, bytes) : NULL;
    FERRY_TRY(leave(!is_broken, err));
    if (allocated == NULL)
        return ferry_fail(err, FERRY_E_NOMEM,
                          "%s is out of memory: %zu bytes are needed, and fewer are free",
                          gpu->info.name, bytes);
    *memory = allocated;
    return FERRY_OK;
}

static void release(ferry_device *gpu, void *memory, size_t bytes)
{
    (void)gpu;
    (void)bytes;
    strict_lock();
    strict_free(memory);
    strict_unlock();
}

static ferry_status pin(ferry_device *gpu, void *memory, size_t bytes, ferry_error *err)
{
    FERRY_TRY(check_room(gpu, err));
    struct rlimit limit;
    if (heeds_memlock && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && bytes > limit.rlim_cur)
        return ferry_fail(err, FERRY_E_NOMEM, "the strict device is out of memory to pin");
    const bool ok = enter();
    const bool is_new = ok && strict_pin((uintptr_t)memory, bytes);
    FERRY_TRY(leave(ok, err));
    return is_new ? FERRY_OK : ferry_fail(err, FERRY_E_INVALID, "some of it is pinned already");
}

static ferry_status unpin(ferry_device *gpu, void *memory, ferry_error *err)
{
    (void)gpu;
    strict_lock();
    const bool was_pinned = strict_unpin((uintptr_t)memory);
    strict_unlock();
    return was_pinned
               ? FERRY_OK
               : ferry_fail(err, FERRY_E_INVALID, "it is not the start of a registered range");
}

static ferry_status reserve(ferry_device *gpu, size_t bytes, uint64_t *address, ferry_error *err)
{
    const bool ok = enter();
    strict_require(gpu->has_virtual_memory && bytes % FERRY_GRANULE == 0, "a bad reservation");
    *address = ok ? strict_reserve(gpu->index, bytes) : 0;
    FERRY_TRY(leave(ok, err));
    return *address != 0 ? FERRY_OK : ferry_fail(err, FERRY_E_NOMEM, "out of memory addresses");
}

static void unreserve(ferry_device *gpu, uint64_t address, size_t bytes)
{
    (void)gpu;
    strict_lock();
    strict_unreserve(address, bytes);
    strict_unlock();
}

static ferry_status map(ferry_device *gpu, uint64_t address, size_t bytes, ferry_error *err)
{
    FERRY_TRY(check_room(gpu, err));
    const bool ok = enter() && !ferry_alloc_refused() && strict_map(address, bytes);
    FERRY_TRY(leave(!is_broken, err));
    return ok ? FERRY_OK : ferry_fail(err, FERRY_E_NOMEM, "%s is out of memory", gpu->info.name);
}

static void unmap(ferry_device *gpu, uint64_t address, size_t bytes)
{
    (void)gpu;
    strict_lock();
    strict_unmap(address, bytes);
    strict_unlock();
}

static ferry_status sync_device(ferry_device *gpu, ferry_error *err)
{
    const bool ok = enter();
    strict_drain_all(gpu->index);
    return leave(ok, err);
}

static ferry_status stream_create(ferry_device *gpu, ferry_stream *stream, ferry_error *err)
{
    FERRY_TRY(check_room(gpu, err));
    const bool ok = enter();
    if (ok)
        *stream = strict_stream_create(gpu->index);
    return leave(ok, err);
}

static void stream_destroy(ferry_device *gpu, ferry_stream stream)
{
    strict_lock();
    strict_stream_destroy(strict_stream_of(gpu->index, stream));
    strict_unlock();
}

static ferry_status stream_owner(ferry_stream stream, int *gpu, ferry_error *err)
{
    *gpu = stream != NULL ? ((const strict_stream *)stream)->gpu : -1;
    return leave(enter(), err);
}

static ferry_status stream_check(ferry_device *gpu, ferry_stream stream, ferry_error *err)
{
    const bool ok = enter();
    strict_require(gpu->is_open, "a GPU was used before it was opened");
    const bool is_capturing = strict_stream_of(gpu->index, stream)->is_capturing;
    FERRY_TRY(leave(ok, err));
    return is_capturing ? ferry_fail(err, FERRY_E_UNSUPPORTED, "it is in a CUDA graph capture")
                        : FERRY_OK;
}

/* The stream may be another GPU's. */
static ferry_status stream_identify(ferry_device *gpu, ferry_stream stream, uint64_t *id,
                                    ferry_error *err)
{
    const strict_stream *given = stream;
    *id = given != NULL ? given->id : 0;
    return given == NULL || given->gpu == gpu->index ? stream_check(gpu, stream, err) : FERRY_OK;
}

static bool stream_is_idle(ferry_device *gpu, ferry_stream stream)
{
    const bool is_idle = enter() && strict_stream_of(gpu->index, stream)->first == NULL;
    strict_unlock();
    return is_idle;
}

static ferry_status stream_sync(ferry_device *gpu, ferry_stream stream, ferry_error *err)
{
    const bool ok = enter();
    strict_drain(strict_stream_of(gpu->index, stream));
    return leave(ok, err);
}

static ferry_status push(ferry_device *gpu, ferry_stream stream, strict_op op, ferry_error *err)
{
    const bool ok = enter();
    if (ok)
        strict_push(strict_stream_of(gpu->index, stream), op);
    return leave(ok, err);
}

static ferry_status stream_wait(ferry_device *gpu, ferry_stream stream, ferry_event event,
                                ferry_error *err)
{
    return push(gpu, stream, (strict_op){.kind = STRICT_WAIT, .event = event}, err);
}

static ferry_status event_record(ferry_device *gpu, ferry_stream stream, ferry_event *event,
                                 ferry_error *err)
{
    const bool ok = enter();
    if (ok) {
        *event = strict_event_create();
        strict_push(strict_stream_of(gpu->index, stream),
                    (strict_op){.kind = STRICT_RECORD, .event = *event});
    }
    return leave(ok, err);
}

static ferry_status event_query(ferry_device *gpu, ferry_event event, bool *has_happened,
                                ferry_error *err)
{
    (void)gpu;
    strict_lock();
    strict_tick();
    *has_happened = ((const strict_event *)event)->has_happened;
    /* Only the last query can fail, so that a test's count of calls does not depend on timing. */
    return leave(!*has_happened || !is_refused(), err);
}

static void event_sync(ferry_device *gpu, ferry_event event)
{
    (void)gpu;
    strict_lock();
    strict_await(event);
    strict_unlock();
}

static void event_destroy(ferry_device *gpu, ferry_event event)
{
    (void)gpu;
    strict_lock();
    strict_event_release(event);
    strict_unlock();
}

static ferry_status pool_create(ferry_device *gpu, uint64_t keep_bytes, ferry_driver_pool *pool,
                                ferry_error *err)
{
    (void)keep_bytes;
    const bool ok = enter();
    if (ok)
        *pool = gpu;
    return leave(ok, err);
}

static ferry_status pool_trim(ferry_device *gpu, ferry_driver_pool pool, uint64_t keep_bytes,
                              ferry_error *err)
{
    (void)keep_bytes;
    const bool ok = enter();
    strict_require(pool == gpu, "a bad pool was trimmed");
    return leave(ok, err);
}

static ferry_status pool_alloc(ferry_device *gpu, ferry_driver_pool pool, ferry_stream stream,
                               size_t bytes, void **memory, ferry_error *err)
{
    FERRY_TRY(alloc(gpu, bytes, memory, err));
    strict_lock();
    strict_require(gpu->has_pools && (pool == NULL || pool == gpu), "a bad pool was used");
    strict_set_early((uintptr_t)*memory, true);
    strict_push(strict_stream_of(gpu->index, stream),
                (strict_op){.kind = STRICT_ALLOC, .dst = (uintptr_t)*memory});
    return leave(true, err);
}

/* It cannot fail, as the real one does only when the GPU is lost. */
static ferry_status pool_free(ferry_device *gpu, ferry_stream stream, void *memory,
                              ferry_error *err)
{
    strict_lock();
    strict_push(strict_stream_of(gpu->index, stream),
                (strict_op){.kind = STRICT_FREE, .dst = (uintptr_t)memory});
    strict_tick();
    return leave(true, err);
}

static void require_reach(const ferry_device *gpu, uint64_t address, bool peers_too)
{
    ferry_region region;
    strict_locate(address, &region);
    if (region.place != FERRY_PLACE_DEVICE || region.gpu == gpu->index)
        return;
    strict_require(peers_too && (gpu->peers >> region.gpu & 1) != 0,
                   "a GPU touched the memory of one that is not its peer");
    strict_require(!strict_is_from_pool(address),
                   "a GPU touched a peer's pool memory, which peer access does not cover");
}

/* Like the real driver at its worst, it takes a pageable source at once, whatever is queued. */
static void copy_pageable(strict_stream *stream, uint64_t dst, uint64_t src, size_t bytes)
{
    const bool is_src_pageable = strict_resolve(src, bytes, false) == NULL;
    if (!is_src_pageable)
        strict_drain(stream);
    /* A small upload is ordered by the stream, which checks the same when it runs the copy. */
    if (!is_src_pageable || bytes > FERRY_MOST_INLINE_BYTES)
        strict_require(!strict_is_early(dst), "pool memory was used before it was allocated");
    void *to = strict_resolve(dst, bytes, true);
    const void *from = strict_resolve(src, bytes, true);
    if (to == NULL || from == NULL)
        strict_require(false, "a copy ran past an allocation or a pinned range");
    else if (is_src_pageable && strict_resolve(dst, bytes, false) != NULL)
        strict_push(stream, (strict_op){.kind = STRICT_COPY,
                                        .dst = dst,
                                        .count = bytes,
                                        .staged = memcpy(malloc(bytes), from, bytes)});
    else
        memcpy(to, from, bytes);
}

static ferry_status copy(ferry_device *gpu, ferry_stream handle, uint64_t dst, uint64_t src,
                         size_t bytes, ferry_error *err)
{
    if (!enter())
        return leave(false, err);
    strict_stream *stream = strict_stream_of(gpu->index, handle);
    require_reach(gpu, dst, true);
    require_reach(gpu, src, true);
    if (strict_resolve(dst, bytes, false) != NULL && strict_resolve(src, bytes, false) != NULL)
        strict_push(stream,
                    (strict_op){.kind = STRICT_COPY, .dst = dst, .src = src, .count = bytes});
    else
        copy_pageable(stream, dst, src, bytes);
    return leave(true, err);
}

static bool is_on(const ferry_device *gpu, uint64_t address)
{
    ferry_region region;
    strict_locate(address, &region);
    return region.place == FERRY_PLACE_DEVICE && region.gpu == gpu->index;
}

static ferry_status zero(ferry_device *gpu, ferry_stream stream, uint64_t address, size_t bytes,
                         ferry_error *err)
{
    return push(gpu, stream, (strict_op){.kind = STRICT_FILL, .dst = address, .count = bytes}, err);
}

static ferry_status copy_to_peer(ferry_device *gpu, ferry_stream stream, ferry_device *peer,
                                 uint64_t dst, uint64_t src, size_t bytes, ferry_error *err)
{
    strict_lock();
    strict_require(is_on(peer, dst) && is_on(gpu, src), "a copy to a peer named the wrong GPUs");
    strict_require((gpu->peers >> peer->index & 1) != 0, "a copy went to a GPU that is no peer");
    strict_unlock();
    return push(gpu, stream,
                (strict_op){.kind = STRICT_COPY, .dst = dst, .src = src, .count = bytes}, err);
}

static ferry_status move(ferry_device *gpu, ferry_stream stream, const ferry_move *table,
                         size_t count, ferry_error *err)
{
    FERRY_TRY(check_launch(gpu, err));
    strict_lock();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    require_reach(gpu, table->dst, false);
    require_reach(gpu, table->src, false);
    strict_unlock();
    return push(gpu, stream,
                (strict_op){.kind = STRICT_MOVE, .src = (uintptr_t)table, .count = count}, err);
}

static ferry_status copy_rows(ferry_device *gpu, ferry_stream stream, const ferry_row_copy *rows,
                              ferry_error *err)
{
    FERRY_TRY(check_launch(gpu, err));
    const uint64_t all_bits = rows->dst.base | (uint64_t)rows->dst.stride | rows->src.base |
                              (uint64_t)rows->src.stride | rows->row_bytes;
    strict_lock();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    strict_require(all_bits % FERRY_ROW_ALIGNMENT == 0 && rows->count > 0 && rows->row_bytes > 0,
                   "rows are unaligned or empty");
    require_reach(gpu, rows->dst.base, false);
    require_reach(gpu, rows->src.base, false);
    strict_unlock();
    return push(gpu, stream, (strict_op){.kind = STRICT_ROWS, .rows = *rows}, err);
}

static ferry_box *keep_box(const ferry_box *box)
{
    int64_t channels = box->affines != NULL ? box->offsets[FERRY_CHANNEL] + 1 : 0;
    for (const ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        if (axis->strides[FERRY_CHANNEL] > 0)
            channels += axis->strides[FERRY_CHANNEL] * (axis->size - 1);
    }
    ferry_box *kept = malloc(sizeof(*kept) + (size_t)channels * sizeof(ferry_affine));
    ferry_box_copy(kept, box);
    if (box->affines != NULL)
        kept->affines = memcpy(kept + 1, box->affines, (size_t)channels * sizeof(ferry_affine));
    return kept;
}

static ferry_status convert(ferry_device *gpu, ferry_stream stream, const ferry_box *box,
                            ferry_error *err)
{
    FERRY_TRY(check_launch(gpu, err));
    const bool ok = enter();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    for (ferry_role role = FERRY_DST; role <= (box->is_fill ? FERRY_DST : FERRY_SRC); role++) {
        uint64_t begin = 0;
        uint64_t end = 0;
        ferry_region region;
        ferry_box_extent(box, role, &begin, &end);
        strict_locate(begin, &region);
        strict_require(region.place == FERRY_PLACE_DEVICE && region.gpu == gpu->index,
                       "a conversion reached outside its GPU");
    }
    if (ok)
        strict_push(strict_stream_of(gpu->index, stream),
                    (strict_op){.kind = STRICT_CONVERT, .box = keep_box(box)});
    return leave(ok, err);
}

static ferry_status decode(ferry_device *gpu, ferry_stream stream, const ferry_decoding *d,
                           ferry_error *err)
{
    FERRY_TRY(check_launch(gpu, err));
    const bool ok = enter();
    const ferry_dtype dtype = d->blocks.ends[FERRY_DST].dtype;
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    strict_require(d->scheme.elements % FERRY_DECODE_STRIP == 0 && ferry_dtype_is_float(dtype) &&
                       ferry_dtype_bits(dtype) > 8 && d->blocks.offsets[FERRY_SRC] == 0 &&
                       ferry_box_is_dense(&d->blocks, FERRY_SRC),
                   "the kernel cannot take this decoding");
    ferry_box values;
    ferry_decoding_values(d, 0, &values);
    const uint64_t addresses[] = {d->codes, ferry_box_address(&values, FERRY_DST)};
    for (size_t i = 0; i < 2; i++) {
        ferry_region region;
        strict_locate(addresses[i], &region);
        strict_require(region.place == FERRY_PLACE_DEVICE && region.gpu == gpu->index,
                       "a decoding reached outside its GPU");
    }
    if (ok) {
        const strict_op op = {.kind = STRICT_DECODE, .decoding = malloc(sizeof(*d))};
        ferry_decoding_copy(op.decoding, d);
        strict_push(strict_stream_of(gpu->index, stream), op);
    }
    return leave(ok, err);
}

static size_t columns_workspace(ferry_device *gpu, const ferry_columns *columns)
{
    (void)gpu;
    return columns->is_decoding ? 0 : (size_t)(ferry_column_count(columns) * (columns->rows >> 13));
}

static ferry_status code_columns(ferry_device *gpu, ferry_stream stream,
                                 const ferry_columns *columns, uint64_t workspace, ferry_error *err)
{
    ferry_region region;
    strict_lock();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    strict_locate(columns->packed, &region);
    strict_require(region.place == FERRY_PLACE_DEVICE && region.gpu == gpu->index &&
                       columns->packed % (uint64_t)ferry_word_bytes(columns->dtype) == 0,
                   "a packed matrix is unaligned, or outside its GPU");
    strict_unlock();
    const strict_op op = {.kind = STRICT_CODE,
                          .dst = workspace,
                          .count = columns_workspace(gpu, columns),
                          .columns = *columns};
    return push(gpu, stream, op, err);
}

static ferry_status code_segments(ferry_device *gpu, ferry_stream stream, ferry_segment_step step,
                                  const ferry_segment *segments, size_t count, ferry_error *err)
{
    const bool ok = enter();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    for (const ferry_segment *segment = segments; ok && segment < segments + count; segment++) {
        require_reach(gpu, segment->values, false);
        strict_require(segment->packed % 16 == 0, "a segment is unaligned");
        strict_push(strict_stream_of(gpu->index, stream),
                    (strict_op){.kind = STRICT_SEGMENT, .src = step, .segment = *segment});
    }
    return leave(ok, err);
}

static ferry_status hash_segments(ferry_device *gpu, ferry_stream stream,
                                  const ferry_segment *segments, size_t count, uint64_t key,
                                  ferry_error *err)
{
    const bool ok = enter();
    strict_require(gpu->has_kernels, "a kernel was launched on a GPU that has none");
    for (const ferry_segment *segment = segments; ok && segment < segments + count; segment++) {
        strict_require(is_on(gpu, segment->values) && is_on(gpu, segment->packed) &&
                           is_on(gpu, key) && (segment->packed | key) % 16 == 0,
                       "a hash is unaligned, or reached outside its GPU");
        strict_push(strict_stream_of(gpu->index, stream),
                    (strict_op){.kind = STRICT_HASH, .src = key, .segment = *segment});
    }
    return leave(ok, err);
}

const ferry_backend strict_backend = {
    .describe = describe,
    .alloc = alloc,
    .free = release,
    .count = count_gpus,
    .open = open_gpu,
    .load_kernels = load_kernels,
    .locate = locate,
    .connect = connect_peer,
    .relax_capture_mode = relax_capture_mode,
    .pin = pin,
    .unpin = unpin,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .sync = sync_device,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_owner = stream_owner,
    .stream_check = stream_check,
    .stream_identify = stream_identify,
    .stream_is_idle = stream_is_idle,
    .stream_sync = stream_sync,
    .stream_wait = stream_wait,
    .event_record = event_record,
    .event_query = event_query,
    .event_sync = event_sync,
    .event_destroy = event_destroy,
    .pool_create = pool_create,
    .pool_trim = pool_trim,
    .pool_alloc = pool_alloc,
    .pool_free = pool_free,
    .copy = copy,
    .zero = zero,
    .copy_to_peer = copy_to_peer,
    .move = move,
    .copy_rows = copy_rows,
    .convert = convert,
    .decode = decode,
    .code_columns = code_columns,
    .columns_workspace = columns_workspace,
    .code_segments = code_segments,
    .hash_segments = hash_segments,
};
