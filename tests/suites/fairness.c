/* One transfer does not hold up another: not by a slow file, and not by a busy GPU. */
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "engine/gpu_streams.h"
#include "support/buffer.h"
#include "support/disk.h"
#include "support/schedule.h"
#include "support/strict.h"

enum {
    SLOW_FILES = 3,
    BYTES = 4 << 20,
};

static const int64_t bytes = BYTES;
static atomic_bool is_disk_stuck;
static atomic_int stuck_calls;

static bool stick(void)
{
    stuck_calls++;
    while (is_disk_stuck)
        usleep(100);
    return false;
}

static int stick_on_write(disk_call call)
{
    return call == DISK_WRITE && stick();
}

static ferry_ticket *start_copy(const ferry_pair *pairs, size_t count)
{
    const ferry_copy_options options = on_stream(FERRY_STREAM_NONE);
    ferry_ticket *ticket = NULL;
    OK(ferry_copy_many_async(pairs, count, &options, &ticket, &error));
    return ticket;
}

/* Starts the pairs, and once they are stuck on the disk copies memory both ways. */
static void expect_memory_to_pass(const ferry_pair *slow, size_t count)
{
    buffer on_device = buffer_create(FERRY_PLACE_DEVICE, BYTES);
    buffer sent = buffer_create(FERRY_PLACE_PAGEABLE, BYTES);
    buffer returned = buffer_create(FERRY_PLACE_PAGEABLE, BYTES);
    ferry_ticket *tickets[SLOW_FILES];
    stuck_calls = 0;
    is_disk_stuck = true;
    for (size_t i = 0; i < count; i++)
        tickets[i] = start_copy(&slow[i], 1);
    while (stuck_calls == 0)
        sched_yield();
    usleep(20000); /* for the slow transfers to take all that they can */

    finish(start_copy((ferry_pair[]){buffer_pair(&on_device, 0, &sent, 0, &bytes)}, 1));
    finish(start_copy((ferry_pair[]){buffer_pair(&returned, 0, &on_device, 0, &bytes)}, 1));
    is_disk_stuck = false;
    for (size_t i = 0; i < count; i++)
        finish(tickets[i]);
    disk_set_hook(NULL);
    disk_set_read_hook(NULL);
    disk_set_cache_hook(NULL);
    buffer_destroy(&returned);
    buffer_destroy(&sent);
    buffer_destroy(&on_device);
}

TEST(slow_reads_leave_slots_for_memory)
{
    use_small_staging();
    buffer file = buffer_create(FERRY_PLACE_FILE, BYTES);
    buffer loaded = buffer_create(FERRY_PLACE_DEVICE, (size_t)SLOW_FILES * BYTES);
    const ferry_file_options options = {sizeof(options), .read_mode = FERRY_READ_DIRECT};
    ferry_file *cold = NULL;
    OK(ferry_file_open(ferry_file_path(file.file), &options, &cold, &error));
    ferry_pair pairs[SLOW_FILES];
    for (size_t i = 0; i < SLOW_FILES; i++) {
        pairs[i] = buffer_pair(&loaded, i * BYTES, &file, 0, &bytes);
        pairs[i].src.file = cold;
    }
    disk_set_read_hook(stick);
    expect_memory_to_pass(pairs, SLOW_FILES);
    ferry_file_close(cold);
    buffer_destroy(&loaded);
    buffer_destroy(&file);
}

TEST(slow_writes_leave_slots_for_memory)
{
    use_small_staging();
    buffer saved = buffer_create(FERRY_PLACE_DEVICE, BYTES);
    buffer file = buffer_create(FERRY_PLACE_FILE, (size_t)SLOW_FILES * BYTES);
    ferry_pair pairs[SLOW_FILES];
    for (size_t i = 0; i < SLOW_FILES; i++)
        pairs[i] = buffer_pair(&file, i * BYTES, &saved, 0, &bytes);
    disk_set_hook(stick_on_write);
    expect_memory_to_pass(pairs, SLOW_FILES);
    buffer_destroy(&file);
    buffer_destroy(&saved);
}

TEST(asking_the_page_cache_blocks_no_other_transfer)
{
    skip_unless(!UNDER_EMULATOR); /* where mincore() fails for the library's mapping */
    buffer file = buffer_create(FERRY_PLACE_FILE, BYTES);
    buffer loaded = buffer_create(FERRY_PLACE_DEVICE, BYTES);
    disk_set_cache_hook(stick);
    expect_memory_to_pass((ferry_pair[]){buffer_pair(&loaded, 0, &file, 0, &bytes)}, 1);
    buffer_destroy(&loaded);
    buffer_destroy(&file);
}

