/* The CUDA back end's entries, as described in backend.h. */
#ifndef FERRY_BACKEND_CUDA_OPERATIONS_H
#define FERRY_BACKEND_CUDA_OPERATIONS_H

#include "backend/cuda/context.h"

/* memory.c */
ferry_status ferry_cuda_check_alloc(const ferry_device *device, const char *call, CUresult result,
                                    size_t bytes, ferry_error *err);
ferry_status ferry_cuda_locate(uint64_t address, ferry_region *region, ferry_error *err);
ferry_status ferry_cuda_alloc(ferry_device *device, size_t bytes, void **memory, ferry_error *err);
void ferry_cuda_free(ferry_device *device, void *memory, size_t bytes);
ferry_status ferry_cuda_pin(ferry_device *device, void *memory, size_t bytes, ferry_error *err);
ferry_status ferry_cuda_unpin(ferry_device *device, void *memory, ferry_error *err);

/* stream.c */
ferry_status ferry_cuda_stream_create(ferry_device *device, ferry_stream *stream, ferry_error *err);
void ferry_cuda_stream_destroy(ferry_device *device, ferry_stream stream);
ferry_status ferry_cuda_stream_owner(ferry_stream stream, int *gpu, ferry_error *err);
ferry_status ferry_cuda_stream_check(ferry_device *device, ferry_stream stream, ferry_error *err);
ferry_status ferry_cuda_stream_identify(ferry_device *device, ferry_stream stream, uint64_t *id,
                                        ferry_error *err);
bool ferry_cuda_stream_is_idle(ferry_device *device, ferry_stream stream);
ferry_status ferry_cuda_stream_sync(ferry_device *device, ferry_stream stream, ferry_error *err);
ferry_status ferry_cuda_copy(ferry_device *device, ferry_stream stream, uint64_t dst, uint64_t src,
                             size_t bytes, ferry_error *err);
ferry_status ferry_cuda_copy_to_peer(ferry_device *device, ferry_stream stream, ferry_device *peer,
                                     uint64_t dst, uint64_t src, size_t bytes, ferry_error *err);

/* event.c */
ferry_status ferry_cuda_event_record(ferry_device *device, ferry_stream stream, ferry_event *event,
                                     ferry_error *err);
ferry_status ferry_cuda_stream_wait(ferry_device *device, ferry_stream stream, ferry_event event,
                                    ferry_error *err);
ferry_status ferry_cuda_event_query(ferry_device *device, ferry_event event, bool *has_happened,
                                    ferry_error *err);
void ferry_cuda_event_destroy(ferry_device *device, ferry_event event);
void ferry_cuda_event_sync(ferry_device *device, ferry_event event);

/* pool.c */
bool ferry_cuda_has_pools(const ferry_device *device);
ferry_status ferry_cuda_pool_create(ferry_device *device, uint64_t keep_bytes,
                                    ferry_driver_pool *pool, ferry_error *err);
ferry_status ferry_cuda_pool_trim(ferry_device *device, ferry_driver_pool pool, uint64_t keep_bytes,
                                  ferry_error *err);
ferry_status ferry_cuda_pool_alloc(ferry_device *device, ferry_driver_pool pool,
                                   ferry_stream stream, size_t bytes, void **memory,
                                   ferry_error *err);
ferry_status ferry_cuda_pool_free(ferry_device *device, ferry_stream stream, void *memory,
                                  ferry_error *err);

/* kernels.c */
ferry_status ferry_cuda_load_kernels(ferry_device *device, ferry_error *err);
ferry_status ferry_cuda_move(ferry_device *device, ferry_stream stream, const ferry_move *table,
                             size_t count, ferry_error *err);
ferry_status ferry_cuda_convert(ferry_device *device, ferry_stream stream, const ferry_box *box,
                                ferry_error *err);
ferry_status ferry_cuda_code_segments(ferry_device *device, ferry_stream stream,
                                      ferry_segment_step step, const ferry_segment *segments,
                                      size_t count, ferry_error *err);

/* quantize.c */
ferry_status ferry_cuda_code_columns(ferry_device *device, ferry_stream stream,
                                     const ferry_columns *columns, uint64_t workspace,
                                     ferry_error *err);
size_t ferry_cuda_columns_workspace(ferry_device *device, const ferry_columns *columns);

#endif
