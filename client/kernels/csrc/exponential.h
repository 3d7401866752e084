// The exponential and the activations built on it, to a few units in the last place.
#pragma once

#include "vector.h"

// exp(x) = power * (1 + excess). Keeping the two apart gives exp(x) - 1 without cancellation.
typedef struct {
    vec power, excess;
} Exponential;

INLINE Exponential split_exp(vec x) {
    // At these limits the power becomes 0 and infinity. A NaN passes both.
    x = choose(x < -88.0f, splat(-88.0f), x);
    x = choose(x > 89.0f, splat(89.0f), x);
    // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    const float shift = 0x1.8p23f + 127;
    vec shifted = mul_add(x, splat(1.44269504f), splat(shift)), n = shifted - shift;
    // ln 2 in two parts, the first short enough for its product to be exact.
    vec r = mul_add(n, splat(-0x1.62e4p-1f), x);
    r = mul_add(n, splat(-0x1.7f7d1cp-20f), r);
    vec series = mul_add(r, splat(1.0f / 5040), splat(1.0f / 720));
    series = mul_add(r, series, splat(1.0f / 120));
    series = mul_add(r, series, splat(1.0f / 24));
    series = mul_add(r, series, splat(1.0f / 6));
    series = mul_add(r, series, splat(0.5f));
    return (Exponential){(vec)((uvec)shifted << 23), mul_add(r * r, series, r)};
}

INLINE vec exponential(vec x) {
    Exponential e = split_exp(x);
    return e.power * (e.excess + 1.0f);
}

INLINE vec minus_abs(vec x) { return (vec)((uvec)x | 0x80000000); }

INLINE vec sigmoid(vec x) {
    vec e = exponential(minus_abs(x));
    return choose(x < 0.0f, e, splat(1)) / (e + 1.0f);
}

INLINE vec silu(vec x) { return x * sigmoid(x); }

// limit * tanh(x / limit)
INLINE vec soft_cap(vec x, float limit) {
    limit = fabsf(limit);
    Exponential e = split_exp(minus_abs(x) * (2 / limit));
    vec less_one = mul_add(e.power, e.excess, e.power - 1.0f);
    uvec magnitude = (uvec)(less_one / (less_one + 2.0f) * limit) & 0x7fffffff;
    return (vec)(magnitude | ((uvec)x & 0x80000000));
}

INLINE vec softplus(vec x) {
    vec rest = exponential(minus_abs(x));
    for (int i = 0; i < LANES; i++) rest[i] = log1pf(rest[i]);
    return choose(x > 0.0f, x, splat(0)) + rest;
}
