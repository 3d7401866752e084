// The RMS norm, rotary positions and routing: too little work for a variant to matter, but as
// calls into NumPy or MLX they would cost a small model a tenth of its speed.
#include <math.h>

#include "threads.h"
#include "variant.h"

static void normalize_vector(const float *x, const float *weight, float epsilon, float *out,
                             ptrdiff_t width) {
    // Separate sums, which the compiler may put in vectors without reordering any.
    float sums[MAX_LANES] = {0}, total = 0;
    ptrdiff_t i = 0;
    for (; i + MAX_LANES <= width; i += MAX_LANES)
        for (int lane = 0; lane < MAX_LANES; lane++) sums[lane] += x[i + lane] * x[i + lane];
    for (; i < width; i++) total += x[i] * x[i];
    for (int lane = 0; lane < MAX_LANES; lane++) total += sums[lane];
    float scale = 1 / sqrtf(total / (float)width + epsilon);
    for (i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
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

// Best first, a tie to the lower id, and NaN last.
static void softmax_top_task(const void *context, ptrdiff_t row, int thread) {
    const SoftmaxTop *t = context;
    const float *logits = t->logits + row * t->experts;
    int64_t *ids = t->ids + row * t->top_k;
    float *weights = t->weights + row * t->top_k, total = 0;
    for (ptrdiff_t id = 0; id < t->experts; id++) {
        ptrdiff_t place = least(id, t->top_k);
        for (; place > 0 && !isnan(logits[id]) && !(logits[id] <= logits[ids[place - 1]]); place--)
            if (place < t->top_k) ids[place] = ids[place - 1];
        if (place < t->top_k) ids[place] = id;
    }
    float peak = logits[ids[0]];
    for (ptrdiff_t k = 0; k < t->top_k; k++) weights[k] = expf(logits[ids[k]] - peak);
    if (t->renormalizes) {
        for (ptrdiff_t k = 0; k < t->top_k; k++) total += weights[k];
    } else {
        for (ptrdiff_t id = 0; id < t->experts; id++) total += expf(logits[id] - peak);
    }
    for (ptrdiff_t k = 0; k < t->top_k; k++) weights[k] /= total;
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

bool run_softmax_top(const SoftmaxTop *t) {
    return run_rows(softmax_top_task, t, t->rows, t->experts * t->top_k);
}
