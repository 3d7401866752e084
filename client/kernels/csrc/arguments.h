// Borrows and checks Python's arrays. On failure a function sets an exception and returns false.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <string.h>

#include "kernels.h"

// The buffers that one call has borrowed. They keep their memory alive while the GIL is released.
typedef struct Loan Loan;
typedef struct {
    Loan *latest;
} Loans;

#define FAIL(type, ...) (PyErr_Format(PyExc_##type, __VA_ARGS__), false)

void return_loans(Loans *loans);

enum { CONTIGUOUS = 0, STRIDED = 1, WRITABLE = 2 };

// An axis of size UNKNOWN takes its size from the first array that has it.
enum { UNKNOWN = -1 };
#define SHAPE(...) ((ptrdiff_t *const[]){__VA_ARGS__, NULL})

const Py_buffer *borrow(Loans *loans, PyObject *object, const char *name);
bool borrow_floats(Loans *loans, PyObject *object, const char *name, int flags,
                   ptrdiff_t *const *shape, Strided *floats);
// A contiguous array of any shape, which must be that of `*like` unless that is NULL.
bool borrow_flat(Loans *loans, PyObject *object, const char *name, int flags,
                 const Py_buffer **like, float **floats);
// A tuple (format, data, scales, offsets, bias), whose arrays must be those of the named format.
bool borrow_weight(Loans *loans, PyObject *tuple, const char *name, ptrdiff_t *outputs,
                   ptrdiff_t inputs, Weight *weight);
// The same, which also gives those arrays. `arrays` must start as NULLs.
enum { DATA, SCALES, OFFSETS, BIAS, ARRAYS };
bool borrow_weight_and_arrays(Loans *loans, PyObject *tuple, const char *name, ptrdiff_t *outputs,
                              ptrdiff_t inputs, Weight *weight, const Py_buffer **arrays);
// The same with one matrix of floats for each head; `weight` describes the first.
bool borrow_heads(Loans *loans, PyObject *tuple, ptrdiff_t *heads, ptrdiff_t *outputs,
                  ptrdiff_t *inputs, Weight *weight);
// A contiguous int64 array that is to be written.
bool borrow_ids(Loans *loans, PyObject *object, ptrdiff_t *const *shape, int64_t **ids);
// Copies to `positions` those of a list, which must be below `limit` and not yet `seen`.
bool copy_positions(PyObject *object, ptrdiff_t limit, bool *seen, int64_t *positions,
                    ptrdiff_t *count);
