// The indexer's scores. Heads lie across the lanes, so that a key needs only one sum of lanes.
#pragma once

#include "vector.h"

enum { INDEX_KEYS = REGISTERS == 32 ? 8 : 4 };

// Adds the terms of 2 * LANES heads to each key's total. `q` is [width, stride].
INLINE void index_tile(const float *q, const float *weights, ptrdiff_t stride, ptrdiff_t width,
                       const float *const keys[INDEX_KEYS], vec totals[INDEX_KEYS]) {
    vec sums[INDEX_KEYS][2];
    UNROLL for (int c = 0; c < INDEX_KEYS; c++) sums[c][0] = sums[c][1] = splat(0);
    for (ptrdiff_t i = 0; i < width; i++) {
        // The keys come from memory, and the tile after the next is asked for meanwhile.
        prefetch(keys[0], (2 * width + i) * INDEX_KEYS * (ptrdiff_t)sizeof(float));
        vec low = load(q + i * stride), high = load(q + i * stride + LANES);
        UNROLL for (int c = 0; c < INDEX_KEYS; c++) {
            vec key = splat(keys[c][i]);
            sums[c][0] = mul_add(low, key, sums[c][0]);
            sums[c][1] = mul_add(high, key, sums[c][1]);
        }
    }
    UNROLL for (int c = 0; c < INDEX_KEYS; c++) {
        UNROLL for (int half = 0; half < 2; half++) {
            vec fired = choose(sums[c][half] < splat(0), splat(0), sums[c][half]);
            totals[c] = mul_add(fired, load(weights + half * LANES), totals[c]);
        }
    }
}

static void score_positions(const Indexing *x, ptrdiff_t row, ptrdiff_t first, ptrdiff_t end,
                            float *scratch) {
    ptrdiff_t stride = round_up(x->heads, 2 * LANES);
    float *q = scratch, *weights = scratch + x->width * stride;
    memset(scratch, 0, (size_t)((x->width + 1) * stride) * sizeof(float));
    for (ptrdiff_t head = 0; head < x->heads; head++) {
        const float *query = vector_at(x->q, row, head);
        for (ptrdiff_t i = 0; i < x->width; i++) q[i * stride + head] = query[i];
        weights[head] = vector_at(x->weights, row, 0)[head];
    }
    for (ptrdiff_t start = first; start < end; start += INDEX_KEYS) {
        const float *keys[INDEX_KEYS];
        vec totals[INDEX_KEYS];
        UNROLL for (int c = 0; c < INDEX_KEYS; c++) {
            keys[c] = vector_at(x->keys, least(start + c, end - 1), 0);
            totals[c] = splat(0);
        }
        for (ptrdiff_t head = 0; head < x->heads; head += 2 * LANES)
            index_tile(q + head, weights + head, stride, x->width, keys, totals);
        UNROLL for (int c = 0; c < INDEX_KEYS; c += 4) {
            quad four = sum_each(totals[c], totals[c + 1], totals[c + 2], totals[c + 3]);
            UNROLL for (int i = 0; i < 4; i++)
                if (start + c + i < end) x->scores[row * x->length + start + c + i] = four[i];
        }
    }
}
