// Causal attention for a block of queries that share their keys, with a running softmax.
//
// Blocks of keys start at fixed positions, and a query takes nothing from a key after its own, not
// even a product with zero. Keys before its window add exact zeros. So its result is the same
// whichever queries keep it company.
#pragma once

#include <float.h>

#include "exponential.h"

typedef float Scores[KEY_BLOCK];

// Where the keys and values of a block lie.
typedef struct {
    const float *keys[KEY_BLOCK], *values[KEY_BLOCK];
    ptrdiff_t length;
} Block;

// Scores `rows` queries, padded to whole vectors, against four keys.
INLINE void score_tile(int rows, const float *q, ptrdiff_t stride, const float *const keys[4],
                       ptrdiff_t width, Scores *scores, ptrdiff_t column) {
    vec sums[TILE_ROWS][4];
    UNROLL for (int i = 0; i < rows * 4; i++) sums[i / 4][i % 4] = splat(0);
    ptrdiff_t i = 0;
    for (; i + LANES <= width; i += LANES) {
        vec queries[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) queries[r] = load(q + r * stride + i);
        UNROLL for (int c = 0; c < 4; c++) {
            vec key = load(keys[c] + i);
            UNROLL for (int r = 0; r < rows; r++) sums[r][c] = mul_add(key, queries[r], sums[r][c]);
        }
    }
    if (__builtin_expect(i < width, 0)) {
        UNROLL for (int c = 0; c < 4; c++) {
            vec key = load_some(keys[c] + i, width - i);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][c] = mul_add(key, load(q + r * stride + i), sums[r][c]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) {
        quad four = sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
        *(unaligned_quad *)(scores[r] + column) = four;
    }
}

static __attribute__((noinline)) void score_keys(const Attention *a, const Block *block,
                                                 const float *q, ptrdiff_t count, Scores *scores) {
    ptrdiff_t width = a->key_width, stride = round_up(width, MAX_LANES), length = block->length;
    for (ptrdiff_t column = 0; column < length; column += 4) {
        const float *keys[4];
        UNROLL for (int c = 0; c < 4; c++) keys[c] = block->keys[least(column + c, length - 1)];
        // A long history comes from memory, and the values are then read in strides.
        UNROLL for (int c = 0; c < 4; c++) {
            const float *value = block->values[least(column + c, length - 1)];
            for (ptrdiff_t i = 0; i < a->value_width; i += MAX_LANES) prefetch(value + i, 0);
        }
        for (ptrdiff_t row = 0; row < count; row += TILE_ROWS) {
            switch (least(TILE_ROWS, count - row)) {
#define CASE(n) \
    case n: score_tile(n, q + row * stride, stride, keys, width, scores + row, column); break;
                EACH_TILE_HEIGHT(CASE)
#undef CASE
            }
        }
    }
}

// One query's softmax so far. `total` and the query's sums are relative to `peak`.
typedef struct {
    vec total;
    float peak;
} Softmax;

// Turns the first `visible` scores into weights, and rescales what was summed before.
INLINE void weigh(Softmax *softmax, float *scores, ptrdiff_t visible, float *sums,
                  ptrdiff_t width) {
    for (ptrdiff_t i = visible; i % LANES; i++) scores[i] = -INFINITY;
    vec peaks = splat(softmax->peak);
    for (ptrdiff_t i = 0; i < visible; i += LANES)
        peaks = choose(load(scores + i) > peaks, load(scores + i), peaks);
    float peak = peaks[0];
    UNROLL for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    vec total = softmax->total;
    if (peak > softmax->peak) {
        vec shrink = exponential(splat(softmax->peak - peak));
        total *= shrink;
        for (ptrdiff_t i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * shrink);
    }
    for (ptrdiff_t i = 0; i < visible; i += LANES) {
        vec weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
    }
    *softmax = (Softmax){total, peak};
}

// Values from one channel on, and the sums of those channels for each query.
typedef struct {
    const float *const *values;
    ptrdiff_t channel;
    float *sums;
    ptrdiff_t sum_stride;
} Channels;

// Adds keys [from, to) to `vectors` vectors of the sums, each of which has `lanes` channels.
INLINE void value_tile(int rows, int vectors, ptrdiff_t lanes, Channels at, ptrdiff_t row,
                       Scores *weights, ptrdiff_t from, ptrdiff_t to) {
    vec sums[TILE_ROWS][4];
    float *home = at.sums + row * at.sum_stride;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < vectors; c++)
            sums[r][c] = load(home + r * at.sum_stride + c * LANES);
    for (ptrdiff_t key = from; key < to; key++) {
        vec weight[TILE_ROWS];
        UNROLL for (int r = 0; r < rows; r++) weight[r] = splat(weights[row + r][key]);
        UNROLL for (int c = 0; c < vectors; c++) {
            vec value = load_some(at.values[key] + at.channel + c * LANES, lanes);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][c] = mul_add(value, weight[r], sums[r][c]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < vectors; c++)
            store(home + r * at.sum_stride + c * LANES, sums[r][c]);
}

INLINE void add_channels(int vectors, ptrdiff_t lanes, Channels at, Scores *weights,
                         const ptrdiff_t *visible, ptrdiff_t count) {
    for (ptrdiff_t row = 0; row < count; row += TILE_ROWS) {
        // A tile's first query sees the fewest keys. The others finish alone.
        ptrdiff_t height = least(TILE_ROWS, count - row), shared = visible[row];
        switch (height) {
#define CASE(n) case n: value_tile(n, vectors, lanes, at, row, weights, 0, shared); break;
            EACH_TILE_HEIGHT(CASE)
#undef CASE
        }
        for (ptrdiff_t r = row + 1; r < row + height; r++)
            if (visible[r] > shared)
                value_tile(1, vectors, lanes, at, r, weights, shared, visible[r]);
    }
}

static __attribute__((noinline)) void add_values(const Attention *a, const Block *block,
                                                 Scores *weights, const ptrdiff_t *visible,
                                                 ptrdiff_t count, float *sums) {
    ptrdiff_t width = a->value_width;
    for (ptrdiff_t i = 0; i < width;) {
        Channels at = {block->values, i, sums + i, round_up(width, MAX_LANES)};
        if (width - i >= 4 * LANES) {
            add_channels(4, LANES, at, weights, visible, count);
            i += 4 * LANES;
        } else {
            add_channels(1, width - i, at, weights, visible, count);
            i += LANES;
        }
    }
}

static void attend(const Attention *a, const int64_t *chosen, ptrdiff_t group, ptrdiff_t first,
                   ptrdiff_t count, float *scratch) {
    ptrdiff_t heads = a->heads / a->groups, dk = a->key_width, dv = a->value_width;
    ptrdiff_t q_stride = round_up(dk, MAX_LANES), sum_stride = round_up(dv, MAX_LANES);
    float *q = scratch, *sums = scratch + count * q_stride;
    _Alignas(64) Scores scores[QUERY_BLOCK];
    Softmax softmax[QUERY_BLOCK];
    ptrdiff_t ends[QUERY_BLOCK], visible[QUERY_BLOCK], end = 0;

    memset(sums, 0, (size_t)(count * sum_stride) * sizeof(float));
    for (ptrdiff_t j = 0; j < count; j++) {
        ptrdiff_t row = (first + j) / heads, head = group * heads + (first + j) % heads;
        const float *query = vector_at(a->q, row, head);
        for (ptrdiff_t i = 0; i < dk; i += LANES)
            store(q + j * q_stride + i, load_some(query + i, dk - i) * a->scale);
        end = ends[j] = a->length - a->rows + row + 1;
        // The peak is finite, since a block may lie wholly before the window.
        softmax[j] = (Softmax){splat(0), a->sinks ? a->sinks[head] : -FLT_MAX};
        softmax[j].total[0] = a->sinks ? 1 : 0;
    }
    ptrdiff_t window = a->window ? a->window : end;
    ptrdiff_t earliest = most(0, ends[0] - window) / KEY_BLOCK * KEY_BLOCK;
    for (ptrdiff_t start = earliest; start < end; start += KEY_BLOCK) {
        Block block;
        block.length = least(KEY_BLOCK, end - start);
        for (ptrdiff_t i = 0; i < block.length; i++) {
            ptrdiff_t position = chosen ? chosen[start + i] : start + i;
            block.keys[i] = vector_at(a->keys, group, position);
            block.values[i] = vector_at(a->values, group, position);
        }
        score_keys(a, &block, q, count, scores);
        for (ptrdiff_t j = 0; j < count; j++) {
            visible[j] = most(0, least(KEY_BLOCK, ends[j] - start));
            ptrdiff_t hidden = least(visible[j], ends[j] - window - start);
            for (ptrdiff_t i = 0; i < hidden; i++) scores[j][i] = -INFINITY;
            weigh(&softmax[j], scores[j], visible[j], sums + j * sum_stride, dv);
        }
        add_values(a, &block, scores, visible, count, sums);
    }
    for (ptrdiff_t j = 0; j < count; j++) {
        float *out = vector_at(a->out, (first + j) / heads, group * heads + (first + j) % heads);
        float total = sum_lanes(softmax[j].total);
        for (ptrdiff_t i = 0; i < dv; i += LANES)
            store_some(out + i, load(sums + j * sum_stride + i) / total, dv - i);
    }
}
