// Weights that lie in slots. Each is checked once, and only its bounds at every use.
#pragma once

#include "arguments.h"

// A matrix's parts, with the loans on their slots.
typedef struct {
    PyObject_HEAD
    Loans loans;
    Part *parts;
    ptrdiff_t count, inputs, outputs;  // `outputs` is where the furthest part ends
} Table;

extern PyTypeObject *table_type;

// A unit in memory.
typedef struct {
    const Py_buffer *bytes;
    PyObject *starts;
} Unit;

bool stored_init(PyObject *module);
bool borrow_unit(Loans *loans, PyObject *slot, PyObject *starts, Unit *unit);
// The weight of a `Stored` in that unit. Either size may be UNKNOWN, and is then set.
bool find_weight(PyObject *stored, Unit unit, const char *name, ptrdiff_t *outputs,
                 ptrdiff_t *inputs, Weight *weight);
