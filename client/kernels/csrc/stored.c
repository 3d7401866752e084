// The types `Stored` and `Table`. _native.pyi documents them.
#include "stored.h"

typedef struct {
    Py_ssize_t extent, offset, length, item;  // `item` is 0 for an array that the weight lacks
} Place;

typedef struct {
    PyObject_HEAD
    Weight weight;  // without its pointers
    Place places[ARRAYS];
} Stored;

static PyObject *bytes_name;
static PyTypeObject *stored_type;
PyTypeObject *table_type;

static bool describe(Loans *loans, PyObject *weight, Py_ssize_t inputs, PyObject *tuple,
                     Stored *self) {
    PyObject *places[ARRAYS];
    ptrdiff_t outputs = UNKNOWN;
    const Py_buffer *arrays[ARRAYS] = {NULL};
    if (!PyArg_ParseTuple(tuple, "OOOO:Stored", places, places + 1, places + 2, places + 3))
        return false;
    if (inputs < 0) return FAIL(ValueError, "columns must not be negative");
    if (!borrow_weight_and_arrays(loans, weight, "weight", &outputs, inputs, &self->weight, arrays))
        return false;
    for (int i = 0; i < ARRAYS; i++) {
        if (!arrays[i]) continue;
        Place *place = &self->places[i];
        if (!PyTuple_Check(places[i])) return FAIL(TypeError, "each array must have a place");
        if (!PyArg_ParseTuple(places[i], "nn", &place->extent, &place->offset)) return false;
        if (place->extent < 0 || place->offset < 0)
            return FAIL(ValueError, "a place must not be negative");
        place->length = arrays[i]->len, place->item = arrays[i]->itemsize;
    }
    return true;
}

static PyObject *new_stored(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Loans loans = {NULL};
    PyObject *weight, *places;
    Py_ssize_t inputs;
    if (!PyArg_ParseTuple(args, "OnO:Stored", &weight, &inputs, &places)) return NULL;
    PyObject *self = (places = PySequence_Tuple(places)) ? PyType_GenericAlloc(type, 0) : NULL;
    if (self && !describe(&loans, weight, inputs, places, (Stored *)self)) Py_CLEAR(self);
    Py_XDECREF(places);
    return_loans(&loans);
    return self;
}

bool borrow_unit(Loans *loans, PyObject *slot, PyObject *starts, Unit *unit) {
    if (!PyList_Check(starts)) return FAIL(TypeError, "starts must be a list");
    PyObject *bytes = PyObject_GetAttr(slot, bytes_name);
    if (!bytes) return false;
    *unit = (Unit){borrow(loans, bytes, "a slot's bytes"), starts};
    Py_DECREF(bytes);
    return unit->bytes && (PyBuffer_IsContiguous(unit->bytes, 'C') ||
                           FAIL(ValueError, "a slot's bytes must be contiguous"));
}

static bool find_array(Place place, Unit unit, const char *name, const uint8_t **array) {
    if (place.extent >= PyList_Size(unit.starts))
        return FAIL(ValueError, "%s lies in an extent that has no start", name);
    Py_ssize_t start = PyLong_AsSsize_t(PyList_GetItem(unit.starts, place.extent));
    if (start == -1 && PyErr_Occurred()) return false;
    Py_ssize_t size = unit.bytes->len;
    if (start < 0 || start > size || place.offset > size - start ||
        place.length > size - start - place.offset)
        return FAIL(ValueError, "%s lies outside its slot", name);
    *array = (const uint8_t *)unit.bytes->buf + start + place.offset;
    // An item's size is a power of two.
    return ((uintptr_t)*array & (uintptr_t)(place.item - 1)) == 0 || place.length == 0 ||
           FAIL(ValueError, "%s must be aligned to the size of its items", name);
}

bool find_weight(PyObject *object, Unit unit, const char *name, ptrdiff_t *outputs,
                 ptrdiff_t *inputs, Weight *weight) {
    if (!Py_IS_TYPE(object, stored_type)) return FAIL(TypeError, "%s must be a Stored", name);
    const Stored *stored = (const Stored *)object;
    *weight = stored->weight;
    if (*outputs == UNKNOWN) *outputs = weight->outputs;
    if (*inputs == UNKNOWN) *inputs = weight->inputs;
    if (*outputs != weight->outputs || *inputs != weight->inputs) {
        return FAIL(ValueError, "%s must have %zd rows of %zd columns", name, (Py_ssize_t)*outputs,
                    (Py_ssize_t)*inputs);
    }
    const uint8_t **arrays[] = {&weight->data, &weight->scales, &weight->offsets, &weight->bias};
    for (int i = 0; i < ARRAYS; i++) {
        if (stored->places[i].item && !find_array(stored->places[i], unit, name, arrays[i]))
            return false;
    }
    return true;
}

static bool add_part(Table *table, PyObject *piece) {
    if (!PyTuple_Check(piece) || PyTuple_Size(piece) != 4)
        return FAIL(TypeError, "each piece must be a tuple (weight, first, slot, starts)");
    PyObject *items[4];
    for (int i = 0; i < 4; i++) items[i] = PyTuple_GetItem(piece, i);
    Part *part = &table->parts[table->count++];
    ptrdiff_t outputs = UNKNOWN;
    Unit unit;
    if (!borrow_unit(&table->loans, items[2], items[3], &unit) ||
        !find_weight(items[0], unit, "weight", &outputs, &table->inputs, &part->weight))
        return false;
    part->first = PyLong_AsSsize_t(items[1]);
    if (part->first == -1 && PyErr_Occurred()) return false;
    if (part->first < 0 || part->first > PY_SSIZE_T_MAX - outputs)
        return FAIL(ValueError, "first is outside any matrix");
    if (part->first + outputs > table->outputs) table->outputs = part->first + outputs;
    return true;
}

static PyObject *new_table(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *given;
    if (!PyArg_ParseTuple(args, "O:Table", &given)) return NULL;
    PyObject *pieces = PySequence_Tuple(given);
    Table *self = pieces ? (Table *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) {
        self->inputs = UNKNOWN;
        self->parts = PyMem_New(Part, PyTuple_Size(pieces));
        bool done = self->parts || PyErr_NoMemory();
        while (done && self->count < PyTuple_Size(pieces))
            done = add_part(self, PyTuple_GetItem(pieces, self->count));
        if (!done) Py_CLEAR(self);
    }
    Py_XDECREF(pieces);
    return (PyObject *)self;
}

static void free_table(PyObject *object) {
    return_loans(&((Table *)object)->loans);
    PyMem_Free(((Table *)object)->parts);
    PyObject_Free(object);
    Py_DECREF((PyObject *)table_type);
}

static PyTypeObject *add_type(PyObject *module, const char *name, int size, PyType_Slot *slots) {
    PyType_Spec spec = {name, size, 0, Py_TPFLAGS_IMMUTABLETYPE, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

bool stored_init(PyObject *module) {
    PyType_Slot stored[] = {{Py_tp_new, new_stored}, {0}};
    PyType_Slot table[] = {{Py_tp_new, new_table}, {Py_tp_dealloc, free_table}, {0}};
#define NAME(type) "deltafin.client.kernels._native." #type, sizeof(type)
    return (bytes_name = PyUnicode_InternFromString("bytes")) &&
           (stored_type = add_type(module, NAME(Stored), stored)) &&
           (table_type = add_type(module, NAME(Table), table));
}
