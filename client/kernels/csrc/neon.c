// The variant for arm64, where NEON is always present.
#include "variant.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define VARIANT neon_variant
#define VARIANT_NAME "neon"
#define LANES 4
#define REGISTERS 32
#include "vector.h"

INLINE vec splat(float x) { return (vec)vdupq_n_f32(x); }

INLINE vec mul_add(vec a, vec b, vec c) {
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE vec add_pairs(vec a, vec b) { return (vec)vpaddq_f32((float32x4_t)a, (float32x4_t)b); }

INLINE quad sum_each(vec a, vec b, vec c, vec d) {
    return add_pairs(add_pairs(a, b), add_pairs(c, d));
}

INLINE vec decode_f16(const uint8_t *data) {
    return (vec)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(data)));
}

INLINE uvec load_repeated(const uint8_t *data) { return (uvec)load(data); }

INLINE vec decode_int8(const uint8_t *data, int part) {
    int16x8_t eight = vmovl_s8(vreinterpret_s8_u8(vld1_u8(data + part / 2 * 8)));
    return (vec)vcvtq_f32_s32(part % 2 ? vmovl_high_s16(eight) : vmovl_s16(vget_low_s16(eight)));
}

INLINE vec decode_fp8(const uint8_t *data, int part) {
    uint16x8_t codes = (uint16x8_t)vmovl_s8(vreinterpret_s8_u8(vld1_u8(data + part / 2 * 8)));
    float16x8_t halves = vreinterpretq_f16_u16(FP8_AS_F16(codes));
    return (vec)(part % 2 ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves)));
}

// Looks up the two bytes of each BF16 value: the low nibbles' first, then the high nibbles'.
INLINE vec decode_mxfp4(const uint8_t *data, uint8_t scale, int part) {
    uint8x16_t bytes = vld1q_u8(data);
    uint8x16_t codes = part < 4 ? vandq_u8(bytes, vdupq_n_u8(15)) : vshrq_n_u8(bytes, 4);
    uint8x16_t low = vqtbl1q_u8(vld1q_u8(mxfp4_bytes[scale][0]), codes);
    uint8x16_t high = vqtbl1q_u8(vld1q_u8(mxfp4_bytes[scale][1]), codes);
    uint8x16_t pairs = part % 4 < 2 ? vzip1q_u8(low, high) : vzip2q_u8(low, high);
    return widen_bf16((uvec)pairs, part % 2);
}

INLINE int mxfp4_input(int part, int lane) {
    return 2 * (part % 4 / 2 * 8 + lane * 2 + part % 2) + part / 4;
}

INLINE uvec decode_packed(const uint8_t *data, const uint8_t *highs, int pair) {
    uint8x16_t both = vld1q_u8(data + GROUP), low = vld1q_u8(data + pair % 2 * 16);
    uint8x16_t codes = pair % 2 ? vshrq_n_u8(both, 4) : vandq_u8(both, vdupq_n_u8(15));
    uint8x16_t high = vqtbl1q_u8(vld1q_u8(highs), codes);
    return (uvec)(pair < 2 ? vzip1q_u8(low, high) : vzip2q_u8(low, high));
}

#include "instantiate.h"
#endif
