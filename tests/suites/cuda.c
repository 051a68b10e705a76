/* What only the real driver has. */
#include <cuda_runtime_api.h>
#include <pthread.h>

#include "backend/cuda/driver.h"
#include "backend/device.h"
#include "support/buffer.h"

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

TEST(the_kernel_loads)
{
    skip_unless(rig == &cuda_rig);
    OK(ferry_warm_up(device, &error));
    assert_true(device->can_move);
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
    OK(ferry_copy_async(&pair, 1, NULL, &ticket, &error));
    const ferry_status early = ferry_ticket_wait(ticket, FERRY_DONE, 20000000, NULL);
    rig->resume();
    OK(ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, &error));
    ferry_ticket_release(ticket);
    assert_int_equal(early, FERRY_E_TIMEOUT);
    CUDA(cudaStreamDestroy(blocking));
    buffer_destroy(&dst);
    buffer_destroy(&src);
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

SUITE(cuda, CASE(the_kernel_loads), CASE(pool_and_managed_memory_on_each_kind_of_stream),
      CASE(the_default_stream_stands_for_all_blocking_streams),
      CASE(a_thread_with_no_context_is_left_with_none))
