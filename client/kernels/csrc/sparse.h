// Sparse attention's operations: an indexer picks positions, and attention visits only those.
#pragma once

#include "kernels.h"

// The rows are the last of `length` positions, and each must see at least `top_k`.
typedef struct {
    Strided q, weights, keys;  // [rows, heads, width], [rows, heads] and [length, width]
    float *scores;             // [rows, length], of which a row's future is left as it is
    int64_t *chosen;           // [rows, top_k], ascending
    ptrdiff_t rows, heads, width, length, top_k;
} Indexing;

// A tie goes to the earlier position.
bool run_pick_positions(const Indexing *indexing);
// For one group of keys. Each row sees the `count` positions in its row of `chosen`.
bool run_attend_chosen(const Attention *attention, const int64_t *chosen, ptrdiff_t count);
