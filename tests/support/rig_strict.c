/* The strict device as its user drives it. New streams and memory are on GPU 0. */
#include "support/harness.h"

#include "backend/device.h"
#include "support/strict.h"

static bool start(void)
{
    ferry_use_gpu_backend(&strict_backend);
    return true;
}

static void *alloc(size_t bytes)
{
    strict_lock();
    void *memory = strict_alloc(0, bytes);
    strict_unlock();
    return memory;
}

static void release(void *memory)
{
    strict_lock();
    strict_free(memory);
    strict_unlock();
}

static void copy(void *dst, const void *src, size_t bytes)
{
    strict_lock();
    memcpy(strict_resolve((uintptr_t)dst, bytes, true), strict_resolve((uintptr_t)src, bytes, true),
           bytes);
    strict_unlock();
}

static const char *audit(void)
{
    strict_lock();
    strict_require(strict_live_allocations() == 0, "device memory was leaked");
    strict_require(strict_live_pins() == 0, "memory was left pinned");
    strict_require(strict_live_handles() == 0, "a stream, an event or queued work was left");
    const char *violation = strict_take_violation();
    strict_unlock();
    return violation;
}

ferry_stream strict_stream_on(int gpu)
{
    strict_lock();
    ferry_stream stream = strict_stream_create(gpu);
    strict_unlock();
    return stream;
}

static ferry_stream stream_create(void)
{
    return strict_stream_on(0);
}

static strict_stream *stream_of(ferry_stream handle)
{
    return handle != NULL ? handle : strict_stream_of(0, NULL);
}

static void stream_destroy(ferry_stream stream)
{
    strict_lock();
    strict_stream_destroy(stream);
    strict_unlock();
}

static void stream_sync(ferry_stream stream)
{
    strict_lock();
    strict_drain(stream_of(stream));
    strict_unlock();
}

static void push(ferry_stream stream, strict_op op)
{
    strict_lock();
    strict_is_stalled |= op.kind == STRICT_STALL;
    strict_push(stream_of(stream), op);
    strict_unlock();
}

static void stall(ferry_stream stream)
{
    push(stream, (strict_op){.kind = STRICT_STALL});
}

static bool fails_on_resuming;

static void stall_and_fail(ferry_stream stream)
{
    stall(stream);
    fails_on_resuming = true;
}

static void resume(void)
{
    if (fails_on_resuming)
        strict_break();
    strict_lock();
    strict_is_stalled = false;
    strict_unlock();
}

static void queue_fill(ferry_stream stream, void *on_device, int value, size_t bytes)
{
    push(stream, (strict_op){.kind = STRICT_FILL,
                             .dst = (uintptr_t)on_device,
                             .src = (uint64_t)value,
                             .count = bytes});
}

static void queue_copy(ferry_stream stream, void *dst, const void *src, size_t bytes)
{
    push(stream,
         (strict_op){
             .kind = STRICT_COPY, .dst = (uintptr_t)dst, .src = (uintptr_t)src, .count = bytes});
}

static void capture_begin(ferry_stream stream)
{
    strict_lock();
    strict_drain(stream_of(stream));
    stream_of(stream)->is_capturing = true;
    strict_unlock();
}

static void capture_launch(ferry_stream stream)
{
    strict_lock();
    stream_of(stream)->is_capturing = false;
    strict_unlock();
}

static void capture_end(ferry_stream stream)
{
    strict_lock();
    strict_require(stream_of(stream)->first == NULL, "work was put into a graph capture");
    strict_unlock();
    capture_launch(stream);
}

const test_rig strict_rig = {
    .name = "strict",
    .is_gpu = true,
    .start = start,
    .alloc = alloc,
    .free = release,
    .copy = copy,
    .audit = audit,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_sync = stream_sync,
    .stall = stall,
    .resume = resume,
    .queue_fill = queue_fill,
    .queue_copy = queue_copy,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .capture_launch = capture_launch,
    .stall_and_fail = stall_and_fail,
};
