// Runs every kernel of every variant without Python, for sanitizers and emulators.
//
// Each array is an allocation of exactly its size, so that a sanitizer sees any overrun. Results
// are compared with double-precision loops, and each row with the same row computed alone.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "pool.h"

#define EACH(i, count) for (ptrdiff_t i = 0; i < (count); i++)

static const char *kernel;
static void *allocations[64];
static int allocated;

static void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "%s, %s: %s\n", selected_variant(), kernel, complaint);
    exit(1);
}

static void require_close(double actual, double expected) {
    require(fabs(actual - expected) <= 2e-5 * (1 + fabs(expected)), "differs from the reference");
}

static void require_same(const float *a, const float *b, ptrdiff_t count) {
    require(memcmp(a, b, count * sizeof(float)) == 0, "a row alone has other bits");
}

static void begin(const char *name) {
    while (allocated) free(allocations[--allocated]);
    kernel = name;
}

static void *allocate(ptrdiff_t bytes) { return allocations[allocated++] = malloc(bytes); }

static uint32_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

static float *floats(ptrdiff_t count) {
    float *values = allocate(count * sizeof(float));
    EACH(i, count) values[i] = (int32_t)random_bits() * 0x1p-31f;
    return values;
}

static float *copy_of(const float *values, ptrdiff_t count) {
    return memcpy(allocate(count * sizeof(float)), values, count * sizeof(float));
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double reference_glu(double g, double u, Activation f) {
    if (f.beta == 0) return g * sigmoid(g) * u;
    return f.beta * tanh(g / f.beta) * sigmoid(g) * f.linear_beta * tanh(u / f.linear_beta);
}

typedef struct {
    Weight weight;
    float *values;
} Matrix;

static Matrix make_int8_matrix(ptrdiff_t m, ptrdiff_t k) {
    int8_t *data = allocate(m * k);
    uint16_t *scales = allocate(m * sizeof(uint16_t));
    float *values = floats(m * k);
    EACH(row, m) {
        int exponent = -10 - (int)(random_bits() % 4), fraction = random_bits() % 1024;
        scales[row] = (exponent + 15) << 10 | fraction;
        EACH(i, k) {
            int code = data[row * k + i] = (int)(random_bits() % 256) - 128;
            values[row * k + i] = code * ldexpf(1 + fraction / 1024.0f, exponent);
        }
    }
    return (Matrix){{INT8, (uint8_t *)data, (uint8_t *)scales, m, k}, values};
}

static Matrix make_matrix(Format format, ptrdiff_t m, ptrdiff_t k) {
    if (format == INT8) return make_int8_matrix(m, k);
    static const float magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    uint8_t *data = allocate(m * k * group_bytes(format) / GROUP);
    uint8_t *scales = format == MXFP4 ? allocate(m * k / GROUP) : NULL;
    float *values = floats(m * k);
    EACH(i, m * k) {
        int negative = random_bits() & 1, exponent = -3 - (int)(random_bits() % 4);
        int fraction = random_bits() % 128, code = random_bits() % 8;
        float magnitude = ldexpf(1 + fraction / 128.0f, exponent);
        if (format == MXFP4) {
            if (i % GROUP == 0) scales[i / GROUP] = 125 + exponent;
            data[i / 2] = i % 2 ? data[i / 2] | (negative << 3 | code) << 4 : negative << 3 | code;
            magnitude = ldexpf(magnitudes[code], scales[i / GROUP] - 127);
        }
        values[i] = negative ? -magnitude : magnitude;
        if (format == BF16)
            ((uint16_t *)data)[i] = negative << 15 | (exponent + 127) << 7 | fraction;
        if (format == F16)
            ((uint16_t *)data)[i] = negative << 15 | (exponent + 15) << 10 | fraction << 3;
        if (format == F32) ((float *)data)[i] = values[i];
    }
    return (Matrix){{format, data, scales, m, k}, values};
}

static double dot(const float *a, const float *b, ptrdiff_t count) {
    double sum = 0;
    EACH(i, count) sum += (double)a[i] * b[i];
    return sum;
}

static ptrdiff_t fit(Format format, ptrdiff_t k) {
    return format == MXFP4 ? (k + 31) / 32 * 32 : k;
}

static void check_matmul(Format format, ptrdiff_t n, ptrdiff_t heads, ptrdiff_t m, ptrdiff_t k) {
    begin("matmul");
    k = fit(format, k);
    Matrix matrix = make_matrix(format, heads * m, k);
    matrix.weight.outputs = m;
    Strided x = {floats(n * heads * k), heads * k, k}, out = {floats(n * heads * m), heads * m, m};
    Strided alone = {floats(heads * m), 0, m};
    run_matmul(x, &matrix.weight, out, n, heads);
    EACH(row, n) {
        EACH(i, heads * m) {
            double expected = dot(x.data + row * x.outer + i / m * k, matrix.values + i * k, k);
            require_close(out.data[row * out.outer + i], expected);
        }
        run_matmul((Strided){x.data + row * x.outer, 0, k}, &matrix.weight, alone, 1, heads);
        require_same(alone.data, out.data + row * out.outer, heads * m);
    }
}

static void check_experts(Format format, Activation f) {
    begin("experts");
    const ptrdiff_t n = 6, top_k = 2, k = fit(format, 45), width = fit(format, 70), d = 37;
    static const int64_t positions[] = {11, 0, 3, 5, 1, 2, 4, 6, 7, 8, 9, 10};
    Matrix gate = make_matrix(format, width, k), up = make_matrix(BF16, width, k);
    Matrix down = make_matrix(format, d, width);
    Job jobs[] = {{gate.weight, up.weight, down.weight, positions, 1},
                  {gate.weight, up.weight, down.weight, positions + 1, 3},
                  {gate.weight, up.weight, down.weight, positions + 4, 8}};
    float *x = floats(n * k), *out = floats(n * top_k * d), *hidden = floats(width);
    run_experts((Strided){x, k, 0}, jobs, 3, (Strided){out, top_k * d, d}, top_k, f);
    EACH(p, n * top_k) {
        const float *row = x + p / top_k * k;
        EACH(i, width) {
            double g = dot(row, gate.values + i * k, k), u = dot(row, up.values + i * k, k);
            hidden[i] = reference_glu(g, u, f);
        }
        EACH(i, d) require_close(out[p * d + i], dot(hidden, down.values + i * width, width));
        if (p % top_k) require_same(out + p * d, out + (p - 1) * d, d);
    }
}

static void check_glu(ptrdiff_t count, Activation f) {
    begin("glu");
    float *gate = floats(count), *up = floats(count), *out = floats(count);
    EACH(i, count) gate[i] *= i % 200;
    run_glu(gate, up, out, count, f);
    EACH(i, count) require_close(out[i], reference_glu(gate[i], up[i], f));
}

static void check_mix(ptrdiff_t n, ptrdiff_t top_k, ptrdiff_t d) {
    begin("mix");
    float *y = floats(n * top_k * d), *weights = floats(n * top_k), *out = floats(n * d);
    run_mix(&(Mixture){{y, top_k * d, d}, {weights, top_k, 0}, {out, d, 0}, n, top_k, d});
    EACH(row, n) EACH(i, d) {
        double sum = 0;
        EACH(k, top_k) sum += (double)weights[row * top_k + k] * y[(row * top_k + k) * d + i];
        require_close(out[row * d + i], sum);
    }
}

static void check_attend(ptrdiff_t n, ptrdiff_t h, ptrdiff_t g, ptrdiff_t t, ptrdiff_t dk,
                         ptrdiff_t dv) {
    begin("attend");
    Attention a = {{floats(n * h * dk), h * dk, dk}, {floats(g * t * dk), t * dk, dk},
                   {floats(g * t * dv), t * dv, dv}, {floats(n * h * dv), h * dv, dv},
                   n, h, g, t, dk, dv, 0.5f};
    float *weights = floats(t), *alone = floats(h * dv);
    run_attend(&a);
    EACH(row, n) {
        ptrdiff_t visible = t - n + row + 1;
        EACH(head, h) {
            ptrdiff_t group = head / (h / g);
            const float *q = vector_at(a.q, row, head);
            double total = 0;
            EACH(j, visible)
                total += weights[j] = exp(a.scale * dot(q, vector_at(a.keys, group, j), dk));
            EACH(i, dv) {
                double sum = 0;
                EACH(j, visible) sum += (double)weights[j] * vector_at(a.values, group, j)[i];
                require_close(vector_at(a.out, row, head)[i], sum / total);
            }
        }
        Attention one = a;
        one.q.data = vector_at(a.q, row, 0), one.out.data = alone;
        one.rows = 1, one.length = visible;
        run_attend(&one);
        require_same(alone, vector_at(a.out, row, 0), h * dv);
    }
}

static void check_convolve(ptrdiff_t n, ptrdiff_t c, ptrdiff_t taps) {
    begin("convolve");
    ptrdiff_t kept = (taps - 1) * c;
    float *inputs = floats(kept + n * c), *weight = floats(taps * c), *out = floats(n * c);
    float *state = copy_of(inputs, kept);
    run_convolve(&(Convolution){copy_of(inputs + kept, n * c), weight, state, out, n, c, taps});
    EACH(i, n * c) {
        double sum = 0;
        EACH(tap, taps) sum += (double)weight[tap * c + i % c] * inputs[i + tap * c];
        require_close(out[i], sum * sigmoid(sum));
    }
    require_same(state, inputs + n * c, kept);
}

// Advances one head of `state` by the rule's first row, and checks that row of its output.
static void check_delta_step(const DeltaRule *r, ptrdiff_t head, float *state) {
    ptrdiff_t d = r->width, at = head * d;
    const float *q = r->qkv + at, *k = q + r->heads * d, *v = k + r->heads * d;
    double q_norm = sqrt((dot(q, q, d) + 1e-6) * d), k_norm = sqrt(dot(k, k, d) + 1e-6);
    double rate = exp(r->a_log[head]);
    EACH(j, d) {
        double a = r->a[at + j] + r->dt_bias[at + j];
        double decay = exp(r->bounded ? r->lower_bound * sigmoid(rate * a) : -rate * log1p(exp(a)));
        EACH(i, d) state[(at + i) * d + j] *= decay;
    }
    EACH(i, d) {
        float *s = state + (at + i) * d;
        double change = sigmoid(r->b[head]) * (v[i] - dot(s, k, d) / k_norm);
        EACH(j, d) s[j] += change * k[j] / k_norm;
        require_close(r->out[at + i], dot(s, q, d) / q_norm);
    }
}

static void check_delta_rule(ptrdiff_t n, ptrdiff_t h, ptrdiff_t d, bool bounded) {
    begin("delta_rule");
    DeltaRule all = {floats(n * 3 * h * d), floats(n * h * d), floats(n * h), floats(h),
                     floats(h * d), floats(h * d * d), floats(n * h * d), n, h, d, bounded, -5};
    DeltaRule one = all;
    one.rows = 1, one.state = copy_of(all.state, h * d * d), one.out = floats(h * d);
    float *expected = copy_of(all.state, h * d * d);
    run_delta_rule(&all);
    EACH(row, n) {
        run_delta_rule(&one);
        require_same(one.out, all.out + row * h * d, h * d);
        EACH(head, h) check_delta_step(&one, head, expected);
        one.qkv += 3 * h * d, one.a += h * d, one.b += h;
    }
    require_same(one.state, all.state, h * d * d);
}

static void check_variant(void) {
    const Activation swiglu = {0, 0}, situ = {4, 25};
    for (Format format = BF16; format <= INT8; format++) {
        EACH(n, 14) check_matmul(format, n, 1, 1 + 5 * n % 9, 1 + 11 * n);
        EACH(n, 5) check_matmul(format, n + 1, 1, 67, 1061);
        check_matmul(format, 70, 1, 9, 1024);
        if (format <= F32) check_matmul(format, 2, 131, 5, 19);
        check_experts(format, format == MXFP4 ? situ : swiglu);
    }
    check_glu(5003, swiglu);
    check_glu(5003, situ);
    check_mix(3, 5, 37);
    check_attend(1, 1, 1, 1, 1, 1);
    check_attend(30, 4, 2, 141, 19, 70);
    check_attend(3, 7, 1, 259, 48, 64);
    check_convolve(2, 37, 4);
    check_convolve(5, 1061, 4);
    check_convolve(3, 5, 1);
    check_delta_rule(11, 5, 21, false);
    check_delta_rule(11, 5, 32, true);
    begin(NULL);
}

// Prints the name of each variant that passed.
int main(void) {
    kernels_init();
    pool_set_threads(3);
    for (int i = 0; variant_name(i); i++) {
        select_variant(variant_name(i));
        check_variant();
        puts(selected_variant());
    }
    return 0;
}
