// The side list of packed BF16: the weights whose high byte their code cannot give.
//
// Whatever the index and the list hold, nothing outside them is read.
#pragma once

#include "vector.h"

// Those of one row that are still to come.
typedef struct {
    const uint32_t *next, *end;
} Misses;

INLINE const uint32_t *index_of(const Weight *weight, ptrdiff_t row) {
    return (const uint32_t *)weight->scales + 2 * row;
}

INLINE const uint8_t *highs_of(const Weight *weight, ptrdiff_t row) {
    return packed_highs[index_of(weight, row)[1] & 127];
}

// These two streams are too slow for the hardware to follow, and a strip cannot begin without them.
INLINE void prefetch_misses(const Weight *weight, ptrdiff_t row) {
    prefetch(index_of(weight, row), 128);
    prefetch(weight->offsets, (ptrdiff_t)index_of(weight, row)[0] * 4 + 64);
}

// From the input `start` on.
INLINE Misses misses_of(const Weight *weight, ptrdiff_t row, ptrdiff_t start) {
    const uint32_t *index = index_of(weight, row), *side = (const uint32_t *)weight->offsets;
    ptrdiff_t end = least((ptrdiff_t)index[0] + (index[1] >> 8), weight->misses);
    Misses misses = {side + least(index[0], end), side + end};
    while (misses.next < misses.end && *misses.next >> 8 < start) misses.next++;
    return misses;
}

INLINE bool has_misses(const Misses *rows, int count) {
    bool any = false;
    UNROLL for (int i = 0; i < count; i++) any |= rows[i].next != rows[i].end;
    return any;
}

// The group of the next miss, counted from the input `start`; `groups` if it is not before that.
INLINE ptrdiff_t missed_group(Misses misses, ptrdiff_t start, ptrdiff_t groups) {
    if (misses.next == misses.end) return groups;
    return least((*misses.next >> 8) / GROUP - start / GROUP, groups);
}

// Takes the next miss, and gives its input within its group.
INLINE int take_miss(Misses *misses, uint8_t *high) {
    const uint32_t miss = *misses->next++;
    *high = miss & 255;
    return (miss >> 8) % GROUP;
}
