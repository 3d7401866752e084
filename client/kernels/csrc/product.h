// Multiplies staged activations by rows of a weight.
//
// Every element is summed the same way: a vector of partial sums runs along one chunk of the
// inputs, its lanes are added, and the chunks' sums are added in order. A few rows decode the
// weights in registers; many rows decode them once, into a panel.
#pragma once

#include "formats.h"
#include "misses.h"

enum { LINE = 64 };

// Four weight rows, over the inputs of one chunk.
typedef struct {
    const uint8_t *data[4];
    const void *scales[4];
    Misses misses[4];
    int sharing;
    ptrdiff_t start;
    ptrdiff_t groups, tail_bytes;  // whole groups, and what there is of one more
} Strip;

// Past the end, the last row is repeated: its sums land in columns that nobody reads.
INLINE Strip strip_at(Format format, const Weight *weight, ptrdiff_t row, ptrdiff_t start) {
    ptrdiff_t inputs = least(CHUNK, weight->inputs - start), bytes = group_bytes(format);
    ptrdiff_t stride = format == PACKED ? round_up(weight->inputs, GROUP) : weight->inputs;
    if (format == PACKED) inputs = round_up(inputs, GROUP);
    Strip strip = {
        .start = start, .groups = inputs / GROUP, .tail_bytes = inputs % GROUP * bytes / GROUP};
    UNROLL for (int c = 0; c < 4; c++) {
        size_t offset = (size_t)(least(row + c, weight->outputs - 1) * stride + start);
        strip.data[c] = weight->data + offset * (size_t)bytes / GROUP;
        if (format == MXFP4) strip.scales[c] = weight->scales + offset / GROUP;
        if (format == NVFP4) strip.scales[c] = weight->scales + offset / GROUP * 2;
    }
    return strip;
}

static void fill_levels(const Weight *weight, ptrdiff_t row, ptrdiff_t start, int width,
                        Levels *levels) {
    const Format format = weight->scale_format;
    const int sharing = weight->sharing;
    ptrdiff_t count = least(CHUNK, weight->inputs - start) / GROUP >> sharing;
    ptrdiff_t size = group_bytes(format) / GROUP, stride = weight->inputs / GROUP >> sharing;
    for (int c = 0; c < width; c++) {
        ptrdiff_t at = least(row + c, weight->outputs - 1) * stride + (start / GROUP >> sharing);
        prefetch(weight->scales, (at + 8 * stride) * size);
        widen(format, weight->scales + at * size, count, levels[c].scales);
        if (weight->offsets) {
            prefetch(weight->offsets, (at + 8 * stride) * size);
            widen(format, weight->offsets + at * size, count, levels[c].offsets);
        } else {
            for (ptrdiff_t i = 0; i < count; i += LANES)
                store(levels[c].offsets + i, load(levels[c].scales + i) * -8.0f);
        }
    }
}

// Those of one row of FP8's blocks, over one chunk. They make up for `decode_fp8`'s shortfall.
static void fill_block_scales(const Weight *weight, ptrdiff_t block_row, ptrdiff_t start,
                              float *scales) {
    const int sharing = weight->sharing;
    const ptrdiff_t stride = ((weight->inputs - 1) / GROUP >> sharing) + 1;
    const ptrdiff_t first = start / GROUP >> sharing, at = block_row * stride + first;
    const ptrdiff_t count = least(((CHUNK / GROUP - 1) >> sharing) + 1, stride - first);
    const ptrdiff_t size = weight->has_exponents ? 1 : group_bytes(weight->scale_format) / GROUP;
    const uint8_t *from = weight->scales + at * size;
    prefetch(from, 8 * stride * size);
    if (weight->has_exponents) {
        for (ptrdiff_t i = 0; i < count; i++) {
            uint32_t exponent = from[i] + __builtin_ctz(FP8_SHORTFALL);
            uint32_t bits = (exponent < 255 ? exponent : 255) << 23;
            memcpy(scales + i, &bits, sizeof bits);
        }
        return;
    }
    // Whole vectors convert faster, and only the last rows have too few scales after them.
    ptrdiff_t left = (((weight->outputs - 1) >> weight->row_sharing) + 1) * stride - at;
    widen(weight->scale_format, from, least(round_up(count, LANES), left), scales);
    for (ptrdiff_t i = 0; i < count; i += LANES)
        store(scales + i, load(scales + i) * (float)FP8_SHORTFALL);
}

