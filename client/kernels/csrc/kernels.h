// The operations, free of Python. Arguments are trusted, and strides count floats.
//
// Each output element is summed in one order, fixed by the variant and the length of the sum.
// Threads and tiles only decide who computes it, so they never change a bit.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A new format needs a line here, its decoding in formats.h and its name in arguments.c.
// The second column is the size in bytes of a group of weights.
#define EACH_COMMON_FORMAT(X) \
    X(BF16, 64) X(F16, 64) X(F32, 128) X(PACKED, 48) X(MXFP4, 16) X(INT8, 32) X(FP8, 32) \
    X(NVFP4, 16) X(AFFINE4, 16) X(AFFINE8, 32)
// These get fewer specialised kernels, since every user compiles them all.
#define EACH_RARE_FORMAT(X) X(AFFINE2, 8) X(AFFINE3, 12) X(AFFINE5, 20) X(AFFINE6, 24)
#define EACH_FORMAT(X) EACH_COMMON_FORMAT(X) EACH_RARE_FORMAT(X)

enum { GROUP = 32 };

typedef enum {
#define X(name, bytes) name,
    EACH_FORMAT(X)
#undef X
} Format;

// MLX's quantization: a weight is scale * code + offset, and a row's codes are one run of bits.
static inline bool is_affine(Format format) { return format >= AFFINE4; }

static inline ptrdiff_t group_bytes(Format format) {
#define X(name, bytes) bytes,
    static const ptrdiff_t sizes[] = {EACH_FORMAT(X)};
#undef X
    return sizes[format];
}

typedef struct {
    Format format;
    // MXFP4 has a byte of `scales` for each group, NVFP4 has two, and INT8 an F16 for each row.
    const uint8_t *data, *scales;
    ptrdiff_t outputs, inputs;
    const uint8_t *offsets;  // affine; NULL for INT4, which is AFFINE4 with offsets of -8 scales
    int sharing;          // affine and FP8: a scale and an offset serve 2^sharing groups
    Format scale_format;  // of both
    const uint8_t *bias;  // NULL, or a float for each row, added to its product
    Format bias_format;
    ptrdiff_t misses;  // PACKED: the length of the side list in `offsets`, which `scales` indexes
    int row_sharing;     // FP8: a scale serves 2^row_sharing rows
    bool has_exponents;  // FP8: each scale is a byte, as MXFP4's, and not in `scale_format`
} Weight;

static inline ptrdiff_t row_bytes(const Weight *weight) {
    return weight->inputs * group_bytes(weight->format) / GROUP;
}

// Some rows of a matrix, and the first of its outputs that they make.
typedef struct {
    Weight weight;
    ptrdiff_t first;
} Part;

// Vectors of contiguous floats, indexed by up to two axes.
typedef struct {
    float *data;
    ptrdiff_t outer, inner;
} Strided;

static inline float *vector_at(Strided array, ptrdiff_t outer, ptrdiff_t inner) {
    return array.data + outer * array.outer + inner * array.inner;
}

typedef struct {
    float beta, linear_beta, limit, alpha;
} Activation;

typedef struct {
    Weight gate, up, down;
    const int64_t *positions;
    ptrdiff_t rows;
    bool interleaved;  // the odd rows of `gate` take the place of `up`
} ExpertWork;

typedef struct {
    Strided y, weights, out;
    ptrdiff_t rows, top_k, width;
} Mixture;

typedef struct {
    Strided q, keys, values, out;
    ptrdiff_t rows, heads, groups, length, key_width, value_width;
    float scale;
    const float *sinks;  // NULL, or for each head a score that only joins the softmax's sum
    ptrdiff_t window;    // the positions that a query sees, with its own; 0 for all
} Attention;

typedef struct {
    Strided x, out;
    const float *weight;
    ptrdiff_t rows, heads, width;
    float epsilon;
} Norm;

typedef struct {
    Strided x;
    const float *cos, *sin;
    ptrdiff_t rows, heads, pairs;
} Rotation;

typedef struct {
    const float *logits;
    const float *bias;  // with one the scores are sigmoids, which it only ranks; else a softmax
    int64_t *ids;
    float *weights;
    ptrdiff_t rows, experts, top_k;
    bool renormalizes;
} Choice;

typedef struct {
    Strided blocks, x, out;
    const float *scorer;
    ptrdiff_t count, rows, width;
    float epsilon;
} Residuals;

typedef struct {
    const float *x, *weight;
    float *state, *out;
    ptrdiff_t rows, channels, taps;
} Convolution;

typedef struct {
    const float *qkv, *a, *b, *a_log, *dt_bias;
    const float *before;  // the state to start from, which may be `state` itself
    float *state, *out;
    ptrdiff_t rows, heads, width;
    bool bounded;
    float lower_bound;
} DeltaRule;

// Call once, before anything else.
void kernels_init(void);

// The variants that this CPU runs, best first; NULL past the last.
const char *variant_name(int index);
bool select_variant(const char *name);
const char *selected_variant(void);

// Any thread may call these. They return false if memory ran out.
bool run_matmul(Strided x, const Part *parts, ptrdiff_t count, Strided out, ptrdiff_t rows);
// `weight` is the first head's, and the others follow it in memory.
bool run_heads(Strided x, const Weight *weight, Strided out, ptrdiff_t rows, ptrdiff_t heads);
bool run_experts(Strided x, const ExpertWork *works, ptrdiff_t count, Strided out,
                 ptrdiff_t top_k, Activation activation);
bool run_glu(const float *gate, const float *up, float *out, ptrdiff_t count,
             Activation activation);
bool run_mix(const Mixture *mixture);
bool run_attend(const Attention *attention);
bool run_normalize(const Norm *norm);
bool run_rotate(const Rotation *rotation);
bool run_choose(const Choice *choice);
bool run_mix_residuals(const Residuals *residuals);
bool run_convolve(const Convolution *convolution);
bool run_delta_rule(const DeltaRule *rule);
