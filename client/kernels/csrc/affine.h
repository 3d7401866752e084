// Decodes the codes of MLX's affine formats. Every argument but the data is a constant, so the
// loops over lanes leave only a vector of shifts behind.
#pragma once

#include "vector.h"

INLINE int affine_bits(Format format) { return (int)group_bytes(format) * 8 / GROUP; }

// Whether a group is whole quads of words, with no code across two words.
INLINE bool fills_quads(int bits) { return bits == 4 || bits == 8; }

// Which of a group's inputs a lane gets. In a quad, each lane keeps to one word.
INLINE int affine_input(int bits, int part, int lane) {
    if (!fills_quads(bits)) return part * LANES + lane;
    int in_word = 32 / bits, turn = part * LANES / 4 + lane / 4;
    return (turn / in_word * 4 + lane % 4) * in_word + turn % in_word;
}

// The first byte of a word that holds this input's code and those of its neighbours, and that
// ends within the group.
INLINE int word_start(int bits, int input) {
    int neighbours = bits <= 3 ? 8 : 4;
    return (int)least(input / neighbours * neighbours * bits / 8, 4 * bits - 4);
}

INLINE uvec splat_word(const uint8_t *data) {
    float word;
    memcpy(&word, data, sizeof word);
    return (uvec)splat(word);
}

INLINE vec affine_codes(int bits, const uint8_t *data, int part) {
    uvec words, shifts;
    ivec starts;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        int input = affine_input(bits, part, lane);
        starts[lane] = fills_quads(bits) ? input * bits / 32 * 4 : word_start(bits, input);
        shifts[lane] = input * bits - 8 * starts[lane];
    }
    if (fills_quads(bits)) {
        words = load_repeated(data + starts[0]);
    } else {
        words = splat_word(data + starts[0]);
        UNROLL for (int lane = 4; lane < LANES; lane += 4) {
            if (starts[lane] == starts[0]) continue;
            vec own = (vec)splat_word(data + starts[lane]);
            words = (uvec)choose(starts == starts[lane], own, (vec)words);
        }
    }
    return __builtin_convertvector((ivec)(words >> shifts & ((1u << bits) - 1)), vec);
}
