// Gather and scatter by index. The rows are numbered as one sequence of words, which the warps take
// in turns, so the grid may be of any size and short rows leave no thread idle.
#include "backend/row_copy.h"

namespace
{

constexpr unsigned warp_size = 32;
constexpr unsigned words_per_warp = warp_size * FERRY_ROW_WORDS_PER_THREAD;

template <typename Word> __device__ Word *row_address(const ferry_row_end &end, uint64_t row)
{
    const int64_t chosen =
        end.index != nullptr ? __ldg(end.index + row) : static_cast<int64_t>(row);
    return reinterpret_cast<Word *>(end.base + chosen * end.stride);
}

template <typename Word> __device__ void copy_words(const ferry_row_copy &copy)
{
    const uint64_t row_words = copy.row_bytes / sizeof(Word);
    const uint64_t words = copy.count * row_words;
    const uint64_t warp = (blockIdx.x * blockDim.x + threadIdx.x) / warp_size;
    const uint64_t step = uint64_t{gridDim.x} * blockDim.x * FERRY_ROW_WORDS_PER_THREAD;

    for (uint64_t first = warp * words_per_warp + threadIdx.x % warp_size; first < words;
         first += step) {
        // Each step is issued for all of a thread's words before the next, to hide the link's
        // latency. A word past the end reads the last one again, and is not stored.
        const Word *from[FERRY_ROW_WORDS_PER_THREAD];
        Word *to[FERRY_ROW_WORDS_PER_THREAD];
        Word loaded[FERRY_ROW_WORDS_PER_THREAD];
#pragma unroll
        for (unsigned i = 0; i < FERRY_ROW_WORDS_PER_THREAD; i++) {
            const uint64_t word = min(first + i * warp_size, words - 1);
            const uint64_t row = word / row_words;
            from[i] = row_address<Word>(copy.src, row) + (word - row * row_words);
            to[i] = row_address<Word>(copy.dst, row) + (word - row * row_words);
        }
#pragma unroll
        for (unsigned i = 0; i < FERRY_ROW_WORDS_PER_THREAD; i++)
            loaded[i] = *from[i];
#pragma unroll
        for (unsigned i = 0; i < FERRY_ROW_WORDS_PER_THREAD; i++) {
            if (first + i * warp_size < words)
                *to[i] = loaded[i];
        }
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(FERRY_ROW_THREADS)
    ferry_index_rows(const ferry_row_copy copy)
{
    const uint64_t all_bits =
        copy.dst.base | copy.dst.stride | copy.src.base | copy.src.stride | copy.row_bytes;
    if (all_bits % sizeof(uint4) == 0)
        copy_words<uint4>(copy);
    else
        copy_words<uint32_t>(copy);
}
