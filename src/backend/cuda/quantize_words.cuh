/*
 * Columns of any height. A thread has four words of one column, and walks their slots, which are
 * the positions of the codes in a word. The rows that a warp touches at each step are adjacent.
 * Quantizing takes one pass to tally and one to encode.
 */

template <bool IS_ALIGNED> struct thread_part {
    ferry_columns column;
    places<IS_ALIGNED, int64_t> words;

    __device__ thread_part(const ferry_column_launch &l, int64_t column_index, int64_t quad_index)
        : column(ferry_columns_slice(&l.columns, column_index, 1)),
          words(words.of(quad_index, l.quads, quad_index < l.quads ? l.columns.words : 0))
    {
    }

    __device__ word *header() const
    {
        return (word *)column.packed;
    }

    /* Calls `begin(state, rows)` for a few slots, and then `end(state, rows, shift)` for them. */
    template <typename state, typename B, typename E>
    __device__ void each_slot(bool is_backwards, B begin, E end) const
    {
        /* Enough loads in flight to keep memory busy, and too few to spill registers. */
        constexpr int AT_ONCE = sizeof(state) > 16 ? 2 : 4;
        const int slots = FERRY_WORD_BITS >> (__ffs(column.bits) - 1);
        const auto rows_of = [&](int slot) {
            auto rows = words.moved(slot * column.words);
            rows.end = min(words.end + slot * column.words, column.count);
            return rows;
        };
#pragma unroll 1
        for (int done = 0; done < slots; done += AT_ONCE) {
            const int first = is_backwards ? max(slots - AT_ONCE - done, 0) : done;
            state states[AT_ONCE];
#pragma unroll
            for (int s = 0; s < AT_ONCE; s++)
                begin(states[s], rows_of(first + s));
#pragma unroll
            for (int s = 0; s < AT_ONCE; s++)
                end(states[s], rows_of(first + s), (first + s) * column.bits % FERRY_WORD_BITS);
        }
    }
};

template <bool IS_ALIGNED>
DEVICE thread_part<IS_ALIGNED> part_in_block(const ferry_column_launch &l, uint32_t block)
{
    return {l, block / l.column_blocks,
            (int64_t)(block % l.column_blocks) * FERRY_TALL_THREADS + threadIdx.x};
}

DEVICE real mean_for(ferry_statistic statistic, const word *column)
{
    return statistic == FERRY_DEVIATIONS ? real_of(column[0]) : 0;
}

template <typename stored, bool IS_ALIGNED> DEVICE void tally_words(const ferry_column_launch &l)
{
    const auto own = part_in_block<IS_ALIGNED>(l, blockIdx.x);
    const real mean = mean_for(l.statistic, own.header());
    const ferry_tally of_block = tally_threads(l.statistic, FERRY_TALL_THREADS, [&](real shrink) {
        partial mine = partial_of_none(l.statistic);
        own.template each_slot<inputs<stored>>(
            false, [&](auto &in, auto rows) { in.load(own.column, rows); },
            [&](auto &in, auto rows, int) {
                with_statistic(l.statistic, [&](ferry_statistic statistic) {
                    EACH_OF_QUAD(i)
                    {
                        if (rows.has(i))
                            mine =
                                partial_add(statistic, mine, in.sum(own.column, i), mean, shrink);
                    }
                });
            });
        return mine;
    });
    if (threadIdx.x == 0)
        ((ferry_tally *)l.tallies)[blockIdx.x] = of_block;
}

/* Joins a column's tallies, and stores its range. There is one block for each column. */
DEVICE void settle_column(const ferry_column_launch &l)
{
    __shared__ ferry_tally joined[FERRY_TALL_THREADS];
    const ferry_tally *tallies = (const ferry_tally *)l.tallies + blockIdx.x * l.column_blocks;
    ferry_tally mine = tally_of(l.statistic, partial_of_none(l.statistic), false);
    for (uint32_t at = threadIdx.x; at < l.column_blocks; at += FERRY_TALL_THREADS)
        mine = ferry_tally_join(l.statistic, mine, tallies[at]);
    for (uint32_t half = FERRY_TALL_THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half)
            joined[threadIdx.x] = mine;
        __syncthreads();
        if (threadIdx.x < half)
            mine = ferry_tally_join(l.statistic, mine, joined[threadIdx.x + half]);
    }
    const ferry_columns column = ferry_columns_slice(&l.columns, blockIdx.x, 1);
    word *header = (word *)column.packed;
    if (threadIdx.x == 0)
        store_range(header, range_of(l.statistic, column.bits, mine, column.count,
                                     mean_for(l.statistic, header)));
}

/* Goes backwards, since what tally_words() read last is still in the cache. */
template <typename stored, bool IS_ALIGNED> DEVICE void encode_words(const ferry_column_launch &l)
{
    const auto own = part_in_block<IS_ALIGNED>(l, gridDim.x - 1 - blockIdx.x);
    const ferry_columns &c = own.column;
    const coder k = stored_coder(c, own.header());
    quad<word> packed = {};
    own.template each_slot<inputs<stored>>(
        true, [&](auto &in, auto rows) { in.load(c, rows); },
        [&](auto &in, auto rows, int shift) {
            quad<real> residual;
            with_coding(coding_of(c.bits), [&](coding how) {
                EACH_OF_QUAD(i)
                {
                    const word code = encode(&k, how, in.sum(c, i), &residual.at[i]);
                    if (has_non_finite(&k, how))
                        residual.at[i] = finite_or_zero(in.residual.at[i]);
                    else if (rows.has(i))
                        packed.at[i] |= code << shift;
                }
            });
            if (c.new_residual != 0)
                rows.store(c.new_residual, residual);
        });
    EACH_OF_QUAD(i)
    {
        if (own.words.has(i))
            own.header()[FERRY_HEADER_WORDS + own.words[i]] = packed.at[i];
    }
}

template <typename stored, bool IS_ALIGNED> DEVICE void decode_words(const ferry_column_launch &l)
{
    const uint64_t thread = (uint64_t)blockIdx.x * FERRY_TALL_THREADS + threadIdx.x;
    const int64_t column = (int64_t)(thread / (uint64_t)l.quads);
    if (column * l.columns.rows >= l.columns.count)
        return;
    const thread_part<IS_ALIGNED> own(l, column, (int64_t)thread - column * l.quads);
    const ferry_columns &c = own.column;
    quad<word> packed;
    EACH_OF_QUAD(i)
    {
        packed.at[i] = own.words.has(i) ? own.header()[FERRY_HEADER_WORDS + own.words[i]] : 0;
    }
    const coder k = stored_coder(c, own.header());
    own.template each_slot<outputs<stored>>(
        false, [&](auto &out, auto rows) { out.load(c, rows); },
        [&](auto &out, auto rows, int shift) {
            EACH_OF_QUAD(i)
            {
                out.put(c, i, decode_low<stored>(c, k, packed.at[i] >> shift));
            }
            rows.store(c.values, out.values);
        });
}
