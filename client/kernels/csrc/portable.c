// The variant for any little-endian CPU, in the compiler's own vectors.
#include "variant.h"

#define VARIANT portable_variant
#define VARIANT_NAME "portable"
#define LANES 4
#define REGISTERS 16
#include "vector.h"

INLINE vec splat(float x) { return (vec){x, x, x, x}; }

INLINE vec mul_add(vec a, vec b, vec c) { return a * b + c; }

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
    return ((quad){a[0], b[0], c[0], d[0]} + (quad){a[1], b[1], c[1], d[1]}) +
           ((quad){a[2], b[2], c[2], d[2]} + (quad){a[3], b[3], c[3], d[3]});
}

INLINE vec decode_f16(const uint8_t *data) {
    uint16_t halves[4];
    memcpy(halves, data, sizeof halves);
    ivec bits = {halves[0], halves[1], halves[2], halves[3]}, magnitude = bits & 0x7fff;
    vec normal = (vec)((magnitude << 13) + ((127 - 15) << 23));
    vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;
    uvec value = (uvec)choose(magnitude < 0x0400, subnormal, normal);
    uvec not_finite = (uvec)(magnitude >= 0x7c00) & 0x7f800000;
    return (vec)(value | not_finite | ((uvec)bits & 0x8000) << 16);
}

INLINE uvec load_repeated(const uint8_t *data) { return (uvec)load(data); }

INLINE vec decode_int8(const uint8_t *data, int part) {
    const int8_t *four = (const int8_t *)data + part * LANES;
    return __builtin_convertvector((ivec){four[0], four[1], four[2], four[3]}, vec);
}

INLINE vec decode_fp8(const uint8_t *data, int part) {
    const uint8_t *four = data + part * LANES;
    const float *values = fp8_values;
    return (vec){values[four[0]], values[four[1]], values[four[2]], values[four[3]]} *
           (1.0f / FP8_SHORTFALL);
}

INLINE vec decode_mxfp4(const uint8_t *data, uint8_t scale, int part) {
    const float *values = mxfp4_values[scale];
    uint8_t a = data[2 * part], b = data[2 * part + 1];
    return (vec){values[a & 15], values[a >> 4], values[b & 15], values[b >> 4]};
}

INLINE int mxfp4_input(int part, int lane) { return part * LANES + lane; }

// Not every CPU can shuffle bytes, so the high ones are computed from the base, `highs[0]`.
INLINE uvec decode_packed(const uint8_t *data, const uint8_t *highs, int pair) {
    typedef uint8_t bytes __attribute__((vector_size(8), aligned(1), may_alias));
    typedef uint16_t words __attribute__((vector_size(16)));
    const uint8_t *from = data + pair / 2 * 8;
    words low = __builtin_convertvector(*(const bytes *)(from + pair % 2 * 16), words);
    words codes = __builtin_convertvector(*(const bytes *)(from + GROUP), words) >> pair % 2 * 4;
    return (uvec)(((codes & 7) + highs[0]) << 8 | (codes & 8) << 12 | low);
}

#include "instantiate.h"
