// Checks attention with its norm and rotation, and KDA's convolution and delta rule.
#include "harness.h"
#include "sparse.h"

static void check_normalize(ptrdiff_t n, ptrdiff_t h, ptrdiff_t d) {
    begin("normalize");
    float *x = floats(n * h * d), *weight = floats(d), *out = floats(n * h * d);
    run_normalize(&(Norm){{x, h * d, d}, {out, h * d, d}, weight, n, h, d, 1e-3f});
    EACH(v, n * h) {
        double root = sqrt(dot(x + v * d, x + v * d, d) / d + 1e-3);
        EACH(i, d) require_close(out[v * d + i], x[v * d + i] / root * weight[i]);
    }
}

static void check_rotate(ptrdiff_t n, ptrdiff_t h, ptrdiff_t d, ptrdiff_t pairs) {
    begin("rotate");
    float *before = floats(n * h * d), *x = copy_of(before, n * h * d);
    float *cos = floats(n * pairs), *sin = floats(n * pairs);
    run_rotate(&(Rotation){{x, h * d, d}, cos, sin, n, h, pairs});
    EACH(v, n * h) {
        EACH(i, pairs) {
            double a = before[v * d + i], b = before[v * d + pairs + i];
            double c = cos[v / h * pairs + i], s = sin[v / h * pairs + i];
            require_close(x[v * d + i], a * c - b * s);
            require_close(x[v * d + pairs + i], b * c + a * s);
        }
        require_same(x + v * d + 2 * pairs, before + v * d + 2 * pairs, d - 2 * pairs);
    }
}

static void check_attend(ptrdiff_t n, ptrdiff_t h, ptrdiff_t g, ptrdiff_t t, ptrdiff_t dk,
                         ptrdiff_t dv, bool has_sinks, ptrdiff_t window) {
    begin("attend");
    Attention a = {{floats(n * h * dk), h * dk, dk}, {floats(g * t * dk), t * dk, dk},
                   {floats(g * t * dv), t * dv, dv}, {floats(n * h * dv), h * dv, dv},
                   n, h, g, t, dk, dv, 0.5f, has_sinks ? floats(h) : NULL, window};
    float *weights = floats(t), *alone = floats(h * dv);
    run_attend(&a);
    EACH(row, n) {
        ptrdiff_t visible = t - n + row + 1;
        EACH(head, h) {
            ptrdiff_t group = head / (h / g);
            const float *q = vector_at(a.q, row, head);
            double total = has_sinks ? exp(a.sinks[head]) : 0;
            EACH(j, visible) {
                double score = a.scale * dot(q, vector_at(a.keys, group, j), dk);
                total += weights[j] = window && j < visible - window ? 0 : exp(score);
            }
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

static void check_sparse(ptrdiff_t n, ptrdiff_t h, ptrdiff_t d, ptrdiff_t t, ptrdiff_t k) {
    begin("sparse attention");
    Indexing x = {{floats(n * h * d), h * d, d}, {floats(n * h), h}, {floats(t * d), d},
                  floats(n * t), allocate(8 * n * k), n, h, d, t, k};
    Strided keys = {x.keys.data, 0, d}, copies = {floats(k * d), 0, d};
    Attention a = {x.q, keys, keys, {floats(n * h * d), h * d, d}, n, h, 1, t, d, d, 0.5f, NULL, 0};
    Attention one = {x.q, copies, copies, {floats(h * d), 0, d}, 1, h, 1, k, d, d, 0.5f, NULL, 0};
    run_pick_positions(&x);
    run_attend_chosen(&a, x.chosen, k);
    EACH(row, n) {
        const float *scores = x.scores + row * t;
        ptrdiff_t seen = t - n + row + 1, kept = 0;
        EACH(j, seen) {
            const float *key = vector_at(x.keys, j, 0);
            double score = 0;
            ptrdiff_t better = 0;
            EACH(head, h) {
                double fired = fmax(0, dot(vector_at(x.q, row, head), key, d));
                score += x.weights.data[row * h + head] * fired;
            }
            require_close(scores[j], score);
            EACH(i, seen) better += scores[i] > scores[j] || (scores[i] == scores[j] && i < j);
            if (better >= k) continue;
            require_close(x.chosen[row * k + kept] - j, 0);
            memcpy(copies.data + kept++ * d, key, d * sizeof(float));
        }
        one.q.data = vector_at(x.q, row, 0);
        run_attend(&one);
        require_same(one.out.data, vector_at(a.out, row, 0), h * d);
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
                     floats(h * d), floats(h * d * d), floats(h * d * d), floats(n * h * d),
                     n, h, d, bounded, -5};
    DeltaRule one = all;
    one.before = one.state = copy_of(all.before, h * d * d);
    one.rows = 1, one.out = floats(h * d);
    float *expected = copy_of(all.before, h * d * d);
    run_delta_rule(&all);
    EACH(row, n) {
        run_delta_rule(&one);
        require_same(one.out, all.out + row * h * d, h * d);
        EACH(head, h) check_delta_step(&one, head, expected);
        one.qkv += 3 * h * d, one.a += h * d, one.b += h;
    }
    require_same(one.state, all.state, h * d * d);
}

static void check_residuals(ptrdiff_t count, ptrdiff_t n, ptrdiff_t d) {
    begin("mix_residuals");
    float *blocks = floats(count * n * d), *x = floats(n * d), *scorer = floats(d);
    float *out = floats(n * d);
    run_mix_residuals(&(Residuals){{blocks, n * d, d}, {x, d}, {out, d}, scorer, count, n, d, 1});
    EACH(row, n) EACH(i, d) {
        double sum = 0, total = 0;
        EACH(k, count + 1) {
            const float *v = k < count ? blocks + (k * n + row) * d : x + row * d;
            double weight = exp(dot(v, scorer, d) / sqrt(dot(v, v, d) / d + 1));
            sum += weight * v[i], total += weight;
        }
        require_close(out[row * d + i], sum / total);
    }
}

void check_sequences(void) {
    check_residuals(0, 1, 1);
    check_residuals(3, 5, 37);
    check_normalize(1, 1, 1);
    check_normalize(70, 3, 1031);
    check_rotate(1, 1, 2, 1);
    check_rotate(300, 3, 75, 21);
    check_attend(1, 1, 1, 1, 1, 1, false, 0);
    check_attend(30, 4, 2, 141, 19, 70, false, 0);
    check_attend(3, 7, 1, 259, 48, 64, true, 0);
    check_attend(30, 4, 2, 141, 19, 21, true, 7);
    check_attend(9, 2, 2, 390, 8, 5, false, 131);
    check_attend(5, 3, 1, 5, 3, 17, true, 1);
    check_sparse(1, 1, 1, 1, 1);
    check_sparse(3, 2, 5, 61, 30);
    check_sparse(2, 35, 19, 301, 131);
    check_convolve(2, 37, 4);
    check_convolve(5, 1061, 4);
    check_convolve(3, 5, 1);
    check_delta_rule(11, 5, 21, false);
    check_delta_rule(11, 5, 32, true);
}
