// Borrows and checks Python's arrays, so that the kernels can trust every pointer and size.
#include "arguments.h"

#include <string.h>

struct Loan {
    Py_buffer view;
    Loan *earlier;
};

void return_loans(Loans *loans) {
    while (loans->latest) {
        Loan *loan = loans->latest;
        loans->latest = loan->earlier;
        PyBuffer_Release(&loan->view);
        PyMem_Free(loan);
    }
}

const Py_buffer *borrow(Loans *loans, PyObject *object, const char *name) {
    if (!PyObject_CheckBuffer(object)) {
        PyErr_Format(PyExc_TypeError, "%s must be an array, not %R", name, Py_TYPE(object));
        return NULL;
    }
    Loan *loan = PyMem_Malloc(sizeof(Loan));
    if (!loan) {
        PyErr_NoMemory();
        return NULL;
    }
    if (PyObject_GetBuffer(object, &loan->view, PyBUF_RECORDS_RO) != 0) {
        PyMem_Free(loan);
        return NULL;
    }
    loan->earlier = loans->latest;
    loans->latest = loan;
    return &loan->view;
}

// Whether the items are little-endian, of this size, and of one of the struct module's `codes`.
static bool holds(const Py_buffer *view, const char *codes, Py_ssize_t size) {
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=' || *format == '<') format++;
    return view->itemsize == size && format[0] && !format[1] && strchr(codes, format[0]);
}

static bool check_shape(const Py_buffer *view, const char *name, ptrdiff_t *const *shape) {
    int axes = 0;
    while (shape[axes]) axes++;
    if (view->ndim != axes)
        return FAIL(ValueError, "%s must have %d axes, not %d", name, axes, view->ndim);
    for (int axis = 0; axis < axes; axis++) {
        if (*shape[axis] == UNKNOWN) *shape[axis] = view->shape[axis];
        if (*shape[axis] != view->shape[axis]) {
            return FAIL(ValueError, "axis %d of %s must have size %zd, not %zd", axis, name,
                        (Py_ssize_t)*shape[axis], view->shape[axis]);
        }
    }
    return true;
}

// In items. ctypes gives no strides for its arrays, which are contiguous.
static ptrdiff_t stride_of(const Py_buffer *view, int axis) {
    if (view->len == 0 || view->shape[axis] == 1) return 0;
    if (view->strides) return view->strides[axis] / view->itemsize;
    ptrdiff_t stride = 1;
    while (++axis < view->ndim) stride *= view->shape[axis];
    return stride;
}

static bool check_layout(const Py_buffer *view, const char *name, int flags) {
    if ((flags & WRITABLE) && view->readonly) return FAIL(ValueError, "%s is read-only", name);
    if (view->len == 0) return true;
    if (!(flags & STRIDED) && !PyBuffer_IsContiguous(view, 'C'))
        return FAIL(ValueError, "%s must be C-contiguous", name);
    bool aligned = (uintptr_t)view->buf % (uintptr_t)view->itemsize == 0;
    for (int axis = 0; view->strides && axis < view->ndim; axis++) {
        if (view->shape[axis] == 1) continue;
        Py_ssize_t stride = view->strides[axis];
        if (axis == view->ndim - 1 && (flags & STRIDED) && stride != view->itemsize)
            return FAIL(ValueError, "%s must be contiguous in its last axis", name);
        if ((flags & WRITABLE) && stride == 0)
            return FAIL(ValueError, "%s must not be a broadcast view", name);
        aligned = aligned && stride % view->itemsize == 0;
    }
    return aligned || FAIL(ValueError, "%s must be aligned to the size of its items", name);
}

static const Py_buffer *borrow_float32(Loans *loans, PyObject *object, const char *name) {
    const Py_buffer *view = borrow(loans, object, name);
    if (!view || holds(view, "f", 4)) return view;
    PyErr_Format(PyExc_TypeError, "%s must be float32", name);
    return NULL;
}

bool borrow_floats(Loans *loans, PyObject *object, const char *name, int flags,
                   ptrdiff_t *const *shape, Strided *floats) {
    const Py_buffer *view = borrow_float32(loans, object, name);
    if (!view || !check_shape(view, name, shape) || !check_layout(view, name, flags)) return false;
    floats->data = view->buf;
    floats->outer = view->ndim > 1 ? stride_of(view, 0) : 0;
    floats->inner = view->ndim > 2 ? stride_of(view, 1) : 0;
    return true;
}

