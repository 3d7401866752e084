// KDA's recurrence for one head.
//
// The state's rows, one for each value channel, evolve independently. So four of them at a time
// go through several tokens while they are in the L1 cache.
#pragma once

#include "exponential.h"

// One token's vectors over the key channels, padded with zeros.
typedef struct {
    float *q, *k, *decay, *decayed_k;
    const float *v;
    float *out;
    float beta;
} Token;

INLINE void normalise(const float *x, ptrdiff_t width, float factor, float *out) {
    vec squares = splat(0);
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        vec part = load_some(x + i, width - i);
        squares = mul_add(part, part, squares);
    }
    factor /= sqrtf(sum_lanes(squares) + 1e-6f);
    for (ptrdiff_t i = 0; i < width; i += LANES)
        store(out + i, load_some(x + i, width - i) * factor);
}

static Token prepare_token(const DeltaRule *rule, ptrdiff_t row, ptrdiff_t head, float *scratch) {
    ptrdiff_t width = rule->width, padded = round_up(width, MAX_LANES);
    ptrdiff_t all_heads = rule->heads * width, index = row * rule->heads + head;
    const float *q = rule->qkv + 3 * row * all_heads + head * width;
    Token token = {
        .q = scratch,
        .k = scratch + padded,
        .decay = scratch + 2 * padded,
        .decayed_k = scratch + 3 * padded,
        .v = q + 2 * all_heads,
        .out = rule->out + index * width,
        .beta = sigmoid(splat(rule->b[index]))[0],
    };
    normalise(q, width, 1 / sqrtf((float)width), token.q);
    normalise(q + all_heads, width, 1, token.k);
    float rate = expf(rule->a_log[head]);
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        vec a = load_some(rule->a + index * width + i, width - i) +
                load_some(rule->dt_bias + head * width + i, width - i);
        vec decay = exponential(rule->bounded ? sigmoid(a * rate) * rule->lower_bound
                                              : softplus(a) * -rate);
        store(token.decay + i, decay);
        store(token.decayed_k + i, decay * load(token.k + i));
    }
    return token;
}

// Takes `rows` rows of the state past one token. `whole` says that no vector is partial.
INLINE void advance(int rows, bool whole, const float *before, float *state, ptrdiff_t width,
                    Token token, ptrdiff_t channel) {
    vec sums[4] = {splat(0), splat(0), splat(0), splat(0)}, change[4];
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        ptrdiff_t lanes = whole ? LANES : width - i;
        vec key = load(token.decayed_k + i);
        UNROLL for (int r = 0; r < rows; r++)
            sums[r] = mul_add(load_some(before + r * width + i, lanes), key, sums[r]);
    }
    quad recalled = sum_each(sums[0], sums[1], sums[2], sums[3]);
    UNROLL for (int r = 0; r < rows; r++) {
        change[r] = splat(token.beta * (token.v[channel + r] - recalled[r]));
        sums[r] = splat(0);
    }
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        ptrdiff_t lanes = whole ? LANES : width - i;
        vec q = load(token.q + i), k = load(token.k + i), decay = load(token.decay + i);
        prefetch(before, (8 * width + rows * i) * (ptrdiff_t)sizeof(float));
        prefetch(before, (8 * width + rows * i + MAX_LANES) * (ptrdiff_t)sizeof(float));
        UNROLL for (int r = 0; r < rows; r++) {
            vec s = mul_add(change[r], k, load_some(before + r * width + i, lanes) * decay);
            store_some(state + r * width + i, s, lanes);
            sums[r] = mul_add(s, q, sums[r]);
        }
    }
    quad out = sum_each(sums[0], sums[1], sums[2], sums[3]);
    UNROLL for (int r = 0; r < rows; r++) token.out[channel + r] = out[r];
}

static void delta_rule(const DeltaRule *rule, ptrdiff_t head, float *scratch) {
    ptrdiff_t width = rule->width, token_floats = delta_scratch(rule) / DELTA_ROWS;
    bool whole = width % LANES == 0;
    for (ptrdiff_t first = 0; first < rule->rows; first += DELTA_ROWS) {
        ptrdiff_t count = least(DELTA_ROWS, rule->rows - first);
        Token tokens[DELTA_ROWS];
        for (ptrdiff_t t = 0; t < count; t++)
            tokens[t] = prepare_token(rule, first + t, head, scratch + t * token_floats);
        for (ptrdiff_t channel = 0; channel < width; channel += whole ? 4 : 1) {
            ptrdiff_t at = (head * width + channel) * width;
            float *state = rule->state + at;
            for (ptrdiff_t t = 0; t < count; t++) {
                const float *before = first + t == 0 ? rule->before + at : state;
                if (whole) advance(4, true, before, state, width, tokens[t], channel);
                else advance(1, false, before, state, width, tokens[t], channel);
            }
        }
    }
}
