// The variant for x86-64 with AVX-512 F, DQ and BW.
#include "variant.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512dq,avx512bw,fma"))), apply_to = function)
#else
#pragma GCC target("avx512dq,avx512bw,fma")
#endif

#define VARIANT avx512_variant
#define VARIANT_NAME "avx512"
#define LANES 16
#define REGISTERS 32
#include "vector.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }

INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
    vec ab = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
    vec cd = _mm512_shuffle_ps(c, d, 0x44) + _mm512_shuffle_ps(c, d, 0xee);
    vec all = _mm512_shuffle_ps(ab, cd, 0x88) + _mm512_shuffle_ps(ab, cd, 0xdd);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

INLINE vec decode_f16(const uint8_t *data) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)data));
}

INLINE uvec load_repeated(const uint8_t *data) {
    return (uvec)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)data));
}

INLINE vec decode_int8(const uint8_t *data, int part) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)(data + part * LANES));
    return __builtin_convertvector((ivec)_mm512_cvtepi8_epi32(bytes), vec);
}

INLINE vec decode_fp8(const uint8_t *data, int part) {
    typedef uint16_t words __attribute__((vector_size(64)));
    words codes = (words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)data));
    __m512i halves = (__m512i)FP8_AS_F16(codes);
    return _mm512_cvtph_ps(part ? _mm512_extracti64x4_epi64(halves, 1)
                                : _mm512_castsi512_si256(halves));
}

// The permutation reads only the low four bits of each index, so nothing needs masking.
INLINE vec decode_mxfp4(const uint8_t *data, uint8_t scale, int part) {
    uvec codes = (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)data));
    return _mm512_permutexvar_ps((__m512i)(part ? codes >> 4 : codes), load(mxfp4_values[scale]));
}

INLINE int mxfp4_input(int part, int lane) { return 2 * lane + part; }

// Both halves of the register get the whole group, and each then interleaves its own part.
INLINE uvec decode_packed(const uint8_t *data, const uint8_t *highs, int pair) {
    const uvec shifts = {0, 0, 0, 0, 4, 4, 4, 4, 0, 0, 0, 0, 4, 4, 4, 4};
    uvec codes = load_repeated(data + GROUP) >> shifts & 0x0f0f0f0f;
    __m512i high = _mm512_shuffle_epi8((__m512i)load_repeated(highs), (__m512i)codes);
    __m512i low = _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)data));
    return (uvec)_mm512_mask_unpackhi_epi8(_mm512_unpacklo_epi8(low, high), ~0ull << 32, low, high);
}

#include "instantiate.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