// A strip whose first `width` rows can be decoded, for as long as `levels` lives.
INLINE Strip ready_strip(Format format, const Weight *weight, ptrdiff_t row, ptrdiff_t start,
                         int width, Levels levels[4]) {
    Strip strip = strip_at(format, weight, row, start);
    if (is_affine(format)) {
        fill_levels(weight, row, start, width, levels);
        UNROLL for (int c = 0; c < 4; c++) strip.scales[c] = levels + c;
        strip.sharing = weight->sharing;
    }
    if (format == FP8) {
        ptrdiff_t filled = -1;
        UNROLL for (int c = 0; c < width; c++) {
            ptrdiff_t block_row = least(row + c, weight->outputs - 1) >> weight->row_sharing;
            if (block_row != filled) fill_block_scales(weight, block_row, start, levels[c].scales);
            strip.scales[c] = block_row != filled ? levels[c].scales : strip.scales[most(c - 1, 0)];
            filled = block_row;
        }
        strip.sharing = weight->sharing;
    }
    if (format == PACKED) {
        prefetch_misses(weight, least(row, weight->outputs - 1));
        UNROLL for (int c = 0; c < width; c++) {
            ptrdiff_t own = least(row + c, weight->outputs - 1);
            strip.scales[c] = highs_of(weight, own), strip.misses[c] = misses_of(weight, own, start);
        }
    }
    return strip;
}

INLINE vec strip_part(Format format, Strip strip, int c, ptrdiff_t group, int part) {
    return decode(format, strip.data[c], strip.scales[c], strip.sharing, group, part);
}

typedef uint8_t PaddedGroups[4][GROUP * sizeof(float)];

// The incomplete last group, copied so that nothing is read past the end of the weight.
INLINE Strip tail_of(Format format, Strip strip, PaddedGroups padded) {
    Strip tail = {.groups = 1};
    memset(padded, 0, sizeof(PaddedGroups));
    UNROLL for (int c = 0; c < 4; c++) {
        memcpy(padded[c], strip.data[c] + strip.groups * group_bytes(format), strip.tail_bytes);
        tail.data[c] = padded[c];
        if (format == FP8)
            tail.scales[c] = displaced(strip.scales[c], (strip.groups >> strip.sharing) * 4);
    }
    return tail;
}

// The other formats have only whole groups.
INLINE bool has_tail(Format format, Strip strip) {
    return !has_whole_groups(format) && format != PACKED && strip.tail_bytes > 0;
}

INLINE void add_quad(float *to, quad sums) { *(unaligned_quad *)to += sums; }

// Adds the first `width` rows of the strip from `group` on, times `rows` staged rows, to `sums`.
INLINE void direct_tile(Format format, int rows, int width, Strip strip, ptrdiff_t group,
                        const float *x, const uint8_t *ahead, vec sums[][4]) {
    const int step = width * group_bytes(format);
    for (x += group * GROUP; group < strip.groups; group++, x += GROUP) {
        UNROLL for (int i = 0; i < step; i += LINE) prefetch(ahead, group * step + i);
        // A compressed row's parts share work, so it is decoded whole. Other formats go part by
        // part, which loads each activation once for all the rows.
        const bool is_compressed = has_whole_groups(format) || format == PACKED || format == FP8;
        const int together = is_compressed ? 1 : width;
        UNROLL for (int first = 0; first < width; first += together) {
            if (first > 0 && rows * PARTS > REGISTERS / 4) x = afresh(x);
            UNROLL for (int part = 0; part < PARTS; part++) {
                UNROLL for (int c = first; c < first + together; c++) {
                    vec w = strip_part(format, strip, c, group, part);
                    UNROLL for (int r = 0; r < rows; r++) {
                        vec input = load(x + r * CHUNK_STRIDE + part * LANES);
                        sums[r][c] = mul_add(w, input, sums[r][c]);
                    }
                }
            }
        }
    }
}

