// Checks the products in every format, the experts and what they are made of.
#include "harness.h"
#include "packing.h"

static double reference_glu(double g, double u, Activation f) {
    if (f.limit != 0) {
        g = fmin(g, f.limit);
        return g * sigmoid(f.alpha * g) * (fmax(fmin(u, f.limit), -f.limit) + 1);
    }
    if (f.beta == 0) return g * sigmoid(g) * u;
    return f.beta * tanh(g / f.beta) * sigmoid(g) * f.linear_beta * tanh(u / f.linear_beta);
}

typedef struct {
    Weight weight;
    float *values, *bias;
} Matrix;

static Matrix make_matrix(Format format, ptrdiff_t m, ptrdiff_t k);

// Each call takes the next type of scale, and the largest groups that divide `k`. Every other one
// of 4 bits is INT4.
static Matrix make_affine_matrix(Format format, ptrdiff_t m, ptrdiff_t k) {
    static int calls;
    const int bits = group_bytes(format) * 8 / GROUP, sharing = k % 128 ? k % 64 == 0 : 2;
    const ptrdiff_t group = GROUP << sharing;
    const Format plain = calls++ % 3;
    Matrix scales = make_matrix(plain, m, k / group), offsets = make_matrix(plain, m, k / group);
    if (format == AFFINE4 && calls % 2) {
        offsets.weight.data = NULL;
        EACH(i, m * k / group) offsets.values[i] = -8 * scales.values[i];
    }
    uint8_t *data = memset(allocate(m * k * bits / 8), 0, m * k * bits / 8);
    float *values = floats(m * k);
    EACH(i, m * k) {
        int code = random_bits() % (1 << bits);
        EACH(bit, bits) data[(i * bits + bit) / 8] |= (code >> bit & 1) << (i * bits + bit) % 8;
        values[i] = code * scales.values[i / group] + offsets.values[i / group];
    }
    const uint8_t *steps = scales.weight.data, *starts = offsets.weight.data;
    return (Matrix){{format, data, steps, m, k, starts, sharing, plain}, values};
}

static float e4m3(int code) {
    int exponent = code >> 3 & 15;
    float size = exponent ? ldexpf(1 + code % 8 / 8.0f, exponent - 7) : code % 8 / 512.0f;
    return code % 128 == 127 ? NAN : code >> 7 ? -size : size;
}

// Each call takes the next type of scale and the next size of block.
static Matrix make_fp8_matrix(ptrdiff_t m, ptrdiff_t k) {
    static int calls;
    const int type = calls % 4, down = calls % 3 * 2, across = (int[]){0, 2, 1, 5, 9}[calls % 5];
    const ptrdiff_t stride = ((k - 1) / GROUP >> across) + 1;
    const ptrdiff_t count = (((m - 1) >> down) + 1) * stride;
    calls++;
    uint8_t *data = allocate(m * k);
    uint8_t *scales = allocate(count * (type == 3 ? 1 : type == F32 ? 4 : 2));
    float *levels = floats(count), *values = floats(m * k);
    EACH(i, count) {
        int exponent = -10 - (int)(random_bits() % 4);
        int fraction = type == 3 ? 0 : random_bits() % 128;
        levels[i] = ldexpf(1 + fraction / 128.0f, exponent);
        if (type == BF16) ((uint16_t *)scales)[i] = (exponent + 127) << 7 | fraction;
        if (type == F16) ((uint16_t *)scales)[i] = (exponent + 15) << 10 | fraction << 3;
        if (type == F32) ((float *)scales)[i] = levels[i];
        if (type == 3) scales[i] = exponent + 127;
    }
    EACH(i, m * k) {
        data[i] = random_bits() % 127 | (random_bits() & 128);
        values[i] = e4m3(data[i]) * levels[(i / k >> down) * stride + (i % k / GROUP >> across)];
    }
    return (Matrix){{FP8, data, scales, m, k, .sharing = across, .scale_format = type % 3,
                     .row_sharing = down, .has_exponents = type == 3},
                    values};
}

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

// About one weight in forty is far too small for its row's codes.
static Matrix make_wide_matrix(ptrdiff_t m, ptrdiff_t k) {
    Matrix matrix = make_matrix(BF16, m, k);
    EACH(i, m * k) {
        if (random_bits() % 40) continue;
        ((uint16_t *)matrix.weight.data)[i] -= 40 << 7;
        matrix.values[i] = ldexpf(matrix.values[i], -40);
    }
    return matrix;
}

// The side list has no entry to spare, so that the sanitizer sees a read past its end.
static Rows rows_of(Weight plain) {
    const ptrdiff_t m = plain.outputs, k = plain.inputs;
    Rows rows = {(uint16_t *)plain.data, allocate(m * ((k + 31) / 32) * 48), allocate(8 * m),
                 allocate(4 * m * k), m, k, m * k};
    rows.capacity = pack_rows(rows, 0);
    rows.side = allocate(4 * rows.capacity);
    pack_rows(rows, 0);
    return rows;
}

