#include "park/changes.h"

#include <errno.h>
#include <sys/random.h>

#include "base/alloc.h"
#include "memory/allocator.h"

/* ---- Hashing ---- */

/* The hash's bound holds only for a key that is random throughout. */
static ferry_status make_key(ferry_parking *parking, ferry_error *err)
{
    char *key = ferry_malloc(1, FERRY_HASH_KEY_BYTES, err);
    if (key == NULL)
        return FERRY_E_NOMEM;
    for (size_t done = 0; done < FERRY_HASH_KEY_BYTES;) {
        const ssize_t got = getrandom(key + done, FERRY_HASH_KEY_BYTES - done, 0);
        if (got < 0 && errno != EINTR) {
            const int code = errno;
            ferry_free(key);
            return ferry_fail_errno(err, code, "cannot make a random key");
        }
        done += got > 0 ? (size_t)got : 0;
    }
    parking->key = (uint64_t *)key;
    return FERRY_OK;
}

/* One device's segments, and room for their digests. */
typedef struct hashing {
    const uint64_t *key;
    ferry_segment *segments;
    ferry_digest *digests;
    size_t count;
} hashing;

static void hash_one(void *context, size_t index)
{
    const hashing *h = context;
    h->segments[index].packed = (uintptr_t)&h->digests[index];
    ferry_hash_segment(&h->segments[index], h->key);
}

/* `memory` has room for the key, and then for the digests. */
static ferry_status run_kernel(const hashing *h, ferry_device *gpu, ferry_stream stream,
                               char *memory, ferry_error *err)
{
    ferry_copy_options options = {.struct_size = sizeof(options), .stream = stream};
    char *digests = memory + FERRY_HASH_KEY_BYTES;
    for (size_t i = 0; i < h->count; i++)
        h->segments[i].packed = (uintptr_t)(digests + i * sizeof(ferry_digest));
    FERRY_TRY(ferry_copy_bytes(memory, h->key, FERRY_HASH_KEY_BYTES, &options, err));
    FERRY_TRY(
        gpu->backend->hash_segments(gpu, stream, h->segments, h->count, (uintptr_t)memory, err));
    options.stream = FERRY_WAITS(park_digests_for_kernel) ? stream : FERRY_STREAM_NONE;
    return ferry_copy_bytes(h->digests, digests, h->count * sizeof(ferry_digest), &options, err);
}

/* Sets `h->count` to 0 if the GPU cannot hash. */
static ferry_status hash_on_gpu(hashing *h, ferry_device *gpu, ferry_stream stream,
                                ferry_error *err)
{
    ferry_allocation memory = ferry_allocation_begin(
        gpu, FERRY_HASH_KEY_BYTES + h->count * sizeof(ferry_digest), FERRY_STREAM_NONE);
    if (!ferry_has_kernels(gpu) || ferry_allocation_make(&memory, gpu, NULL) != FERRY_OK) {
        h->count = 0;
        return FERRY_OK;
    }
    const ferry_status status = run_kernel(h, gpu, stream, memory.memory, err);
    if (status != FERRY_OK)
        (void)gpu->backend->stream_sync(gpu, stream, NULL);
    ferry_allocation_free(&memory, gpu);
    return status;
}

static ferry_status hash_device(ferry_parked_list *list, hashing h, ferry_device *gpu,
                                ferry_stream stream, ferry_error *err)
{
    ferry_parked_segment *const end = list->segments + list->segment_count;
    for (const ferry_parked_segment *s = list->segments; s < end; s++) {
        const ferry_parked_buffer *buffer = &list->buffers[s->buffer];
        if (buffer->gpu == gpu)
            h.segments[h.count++] =
                (ferry_segment){.values = buffer->address + s->offset, .bytes = s->bytes};
    }
    if (h.count > 0)
        FERRY_TRY(gpu != NULL ? hash_on_gpu(&h, gpu, stream, err)
                              : ferry_engine_for_each(h.count, hash_one, &h, err));
    size_t next = 0;
    for (ferry_parked_segment *s = list->segments; next < h.count; s++) {
        if (list->buffers[s->buffer].gpu == gpu) {
            s->digest = h.digests[next++];
            s->is_hashed = true;
        }
    }
    return FERRY_OK;
}

ferry_status ferry_parked_list_hash(ferry_parked_list *list, ferry_parking *parking,
                                    const ferry_streams *streams, ferry_error *err)
{
    if (parking->key == NULL)
        FERRY_TRY(make_key(parking, err));
    const hashing h = {.key = parking->key,
                       .segments =
                           ferry_malloc(list->segment_count + 1, sizeof(ferry_segment), err),
                       .digests = ferry_malloc(list->segment_count + 1, sizeof(ferry_digest), err)};
    ferry_status status = h.segments != NULL && h.digests != NULL
                              ? hash_device(list, h, NULL, NULL, err)
                              : FERRY_E_NOMEM;
    for (size_t i = 0; status == FERRY_OK && i < streams->count; i++)
        status = hash_device(list, h, streams->items[i].gpu, streams->items[i].stream, err);
    ferry_free(h.segments);
    ferry_free(h.digests);
    return status;
}

/* ---- Matching ---- */

/* A packed copy can be unpacked only to memory that is aligned for its dtype. */
static bool can_stand_for(const ferry_parked_segment *old, const ferry_parked_segment *segment,
                          ferry_dtype dtype)
{
    return old->bytes == segment->bytes && (old->dtype == FERRY_U8 || old->dtype == dtype) &&
           memcmp(&old->digest, &segment->digest, sizeof(old->digest)) == 0;
}

/* Equal segments get equal keys, which mix in the dtype so that a search never has far to go. */
static uint64_t key_of(const ferry_parked_list *list, const ferry_parked_segment *segment)
{
    return segment->digest.sums[0] + segment->bytes + list->buffers[segment->buffer].dtype;
}

ferry_status ferry_parked_list_match(ferry_parked_list *list, const ferry_parked_list *old,
                                     ferry_error *err)
{
    ferry_keyed *sorted = ferry_malloc(2 * old->segment_count + 1, sizeof(*sorted), err);
    if (sorted == NULL)
        return FERRY_E_NOMEM;
    size_t count = 0;
    for (size_t i = 0; i < old->segment_count; i++) {
        if (old->segments[i].is_hashed)
            sorted[count++] = (ferry_keyed){.key = key_of(old, &old->segments[i]), .index = i};
    }
    ferry_sort(sorted, sorted + count, count);
    for (size_t i = 0; i < list->segment_count; i++) {
        ferry_parked_segment *s = &list->segments[i];
        const size_t at = ferry_lower_bound(sorted, count, sizeof(*sorted), key_of(list, s));
        if (!s->is_hashed || at == count)
            continue;
        const ferry_parked_segment *found = &old->segments[sorted[at].index];
        if (can_stand_for(found, s, list->buffers[s->buffer].dtype)) {
            s->place = found->place;
            s->packed_bytes = found->packed_bytes;
            s->dtype = found->dtype;
        }
    }
    ferry_free(sorted);
    return FERRY_OK;
}
