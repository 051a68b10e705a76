#include "base/sort.h"

#include <stdbool.h>
#include <string.h>

enum {
    DIGIT_BITS = 10,
    DIGITS = 1 << DIGIT_BITS,
    FEW = 32,
};

static void insertion_sort(ferry_keyed *items, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        const ferry_keyed item = items[i];
        size_t at = i;
        for (; at > 0 && items[at - 1].key > item.key; at--)
            items[at] = items[at - 1];
        items[at] = item;
    }
}

static void sort_by_digit(ferry_keyed *to, const ferry_keyed *from, size_t count, unsigned shift)
{
    size_t next[DIGITS] = {0};
    for (size_t i = 0; i < count; i++)
        next[(from[i].key >> shift) % DIGITS]++;
    size_t total = 0;
    for (size_t digit = 0; digit < DIGITS; digit++) {
        const size_t here = next[digit];
        next[digit] = total;
        total += here;
    }
    for (size_t i = 0; i < count; i++)
        to[next[(from[i].key >> shift) % DIGITS]++] = from[i];
}

void ferry_sort(ferry_keyed *items, ferry_keyed *temp, size_t count)
{
    if (count <= FEW) {
        insertion_sort(items, count);
        return;
    }
    bool in_order = true;
    uint64_t varying = 0;
    for (size_t i = 1; i < count; i++) {
        in_order &= items[i - 1].key <= items[i].key;
        varying |= items[i].key ^ items[0].key;
    }
    if (in_order)
        return;

    ferry_keyed *from = items;
    ferry_keyed *to = temp;
    /* Addresses share their top bits and their alignment, so few digits need a pass. */
    while (varying != 0) {
        const unsigned shift = (unsigned)__builtin_ctzll(varying);
        sort_by_digit(to, from, count, shift);
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
        ferry_keyed *const sorted = to;
        to = from;
        from = sorted;
    }
    if (from != items)
        memcpy(items, from, count * sizeof(*items));
}

size_t ferry_lower_bound(const void *items, size_t count, size_t item_size, uint64_t key)
{
    size_t low = 0;
    for (size_t high = count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        uint64_t found = 0;
        memcpy(&found, (const char *)items + middle * item_size, sizeof(found));
        if (found < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}
