// Packs rows of BF16 and unpacks them, free of Python. docs/packing.md has the format.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { WEIGHTS = 32, GROUP_BYTES = 48, WINDOW = 8, LAST_BASE = 128 - WINDOW };

typedef struct {
    uint16_t *weights;  // [rows, columns]
    uint8_t *groups;
    uint32_t *index;  // [rows, 2]
    uint32_t *side;
    ptrdiff_t rows, columns, capacity;
} Rows;

// A group stores its second and third eight weights swapped, which saves the products a shuffle.
static inline void swap_eights(const uint16_t *restrict from, uint16_t *restrict to) {
    memcpy(to, from, 16), memcpy(to + 8, from + 16, 16);
    memcpy(to + 16, from + 8, 16), memcpy(to + 24, from + 24, 16);
}

static inline int magnitude(uint16_t weight) { return weight >> 8 & 127; }

static int base_below_largest(const uint16_t *row, ptrdiff_t columns) {
    int16_t largest = 0;
    for (ptrdiff_t i = 0; i < columns; i++) {
        int16_t each = row[i] & 0x7fff;
        largest = each > largest ? each : largest;
    }
    return largest >> 8 < WINDOW ? 0 : (largest >> 8) - (WINDOW - 1);
}

// Slower, and only for a row in which an outlier has pulled the window up.
static int base_with_fewest_misses(const uint16_t *row, ptrdiff_t columns) {
    int32_t counts[128] = {0}, inside = 0, most = -1, best = 0;
    for (ptrdiff_t i = 0; i < columns; i++) counts[magnitude(row[i])]++;
    for (int top = 0; top < 128; top++) {
        inside += counts[top] - (top < WINDOW ? 0 : counts[top - WINDOW]);
        if (top >= WINDOW - 1 && inside > most) most = inside, best = top - (WINDOW - 1);
    }
    return best;
}

// Gives whether it has a miss.
static inline bool pack_group(const uint16_t *restrict weights, uint8_t base,
                              uint8_t *restrict group) {
    uint16_t stored[WEIGHTS];
    uint8_t codes[WEIGHTS], outside[WEIGHTS / 2];
    swap_eights(weights, stored);
    for (int i = 0; i < WEIGHTS; i++) group[i] = stored[i] & 255, codes[i] = stored[i] >> 8;
    for (int i = 0; i < WEIGHTS / 2; i++) {
        uint8_t one = codes[i], other = codes[i + 16];
        uint8_t first = (one & 127) - base, second = (other & 127) - base;
        outside[i] = (first | second) & ~7;
        group[WEIGHTS + i] = (first & 7) | (one >> 4 & 8) | (second & 7) << 4 | (other & 128);
    }
    uint64_t words[2];
    memcpy(words, outside, sizeof words);
    return words[0] | words[1];
}

// Gives the count of its misses, or -1 if there are more than `room`.
static ptrdiff_t pack_row(const uint16_t *row, ptrdiff_t columns, int base, uint8_t *groups,
                          uint32_t *side, ptrdiff_t room) {
    ptrdiff_t count = 0;
    for (ptrdiff_t start = 0; start < columns; start += WEIGHTS, groups += GROUP_BYTES) {
        const uint16_t *weights = row + start;
        uint16_t padded[WEIGHTS];
        if (columns - start < WEIGHTS) {
            for (int i = 0; i < WEIGHTS; i++)
                padded[i] = start + i < columns ? weights[i] : base << 8;
            weights = padded;
        }
        if (!pack_group(weights, base, groups)) continue;
        for (int i = 0; i < WEIGHTS; i++) {
            if ((unsigned)(magnitude(weights[i]) - base) < WINDOW) continue;
            if (count == room) return -1;
            side[count++] = (uint32_t)(start + i) << 8 | weights[i] >> 8;
        }
    }
    return count;
}

// The side list has `used` entries before. Gives how many it has after, or -1 if it overflows.
static ptrdiff_t pack_rows(Rows to, ptrdiff_t used) {
    const ptrdiff_t stride = (to.columns + WEIGHTS - 1) / WEIGHTS * GROUP_BYTES;
    for (ptrdiff_t n = 0; n < to.rows; n++) {
        const uint16_t *row = to.weights + n * to.columns;
        uint8_t *groups = to.groups + n * stride;
        ptrdiff_t room = to.capacity - used, few = 2 + to.columns / 512;
        int base = base_below_largest(row, to.columns);
        ptrdiff_t count =
            pack_row(row, to.columns, base, groups, to.side + used, few < room ? few : room);
        if (count < 0) {
            base = base_with_fewest_misses(row, to.columns);
            count = pack_row(row, to.columns, base, groups, to.side + used, room);
        }
        if (count < 0) return -1;
        to.index[2 * n] = (uint32_t)used, to.index[2 * n + 1] = (uint32_t)count << 8 | base;
        used += count;
    }
    return used;
}

static inline void unpack_group(const uint8_t *restrict group, uint8_t base,
                                uint16_t *restrict weights) {
    uint16_t stored[WEIGHTS];
    uint8_t highs[WEIGHTS];
    for (int i = 0; i < WEIGHTS / 2; i++) {
        uint8_t both = group[WEIGHTS + i];
        highs[i] = (base + (both & 7)) | (both << 4 & 128);
        highs[i + 16] = (base + (both >> 4 & 7)) | (both & 128);
    }
    for (int i = 0; i < WEIGHTS; i++) stored[i] = highs[i] << 8 | group[i];
    swap_eights(stored, weights);
}

// Gives false if the index or the side list is damaged.
static bool unpack_rows(Rows from) {
    const uint8_t *group = from.groups;
    for (ptrdiff_t n = 0; n < from.rows; n++) {
        uint16_t *row = from.weights + n * from.columns, last[WEIGHTS];
        const uint32_t word = from.index[2 * n + 1];
        const ptrdiff_t first = from.index[2 * n], count = word >> 8;
        if ((word & 255) > LAST_BASE || first + count > from.capacity) return false;
        for (ptrdiff_t start = 0; start < from.columns; start += WEIGHTS, group += GROUP_BYTES) {
            const ptrdiff_t left = from.columns - start;
            unpack_group(group, word & 255, left < WEIGHTS ? last : row + start);
            if (left < WEIGHTS) memcpy(row + start, last, (size_t)left * sizeof *last);
        }
        for (ptrdiff_t i = first, before = -1; i < first + count; i++) {
            const uint32_t miss = from.side[i];
            const ptrdiff_t column = miss >> 8;
            if (column <= before || column >= from.columns) return false;
            row[column] = (miss & 255) << 8 | (row[column] & 255);
            before = column;
        }
    }
    return true;
}
