/* Spans for a profiler's timeline, in the NVTX domain "TensorFerry". */
#ifndef FERRY_BASE_TRACE_H
#define FERRY_BASE_TRACE_H

#include <stdint.h>

typedef uint64_t ferry_trace_span;

/* Costs next to nothing without a profiler. `name` is read during the call. */
ferry_trace_span ferry_trace_begin(const char *name, uint64_t bytes);

/* Any thread may end a span. A span of 0 is ignored. */
void ferry_trace_end(ferry_trace_span span);

#endif
