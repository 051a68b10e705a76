#!/usr/bin/env bash
# Removes each wait from a copy of the library in turn. The tests that guard it must then fail on the
# strict device, having passed before.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r "$root"/{CMakeLists.txt,README.md,bench,cli,cmake,docs,examples,include,src,tests} "$copy"
cd "$copy"
cmake -S . -B build -G Ninja -DFERRY_TESTS=ON -DFERRY_CUDA=OFF -DFERRY_MPI=OFF -DCMAKE_BUILD_TYPE=Debug >/dev/null
unnoticed=0

build() { cmake --build build --target ferry_tests >log 2>&1 || { cat log && exit 1; }; }
run() { (TMPDIR=$copy timeout 60 build/ferry_tests strict "$1" || exit) >log 2>&1; }

# remove FILE OLD NEW TEST...
remove() {
    local file=src/$1 old=$2 new=$3 text
    shift 3
    text=$(<"$file")
    [[ $text == *"$old"* ]] || { echo "$file no longer has: $old" && exit 1; }
    build
    for test; do
        run "$test" && grep -qF "OK ] ${test#*.}" log || { echo "$test does not pass" && exit 1; }
    done
    printf '%s\n' "${text/"$old"/"$new"}" >"$file"
    build
    for test; do
        if run "$test"; then
            echo "UNNOTICED by $test: $old"
            unnoticed=$((unnoticed + 1))
        else
            echo "noticed by $test"
        fi
    done
    printf '%s\n' "$text" >"$file"
}

remove copy/lane.c 'if (tail != NULL && status != FERRY_E_TIMEOUT)' 'if (false)' \
    lane_order.a_wait_with_no_mark_covers_all_that_was_queued
remove copy/lane.c 'stream != NULL ? await_kernels' 'false ? await_kernels' \
    lane_order.waiting_for_a_lane_covers_kernels_on_its_stream
remove copy/lane.c 'must_wait ? FERRY_IS_DONE :' 'false ? FERRY_IS_DONE :' \
    lane_order.copies_on_a_lane_take_effect_in_order
remove copy/lane.c 'streams.count = lane->stream != NULL;' 'streams.count = 0;' \
    lane_order.a_copy_follows_a_kernel_on_the_lanes_stream
remove copy/lane.c 'ferry_ticket_order_stream(tail, own, err)' 'FERRY_OK' \
    lane_order.a_kernel_on_the_lanes_stream_follows_its_copies
remove engine/dependencies.c 'job->reached & allowed & possible' 'job->reached & possible' \
    lane_order.a_mark_covers_what_is_before_it_and_nothing_after \
    lane_order.a_mark_frees_the_sources_before_it
remove engine/job.c 'if (!ferry_job_is_done(job->awaited))' 'if (false)' \
    lane_order.the_download_lane_follows_a_compute_mark \
    lane_order.the_upload_lane_follows_a_compute_mark \
    lane_order.one_lane_follows_the_other \
    lane_order.marks_and_copies_cross_between_gpus \
    lane_order.downloads_finish_while_large_uploads_wait_on_stalled_compute
remove engine/ticket.c 'ferry_job_add_gate(job, gpu, stream, err)' 'FERRY_OK' \
    lane_order.one_compute_mark_orders_the_host_two_lanes_and_a_stream
remove engine/scheduler.c 'i < job->gate_count;' 'i < 0;' \
    lane_order.one_compute_mark_orders_the_host_two_lanes_and_a_stream
remove engine/scheduler.c 'plan_visit(job->leader, &to_visit);' '' \
    lane_order.a_stream_follows_the_mark_of_a_lane
remove engine/scheduler.c 'plan_visit(job->awaited, &to_visit);' '' \
    lane_order.a_kernel_on_the_lanes_stream_follows_its_compute_marks

remove prefetch/prefetcher.c 'FERRY_TRY(ferry_ticket_order_stream(upload, stream, err));' '' \
    prefetch.the_consumers_stream_waits_for_the_upload
remove prefetch/prefetcher.c 'if (s->minibatch.reads_callers_memory)' 'if (false)' \
    prefetch.minibatches_of_changing_shapes_arrive_in_order_and_then_the_end
remove prefetch/prefetcher.c '(void)p->device->backend->stream_sync(p->device, s->stream, NULL);' ';' \
    prefetch.destroying_waits_for_the_consumers_stream
remove prefetch/minibatch.c 'if (minibatch->use_before_upload != NULL)' 'if (false)' \
    prefetch.a_released_buffer_is_not_reused_before_the_stream_has_passed_it
remove prefetch/minibatch.c 'gpu->backend->event_sync(gpu, *use);' '' \
    prefetch.a_buffer_is_not_replaced_before_the_stream_has_passed_it \
    prefetch.destroying_waits_for_the_consumers_stream