// Runs from miss to miss. A group that has one is unpacked and mended, and multiplied as BF16.
INLINE void packed_tile(int rows, int width, Strip strip, const float *x, const uint8_t *ahead,
                        vec sums[][4]) {
    const ptrdiff_t groups = strip.groups, start = strip.start;
    for (ptrdiff_t group = 0;; group++) {
        ptrdiff_t stop = groups;
        UNROLL for (int c = 0; c < width; c++) stop = missed_group(strip.misses[c], start, stop);
        strip.groups = most(stop, group);
        direct_tile(PACKED, rows, width, strip, group, x, ahead, sums);
        if ((group = strip.groups) == groups) return;
        PaddedGroups whole;
        Strip mended = {.groups = 1};
        UNROLL for (int c = 0; c < width; c++) {
            const uint8_t *data = strip.data[c] + group * group_bytes(PACKED);
            UNROLL for (int pair = 0; pair < PARTS / 2; pair++)
                store((float *)whole[c] + pair * LANES,
                      (vec)decode_packed(data, strip.scales[c], pair));
            for (uint8_t high; missed_group(strip.misses[c], start, groups) <= group;) {
                int input = take_miss(&strip.misses[c], &high);
                whole[c][2 * input + 1] = high;
            }
            mended.data[c] = whole[c];
        }
        ptrdiff_t done = group * width * group_bytes(PACKED);
        direct_tile(BF16, rows, width, mended, 0, x + group * GROUP, displaced(ahead, done), sums);
    }
}

INLINE void direct_chunk(Format format, int rows, int width, Strip strip, const float *x,
                         const uint8_t *ahead, BlockRow *block, ptrdiff_t column) {
    vec sums[DIRECT_ROWS][4];
    UNROLL for (int i = 0; i < DIRECT_ROWS * 4; i++) sums[i / 4][i % 4] = splat(0);
    if (format == PACKED && has_misses(strip.misses, width))
        packed_tile(rows, width, strip, x, ahead, sums);
    else direct_tile(format, rows, width, strip, 0, x, ahead, sums);
    if (has_tail(format, strip)) {
        PaddedGroups padded;
        Strip tail = tail_of(format, strip, padded);
        direct_tile(format, rows, width, tail, 0, x + strip.groups * GROUP, ahead, sums);
    }
    if (width == 4) {
        UNROLL for (int r = 0; r < rows; r++)
            add_quad(block[r] + column, sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]));
        return;
    }
    UNROLL for (int r = 0; r < rows; r += 2) {
        quad four = sum_each(sums[r][0], sums[r][1], sums[r + 1][0], sums[r + 1][1]);
        UNROLL for (int i = 0; i < 4; i++)
            if (r + i / 2 < rows) block[r + i / 2][column + i % 2] += four[i];
    }
}

INLINE void direct_product(Format format, int rows, const Weight *weight, ptrdiff_t first,
                           ptrdiff_t columns, const float *staged, BlockRow *block) {
    // Where four weight rows at once would spill registers, take them in pairs.
    const int width = rows * 8 <= REGISTERS ? 4 : 2;
    for (ptrdiff_t column = 0; column < columns; column += 4) {
        // Four short streams defeat the hardware's prefetcher, so fetch the next rows as one.
        size_t next = (size_t)((first + column + 4) * weight->inputs);
        for (ptrdiff_t start = 0; start < weight->inputs; start += CHUNK) {
            const float *x = staged + staged_offset(rows, 0, start);
            for (int c = 0; c < 4; c += width) {
                Levels levels[4];
                Strip strip = ready_strip(format, weight, first + column + c, start, width, levels);
                if (format == MXFP4 || format == NVFP4) {
                    const int served = format == MXFP4 ? GROUP : GROUP / 2;
                    UNROLL for (int i = 0; i < width * CHUNK / served; i += LINE)
                        prefetch(weight->scales, next / served + i);
                }
                const uint8_t *ahead = displaced(weight->data, next * group_bytes(format) / GROUP);
                // Packed rows are shorter, so the next four would be asked for too late.
                if (format == PACKED) ahead = displaced(ahead, 32 * LINE);
                direct_chunk(format, rows, width, strip, x, ahead, block, column + c);
                next += width * least(CHUNK, weight->inputs - start);
            }
        }
    }
}

