// Norms, rotary positions, AttnRes and routing: too little work for a variant to matter, but as
// calls into NumPy or MLX they would cost more than a small layer's products.
#include <math.h>

#include "threads.h"
#include "variant.h"

INLINE float dot(const float *a, const float *b, ptrdiff_t width) {
    // Separate sums, which the compiler may put in vectors without reordering any.
    float sums[MAX_LANES] = {0}, total = 0;
    ptrdiff_t i = 0;
    for (; i + MAX_LANES <= width; i += MAX_LANES)
        for (int lane = 0; lane < MAX_LANES; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < width; i++) total += a[i] * b[i];
    for (int lane = 0; lane < MAX_LANES; lane++) total += sums[lane];
    return total;
}

static float inverse_rms(const float *x, ptrdiff_t width, float epsilon) {
    return 1 / sqrtf(dot(x, x, width) / (float)width + epsilon);
}

static void normalize_vector(const float *x, const float *weight, float epsilon, float *out,
                             ptrdiff_t width) {
    float scale = inverse_rms(x, width, epsilon);
    for (ptrdiff_t i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

static void normalize_task(const void *context, ptrdiff_t row, int thread) {
    const Norm *n = context;
    for (ptrdiff_t head = 0; head < n->heads; head++) {
        normalize_vector(vector_at(n->x, row, head), n->weight, n->epsilon,
                         vector_at(n->out, row, head), n->width);
    }
}

static void rotate_task(const void *context, ptrdiff_t row, int thread) {
    const Rotation *r = context;
    const float *restrict cos = r->cos + row * r->pairs, *restrict sin = r->sin + row * r->pairs;
    for (ptrdiff_t head = 0; head < r->heads; head++) {
        float *restrict low = vector_at(r->x, row, head), *restrict high = low + r->pairs;
        for (ptrdiff_t i = 0; i < r->pairs; i++) {
            float a = low[i], b = high[i];
            low[i] = a * cos[i] - b * sin[i];
            high[i] = b * cos[i] + a * sin[i];
        }
    }
}

// A softmax that takes one residual at a time, so that it needs no room for their scores.
static void mix_residuals_task(const void *context, ptrdiff_t row, int thread) {
    const Residuals *r = context;
    const ptrdiff_t width = r->width;
    float *restrict out = vector_at(r->out, row, 0);
    float peak = -INFINITY, total = 0;
    for (ptrdiff_t i = 0; i < width; i++) out[i] = 0;
    for (ptrdiff_t k = 0; k <= r->count; k++) {
        const float *x = k < r->count ? vector_at(r->blocks, k, row) : vector_at(r->x, row, 0);
        float score = dot(x, r->scorer, width) * inverse_rms(x, width, r->epsilon);
        float kept = score > peak ? expf(peak - score) : 1;
        float weight = score > peak ? 1 : expf(score - peak);
        for (ptrdiff_t i = 0; i < width; i++) out[i] = out[i] * kept + x[i] * weight;
        peak = score > peak ? score : peak, total = total * kept + weight;
    }
    for (ptrdiff_t i = 0; i < width; i++) out[i] /= total;
}

static float logistic(float x) { return 1 / (1 + expf(-x)); }

// Best first, a tie to the lower id, and NaN last. `weights` holds their ranks meanwhile.
static void choose_task(const void *context, ptrdiff_t row, int thread) {
    const Choice *c = context;
    const ptrdiff_t top_k = c->top_k;
    const float *logits = c->logits + row * c->experts;
    int64_t *ids = c->ids + row * top_k;
    float *weights = c->weights + row * top_k, total = 0;
    for (ptrdiff_t id = 0; id < c->experts; id++) {
        float rank = c->bias ? logistic(logits[id]) + c->bias[id] : logits[id];
        ptrdiff_t place = least(id, top_k);
        for (; place > 0 && !isnan(rank) && !(rank <= weights[place - 1]); place--)
            if (place < top_k) ids[place] = ids[place - 1], weights[place] = weights[place - 1];
        if (place < top_k) ids[place] = id, weights[place] = rank;
    }
    float peak = logits[ids[0]];
    for (ptrdiff_t k = 0; k < top_k; k++)
        weights[k] = c->bias ? logistic(logits[ids[k]]) : expf(logits[ids[k]] - peak);
    if (c->renormalizes) {
        for (ptrdiff_t k = 0; k < top_k; k++) total += weights[k];
    } else if (c->bias) {
        return;
    } else {
        for (ptrdiff_t id = 0; id < c->experts; id++) total += expf(logits[id] - peak);
    }
    for (ptrdiff_t k = 0; k < top_k; k++) weights[k] /= total + 1e-20f;
}

static bool run_rows(Task *task, const void *context, ptrdiff_t rows, ptrdiff_t floats) {
    threads_enter();
    threads_run(task, context, rows, rows * floats);
    threads_leave();
    return true;
}

bool run_normalize(const Norm *n) {
    return run_rows(normalize_task, n, n->rows, n->heads * n->width);
}

bool run_rotate(const Rotation *r) {
    return run_rows(rotate_task, r, r->rows, 2 * r->heads * r->pairs);
}

bool run_mix_residuals(const Residuals *r) {
    return run_rows(mix_residuals_task, r, r->rows, 4 * (r->count + 1) * r->width);
}

bool run_choose(const Choice *c) {
    return run_rows(choose_task, c, c->rows, c->experts * c->top_k);
}