remove prefetch/minibatch.c 'FERRY_TRY(reclaim_upload(minibatch, lane, err));' \
    'FERRY_TRY(ferry_job_create(NULL, 2, &minibatch->upload, err));' \
    prefetch.pinned_memory_is_not_refilled_before_it_is_uploaded

remove memory/device_pool.c '&& depot->spares[i].stream_id == stream_id' '' \
    scratch.a_block_is_not_reused_before_its_stream_has_passed_it
remove memory/device_pool.c 'FERRY_TRY(ferry_stream_follow(gpu, depot->meeting_point, stream, err));' '' \
    scratch.a_block_waits_for_the_stream_that_frees_it
remove memory/device_pool.c \
    'FERRY_TRY(ferry_stream_follow(gpu, depot->meeting_point, allocation->stream, err));' '' \
    scratch.a_block_waits_for_the_stream_that_took_it
remove memory/device_pool.c 'FERRY_TRY(gpu->backend->stream_wait(gpu, stream, oldest->freed, err));' '' \
    scratch.a_block_is_reused_on_its_stream_at_once_but_trimmed_only_after_it
remove memory/scratch.c 'FERRY_TRY(ferry_stream_follow(device, a->stream, stream, err));' ';' \
    scratch.a_gpu_with_no_pools_waits_instead
remove memory/scratch.c '(void)device->backend->stream_sync(device, settled.allocation.stream, NULL);' \
    ';' scratch.a_gpu_with_no_pools_waits_instead

remove copy/placement.c 'if (region.place == FERRY_PLACE_PINNED)' 'if (false)' \
    placement.a_result_on_the_host_is_ready_to_read
remove copy/placement.c '.stream = options->stream}' '.stream = FERRY_STREAM_NONE}' \
    placement.a_temporary_is_filled_and_released_in_stream_order
remove copy/placement.c 'ferry_copy(dst, &tensor->view, options, err)' \
    'ferry_copy(dst, &tensor->view, NULL, err)' \
    placement.an_output_is_not_uploaded_and_is_copied_out_after_the_stream

remove engine/engine.c 'if (!gpu->backend->stream_is_idle(gpu, streams->items[i].stream))' \
    'if (false)' order.a_download_sees_what_the_stream_wrote_before_it \
    order.a_blocking_upload_waits_for_the_stream \
    order.pinned_memory_is_read_after_the_default_stream_even_by_the_host
remove engine/dispatch.c 'if (flight->job == job)' 'if (false)' \
    order.a_stream_ordered_after_a_ticket_sees_its_data
remove plan/footprint.c 'i < plan->claim_count;' 'i < 0;' \
    convert.conversions_on_a_lane_take_effect_in_order
remove engine/gpu_streams.c 'memory + turn * docks->bytes' 'memory' \
    convert.views_of_many_chunks

remove direct/codec_pipeline.c 'follow(c, c->kernel_stream, c->callers_stream, err)' 'FERRY_OK' \
    quantize_calls.the_dedicated_stream_follows_the_callers
remove direct/codec_pipeline.c 'FERRY_TRY(follow(c, c->dma_stream, c->kernel_stream, err));' '' \
    quantize_calls.calls_back_to_back_keep_their_order_and_their_scratch
remove direct/codec_pipeline.c 'FERRY_TRY(backend->stream_wait(c->gpu, filler, *emptied, err));' '' \
    quantize_calls.every_way_of_starting_gives_the_same
remove direct/codec_pipeline.c 'FERRY_TRY(follow(c, emptier, filler, err));' '' \
    quantize_calls.quantizing_is_work_on_the_stream
remove direct/codec_pipeline.c 'FERRY_TRY(follow(c, c->kernel_stream, c->dma_stream, err));' '' \
    quantize_calls.quantizing_is_work_on_the_stream
remove direct/codec_pipeline.c 'FERRY_TRY(follow(c, *twin, c->dma_stream, err));' '' \
    offload.a_change_of_streams_does_not_overtake_the_callers
remove direct/codec_pipeline.c 'ferry_job_add_gate(job, c->gpu, c->dma_stream, err)' 'FERRY_OK' \
    quantize_calls.quantizing_is_work_on_the_stream
remove quantize/host.c 'start(job, streams, err)' 'start(job, NULL, err)' \
    quantize_calls.the_host_waits_for_a_stream_that_fills_pinned_values
remove engine/host_task.c 'start(job, streams, err)' 'start(job, NULL, err)' \
    offload.offloading_follows_the_stream
remove collective/allreduce.c 'ferry_ticket_wait(r->mark, FERRY_DONE, FERRY_FOREVER, err)' 'FERRY_OK' \
    reduce.a_step_in_the_background_follows_the_stream

[ "$unnoticed" = 0 ]
