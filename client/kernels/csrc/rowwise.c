// The RMS norm and rotary positions: too little work for a variant to matter, but as calls into
// NumPy or MLX they would cost a small model a tenth of its speed.
#include <math.h>

#include "pool.h"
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

static bool run_rows(Task *task, const void *context, ptrdiff_t rows, ptrdiff_t floats) {
    pool_enter();
    pool_run(task, context, rows, rows * floats);
    pool_leave();
    return true;
}

bool run_normalize(const Norm *n) {
    return run_rows(normalize_task, n, n->rows, n->heads * n->width);
}

bool run_rotate(const Rotation *r) {
    return run_rows(rotate_task, r, r->rows, 2 * r->heads * r->pairs);
}
