#include "nearest.h"

static __global__ void label(const float *queries, int64_t count, const float *base,
                             int64_t base_count, int32_t *labels)
{
    const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < count)
        labels[i] = nearest_to(queries + i * DIMENSIONS, base, base_count);
}

bool label_on_gpu(ferry_stream stream, const float *queries, int64_t count, const float *base,
                  int64_t base_count, int32_t *labels)
{
    const unsigned blocks = static_cast<unsigned>((count + 127) / 128);
    label<<<blocks, 128, 0, static_cast<cudaStream_t>(stream)>>>(queries, count, base, base_count,
                                                                 labels);
    return cudaGetLastError() == cudaSuccess;
}
