// Runs every kernel of every variant without Python, for sanitizers and emulators.
//
// Each array is an allocation of exactly its size, so that a sanitizer sees any overrun. Results
// are compared with double-precision loops, and each row with the same row computed alone.
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "threads.h"

#define EACH(i, count) for (ptrdiff_t i = 0; i < (count); i++)

// Frees the arrays of the check before.
void begin(const char *kernel);
void *allocate(ptrdiff_t bytes);
uint32_t random_bits(void);
// Between -1 and 1.
float *floats(ptrdiff_t count);
float *copy_of(const float *values, ptrdiff_t count);

void require_close(double actual, double expected);
void require_same(const float *a, const float *b, ptrdiff_t count);

double sigmoid(double x);
double dot(const float *a, const float *b, ptrdiff_t count);

void check_products(void);
void check_sequences(void);
