/* The arithmetic of the nearest-neighbour example, for memory on one device. */
#ifndef EXAMPLES_NEAREST_H
#define EXAMPLES_NEAREST_H

#include <tensorferry/device.h>

#ifdef __CUDACC__
#define ON_EITHER __host__ __device__
#else
#define ON_EITHER
#endif

FERRY_BEGIN_DECLS

enum {
    DIMENSIONS = 16
};

static inline ON_EITHER int32_t nearest_to(const float *query, const float *base,
                                           int64_t base_count)
{
    int32_t best = 0;
    float least = 0;
    for (int32_t row = 0; row < base_count; row++) {
        float distance = 0;
        for (int i = 0; i < DIMENSIONS; i++) {
            const float difference = query[i] - base[(int64_t)row * DIMENSIONS + i];
            distance += difference * difference;
        }
        if (row == 0 || distance < least) {
            best = row;
            least = distance;
        }
    }
    return best;
}

/* Queues nearest_to() for each query. False if the kernel could not be launched. */
bool label_on_gpu(ferry_stream stream, const float *queries, int64_t count, const float *base,
                  int64_t base_count, int32_t *labels);

FERRY_END_DECLS

#endif
