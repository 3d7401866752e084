// How each weight format becomes floats, a group at a time.
//
// Decoding is exact, but leaves a group in whatever order costs least. The activations, being far
// fewer, are packed into the same order.
#pragma once

#include "vector.h"

// `scales` is the row's, from the first group of `data` on.
INLINE vec decode(Format format, const uint8_t *data, const uint8_t *scales, ptrdiff_t group,
                  int part) {
    data += group * group_bytes(format);
    switch (format) {
    case BF16: return widen_bf16((uvec)load(data + part / 2 * sizeof(vec)), part % 2);
    case F16: return decode_f16(data + part * sizeof(vec) / 2);
    case F32: return load(data + part * sizeof(vec));
    case MXFP4: return decode_mxfp4(data, scales[group], part);
    case INT8: return decode_int8(data, part);
    }
    __builtin_unreachable();
}

// Which of a group's inputs a decoded lane belongs to.
INLINE int input_of(Format format, int part, int lane) {
    switch (format) {
    case BF16: return part / 2 * 2 * LANES + 2 * lane + part % 2;
    case MXFP4: return mxfp4_input(part, lane);
    default: return part * LANES + lane;
    }
}

INLINE bool has_group_scales(Format format) { return format == MXFP4; }

INLINE void pack_group(Format format, const float *restrict x, float *restrict packed) {
    UNROLL for (int i = 0; i < GROUP; i++) packed[i] = x[input_of(format, i / LANES, i % LANES)];
}

INLINE void pack_as(Format format, const float *x, ptrdiff_t count, float *packed) {
    ptrdiff_t whole = count / GROUP * GROUP;
    for (ptrdiff_t i = 0; i < whole; i += GROUP) pack_group(format, x + i, packed + i);
    if (whole < count) {
        float last[GROUP] = {0};
        memcpy(last, x + whole, (size_t)(count - whole) * sizeof(float));
        pack_group(format, last, packed + whole);
    }
}

static void pack(Format format, const float *x, ptrdiff_t count, float *packed) {
    switch (format) {
#define X(name, bytes) case name: pack_as(name, x, count, packed); break;
        EACH_FORMAT(X)
#undef X
    }
}
