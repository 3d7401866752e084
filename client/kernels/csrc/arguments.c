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

static const Py_buffer *borrow(Loans *loans, PyObject *object, const char *name) {
    if (!PyObject_CheckBuffer(object)) {
        PyErr_Format(PyExc_TypeError, "%s must be an array, not %s", name,
                     Py_TYPE(object)->tp_name);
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

static bool find_plain_format(const Py_buffer *view, const char *name, Format *format) {
    if (holds(view, "H", 2)) *format = BF16;
    else if (holds(view, "e", 2)) *format = F16;
    else if (holds(view, "f", 4)) *format = F32;
    else return FAIL(TypeError, "%s must be uint16, float16 or float32", name);
    return true;
}

static bool check_mxfp4(const Py_buffer *data, const Py_buffer *scales, const char *name,
                        ptrdiff_t *outputs, ptrdiff_t *inputs) {
    if (!holds(data, "B", 1) || !holds(scales, "B", 1))
        return FAIL(TypeError, "%s with scales must be int8, or MXFP4 in two uint8 arrays", name);
    ptrdiff_t bytes = UNKNOWN;
    if (!check_shape(data, name, SHAPE(outputs, &bytes))) return false;
    if (bytes % group_bytes(MXFP4) != 0 || bytes > PTRDIFF_MAX / 2)
        return FAIL(ValueError, "%s is MXFP4, so its inputs must be a multiple of 32", name);
    if (*inputs == UNKNOWN) *inputs = 2 * bytes;
    if (*inputs != 2 * bytes) {
        return FAIL(ValueError, "%s must have %zd inputs, not %zd", name, (Py_ssize_t)*inputs,
                    (Py_ssize_t)(2 * bytes));
    }
    ptrdiff_t groups = *inputs / GROUP;
    return check_shape(scales, "scales", SHAPE(outputs, &groups)) &&
           check_layout(scales, "scales", CONTIGUOUS);
}

static bool check_int8(const Py_buffer *data, const Py_buffer *scales, const char *name,
                       ptrdiff_t *outputs, ptrdiff_t *inputs) {
    if (!holds(scales, "e", 2))
        return FAIL(TypeError, "%s is int8, so its scales must be float16", name);
    return check_shape(data, name, SHAPE(outputs, inputs)) &&
           check_shape(scales, "scales", SHAPE(outputs)) &&
           check_layout(scales, "scales", CONTIGUOUS);
}

static bool find_affine_format(ptrdiff_t words, ptrdiff_t inputs, Format *format) {
#define X(name, bytes)                                                                \
    if (is_affine(name) && inputs % GROUP == 0 && 4 * words == inputs / GROUP * bytes) \
        return *format = name, true;
    EACH_FORMAT(X)
#undef X
    return false;
}

// The arrays do not tell the bits and the group size apart, so both follow from `inputs`.
static bool check_affine(Loans *loans, const Py_buffer *data, const Py_buffer *scales,
                         PyObject *offsets_in, const char *name, ptrdiff_t *outputs,
                         ptrdiff_t inputs, Weight *weight) {
    const Py_buffer *offsets = borrow(loans, offsets_in, "offsets");
    ptrdiff_t words = UNKNOWN, groups = UNKNOWN;
    Format offset_format;
    if (!offsets || !find_plain_format(scales, "scales", &weight->scale_format) ||
        !find_plain_format(offsets, "offsets", &offset_format))
        return false;
    if (!holds(data, "IL", 4) || offset_format != weight->scale_format)
        return FAIL(TypeError, "%s is affine: uint32, with scales and offsets of one type", name);
    if (!check_shape(data, name, SHAPE(outputs, &words)) ||
        !check_shape(scales, "scales", SHAPE(outputs, &groups)) ||
        !check_shape(offsets, "offsets", SHAPE(outputs, &groups)))
        return false;
    while (weight->sharing <= 2 && (GROUP << weight->sharing) * groups != inputs) weight->sharing++;
    if (weight->sharing > 2 || !find_affine_format(words, inputs, &weight->format)) {
        return FAIL(ValueError, "%s must have %zd inputs, at 2 to 6 or 8 bits in groups of 32, 64 "
                    "or 128", name, (Py_ssize_t)inputs);
    }
    weight->offsets = offsets->buf;
    return check_layout(scales, "scales", CONTIGUOUS) &&
           check_layout(offsets, "offsets", CONTIGUOUS);
}

static bool borrow_bias(Loans *loans, PyObject *object, Weight *weight) {
    const Py_buffer *bias = borrow(loans, object, "bias");
    if (!bias || !find_plain_format(bias, "bias", &weight->bias_format)) return false;
    weight->bias = bias->buf;
    return check_shape(bias, "bias", SHAPE(&weight->outputs)) &&
           check_layout(bias, "bias", CONTIGUOUS);
}

bool borrow_weight(Loans *loans, PyObject *tuple, const char *name, ptrdiff_t *outputs,
                   ptrdiff_t *inputs, Weight *weight) {
    PyObject *data_in, *scales_in, *offsets = Py_None, *bias = Py_None;
    if (!PyTuple_Check(tuple))
        return FAIL(TypeError, "%s must be a tuple (data, scales, offsets, bias)", name);
    if (!PyArg_UnpackTuple(tuple, name, 2, 4, &data_in, &scales_in, &offsets, &bias)) return false;
    const Py_buffer *data = borrow(loans, data_in, name);
    if (!data) return false;
    *weight = (Weight){.data = data->buf};
    bool fits;
    if (scales_in == Py_None && offsets == Py_None) {
        fits = find_plain_format(data, name, &weight->format) &&
               check_shape(data, name, SHAPE(outputs, inputs));
    } else {
        const Py_buffer *scales = borrow(loans, scales_in, "scales");
        if (!scales) return false;
        weight->scales = scales->buf;
        weight->format = holds(data, "b", 1) ? INT8 : MXFP4;
        if (offsets != Py_None)
            fits = check_affine(loans, data, scales, offsets, name, outputs, *inputs, weight);
        else if (weight->format == INT8) fits = check_int8(data, scales, name, outputs, inputs);
        else fits = check_mxfp4(data, scales, name, outputs, inputs);
    }
    weight->outputs = *outputs;
    weight->inputs = *inputs;
    return fits && check_layout(data, name, CONTIGUOUS) &&
           (bias == Py_None || borrow_bias(loans, bias, weight));
}

bool borrow_heads(Loans *loans, PyObject *object, ptrdiff_t *heads, ptrdiff_t *outputs,
                  ptrdiff_t *inputs, Weight *weight) {
    const Py_buffer *data = borrow(loans, object, "data");
    if (!data || !check_shape(data, "data", SHAPE(heads, outputs, inputs))) return false;
    *weight = (Weight){.data = data->buf, .outputs = *outputs, .inputs = *inputs};
    return find_plain_format(data, "data", &weight->format) &&
           check_layout(data, "data", CONTIGUOUS);
}

bool borrow_ids(Loans *loans, PyObject *object, ptrdiff_t *const *shape, int64_t **ids) {
    const Py_buffer *view = borrow(loans, object, "ids");
    if (!view) return false;
    if (!holds(view, "lq", 8)) return FAIL(TypeError, "ids must be int64");
    *ids = view->buf;
    return check_shape(view, "ids", shape) && check_layout(view, "ids", WRITABLE);
}

// Copied, because another thread could change them after the check.
bool copy_positions(Loans *loans, PyObject *object, ptrdiff_t limit, bool *seen,
                    int64_t *positions, ptrdiff_t *count) {
    const Py_buffer *view = borrow(loans, object, "positions");
    if (!view) return false;
    if (!holds(view, "lq", 8)) return FAIL(TypeError, "positions must be int64");
    *count = UNKNOWN;
    if (!check_shape(view, "positions", SHAPE(count))) return false;
    ptrdiff_t stride = view->strides ? view->strides[0] : view->itemsize;
    for (ptrdiff_t i = 0; i < *count; i++) {
        long long position;
        memcpy(&position, (const char *)view->buf + i * stride, sizeof position);
        if (position < 0 || position >= limit) {
            return FAIL(ValueError, "position %lld is outside the %zd rows of out", position,
                        (Py_ssize_t)limit);
        }
        if (seen[position]) return FAIL(ValueError, "position %lld occurs twice", position);
        seen[position] = true;
        positions[i] = position;
    }
    return true;
}
