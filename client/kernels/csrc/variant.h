// What a variant provides: single-threaded kernels, each computing one task of an operation.
#pragma once

#include "kernels.h"
#include "sparse.h"

enum {
    MAX_LANES = 16,   // also a cache line of floats
    CHUNK = 1024,     // inputs summed at a time: four decoded rows of it fill half the L1 cache
    CHUNK_STRIDE = CHUNK + MAX_LANES,  // the extra line keeps rows out of each other's cache sets
    BLOCK_ROWS = 66,  // a chunk of this many staged rows stays in the L2 cache
    BLOCK_COLUMNS = 64,
    DIRECT_ROWS = 4,  // up to here a product is bound by memory, and decodes in registers
    QUERY_BLOCK = 48,
    KEY_BLOCK = 128,
    DELTA_ROWS = 8,
};

typedef float BlockRow[BLOCK_COLUMNS];

typedef struct {
    const char *name;
    // Copies at most a chunk into the order in which `format` decodes, padded to a whole group.
    void (*stage)(Format format, const float *x, ptrdiff_t count, float *staged);
    // Multiplies staged rows by the weight's rows [first, first + columns).
    void (*product)(const Weight *weight, ptrdiff_t first, ptrdiff_t columns, const float *staged,
                    ptrdiff_t rows, BlockRow *block);
    void (*glu)(const float *gate, const float *up, float *out, ptrdiff_t count, Activation);
    void (*mix)(const Mixture *, ptrdiff_t row);
    // A group's queries are numbered by row, then by head. With `chosen`, key i is at chosen[i].
    void (*attend)(const Attention *, const int64_t *chosen, ptrdiff_t group, ptrdiff_t first,
                   ptrdiff_t count, float *scratch);
    void (*score_positions)(const Indexing *, ptrdiff_t row, ptrdiff_t first, ptrdiff_t end,
                            float *scratch);
    void (*convolve)(const Convolution *, ptrdiff_t first, ptrdiff_t count);
    void (*delta_rule)(const DeltaRule *, ptrdiff_t head, float *scratch);
} Variant;

extern const Variant avx512_variant, avx2_variant, neon_variant, portable_variant;

const Variant *current_variant(void);

// The 16 values of MXFP4's codes under each scale: as floats, and as the low and the high bytes
// of their BF16 form, which is exact.
extern float mxfp4_values[256][16];
extern uint8_t mxfp4_bytes[256][2][16];
// What each of FP8's codes stands for.
extern float fp8_values[256];
// The high bytes that packed BF16's 16 codes stand for, under each base.
extern uint8_t packed_highs[128][16];

static inline ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t most(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
static inline ptrdiff_t ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
static inline ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return ceil_div(a, b) * b; }

// Staged rows are laid out by chunk, then by row. The distance between rows is thus a constant,
// which saves a tile its address registers.
static inline ptrdiff_t staged_offset(ptrdiff_t rows, ptrdiff_t row, ptrdiff_t input) {
    return (input / CHUNK * rows + row) * CHUNK_STRIDE + input % CHUNK;
}

static inline ptrdiff_t staged_floats(ptrdiff_t rows, ptrdiff_t inputs) {
    return staged_offset(rows, 0, round_up(inputs, CHUNK));
}

// Sizes of one thread's scratch, in floats.
static inline ptrdiff_t attend_scratch(const Attention *a) {
    return QUERY_BLOCK * (round_up(a->key_width, MAX_LANES) + round_up(a->value_width, MAX_LANES));
}

static inline ptrdiff_t delta_scratch(const DeltaRule *rule) {
    return DELTA_ROWS * 4 * round_up(rule->width, MAX_LANES);
}

#define INLINE static inline __attribute__((always_inline))
// Tiles index their accumulators by loop counters: only full unrolling keeps them in registers.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