bool borrow_flat(Loans *loans, PyObject *object, const char *name, int flags,
                 const Py_buffer **like, float **floats) {
    const Py_buffer *view = borrow_float32(loans, object, name);
    if (!view || !check_layout(view, name, flags)) return false;
    if (!*like) *like = view;
    bool same = view->ndim == (*like)->ndim;
    for (int axis = 0; same && axis < view->ndim; axis++)
        same = view->shape[axis] == (*like)->shape[axis];
    *floats = view->buf;
    return same || FAIL(ValueError, "%s must have the shape of the other arrays", name);
}

// Of a bias, or of affine scales and offsets, which may be any floats.
static bool find_float_type(const Py_buffer *view, const char *name, Format *type) {
    if (holds(view, "H", 2)) *type = BF16;
    else if (holds(view, "e", 2)) *type = F16;
    else if (holds(view, "f", 4)) *type = F32;
    else return FAIL(TypeError, "%s must be uint16, float16 or float32", name);
    return true;
}

static const char *const array_names[ARRAYS] = {"data", "scales", "offsets", "bias"};

// Checks the shapes of a format's arrays, and the types of all but its data.
typedef bool Check(const Py_buffer *const *arrays, const char *name, Weight *w);

static bool check_plain(const Py_buffer *const *arrays, const char *name, Weight *w) {
    return check_shape(arrays[DATA], name, SHAPE(&w->outputs, &w->inputs));
}

// MXFP4 or NVFP4.
static bool check_fp4(const Py_buffer *const *arrays, const char *name, Weight *w) {
    if (!holds(arrays[SCALES], "B", 1)) return FAIL(TypeError, "%s must have uint8 scales", name);
    if (w->inputs % GROUP) return FAIL(ValueError, "%s must have a multiple of 32 inputs", name);
    ptrdiff_t bytes = w->inputs / 2, groups = w->inputs / GROUP * (w->format == NVFP4 ? 2 : 1);
    return check_shape(arrays[DATA], name, SHAPE(&w->outputs, &bytes)) &&
           check_shape(arrays[SCALES], "scales", SHAPE(&w->outputs, &groups));
}

static bool find_group_size(ptrdiff_t groups, Weight *w) {
    while (w->sharing <= 2 && (GROUP << w->sharing) * groups != w->inputs) w->sharing++;
    return w->sharing <= 2;
}

static bool check_int8(const Py_buffer *const *arrays, const char *name, Weight *w) {
    if (!holds(arrays[SCALES], "e", 2)) return FAIL(TypeError, "%s must have float16 scales", name);
    return check_plain(arrays, name, w) &&
           check_shape(arrays[SCALES], "scales", SHAPE(&w->outputs));
}

// Finds the least power of two whose blocks, the last perhaps short, cut `size` into `count`.
static bool find_sharing(ptrdiff_t size, ptrdiff_t count, int *sharing) {
    while (size > count && size > 1) size = (size + 1) / 2, ++*sharing;
    return size == count;
}

static bool check_fp8(const Py_buffer *const *arrays, const char *name, Weight *w) {
    ptrdiff_t down = UNKNOWN, across = UNKNOWN;
    w->has_exponents = holds(arrays[SCALES], "B", 1);
    if (!w->has_exponents && !find_float_type(arrays[SCALES], "scales", &w->scale_format))
        return false;
    if (!check_plain(arrays, name, w) ||
        !check_shape(arrays[SCALES], "scales", SHAPE(&down, &across)))
        return false;
    return (find_sharing(w->outputs, down, &w->row_sharing) &&
            find_sharing((w->inputs + GROUP - 1) / GROUP, across, &w->sharing)) ||
           FAIL(ValueError, "%s must have a scale for each block, whose sides are powers of two, "
                "with at least 32 inputs", name);
}

