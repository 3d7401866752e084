// The module _packing, which _packing.pyi documents.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "packing.h"

enum { VALUES, GROUPS, INDEX, SIDE, BUFFERS };

static bool describe(const Py_buffer *given, Py_ssize_t columns, Py_ssize_t used, Rows *rows) {
    *rows = (Rows){given[VALUES].buf,    given[GROUPS].buf, given[INDEX].buf,   given[SIDE].buf,
                   given[INDEX].len / 8, columns,           given[SIDE].len / 4};
    uintptr_t odd = (uintptr_t)rows->weights % 2 | (uintptr_t)rows->index % 4;
    bool fits = !odd && (uintptr_t)rows->side % 4 == 0 && 0 < columns && columns < 1 << 24 &&
                0 <= used && used <= rows->capacity &&
                given[VALUES].len == rows->rows * columns * 2 &&
                given[GROUPS].len == rows->rows * ((columns + WEIGHTS - 1) / WEIGHTS) * GROUP_BYTES;
    if (!fits) PyErr_SetString(PyExc_ValueError, "the arrays do not fit each other");
    return fits;
}

static PyObject *run(PyObject *args, bool packs) {
    Py_buffer given[BUFFERS];
    Py_ssize_t columns, result = 0;
    Rows rows;
    if (!PyArg_ParseTuple(args, packs ? "y*w*w*w*nn:pack" : "w*y*y*y*n:unpack", given, given + 1,
                          given + 2, given + 3, &columns, &result))
        return NULL;
    bool fits = describe(given, columns, result, &rows);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        result = packs ? pack_rows(rows, result) : unpack_rows(rows);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(given + i);
    return !fits ? NULL : packs ? PyLong_FromSsize_t(result) : PyBool_FromLong(result);
}

static PyObject *pack(PyObject *module, PyObject *args) { return run(args, true); }

static PyObject *unpack(PyObject *module, PyObject *args) { return run(args, false); }

static PyMethodDef methods[] = {{"pack", pack, METH_VARARGS}, {"unpack", unpack, METH_VARARGS}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_packing", NULL, -1, methods};

PyMODINIT_FUNC PyInit__packing(void) { return PyModule_Create(&definition); }