typedef vec PanelGroup[PARTS][4];

INLINE void decode_strip(Format format, Strip strip, PanelGroup *panel) {
    for (ptrdiff_t group = 0; group < strip.groups; group++) {
        UNROLL for (int c = 0; c < 4; c++) {
            vec w[PARTS];  // decoded before any store, which might alias the weights
            UNROLL for (int part = 0; part < PARTS; part++)
                w[part] = strip_part(format, strip, c, group, part);
            UNROLL for (int part = 0; part < PARTS; part++) panel[group][part][c] = w[part];
        }
    }
    if (format != PACKED) return;
    UNROLL for (int c = 0; c < 4; c++) {
        for (ptrdiff_t group;
             (group = missed_group(strip.misses[c], strip.start, strip.groups)) < strip.groups;) {
            uint8_t high;
            int input = take_miss(&strip.misses[c], &high), pair = input / 2;
            vec *part = &panel[most(group, 0)][pair / LANES * 2 + input % 2][c];
            ((uint8_t *)part)[pair % LANES * sizeof(float) + 3] = high;
        }
    }
}

// A tile's part of the next strip, fetched while this one is multiplied.
typedef struct {
    const uint8_t *first, *second;
    ptrdiff_t step;
} Lookahead;

// Spread over the tiles: a burst would outrun the memory, and hold up the activations behind it.
INLINE Lookahead lookahead(const Strip *next, ptrdiff_t groups, ptrdiff_t step, ptrdiff_t tile,
                           ptrdiff_t tiles) {
    if (tiles < 4) return (Lookahead){next->data[tile % 2 * 2], next->data[tile % 2 * 2 + 1], step};
    // Each row of the strip gets 2^shift tiles, up to four.
    int shift = (tiles >= 8) + (tiles >= 16);
    ptrdiff_t turn = least(tile, (4 << shift) - 1), small = step >> shift;
    ptrdiff_t done = (turn & ((1 << shift) - 1)) * groups * small;
    const uint8_t *from = displaced(next->data[turn >> shift], done);
    return (Lookahead){from, from, small};
}