static bool check_int4(const Py_buffer *const *arrays, const char *name, Weight *w) {
    ptrdiff_t words = w->inputs / 8, groups = UNKNOWN;
    if (!find_float_type(arrays[SCALES], "scales", &w->scale_format) ||
        !check_shape(arrays[DATA], name, SHAPE(&w->outputs, &words)) ||
        !check_shape(arrays[SCALES], "scales", SHAPE(&w->outputs, &groups)))
        return false;
    return find_group_size(groups, w) ||
           FAIL(ValueError, "%s must have groups of 32, 64 or 128 inputs", name);
}

static bool check_packed(const Py_buffer *const *arrays, const char *name, Weight *w) {
    if (!holds(arrays[SCALES], "IL", 4) || !holds(arrays[OFFSETS], "IL", 4))
        return FAIL(TypeError, "%s must have an index and a side list of uint32", name);
    ptrdiff_t bytes = (w->inputs + GROUP - 1) / GROUP * group_bytes(PACKED), words = 2;
    w->misses = UNKNOWN;
    return check_shape(arrays[DATA], name, SHAPE(&w->outputs, &bytes)) &&
           check_shape(arrays[SCALES], "the index", SHAPE(&w->outputs, &words)) &&
           check_shape(arrays[OFFSETS], "the side list", SHAPE(&w->misses));
}

// The arrays do not tell the bits and the group size apart, so both follow from the inputs.
static bool check_affine(const Py_buffer *const *arrays, const char *name, Weight *w) {
    ptrdiff_t words = UNKNOWN, groups = UNKNOWN;
    Format offset_type;
    if (!find_float_type(arrays[SCALES], "scales", &w->scale_format) ||
        !find_float_type(arrays[OFFSETS], "offsets", &offset_type))
        return false;
    if (offset_type != w->scale_format)
        return FAIL(TypeError, "%s must have scales and offsets of one type", name);
    if (!check_shape(arrays[DATA], name, SHAPE(&w->outputs, &words)) ||
        !check_shape(arrays[SCALES], "scales", SHAPE(&w->outputs, &groups)) ||
        !check_shape(arrays[OFFSETS], "offsets", SHAPE(&w->outputs, &groups)))
        return false;
    const bool is_grouped = find_group_size(groups, w);
#define X(each, bytes)                                                           \
    if (is_affine(each) && is_grouped && 4 * words == w->inputs / GROUP * bytes) \
        return w->format = each, true;
    EACH_FORMAT(X)
#undef X
    return FAIL(ValueError, "%s must have %zd inputs, at 2 to 6 or 8 bits in groups of 32, 64 "
                "or 128", name, (Py_ssize_t)w->inputs);
}

// The rows of FORMATS in formats.py.
static const struct NamedFormat {
    const char *name;
    Format format;
    int arrays;         // without the bias
    const char *codes;  // with `size`, the type of the data: see `holds`
    Py_ssize_t size;
    Check *check;
} named_formats[] = {
    {"bf16", BF16, 1, "H", 2, check_plain},   {"f16", F16, 1, "e", 2, check_plain},
    {"f32", F32, 1, "f", 4, check_plain},     {"mxfp4", MXFP4, 2, "B", 1, check_fp4},
    {"int8", INT8, 2, "b", 1, check_int8},    {"affine", AFFINE4, 3, "IL", 4, check_affine},
    {"fp8", FP8, 2, "B", 1, check_fp8},       {"nvfp4", NVFP4, 2, "B", 1, check_fp4},
    {"int4", AFFINE4, 2, "il", 4, check_int4},
    {"packed", PACKED, 3, "B", 1, check_packed},
    {NULL},
};