static ferry_view on_gpu(int index, const int64_t *size)
{
    strict_lock();
    void *memory = strict_alloc(index, (size_t)*size);
    strict_unlock();
    return (ferry_view){.data = memory, .shape = size, .rank = 1};
}

static void expect_second_gpu_to_finish_first(ferry_place from, int64_t size)
{
    buffer source = buffer_create(from, (size_t)size);
    const ferry_pair pairs[] = {
        {on_gpu(0, &size), buffer_view(&source, 0, &size), .name = "first"},
        {on_gpu(1, &size), buffer_view(&source, 0, &size), .name = "second"}};
    OK(ferry_warm_up(device, &error));
    rig->stall(ferry_dma_stream(device, FERRY_UPWARD, FERRY_BULK_STREAM));
    ferry_ticket *ticket = start_copy(pairs, 2);
    while (ferry_ticket_progress(ticket) < (uint64_t)size)
        FAILS(ferry_ticket_wait(ticket, FERRY_DONE, 1000000, &error), FERRY_E_TIMEOUT, "under way");
    expect_bytes(pairs[1].dst.data, source.model, (size_t)size);
    rig->resume();
    finish(ticket);
    expect_bytes(pairs[0].dst.data, source.model, (size_t)size);
    rig->free(pairs[0].dst.data);
    rig->free(pairs[1].dst.data);
    buffer_destroy(&source);
}

/* Both sizes are more than one link may have in flight. */
TEST(a_transfer_to_two_gpus_uses_both_links_at_once)
{
    skip_unless(rig == &strict_rig);
    if (!UNDER_SANITIZER)
        expect_second_gpu_to_finish_first(FERRY_PLACE_PINNED, 48 * MIB);
    use_small_staging();
    expect_second_gpu_to_finish_first(FERRY_PLACE_PAGEABLE, bytes);
}

static uint64_t staging_after_uploads_to_two_gpus(int second_node)
{
    use_small_staging();
    ferry_gpu(0)->info.numa_node = 0;
    ferry_gpu(1)->info.numa_node = second_node;
    buffer source = buffer_create(FERRY_PLACE_PAGEABLE, BYTES);
    for (int index = 0; index < 2; index++) {
        const ferry_pair pair = {on_gpu(index, &bytes), buffer_view(&source, 0, &bytes),
                                 .name = "w"};
        finish(start_copy(&pair, 1));
        expect_bytes(pair.dst.data, source.model, BYTES);
        rig->free(pair.dst.data);
    }
    buffer_destroy(&source);
    ferry_gpu(0)->info.numa_node = ferry_gpu(1)->info.numa_node = -1;
    return engine_stats().staging_bytes;
}

TEST(each_numa_node_has_staging_of_its_own)
{
    skip_unless(rig == &strict_rig);
    const uint64_t shared = staging_after_uploads_to_two_gpus(0);
    assert_true(shared > 0);
    assert_int_equal(staging_after_uploads_to_two_gpus(1), 2 * shared);
}

static uint64_t chunks_of_upload(const ferry_pair *pair)
{
    ferry_route_stats before = {.struct_size = sizeof(before)};
    ferry_route_stats after = before;
    OK(ferry_route_get_stats(FERRY_ROUTE_UPLOAD, &before, &error));
    OK(ferry_copy_many(pair, 1, NULL, &error));
    OK(ferry_route_get_stats(FERRY_ROUTE_UPLOAD, &after, &error));
    return after.chunks - before.chunks;
}

/* The direct executor counts one chunk, and the staged one several. */
TEST(a_pause_does_not_change_the_executor)
{
    skip_unless(rig->is_gpu);
    const int64_t size = MIB;
    buffer to = buffer_create(FERRY_PLACE_DEVICE, MIB);
    buffer from = buffer_create(FERRY_PLACE_PAGEABLE, MIB);
    const ferry_pair pair = buffer_pair(&to, 0, &from, 0, &size);
    usleep(5000);
    const uint64_t after_pause = chunks_of_upload(&pair);
    for (int i = 0; i < 5; i++)
        assert_int_equal(chunks_of_upload(&pair), after_pause);
    buffer_destroy(&from);
    buffer_destroy(&to);
}

SUITE(fairness, CASE(slow_reads_leave_slots_for_memory), CASE(slow_writes_leave_slots_for_memory),
      CASE(asking_the_page_cache_blocks_no_other_transfer),
      CASE(a_transfer_to_two_gpus_uses_both_links_at_once),
      CASE(each_numa_node_has_staging_of_its_own), CASE(a_pause_does_not_change_the_executor))
