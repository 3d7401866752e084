// Vectors of LANES floats, and the few operations on them that each variant supplies.
#pragma once

#include <math.h>
#include <string.h>

#include "variant.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

enum {
    PARTS = GROUP / LANES,
    // A tile of TILE_ROWS by 4 sums leaves just enough registers for its operands.
    TILE_ROWS = REGISTERS == 32 ? 6 : 3,
};

INLINE vec splat(float x);
INLINE vec mul_add(vec a, vec b, vec c);
// The sums of four vectors' lanes, all added in the same order.
INLINE quad sum_each(vec a, vec b, vec c, vec d);
INLINE vec decode_f16(const uint8_t *data);
// The same 16 bytes in every four lanes.
INLINE uvec load_repeated(const uint8_t *data);
// One of a group's PARTS vectors, in order and not yet scaled.
INLINE vec decode_int8(const uint8_t *data, int part);
// The same, where each value is FP8_SHORTFALL times too small.
INLINE vec decode_fp8(const uint8_t *data, int part);
// One of a group's PARTS vectors, in any order that is cheap; mxfp4_input says which.
INLINE vec decode_mxfp4(const uint8_t *data, uint8_t scale, int part);
INLINE int mxfp4_input(int part, int lane);
// A packed group's BF16 values from 2 * LANES * `pair` on, in order. Its misses come out wrong.
INLINE uvec decode_packed(const uint8_t *data, const uint8_t *highs, int pair);

// Makes F16 of FP8's codes, given as signed 16-bit lanes. The shift leaves a copy of the sign in
// the top bit of the exponent. That is cleared, unless the sum carries into it, as only NaN's does.
#define FP8_AS_F16(codes) ((codes) << 7 ^ ((((codes) << 7) + 0x80) & 0x4000))
enum { FP8_SHORTFALL = 256 };

// Expands CASE(n) for each height that a tile can have.
#if REGISTERS == 32
#define EACH_TILE_HEIGHT(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#else
#define EACH_TILE_HEIGHT(CASE) CASE(1) CASE(2) CASE(3)
#endif

typedef vec unaligned_vec __attribute__((aligned(1), may_alias));
typedef quad unaligned_quad __attribute__((aligned(1), may_alias));

INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }

INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }

// For the end of an array: touches at most `count` floats, and reads zeros past them.
INLINE vec load_some(const float *from, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : 0;
    return load(lanes);
}

INLINE void store_some(float *to, vec value, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, value);
    } else {
        UNROLL for (int i = 0; i < LANES; i++) if (i < count) to[i] = value[i];
    }
}

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE float sum_lanes(vec value) { return sum_each(value, value, value, value)[0]; }

// The even or the odd ones of 2 * LANES BF16 values: one instruction, with no shuffle.
INLINE vec widen_bf16(uvec pairs, int odd) { return (vec)(odd ? pairs & 0xffff0000 : pairs << 16); }

// The same address, but the compiler loads from it again instead of holding what it read before.
INLINE const float *afresh(const float *address) {
    __asm__ volatile("" : "+r"(address));
    return address;
}

// For prefetching, which never faults: the result may lie past the end of the array.
INLINE const void *displaced(const void *base, ptrdiff_t bytes) {
    return (const void *)((uintptr_t)base + (uintptr_t)bytes);
}

INLINE void prefetch(const void *base, ptrdiff_t bytes) {
    __builtin_prefetch(displaced(base, bytes));
}

// Into the L2 cache only, which leaves the L1 cache to what is being multiplied.
INLINE void prefetch_far(const void *base, ptrdiff_t bytes) {
    __builtin_prefetch(displaced(base, bytes), 0, 2);
}