// Borrows the arrays that the tuple's format has, and any bias. It leaves their shapes unchecked.
static bool borrow_arrays(Loans *loans, PyObject *tuple, const char *name,
                          const struct NamedFormat **found, const Py_buffer **arrays) {
    PyObject *tag, *given[ARRAYS] = {Py_None, Py_None, Py_None, Py_None};
    if (!PyTuple_Check(tuple))
        return FAIL(TypeError, "%s must be a tuple (format, data, scales, offsets, bias)", name);
    if (!PyArg_UnpackTuple(tuple, name, 2, 5, &tag, given, given + 1, given + 2, given + 3))
        return false;
    const char *text = PyUnicode_AsUTF8AndSize(tag, NULL);
    if (!text) return false;
    const struct NamedFormat *named = named_formats;
    while (named->name && strcmp(named->name, text) != 0) named++;
    if (!named->name) return FAIL(ValueError, "%s is in the unknown format %s", name, text);
    *found = named;
    for (int i = 0; i < ARRAYS; i++) {
        if (i >= named->arrays && given[i] == Py_None) continue;
        if (i >= named->arrays && i != BIAS)
            return FAIL(TypeError, "%s is %s, which has no %s", name, text, array_names[i]);
        arrays[i] = borrow(loans, given[i], array_names[i]);
        if (!arrays[i] || !check_layout(arrays[i], array_names[i], CONTIGUOUS)) return false;
    }
    return holds(arrays[DATA], named->codes, named->size) ||
           FAIL(TypeError, "%s has the wrong type of data for %s", name, text);
}

bool borrow_weight(Loans *loans, PyObject *tuple, const char *name, ptrdiff_t *outputs,
                   ptrdiff_t inputs, Weight *weight) {
    const Py_buffer *arrays[ARRAYS] = {NULL};
    return borrow_weight_and_arrays(loans, tuple, name, outputs, inputs, weight, arrays);
}

bool borrow_weight_and_arrays(Loans *loans, PyObject *tuple, const char *name, ptrdiff_t *outputs,
                              ptrdiff_t inputs, Weight *weight, const Py_buffer **arrays) {
    const struct NamedFormat *named;
    if (!borrow_arrays(loans, tuple, name, &named, arrays)) return false;
    *weight = (Weight){named->format, arrays[DATA]->buf, .outputs = *outputs, .inputs = inputs};
    if (!named->check(arrays, name, weight)) return false;
    *outputs = weight->outputs;
    if (arrays[SCALES]) weight->scales = arrays[SCALES]->buf;
    if (arrays[OFFSETS]) weight->offsets = arrays[OFFSETS]->buf;
    if (!arrays[BIAS]) return true;
    weight->bias = arrays[BIAS]->buf;
    return find_float_type(arrays[BIAS], "bias", &weight->bias_format) &&
           check_shape(arrays[BIAS], "bias", SHAPE(outputs));
}

bool borrow_heads(Loans *loans, PyObject *tuple, ptrdiff_t *heads, ptrdiff_t *outputs,
                  ptrdiff_t *inputs, Weight *weight) {
    const struct NamedFormat *named;
    const Py_buffer *arrays[ARRAYS] = {NULL};
    if (!borrow_arrays(loans, tuple, "weight", &named, arrays)) return false;
    if (named->check != check_plain || arrays[BIAS])
        return FAIL(TypeError, "weight must be floats without a bias");
    if (!check_shape(arrays[DATA], "weight", SHAPE(heads, outputs, inputs))) return false;
    *weight = (Weight){named->format, arrays[DATA]->buf, .outputs = *outputs, .inputs = *inputs};
    return true;
}

bool borrow_ids(Loans *loans, PyObject *object, ptrdiff_t *const *shape, int64_t **ids) {
    const Py_buffer *view = borrow(loans, object, "ids");
    if (!view) return false;
    if (!holds(view, "lq", 8)) return FAIL(TypeError, "ids must be int64");
    *ids = view->buf;
    return check_shape(view, "ids", shape) && check_layout(view, "ids", WRITABLE);
}

// Copied, because another thread could change them after the check.
bool copy_positions(PyObject *object, ptrdiff_t limit, bool *seen, int64_t *positions,
                    ptrdiff_t *count) {
    if (!PyList_Check(object)) return FAIL(TypeError, "positions must be a list");
    *count = PyList_Size(object);
    for (ptrdiff_t i = 0; i < *count; i++) {
        Py_ssize_t position = PyLong_AsSsize_t(PyList_GetItem(object, i));
        if (position == -1 && PyErr_Occurred()) return false;
        if (position < 0 || position >= limit) {
            return FAIL(ValueError, "position %zd is outside the %zd rows of out", position,
                        (Py_ssize_t)limit);
        }
        if (seen[position]) return FAIL(ValueError, "position %zd occurs twice", position);
        seen[position] = true;
        positions[i] = position;
    }
    return true;
}
