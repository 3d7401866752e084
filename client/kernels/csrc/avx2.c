// The variant for x86-64 with AVX2, FMA and F16C.
#include "variant.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define VARIANT avx2_variant
#define VARIANT_NAME "avx2"
#define LANES 8
#define REGISTERS 16
#include "vector.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }

INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
    vec ab = _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
    vec cd = _mm256_shuffle_ps(c, d, 0x44) + _mm256_shuffle_ps(c, d, 0xee);
    vec all = _mm256_shuffle_ps(ab, cd, 0x88) + _mm256_shuffle_ps(ab, cd, 0xdd);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

INLINE vec decode_f16(const uint8_t *data) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)data));
}

INLINE vec decode_int8(const uint8_t *data, int part) {
    __m128i bytes = _mm_loadl_epi64((const __m128i *)(data + part * LANES));
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

INLINE vec decode_fp8(const uint8_t *data, int part) {
    typedef uint16_t words __attribute__((vector_size(32)));
    words codes = (words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)data + part / 2));
    __m256i halves = (__m256i)FP8_AS_F16(codes);
    return _mm256_cvtph_ps(part % 2 ? _mm256_extracti128_si256(halves, 1)
                                    : _mm256_castsi256_si128(halves));
}

INLINE __m256i load_twice(const uint8_t *bytes) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)bytes));
}

INLINE uvec load_repeated(const uint8_t *data) { return (uvec)load_twice(data); }

// The lower half of the register takes the low nibbles, and the upper half the high ones.
INLINE __m256i load_nibbles(const uint8_t *data) {
    __m256i codes = _mm256_srlv_epi64(load_twice(data), _mm256_setr_epi64x(0, 0, 4, 4));
    return _mm256_and_si256(codes, _mm256_set1_epi8(15));
}

// There is no 16-entry look-up of floats, so look up the two bytes of each BF16 value.
INLINE vec decode_mxfp4(const uint8_t *data, uint8_t scale, int part) {
    __m256i codes = load_nibbles(data);
    __m256i low = _mm256_shuffle_epi8(load_twice(mxfp4_bytes[scale][0]), codes);
    __m256i high = _mm256_shuffle_epi8(load_twice(mxfp4_bytes[scale][1]), codes);
    __m256i pairs = part < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
    return widen_bf16((uvec)pairs, part % 2);
}

INLINE int mxfp4_input(int part, int lane) {
    return 2 * (part / 2 * 8 + lane % 4 * 2 + part % 2) + lane / 4;
}

INLINE uvec decode_packed(const uint8_t *data, const uint8_t *highs, int pair) {
    __m256i high = _mm256_shuffle_epi8(load_twice(highs), load_nibbles(data + GROUP));
    __m256i low = _mm256_loadu_si256((const __m256i *)data);
    return (uvec)(pair ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
}

#include "instantiate.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
