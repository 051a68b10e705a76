/* The names that the manual's C fragments and tables take for granted, for manual.sh. */
#ifndef TESTS_MANUAL_NAMES_H
#define TESTS_MANUAL_NAMES_H

#include <stdio.h>

#include <tensorferry/ferry.h>
#include <tensorferry/reduce.h>

typedef struct communicator *MPI_Comm;
extern MPI_Comm MPI_COMM_WORLD;

extern ferry_error err;
extern ferry_status status;
extern ferry_device *device, *gpu;
extern ferry_place place;
extern ferry_stream stream, compute, kernels;
extern ferry_ticket *ticket, *mark, *filled, *computed;

extern void *on_gpu, *on_host, *memory, *output, *filter, *loader, *store, *user_data, *weights;
extern void *buffer, *destinations[];
extern const void *input, *pointer;
extern const char *name, *path, *names[];
extern size_t bytes, count, layers, ranks, size, weight_bytes, filter_bytes;
extern uint64_t page_bytes, gpu_page, gpu_pages, host_page, host_pages, shards[];
extern int bits, rank;
extern int64_t rows, row_count, share, shape[FERRY_MAX_LEVELS], strides[FERRY_MAX_RANK], whole[];

extern ferry_dtype dtype;
extern ferry_view view, dst, src, residual, new_residual, *views, *gradients;
extern ferry_slice slice, columns;
extern ferry_pair *pairs;
extern ferry_entry *entries;
extern ferry_layout layout;
extern ferry_form form;
extern ferry_matrix matrix;
extern ferry_buffer *buffers;

extern ferry_allocator allocator;
extern ferry_config config;
extern ferry_copy_options copy_options;
extern ferry_file_options file_options;
extern ferry_layout_options layout_options;
extern ferry_pinned_stats pinned_stats;
extern ferry_scratch_stats scratch_stats;
extern ferry_sync_request request;
extern ferry_sync_hook hook;

extern ferry_batch *batch;
extern ferry_checkpoint *checkpoint;
extern ferry_copy_plan *swap_in;
extern ferry_gpu_region *region;
extern ferry_lane *up, *down;
extern ferry_parking *parking;
extern ferry_prefetcher *prefetcher;
extern ferry_reducer *reducer;
extern ferry_stash *stash;
extern ferry_tensor *tensor, *tensors[];
extern ferry_transferer *transferer;

void consume(const char *name, const ferry_tensor *tensor);
void launch_kernel(ferry_stream stream, void *on_gpu);
ferry_status produce(void *loader, ferry_minibatch *minibatch, ferry_error *err);
ferry_status read_range(void *store, uint64_t offset, void *memory, size_t bytes, ferry_error *err);

#ifdef __cplusplus /* what a name means on one page alone */
namespace page_saving
{
extern ferry_view on_gpu, on_host;
}
#endif

#endif