INLINE void panel_tile(int rows, PanelGroup *panel, ptrdiff_t groups, const float *x,
                       Lookahead ahead, BlockRow *block, ptrdiff_t column) {
    vec sums[TILE_ROWS][4];
    UNROLL for (int i = 0; i < rows * 4; i++) sums[i / 4][i % 4] = splat(0);
    for (ptrdiff_t group = 0; group < groups; group++, x += GROUP) {
        prefetch_far(ahead.first, group * ahead.step);
        prefetch_far(ahead.second, group * ahead.step);
        UNROLL for (int part = 0; part < PARTS; part++) {
            vec inputs[TILE_ROWS];
            UNROLL for (int r = 0; r < rows; r++)
                inputs[r] = load(x + r * CHUNK_STRIDE + part * LANES);
            UNROLL for (int c = 0; c < 4; c++) {
                vec w = panel[group][part][c];
                UNROLL for (int r = 0; r < rows; r++)
                    sums[r][c] = mul_add(w, inputs[r], sums[r][c]);
            }
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        add_quad(block[r] + column, sum_each(sums[r][0], sums[r][1], sums[r][2], sums[r][3]));
}

// Shared by all formats, and kept out of line so that its tiles have every register.
static __attribute__((noinline)) void
multiply_panel(PanelGroup *panel, ptrdiff_t groups, const float *x, ptrdiff_t rows,
               const Strip *next, ptrdiff_t step, BlockRow *block, ptrdiff_t column) {
    // At least two tiles, which between them fetch all of the next strip.
    ptrdiff_t tiles = most(2, ceil_div(rows, TILE_ROWS));
    for (ptrdiff_t tile = 0, row = 0; tile < tiles; tile++) {
        Lookahead ahead = lookahead(next, groups, step, tile, tiles);
        ptrdiff_t height = tile == tiles - 2 ? (rows - row + 1) / 2 : least(TILE_ROWS, rows - row);
        switch (height) {
#define CASE(n) \
    case n: panel_tile(n, panel, groups, x + row * CHUNK_STRIDE, ahead, block + row, column); break;
            EACH_TILE_HEIGHT(CASE)
#undef CASE
        }
        row += height;
    }
}

INLINE void panel_product(Format format, const Weight *weight, ptrdiff_t first, ptrdiff_t columns,
                          const float *staged, ptrdiff_t rows, BlockRow *block) {
    PanelGroup panel[CHUNK / GROUP];
    for (ptrdiff_t start = 0; start < weight->inputs; start += CHUNK) {
        for (ptrdiff_t column = 0; column < columns; column += 4) {
            Levels levels[4];
            Strip strip = ready_strip(format, weight, first + column, start, 4, levels);
            decode_strip(format, strip, panel);
            if (has_tail(format, strip)) {
                PaddedGroups padded;
                decode_strip(format, tail_of(format, strip, padded), panel + strip.groups);
            }
            bool wraps = column + 4 >= columns, last_chunk = start + CHUNK >= weight->inputs;
            Strip next = !wraps       ? strip_at(format, weight, first + column + 4, start)
                         : last_chunk ? strip_at(format, weight, first + columns, 0)
                                      : strip_at(format, weight, first, start + CHUNK);
            multiply_panel(panel, strip.groups + has_tail(format, strip),
                           staged + staged_offset(rows, 0, start), rows, &next, group_bytes(format),
                           block, column);
        }
    }
}

// A row's scale or bias meets its finished sum: one rounding, the same for any number of rows.
static void finish_columns(bool adds, Format format, const uint8_t *values, ptrdiff_t first,
                           ptrdiff_t columns, ptrdiff_t rows, BlockRow *block) {
    BlockRow wide;
    widen(format, values + first * group_bytes(format) / GROUP, columns, wide);
    for (ptrdiff_t row = 0; row < rows; row++) {
        for (ptrdiff_t column = 0; column < columns; column += LANES) {
            vec sum = load(block[row] + column), value = load(wide + column);
            store(block[row] + column, adds ? sum + value : sum * value);
        }
    }
}

#define PARAMETERS                                                                 \
    const Weight *weight, ptrdiff_t first, ptrdiff_t columns, const float *staged, \
        ptrdiff_t rows, BlockRow *block

// One function for each format and number of rows: a single large one spills its registers.
#define DIRECT(format, n)                                                 \
    static void product_##format##_##n(PARAMETERS) {                      \
        direct_product(format, n, weight, first, columns, staged, block); \
    }
#define X(format, bytes)                                                    \
    DIRECT(format, 1)                                                       \
    static void product_##format##_many(PARAMETERS) {                       \
        panel_product(format, weight, first, columns, staged, rows, block); \
    }
EACH_FORMAT(X)
#undef X
#define X(format, bytes) DIRECT(format, 2) DIRECT(format, 3) DIRECT(format, 4)
EACH_COMMON_FORMAT(X)
#undef X

static void product(PARAMETERS) {
    static void (*const products[][DIRECT_ROWS + 1])(PARAMETERS) = {
#define X(f, bytes) \
    {product_##f##_1, product_##f##_2, product_##f##_3, product_##f##_4, product_##f##_many},
        EACH_COMMON_FORMAT(X)
#undef X
#define X(f, bytes) {product_##f##_1, [1 ... DIRECT_ROWS] = product_##f##_many},
        EACH_RARE_FORMAT(X)
#undef X
    };
    memset(block, 0, (size_t)rows * sizeof(BlockRow));
    ptrdiff_t kind = least(rows - 1, DIRECT_ROWS);
    products[weight->format][kind](weight, first, columns, staged, rows, block);
    if (weight->format == INT8)
        finish_columns(false, F16, weight->scales, first, columns, rows, block);
    if (weight->bias)
        finish_columns(true, weight->bias_format, weight->bias, first, columns, rows, block);
}
