// The kernels whose lanes never meet: gated activation, the experts' sum and the convolution.
#pragma once

#include "exponential.h"

static void glu(const float *gate, const float *up, float *out, ptrdiff_t count, Activation f) {
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        vec g = load_some(gate + i, count - i), u = load_some(up + i, count - i);
        if (f.limit != 0) {
            g = choose(g > f.limit, splat(f.limit), g);
            u = choose(u > f.limit, splat(f.limit), choose(u < -f.limit, splat(-f.limit), u)) + 1;
            g *= sigmoid(g * f.alpha);
        } else if (f.alpha != 0) {
            g = sigmoid(g * f.alpha);
        } else if (f.beta != 0) {
            if (f.linear_beta != 0) u = soft_cap(u, f.linear_beta);
            g = soft_cap(g, f.beta) * sigmoid(g);
        } else {
            g = silu(g);
        }
        store_some(out + i, g * u, count - i);
    }
}

static void mix(const Mixture *m, ptrdiff_t row) {
    const float *weights = vector_at(m->weights, row, 0);
    for (ptrdiff_t i = 0; i < m->width; i += LANES) {
        vec sum = splat(0);
        for (ptrdiff_t k = 0; k < m->top_k; k++) {
            vec y = load_some(vector_at(m->y, row, k) + i, m->width - i);
            sum = mul_add(splat(weights[k]), y, sum);
        }
        store_some(vector_at(m->out, row, 0) + i, sum, m->width - i);
    }
}

// The inputs are the state's rows followed by those of x.
INLINE const float *convolution_input(const Convolution *c, ptrdiff_t index) {
    ptrdiff_t kept = c->taps - 1;
    return index < kept ? c->state + index * c->channels : c->x + (index - kept) * c->channels;
}

static void convolve(const Convolution *convolution, ptrdiff_t first, ptrdiff_t count) {
    const Convolution c = *convolution;  // a copy, which the stores below cannot alias
    ptrdiff_t end = first + count;
    for (ptrdiff_t row = 0; row < c.rows; row++) {
        for (ptrdiff_t i = first; i < end; i += LANES) {
            vec sum = splat(0);
            for (ptrdiff_t tap = 0; tap < c.taps; tap++) {
                vec x = load_some(convolution_input(&c, row + tap) + i, end - i);
                sum = mul_add(load_some(c.weight + tap * c.channels + i, end - i), x, sum);
            }
            store_some(c.out + row * c.channels + i, silu(sum), end - i);
        }
    }
    for (ptrdiff_t tap = 0; tap < c.taps - 1; tap++) {
        memmove(c.state + tap * c.channels + first, convolution_input(&c, c.rows + tap) + first,
                (size_t)count * sizeof(float));
    }
}
