/* The kernel that stands in for a model's step. */
#ifndef BENCH_COMPUTE_H
#define BENCH_COMPUTE_H

#include <tensorferry/device.h>

FERRY_BEGIN_DECLS

void bench_launch_compute(ferry_stream stream, int multiprocessors, const uint64_t *words,
                          size_t count, uint64_t duration_ns, uint64_t *sum);

FERRY_END_DECLS

#endif
