// Plain C for the intrinsics in avx512.c, so that its logic can be tested on any CPU.
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float __m128 __attribute__((vector_size(16)));
typedef float __m256 __attribute__((vector_size(32)));
typedef float __m512 __attribute__((vector_size(64)));
typedef uint8_t __m128i __attribute__((vector_size(16), aligned(1)));
typedef uint16_t __m256i __attribute__((vector_size(32), aligned(1)));
typedef uint32_t __m512i __attribute__((vector_size(64)));

// Returns the vector whose lane i is `value`.
#define LANEWISE(type, value)                                            \
    type result;                                                         \
    for (int i = 0; i < (int)sizeof(type) / 4; i++) result[i] = (value); \
    return result

static __m512 _mm512_set1_ps(float x) { LANEWISE(__m512, x); }
static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
    LANEWISE(__m512, fmaf(a[i], b[i], c[i]));
}
static __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int picks) {
    LANEWISE(__m512, (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> i % 4 * 2 & 3)]);
}
static __m512 _mm512_permutexvar_ps(__m512i picks, __m512 a) { LANEWISE(__m512, a[picks[i] % 16]); }
static __m512i _mm512_broadcast_i32x4(__m128i a) {
    uint32_t words[4];
    memcpy(words, &a, sizeof words);
    LANEWISE(__m512i, words[i % 4]);
}
static __m512i _mm512_broadcast_i64x4(__m256i a) {
    LANEWISE(__m512i, a[i % 8 * 2] | (uint32_t)a[i % 8 * 2 + 1] << 16);
}

#define BYTE(vector, i) ((uint8_t *)&(vector))[i]
#define BYTEWISE(value)                                     \
    __m512i result;                                         \
    for (int i = 0; i < 64; i++) BYTE(result, i) = (value); \
    return result
#define INTERLEAVED(half) BYTE(*(i % 2 ? &b : &a), i / 16 * 16 + 8 * (half) + i % 16 / 2)

static __m512i _mm512_shuffle_epi8(__m512i a, __m512i picks) {
    BYTEWISE(BYTE(picks, i) & 128 ? 0 : BYTE(a, i / 16 * 16 + BYTE(picks, i) % 16));
}
static __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { BYTEWISE(INTERLEAVED(0)); }
static __m512i _mm512_mask_unpackhi_epi8(__m512i rest, uint64_t mask, __m512i a, __m512i b) {
    BYTEWISE(mask >> i & 1 ? INTERLEAVED(1) : BYTE(rest, i));
}
static __m512i _mm512_cvtepu8_epi32(__m128i a) { LANEWISE(__m512i, a[i]); }
static __m512i _mm512_cvtepi8_epi32(__m128i a) { LANEWISE(__m512i, (int8_t)a[i]); }
static __m512i _mm512_cvtepi8_epi16(__m256i a) {
    BYTEWISE(i % 2 ? -(BYTE(a, i / 2) >> 7) : BYTE(a, i / 2));
}
static __m256i _mm512_extracti64x4_epi64(__m512i a, int half) {
    __m256i result;
    memcpy(&result, &BYTE(a, 32 * half), sizeof result);
    return result;
}
static float from_half(uint16_t bits) {
    int power = bits >> 10 & 31;
    float size = ldexpf(bits % 1024 + (power ? 1024 : 0), (power ? power : 1) - 25);
    if (power == 31) size = bits % 1024 ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}
static __m512 _mm512_cvtph_ps(__m256i a) { LANEWISE(__m512, from_half(a[i])); }
static __m256 _mm512_extractf32x8_ps(__m512 a, int half) { LANEWISE(__m256, a[8 * half + i]); }
static __m128 _mm256_extractf128_ps(__m256 a, int half) { LANEWISE(__m128, a[4 * half + i]); }

#define _mm512_castsi512_si256(a) _mm512_extracti64x4_epi64(a, 0)
#define _mm512_castps512_ps256(a) _mm512_extractf32x8_ps(a, 0)
#define _mm256_castps256_ps128(a) _mm256_extractf128_ps(a, 0)
#define _mm_loadu_si128(address) (*(address))
#define _mm256_loadu_si256(address) (*(address))
