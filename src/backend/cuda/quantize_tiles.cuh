/*
 * Columns that fit in shared memory. A block loads a tile of whole columns in the order of memory,
 * whatever their height, and reads or writes each value once.
 */

enum {
    TILE_QUADS_IN_FLIGHT = 16 / sizeof(real)
};

extern __shared__ real tile_values[];

DEVICE real &in_tile(uint32_t index)
{
    return tile_values[ferry_tile_place(index)];
}

/* Calls `begin(state, places)` for a few quads of the tile, and then `end` for the same. */
template <bool IS_ALIGNED, typename state, typename B, typename E>
DEVICE void each_quad(uint32_t count, B begin, E end)
{
    const uint32_t stride = FERRY_QUAD * blockDim.x;
    auto where = places<IS_ALIGNED, uint32_t>::of(threadIdx.x, blockDim.x, count);
#pragma unroll 1
    for (; where.has(0); where = where.moved(TILE_QUADS_IN_FLIGHT * stride)) {
        state states[TILE_QUADS_IN_FLIGHT];
#pragma unroll
        for (int q = 0; q < TILE_QUADS_IN_FLIGHT; q++)
            begin(states[q], where.moved(q * stride));
#pragma unroll
        for (int q = 0; q < TILE_QUADS_IN_FLIGHT; q++)
            end(states[q], where.moved(q * stride));
    }
}

/* Calls `f(column, word's address, index of its first value, end of its column's values)`. */
template <typename F>
DEVICE void each_word(const ferry_column_launch &l, const ferry_columns &tile, F f)
{
    const uint32_t rows = (uint32_t)tile.rows;
    const uint32_t count = (uint32_t)tile.count;
#pragma unroll 1
    for (uint32_t index = threadIdx.x;; index += blockDim.x) {
        uint32_t column = index;
        const uint32_t at = ferry_take_digit(column, l.words);
        if (column * rows >= count)
            return;
        f(column, (word *)tile.packed + (index + (column + 1) * FERRY_HEADER_WORDS),
          column * rows + at, min((column + 1) * rows, count));
    }
}

template <typename stored, bool IS_ALIGNED> DEVICE void load_tile(const ferry_columns &tile)
{
    each_quad<IS_ALIGNED, inputs<stored>>((uint32_t)tile.count,
                                          [&](auto &in, auto where) { in.load(tile, where); },
                                          [&](auto &in, auto where) {
                                              EACH_OF_QUAD(i)
                                              {
                                                  if (where.has(i))
                                                      in_tile(where[i]) = in.sum(tile, i);
                                              }
                                          });
}

DEVICE void choose_ranges(const ferry_column_launch &l, const ferry_columns &tile, coder *coders)
{
    const uint32_t column = threadIdx.x >> (__ffs(l.column_threads) - 1);
    const uint32_t rank = threadIdx.x & (l.column_threads - 1);
    const uint32_t begin = column * (uint32_t)tile.rows;
    const uint32_t end = min(begin + (uint32_t)tile.rows, (uint32_t)tile.count);
    range chosen = {};
#pragma unroll 1
    for (ferry_statistic wanted = ferry_first_statistic(&tile);; wanted = tile.statistic) {
        const ferry_tally whole = tally_threads(wanted, l.column_threads, [&](real shrink) {
            return with_statistic(wanted, [&](ferry_statistic statistic) {
                partial mine = partial_of_none(statistic);
#pragma unroll 4
                for (uint32_t at = begin + rank; at < end; at += l.column_threads)
                    mine = partial_add(statistic, mine, in_tile(at), chosen.lower, shrink);
                return mine;
            });
        });
        chosen = range_of(wanted, tile.bits, whole, (int)(end - begin), chosen.lower);
        if (wanted == tile.statistic)
            break;
    }
    if (rank == 0 && begin < end) {
        store_range(column_at(tile, column), chosen);
        coders[column] = coder_of(&tile, chosen.lower, chosen.upper);
    }
}

/* Leaves the residuals in place of the values. */
DEVICE void encode_tile(const ferry_column_launch &l, const ferry_columns &tile,
                        const coder *coders, coding how)
{
    const uint32_t words = l.words.value;
    each_word(l, tile, [&](uint32_t column, word *to, uint32_t at, uint32_t end) {
        const coder k = coders[column];
        word packed = 0;
        if (has_non_finite(&k, how)) {
#pragma unroll 1
            for (; at < end; at += words)
                in_tile(at) = tile.residual ? finite_or_zero(((const real *)tile.residual)[at]) : 0;
        }
#pragma unroll 4
        for (int shift = 0; at < end; at += words, shift += tile.bits)
            packed |= encode(&k, how, in_tile(at), &in_tile(at)) << shift;
        *to = packed;
    });
}

template <bool IS_ALIGNED> DEVICE void store_residual(const ferry_columns &tile)
{
    auto where = places<IS_ALIGNED, uint32_t>::of(threadIdx.x, blockDim.x, (uint32_t)tile.count);
#pragma unroll 2
    for (; where.has(0); where = where.moved(FERRY_QUAD * blockDim.x)) {
        quad<real> residual;
        EACH_OF_QUAD(i)
        {
            residual.at[i] = where.has(i) ? in_tile(where[i]) : 0;
        }
        where.store(tile.new_residual, residual);
    }
}

DEVICE ferry_columns own_tile(const ferry_column_launch &l)
{
    return ferry_columns_slice(&l.columns, (int64_t)blockIdx.x * l.tile_columns, l.tile_columns);
}

template <typename stored, bool IS_ALIGNED> DEVICE void quantize_tile(const ferry_column_launch &l)
{
    __shared__ coder coders[FERRY_TILE_MOST_COLUMNS];
    const ferry_columns tile = own_tile(l);
    load_tile<stored, IS_ALIGNED>(tile);
    __syncthreads();
    choose_ranges(l, tile, coders);
    __syncthreads();
    with_coding(coding_of(tile.bits), [&](coding how) { encode_tile(l, tile, coders, how); });
    __syncthreads();
    if (tile.new_residual != 0)
        store_residual<IS_ALIGNED>(tile);
}

template <typename stored, bool IS_ALIGNED>
DEVICE void unquantize_tile(const ferry_column_launch &l)
{
    const ferry_columns tile = own_tile(l);
    each_word(l, tile, [&](uint32_t column, const word *from, uint32_t at, uint32_t end) {
        word packed = *from;
        const coder k = stored_coder(tile, column_at(tile, column));
#pragma unroll 4
        for (; at < end; at += l.words.value, packed >>= tile.bits % FERRY_WORD_BITS)
            in_tile(at) = decode_low<stored>(tile, k, packed);
    });
    __syncthreads();
    each_quad<IS_ALIGNED, outputs<stored>>((uint32_t)tile.count,
                                           [&](auto &out, auto where) { out.load(tile, where); },
                                           [&](auto &out, auto where) {
                                               EACH_OF_QUAD(i)
                                               {
                                                   if (where.has(i))
                                                       out.put(tile, i, in_tile(where[i]));
                                               }
                                               where.store(tile.values, out.values);
                                           });
}
