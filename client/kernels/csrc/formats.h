// How each weight format becomes floats, a group at a time.
//
// Decoding is exact, save for the rounding of a scaled weight to a float. It leaves a group in
// whatever order costs least. The activations, being far fewer, are staged into the same order.
#pragma once

#include "affine.h"

// Converts `count` of BF16, F16 or F32 to floats, of which it writes whole vectors.
static void widen(Format format, const uint8_t *from, ptrdiff_t count, float *to) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    const ptrdiff_t size = group_bytes(format) / GROUP;
    uint8_t padded[sizeof(vec)];
    for (ptrdiff_t i = 0; i < count; i += LANES, from += LANES * size) {
        if (count - i < LANES) {
            memset(padded, 0, sizeof padded);
            from = memcpy(padded, from, (size_t)((count - i) * size));
        }
        if (format == BF16)
            store(to + i, (vec)(__builtin_convertvector(*(const halves *)from, uvec) << 16));
        else
            store(to + i, format == F16 ? decode_f16(from) : load(from));
    }
}

// Of one affine or FP8 row, over one chunk.
typedef struct {
    float scales[CHUNK / GROUP], offsets[CHUNK / GROUP];
} Levels;

// Its codes are MXFP4's, and each half of a group has a scale in FP8.
INLINE vec decode_nvfp4(const uint8_t *data, const uint8_t *scales, int part) {
    ivec is_late;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        is_late[lane] = -(mxfp4_input(part, lane) >= GROUP / 2);
    vec scale = choose(is_late, splat(fp8_values[scales[1]]), splat(fp8_values[scales[0]]));
    return decode_mxfp4(data, 127, part) * scale;
}

// `scales` is the row's, from the first group of `data` on: MXFP4's or NVFP4's bytes, FP8's floats,
// Levels, or its row of `packed_highs`.
INLINE vec decode(Format format, const uint8_t *data, const void *scales, int sharing,
                  ptrdiff_t group, int part) {
    data += group * group_bytes(format);
    switch (format) {
    case BF16: return widen_bf16((uvec)load(data + part / 2 * sizeof(vec)), part % 2);
    case F16: return decode_f16(data + part * sizeof(vec) / 2);
    case F32: return load(data + part * sizeof(vec));
    case PACKED: return widen_bf16(decode_packed(data, scales, part / 2), part % 2);
    case MXFP4: return decode_mxfp4(data, ((const uint8_t *)scales)[group], part);
    case INT8: return decode_int8(data, part);
    case FP8: return decode_fp8(data, part) * splat(((const float *)scales)[group >> sharing]);
    case NVFP4: return decode_nvfp4(data, (const uint8_t *)scales + 2 * group, part);
    default: {
        const Levels *levels = scales;
        return mul_add(affine_codes(affine_bits(format), data, part),
                       splat(levels->scales[group >> sharing]),
                       splat(levels->offsets[group >> sharing]));
    }
    }
}

// Which of a group's inputs a decoded lane belongs to.
INLINE int input_of(Format format, int part, int lane) {
    if (is_affine(format)) return affine_input(affine_bits(format), part, lane);
    switch (format) {
    case PACKED:  // in the same order, so that its sums have the same bits
    case BF16: return part / 2 * 2 * LANES + 2 * lane + part % 2;
    case NVFP4:
    case MXFP4: return mxfp4_input(part, lane);
    default: return part * LANES + lane;
    }
}

INLINE bool has_whole_groups(Format format) {
    return format == MXFP4 || format == NVFP4 || is_affine(format);
}

INLINE void stage_group(Format format, const float *restrict x, float *restrict staged) {
    UNROLL for (int i = 0; i < GROUP; i++) staged[i] = x[input_of(format, i / LANES, i % LANES)];
}

INLINE void stage_as(Format format, const float *x, ptrdiff_t count, float *staged) {
    ptrdiff_t whole = count / GROUP * GROUP;
    for (ptrdiff_t i = 0; i < whole; i += GROUP) stage_group(format, x + i, staged + i);
    if (whole < count && !has_whole_groups(format)) {
        float last[GROUP] = {0};
        memcpy(last, x + whole, (size_t)(count - whole) * sizeof(float));
        stage_group(format, last, staged + whole);
    }
}

static void stage(Format format, const float *x, ptrdiff_t count, float *staged) {
    switch (format) {
#define X(name, bytes) case name: stage_as(name, x, count, staged); break;
        EACH_FORMAT(X)
#undef X
    }
}
