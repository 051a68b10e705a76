/* What only the real driver has. */
#include <cuda_runtime_api.h>
#include <pthread.h>

#include "backend/cuda/driver.h"
#include "backend/device.h"
#include "support/feed.h"

#define CUDA(call) assert_int_equal((call), cudaSuccess)

static const int64_t large = 5000000;

static void round_trip_through(void *there, ferry_stream stream)
{
    enum {
        PARTS = 50
    };
    static const int64_t part = 9999;
    const ferry_copy_options options = on_stream(stream);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    buffer back = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    OK(ferry_copy_bytes(there, src.memory, src.bytes, &options, &error));
    ferry_pair pairs[PARTS];
    for (size_t i = 0; i < PARTS; i++) {
        pairs[i] = buffer_pair(&back, i * 10000, &src, i * 100000 + 1, &part);
        pairs[i].src.data = there;
    }
    OK(ferry_copy_many(pairs, PARTS, &options, &error));
    buffer_destroy(&src);
    buffer_destroy(&back);
}

TEST(the_kernels_load)
{
    skip_unless(rig == &cuda_rig);
    OK(ferry_warm_up(device, &error));
    assert_true(device->has_kernels && device->can_move);
}

TEST(pool_and_managed_memory_on_each_kind_of_stream)
{
    skip_unless(rig == &cuda_rig);
    void *pooled = NULL;
    void *managed = NULL;
    CUDA(cudaMallocAsync(&pooled, (size_t)large, cudaStreamPerThread));
    CUDA(cudaMallocManaged(&managed, (size_t)large, cudaMemAttachGlobal));
    round_trip_through(pooled, cudaStreamPerThread);
    round_trip_through(managed, cudaStreamLegacy);
    CUDA(cudaFreeAsync(pooled, cudaStreamPerThread));
    CUDA(cudaFree(managed));
}

TEST(the_default_stream_stands_for_all_blocking_streams)
{
    skip_unless(rig == &cuda_rig);
    OK(ferry_warm_up(device, &error));
    cudaStream_t blocking = NULL;
    CUDA(cudaStreamCreate(&blocking));
    buffer src = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    buffer dst = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    rig->stall(blocking);
    rig->queue_fill(blocking, src.memory, 7, src.bytes);
    memset(src.model, 7, src.bytes);

    const ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &large);
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(&pair, 1, NULL, &ticket, &error));
    const ferry_status early = ferry_ticket_wait(ticket, FERRY_DONE, 20000000, NULL);
    rig->resume();
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
    assert_int_equal(early, FERRY_E_TIMEOUT);
    CUDA(cudaStreamDestroy(blocking));
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

static uint64_t reserved_by(cudaMemPool_t pool)
{
    uint64_t bytes = 0;
    CUDA(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &bytes));
    return bytes;
}

static cudaMemPool_t pool_of(const void *memory)
{
    cudaMemPool_t pool = NULL;
    CUpointer_attribute question = CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
    assert_int_equal(
        ferry_cu.PointerGetAttributes(1, &question, (void *[]){&pool}, (uintptr_t)memory), 0);
    return pool;
}

TEST(scratch_keeps_its_own_pool_until_it_is_trimmed_and_overflows_to_the_shared_one)
{
    skip_unless(rig == &cuda_rig);
    void *blocks[3];
    const size_t sizes[] = {100 * MIB, 200 * MIB, 1024 * MIB};
    for (int i = 0; i < 3; i++)
        OK(ferry_scratch_alloc(device, sizes[i], NULL, &blocks[i], &error));
    cudaMemPool_t shared = NULL;
    cudaMemPool_t own = pool_of(blocks[0]);
    CUDA(cudaDeviceGetDefaultMemPool(&shared, 0));
    assert_true(own != shared && pool_of(blocks[2]) == shared);

    OK(ferry_scratch_free(device, blocks[0], cudaStreamPerThread, &error));
    for (int i = 1; i < 3; i++)
        OK(ferry_scratch_free(device, blocks[i], NULL, &error));
    CUDA(cudaDeviceSynchronize());
    assert_true(reserved_by(own) >= 300 * MIB && reserved_by(shared) == 0);
    ferry_scratch_trim(device);
    assert_int_equal(reserved_by(own), 0);
}

typedef struct holdings {
    void *scratch;
    ferry_prefetcher *prefetcher;
    ferry_minibatch *minibatch;
    ferry_status freed;
    ferry_status released;
} holdings;

static void *give_back(void *context)
{
    holdings *h = context;
    h->freed = ferry_scratch_free(device, h->scratch, cudaStreamPerThread, NULL);
    h->released = ferry_prefetcher_give_back(h->prefetcher, h->minibatch, NULL);
    return NULL;
}

TEST(what_was_taken_for_a_per_thread_stream_goes_back_only_from_that_thread)
{
    skip_unless(rig == &cuda_rig);
    feed f = feed_create(FERRY_PLACE_PAGEABLE, 1000, 1);
    holdings h = {0};
    OK(ferry_scratch_alloc(device, 1000, cudaStreamPerThread, &h.scratch, &error));
    OK(ferry_prefetcher_create(device, feed_produce, &f, NULL, &h.prefetcher, &error));
    OK(ferry_prefetcher_next(h.prefetcher, cudaStreamPerThread, FERRY_FOREVER, &h.minibatch,
                             &error));
    pthread_t other;
    pthread_create(&other, NULL, give_back, &h);
    pthread_join(other, NULL);
    assert_true(h.freed == FERRY_E_INVALID && h.released == FERRY_E_INVALID);
    give_back(&h);
    assert_true(h.freed == FERRY_OK && h.released == FERRY_OK);
    ferry_prefetcher_destroy(h.prefetcher);
    feed_destroy(&f);
}

static void *copy_with_no_context(void *pair)
{
    CUcontext popped = NULL;
    const bool copied = ferry_copy_many(pair, 1, NULL, NULL) == FERRY_OK;
    return copied && ferry_cu.CtxPopCurrent(&popped) == CUDA_ERROR_INVALID_CONTEXT ? pair : NULL;
}

TEST(a_thread_with_no_context_is_left_with_none)
{
    skip_unless(rig == &cuda_rig);
    buffer src = buffer_create(FERRY_PLACE_PAGEABLE, (size_t)large);
    buffer dst = buffer_create(FERRY_PLACE_DEVICE, (size_t)large);
    ferry_pair pair = buffer_pair(&dst, 0, &src, 0, &large);
    pthread_t thread;
    void *result = NULL;
    pthread_create(&thread, NULL, copy_with_no_context, &pair);
    pthread_join(thread, &result);
    assert_non_null(result);
    buffer_destroy(&dst);
    buffer_destroy(&src);
}

SUITE(cuda, CASE(scratch_keeps_its_own_pool_until_it_is_trimmed_and_overflows_to_the_shared_one),
      CASE(what_was_taken_for_a_per_thread_stream_goes_back_only_from_that_thread),
      CASE(the_kernels_load), CASE(pool_and_managed_memory_on_each_kind_of_stream),
      CASE(the_default_stream_stands_for_all_blocking_streams),
      CASE(a_thread_with_no_context_is_left_with_none))
