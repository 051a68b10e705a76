/* Elements of 1, 2 and 4 bits. */
#include "kernels/box_copy.h"

#include <stdatomic.h>

#include "base/numbers.h"
#include "kernels/element.h"

static ferry_axis first_axis(const ferry_box *box)
{
    return box->rank > 0 ? box->axes[0] : (ferry_axis){.size = 1};
}

static uint8_t *byte_at(const ferry_end *end, int64_t bit)
{
    return ferry_pointer(end->base + (uint64_t)(bit >> 3));
}

void ferry_host_unpack(const ferry_box *box)
{
    const ferry_end from = box->ends[FERRY_SRC];
    const ferry_axis row = first_axis(box);
    ferry_cursor at;
    ferry_cursor_begin(&at, box);
    do {
        uint8_t *dst = ferry_pointer(ferry_cursor_address(&at, box, FERRY_DST));
        const int64_t first = at.offsets[FERRY_SRC];
        for (int64_t i = 0; i < row.size; i++) {
            const int64_t bit = first + i * row.strides[FERRY_SRC];
            dst[i * row.strides[FERRY_DST]] =
                ferry_unpack(from.dtype, *byte_at(&from, bit), bit & 7, from.packed_bits);
        }
    } while (ferry_cursor_next(&at, box, 1));
}

/* Another thread may be writing the byte's other elements. */
static void pack_one(const ferry_end *to, int64_t bit, uint8_t element)
{
    _Atomic uint8_t *byte = (_Atomic uint8_t *)byte_at(to, bit);
    const unsigned mask = ((1U << to->packed_bits) - 1) << (bit & 7);
    const unsigned field = ferry_pack(to->dtype, element, to->packed_bits, to->saturates)
                           << (bit & 7);
    uint8_t old = atomic_load_explicit(byte, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(byte, &old, (uint8_t)((old & ~mask) | field))) {
    }
}

FERRY_INLINE void pack_bytes(uint8_t *restrict dst, const uint8_t *restrict src, int64_t bytes,
                             ferry_end to, int bits)
{
    for (int64_t i = 0; i < bytes; i++) {
        unsigned byte = 0;
        for (int shift = 0; shift < 8; shift += bits)
            byte |= ferry_pack(to.dtype, *src++, bits, to.saturates) << shift;
        dst[i] = (uint8_t)byte;
    }
}

static void pack_row(const ferry_end *to, int64_t bit, const uint8_t *src, ferry_axis row)
{
    const int bits = to->packed_bits;
    const bool is_dense = row.strides[FERRY_DST] == bits && row.strides[FERRY_SRC] == 1;
    for (int64_t i = 0, taken = 0; i < row.size; i += taken) {
        const int64_t at = bit + i * row.strides[FERRY_DST];
        const int64_t bytes = is_dense && at % 8 == 0 ? (row.size - i) * bits / 8 : 0;
        taken = bytes > 0 ? bytes * 8 / bits : 1;
        if (bytes == 0)
            pack_one(to, at, src[i * row.strides[FERRY_SRC]]);
        else if (bits == 4)
            pack_bytes(byte_at(to, at), src + i, bytes, *to, 4);
        else if (bits == 2)
            pack_bytes(byte_at(to, at), src + i, bytes, *to, 2);
        else
            pack_bytes(byte_at(to, at), src + i, bytes, *to, 1);
    }
}

void ferry_host_pack(const ferry_box *box)
{
    ferry_cursor at;
    ferry_cursor_begin(&at, box);
    do
        pack_row(&box->ends[FERRY_DST], at.offsets[FERRY_DST],
                 ferry_pointer(ferry_cursor_address(&at, box, FERRY_SRC)), first_axis(box));
    while (ferry_cursor_next(&at, box, 1));
}