static Weight packed_weight(Rows rows) {
    return (Weight){PACKED, rows.groups, (uint8_t *)rows.index, rows.rows, rows.columns,
                    (uint8_t *)rows.side, .misses = rows.capacity};
}

static Matrix make_matrix(Format format, ptrdiff_t m, ptrdiff_t k) {
    if (format == PACKED) {
        Matrix plain = make_wide_matrix(m, k);
        return (Matrix){packed_weight(rows_of(plain.weight)), plain.values};
    }
    if (format == INT8) return make_int8_matrix(m, k);
    if (format == FP8) return make_fp8_matrix(m, k);
    if (is_affine(format)) return make_affine_matrix(format, m, k);
    static const float magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    uint8_t *data = allocate(m * k * group_bytes(format) / GROUP);
    uint8_t *scales = format > F32 ? allocate(m * k / (format == NVFP4 ? 16 : GROUP)) : NULL;
    float *values = floats(m * k);
    EACH(i, m * k) {
        int negative = random_bits() & 1, exponent = -3 - (int)(random_bits() % 4);
        int fraction = random_bits() % 128, code = random_bits() % 8;
        float magnitude = ldexpf(1 + fraction / 128.0f, exponent);
        if (format == MXFP4 || format == NVFP4) {
            if (format == MXFP4 && i % GROUP == 0) scales[i / GROUP] = 125 + exponent;
            if (format == NVFP4 && i % 16 == 0) scales[i / 16] = fraction % 16;
            data[i / 2] = i % 2 ? data[i / 2] | (negative << 3 | code) << 4 : negative << 3 | code;
            magnitude = format == NVFP4 ? magnitudes[code] * e4m3(scales[i / 16])
                                        : ldexpf(magnitudes[code], scales[i / GROUP] - 127);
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

static ptrdiff_t fit(Format format, ptrdiff_t k) {
    return format == MXFP4 || format == NVFP4 || is_affine(format) ? (k + 31) / 32 * 32 : k;
}

static Matrix with_bias(Matrix matrix, Format format) {
    Matrix bias = make_matrix(format, 1, matrix.weight.outputs);
    matrix.weight.bias = bias.weight.data, matrix.weight.bias_format = format;
    matrix.bias = bias.values;
    return matrix;
}

static double output(const Matrix *matrix, ptrdiff_t row, const float *x) {
    ptrdiff_t k = matrix->weight.inputs;
    return dot(x, matrix->values + row * k, k) + (matrix->bias ? matrix->bias[row] : 0);
}

// Affine weights here reach 2^bits times the others' size. Smaller inputs make up for it.
static float *inputs_for(Format format, ptrdiff_t count) {
    float *x = floats(count);
    if (is_affine(format)) EACH(i, count) x[i] = ldexpf(x[i], -group_bytes(format) * 8 / GROUP);
    return x;
}

static void check_matmul(Format format, ptrdiff_t n, ptrdiff_t heads, ptrdiff_t m, ptrdiff_t k) {
    begin("matmul");
    k = fit(format, k);
    Matrix matrix = make_matrix(format, heads * m, k);
    matrix.weight.outputs = m;
    if (heads == 1 && n % 2) matrix = with_bias(matrix, n % 3);
    Strided x = {inputs_for(format, n * heads * k), heads * k, k};
    Strided out = {floats(n * heads * m), heads * m, m}, alone = {floats(heads * m), 0, m};
    run_heads(x, &matrix.weight, out, n, heads);
    EACH(row, n) {
        EACH(i, heads * m) {
            double expected = output(&matrix, i, vector_at(x, row, i / m));
            require_close(out.data[row * out.outer + i], expected);
        }
        run_heads((Strided){x.data + row * x.outer, 0, k}, &matrix.weight, alone, 1, heads);
        require_same(alone.data, out.data + row * out.outer, heads * m);
    }
}

// Every byte as an FP8 code and as NVFP4's scale, in every place of a group.
static void check_every_e4m3(ptrdiff_t n) {
    begin("e4m3");
    const float one = 1;
    uint8_t *codes = allocate(256 * GROUP), *scales = allocate(256 * 2);
    uint8_t *ones = memset(allocate(256 * GROUP / 2), 0x22, 256 * GROUP / 2);
    const Weight weights[] = {
        {FP8, codes, (const uint8_t *)&one, 256, GROUP, .scale_format = F32, .row_sharing = 8},
        {NVFP4, ones, scales, 256, GROUP}};
    Strided x = {floats(n * GROUP), GROUP}, out = {floats(n * 256), 256};
    EACH(place, GROUP) EACH(w, 2) {
        EACH(i, n * GROUP) x.data[i] = i % GROUP == place;
        EACH(i, 256 * GROUP) codes[i] = i % GROUP == place ? i / GROUP : 0;
        EACH(i, 256 * 2) scales[i] = i % 2 == place / 16 ? i / 2 : 0;
        run_heads(x, &weights[w], out, n, 1);
        EACH(i, n * 256) {
            float expected = e4m3(i % 256);
            require_close(isnan(expected) ? !!isnan(out.data[i]) : out.data[i] == expected, true);
        }
    }
}

// The same bits as BF16; and with a damaged index or side list, no access out of bounds.
static void check_packed(ptrdiff_t n, ptrdiff_t m, ptrdiff_t k) {
    begin("packed");
    Weight plain = make_wide_matrix(m, k).weight;
    Rows rows = rows_of(plain);
    Weight packed = packed_weight(rows);
    Strided x = {floats(n * k), k}, out = {floats(n * m), m}, expected = {floats(n * m), m};
    run_heads(x, &plain, expected, n, 1);
    run_heads(x, &packed, out, n, 1);
    require_same(out.data, expected.data, n * m);
    rows.weights = allocate(2 * m * k);
    require_close(unpack_rows(rows) && !memcmp(rows.weights, plain.data, 2 * m * k), true);
    EACH(round, 12) {
        EACH(i, rows.capacity / 3) {
            uint32_t *word = round % 3 == 2 ? rows.index + random_bits() % (2 * m)
                                            : rows.side + random_bits() % rows.capacity;
            *word = random_bits() >> random_bits() % 24;
        }
        run_heads(x, &packed, out, n, 1);
        require_close(unpack_rows(rows), false);
    }
}

static void check_experts(Format format, Activation f, bool interleaved) {
    begin("experts");
    const ptrdiff_t n = 6, top_k = 2, k = fit(format, 45), width = fit(format, 70), d = 37;
    static const int64_t positions[] = {11, 0, 3, 5, 1, 2, 4, 6, 7, 8, 9, 10};
    Matrix gate = make_matrix(format, width << interleaved, k), up = {0};
    Matrix down = make_matrix(format, d, width);
    if (interleaved) gate = with_bias(gate, BF16), down = with_bias(down, F16);
    else up = make_matrix(BF16, width, k);
    ExpertWork works[] = {{gate.weight, up.weight, down.weight, positions, 1, interleaved},
                          {gate.weight, up.weight, down.weight, positions + 1, 3, interleaved},
                          {gate.weight, up.weight, down.weight, positions + 4, 8, interleaved}};
    float *x = inputs_for(format, n * k), *out = floats(n * top_k * d), *hidden = floats(width);
    run_experts((Strided){x, k, 0}, works, 3, (Strided){out, top_k * d, d}, top_k, f);
    EACH(p, n * top_k) {
        const float *row = x + p / top_k * k;
        EACH(i, width) {
            double u = interleaved ? output(&gate, 2 * i + 1, row) : output(&up, i, row);
            hidden[i] = reference_glu(output(&gate, i << interleaved, row), u, f);
        }
        // Rounding errors grow with the weights.
        double size = is_affine(format) ? 1 << group_bytes(format) * 8 / GROUP : 1;
        EACH(i, d) require_close(out[p * d + i] / size, output(&down, i, hidden) / size);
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

static void check_softmax_top(ptrdiff_t n, ptrdiff_t experts, ptrdiff_t top_k, bool renormalizes) {
    begin("softmax_top");
    float *logits = floats(n * experts), *weights = floats(n * top_k);
    int64_t *ids = allocate(n * top_k * sizeof(int64_t));
    EACH(i, n * experts) logits[i] = roundf(8 * logits[i]);  // with ties
    run_choose(&(Choice){logits, NULL, ids, weights, n, experts, top_k, renormalizes});
    EACH(row, n) {
        const float *own = logits + row * experts;
        double total = 0;
        EACH(i, renormalizes ? top_k : experts)
            total += exp(own[renormalizes ? ids[row * top_k + i] : i]);
        EACH(place, top_k) {
            int64_t id = ids[row * top_k + place], better = 0;
            EACH(i, experts) better += own[i] > own[id] || (own[i] == own[id] && i < id);
            require_close(better, place);
            require_close(weights[row * top_k + place], exp(own[id]) / total);
        }
    }
}

void check_products(void) {
    const Activation activations[] = {{0}, {4, 25}, {.limit = 0.5f, .alpha = 1.702f}};
#define X(name, bytes) name,
    const Format formats[] = {EACH_FORMAT(X)};
    EACH(f, (ptrdiff_t)(sizeof formats / sizeof *formats)) {
        Format format = formats[f];
        EACH(n, 14) check_matmul(format, n, 1, 1 + 5 * n % 9, 1 + 11 * n);
        EACH(n, 5) check_matmul(format, n + 1, 1, 67, 1061);
        check_matmul(format, 70, 1, 9, 1024);
        check_matmul(format, 5, 1, 35, 2304);
        if (format <= F32) check_matmul(format, 2, 131, 5, 19);
        check_experts(format, activations[f % 3], false);
        check_experts(format, activations[(f + 1) % 3], true);
    }
    check_every_e4m3(1);
    check_every_e4m3(5);
    EACH(n, 6) check_packed(n + 1, 11, 2100 + 7 * n);
    EACH(i, 3) check_glu(5003, activations[i]);
    check_mix(3, 5, 37);
    check_softmax_top(3, 7, 7, true);
    check_softmax_top(70, 131, 9, false);
}
