// The Python module. _native.pyi documents its functions.
#include "sparse.h"
#include "stored.h"
#include "threads.h"

// Multiplications, after which a long call lets Python hear Ctrl-C.
static const double WORK_BETWEEN_SIGNALS = 4e9;

static int64_t busy_ns;  // guarded by the GIL

// Runs a kernel without the GIL. Gives false, with an exception, if memory ran out.
#define COMPUTED(call)                               \
    ({                                               \
        PyThreadState *thread = PyEval_SaveThread(); \
        int64_t began = threads_now_ns();            \
        bool computed = (call);                      \
        int64_t took = threads_now_ns() - began;     \
        PyEval_RestoreThread(thread);                \
        busy_ns += took;                             \
        computed || PyErr_NoMemory();                \
    })
#define COMPUTE(call) return COMPUTED(call)

static double work_of(const Weight *weight, ptrdiff_t rows) {
    return (double)rows * (double)weight->outputs * (double)weight->inputs;
}

static bool matmul_table(Loans *loans, PyObject *x_in, const Table *table, PyObject *out_in) {
    ptrdiff_t n = UNKNOWN, m = UNKNOWN, k = table->inputs;
    Strided x, out;
    if (!borrow_floats(loans, x_in, "x", STRIDED, SHAPE(&n, &k), &x) ||
        !borrow_floats(loans, out_in, "out", STRIDED | WRITABLE, SHAPE(&n, &m), &out))
        return false;
    if (m < table->outputs) return FAIL(ValueError, "out must have a column for each row");
    for (ptrdiff_t first = 0, end = 0; first < table->count; first = end) {
        if (first && PyErr_CheckSignals()) return false;
        for (double work = 0; end < table->count && work < WORK_BETWEEN_SIGNALS; end++)
            work += work_of(&table->parts[end].weight, n);
        if (!COMPUTED(run_matmul(x, table->parts + first, end - first, out, n))) return false;
    }
    return true;
}

static bool matmul(Loans *loans, PyObject *args) {
    PyObject *x_in, *weight_in, *out_in;
    ptrdiff_t n = UNKNOWN, m = UNKNOWN, k = UNKNOWN;
    Strided x, out;
    Part part = {.first = 0};
    if (!PyArg_UnpackTuple(args, "matmul", 3, 3, &x_in, &weight_in, &out_in)) return false;
    if (Py_IS_TYPE(weight_in, table_type))
        return matmul_table(loans, x_in, (Table *)weight_in, out_in);
    if (!borrow_floats(loans, x_in, "x", STRIDED, SHAPE(&n, &k), &x) ||
        !borrow_weight(loans, weight_in, "weight", &m, k, &part.weight) ||
        !borrow_floats(loans, out_in, "out", STRIDED | WRITABLE, SHAPE(&n, &m), &out))
        return false;
    COMPUTE(run_matmul(x, &part, 1, out, n));
}

static bool matmul_heads(Loans *loans, PyObject *args) {
    PyObject *x_in, *weight_in, *out_in;
    ptrdiff_t n = UNKNOWN, h = UNKNOWN, m = UNKNOWN, k = UNKNOWN;
    Strided x, out;
    Weight weight;
    if (!PyArg_ParseTuple(args, "OOO:matmul_heads", &x_in, &weight_in, &out_in) ||
        !borrow_heads(loans, weight_in, &h, &m, &k, &weight) ||
        !borrow_floats(loans, x_in, "x", STRIDED, SHAPE(&n, &h, &k), &x) ||
        !borrow_floats(loans, out_in, "out", STRIDED | WRITABLE, SHAPE(&n, &h, &m), &out))
        return false;
    COMPUTE(run_heads(x, &weight, out, n, h));
}

static bool glu(Loans *loans, PyObject *args) {
    PyObject *gate_in, *up_in, *out_in;
    const Py_buffer *like = NULL;
    float *gate, *up, *out;
    Activation f = {0};
    if (!PyArg_ParseTuple(args, "OOOff|ff:glu", &gate_in, &up_in, &out_in, &f.beta, &f.linear_beta,
                          &f.limit, &f.alpha) ||
        !borrow_flat(loans, gate_in, "gate", CONTIGUOUS, &like, &gate) ||
        !borrow_flat(loans, up_in, "up", CONTIGUOUS, &like, &up) ||
        !borrow_flat(loans, out_in, "out", WRITABLE, &like, &out))
        return false;
    COMPUTE(run_glu(gate, up, out, like->len / like->itemsize, f));
}

typedef struct {
    Strided x, out;
    ptrdiff_t rows, top_k, inputs, outputs;
    Activation activation;
} Routing;

static bool find_expert(Loans *loans, Routing *r, PyObject *item, ExpertWork *work) {
    if (!PyTuple_Check(item) || PyTuple_Size(item) != 6)
        return FAIL(TypeError, "each work must be (gate, up, down, positions, slot, starts)");
    PyObject *parts[6];
    for (int i = 0; i < 6; i++) parts[i] = PyTuple_GetItem(item, i);
    ptrdiff_t hidden = UNKNOWN;
    Unit unit;
    if (!borrow_unit(loans, parts[4], parts[5], &unit) ||
        !find_weight(parts[0], unit, "gate", &hidden, &r->inputs, &work->gate))
        return false;
    if ((work->interleaved = parts[1] == Py_None)) {
        if (hidden % 2) return FAIL(ValueError, "without up, gate must have pairs of rows");
        hidden /= 2;
    } else if (!find_weight(parts[1], unit, "up", &hidden, &r->inputs, &work->up)) {
        return false;
    }
    return find_weight(parts[2], unit, "down", &r->outputs, &hidden, &work->down);
}

// `positions` and `seen` have room for every row of out.
static bool run_works(Loans *loans, Routing r, PyObject *tuple, ExpertWork *works,
                      int64_t *positions, bool *seen) {
    ptrdiff_t count = PyTuple_Size(tuple);
    for (ptrdiff_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!find_expert(loans, &r, item, &works[i]) ||
            !copy_positions(PyTuple_GetItem(item, 3), r.rows * r.top_k, seen, positions,
                            &works[i].rows))
            return false;
        works[i].positions = positions;
        positions += works[i].rows;
    }
    for (ptrdiff_t first = 0, end = 0; first < count; first = end) {
        if (first && PyErr_CheckSignals()) return false;
        for (double work = 0; end < count && work < WORK_BETWEEN_SIGNALS; end++)
            work += 3 * work_of(&works[end].down, works[end].rows);
        if (!COMPUTED(run_experts(r.x, works + first, end - first, r.out, r.top_k, r.activation)))
            return false;
    }
    return true;
}

static bool experts(Loans *loans, PyObject *args) {
    PyObject *x_in, *works_in, *out_in;
    Routing r = {.rows = UNKNOWN, .top_k = UNKNOWN, .inputs = UNKNOWN, .outputs = UNKNOWN};
    if (!PyArg_ParseTuple(args, "OOOff|ff:experts", &x_in, &works_in, &out_in, &r.activation.beta,
                          &r.activation.linear_beta, &r.activation.limit, &r.activation.alpha) ||
        !borrow_floats(loans, x_in, "x", STRIDED, SHAPE(&r.rows, &r.inputs), &r.x) ||
        !borrow_floats(loans, out_in, "out", WRITABLE, SHAPE(&r.rows, &r.top_k, &r.outputs),
                       &r.out))
        return false;
    PyObject *tuple = PySequence_Tuple(works_in);
    if (!tuple) return false;
    ExpertWork *works = PyMem_New(ExpertWork, PyTuple_Size(tuple));
    int64_t *positions = PyMem_New(int64_t, r.rows * r.top_k);
    bool *seen = PyMem_Calloc((size_t)(r.rows * r.top_k), sizeof(bool));
    bool done = false;
    if (works && positions && seen) done = run_works(loans, r, tuple, works, positions, seen);
    else PyErr_NoMemory();
    PyMem_Free(seen);
    PyMem_Free(positions);
    PyMem_Free(works);
    Py_DECREF(tuple);
    return done;
}

static bool mix(Loans *loans, PyObject *args) {
    PyObject *y, *weights, *out;
    Mixture m = {.rows = UNKNOWN, .top_k = UNKNOWN, .width = UNKNOWN};
    if (!PyArg_ParseTuple(args, "OOO:mix", &y, &weights, &out) ||
        !borrow_floats(loans, y, "y", STRIDED, SHAPE(&m.rows, &m.top_k, &m.width), &m.y) ||
        !borrow_floats(loans, weights, "weights", STRIDED, SHAPE(&m.rows, &m.top_k), &m.weights) ||
        !borrow_floats(loans, out, "out", STRIDED | WRITABLE, SHAPE(&m.rows, &m.width), &m.out))
        return false;
    COMPUTE(run_mix(&m));
}

static bool attend(Loans *loans, PyObject *args) {
    PyObject *q, *keys, *values, *out, *sinks_in = Py_None;
    ptrdiff_t n = UNKNOWN, h = UNKNOWN, g = UNKNOWN, t = UNKNOWN, dk = UNKNOWN, dv = UNKNOWN;
    Attention a;
    Strided sinks = {NULL};
    Py_ssize_t window = 0;
    if (!PyArg_ParseTuple(args, "OOOfO|On:attend", &q, &keys, &values, &a.scale, &out, &sinks_in,
                          &window) ||
        !borrow_floats(loans, q, "q", STRIDED, SHAPE(&n, &h, &dk), &a.q) ||
        !borrow_floats(loans, keys, "keys", STRIDED, SHAPE(&g, &t, &dk), &a.keys) ||
        !borrow_floats(loans, values, "values", STRIDED, SHAPE(&g, &t, &dv), &a.values) ||
        !borrow_floats(loans, out, "out", STRIDED | WRITABLE, SHAPE(&n, &h, &dv), &a.out) ||
        (sinks_in != Py_None &&
         !borrow_floats(loans, sinks_in, "sinks", CONTIGUOUS, SHAPE(&h), &sinks)))
        return false;
    if (window < 0) return FAIL(ValueError, "window must not be negative");
    if (g == 0 || h % g != 0)
        return FAIL(ValueError, "the heads of q must be a multiple of the groups of keys");
    if (n > t) return FAIL(ValueError, "keys must include a position for each row of q");
    a.rows = n, a.heads = h, a.groups = g, a.length = t, a.key_width = dk, a.value_width = dv;
    a.sinks = sinks.data, a.window = window;
    COMPUTE(run_attend(&a));
}

static bool pick_positions(Loans *loans, PyObject *args) {
    PyObject *q, *weights, *keys, *scores_in, *chosen;
    ptrdiff_t n = UNKNOWN, h = UNKNOWN, d = UNKNOWN, t = UNKNOWN, k = UNKNOWN;
    Indexing x;
    Strided scores;
    if (!PyArg_UnpackTuple(args, "pick_positions", 5, 5, &q, &weights, &keys, &scores_in,
                           &chosen) ||
        !borrow_floats(loans, q, "q", STRIDED, SHAPE(&n, &h, &d), &x.q) ||
        !borrow_floats(loans, weights, "weights", STRIDED, SHAPE(&n, &h), &x.weights) ||
        !borrow_floats(loans, keys, "keys", STRIDED, SHAPE(&t, &d), &x.keys) ||
        !borrow_floats(loans, scores_in, "scores", WRITABLE, SHAPE(&n, &t), &scores) ||
        !borrow_ids(loans, chosen, SHAPE(&n, &k), &x.chosen))
        return false;
    if (k < 1 || k > t - n + 1) return FAIL(ValueError, "each row must see all that it picks");
    x.rows = n, x.heads = h, x.width = d, x.length = t, x.top_k = k, x.scores = scores.data;
    COMPUTE(run_pick_positions(&x));
}

static bool attend_chosen(Loans *loans, PyObject *args) {
    PyObject *q, *keys, *values, *chosen_in, *out;
    ptrdiff_t n = UNKNOWN, h = UNKNOWN, g = 1, t = UNKNOWN, dk = UNKNOWN, dv = UNKNOWN, k = UNKNOWN;
    Attention a = {.sinks = NULL};
    int64_t *chosen;
    if (!PyArg_ParseTuple(args, "OOOOfO:attend_chosen", &q, &keys, &values, &chosen_in, &a.scale,
                          &out) ||
        !borrow_floats(loans, q, "q", STRIDED, SHAPE(&n, &h, &dk), &a.q) ||
        !borrow_floats(loans, keys, "keys", STRIDED, SHAPE(&g, &t, &dk), &a.keys) ||
        !borrow_floats(loans, values, "values", STRIDED, SHAPE(&g, &t, &dv), &a.values) ||
        !borrow_ids(loans, chosen_in, SHAPE(&n, &k), &chosen) ||
        !borrow_floats(loans, out, "out", STRIDED | WRITABLE, SHAPE(&n, &h, &dv), &a.out))
        return false;
    if (k < 1) return FAIL(ValueError, "each row must have a chosen position");
    for (ptrdiff_t i = 0; i < n * k; i++)
        if (chosen[i] < 0 || chosen[i] >= t) return FAIL(ValueError, "a position is out of range");
    a.rows = n, a.heads = h, a.groups = g, a.length = t, a.key_width = dk, a.value_width = dv;
    COMPUTE(run_attend_chosen(&a, chosen, k));
}

static bool normalize(Loans *loans, PyObject *args) {
    PyObject *x, *weight_in, *out;
    Norm n = {.rows = UNKNOWN, .heads = UNKNOWN, .width = UNKNOWN};
    Strided weight;
    if (!PyArg_ParseTuple(args, "OOfO:normalize", &x, &weight_in, &n.epsilon, &out) ||
        !borrow_floats(loans, x, "x", STRIDED, SHAPE(&n.rows, &n.heads, &n.width), &n.x) ||
        !borrow_floats(loans, weight_in, "weight", CONTIGUOUS, SHAPE(&n.width), &weight) ||
        !borrow_floats(loans, out, "out", STRIDED | WRITABLE, SHAPE(&n.rows, &n.heads, &n.width),
                       &n.out))
        return false;
    n.weight = weight.data;
    COMPUTE(run_normalize(&n));
}

static bool rotate(Loans *loans, PyObject *args) {
    PyObject *x, *cos_in, *sin_in;
    Rotation r = {.rows = UNKNOWN, .heads = UNKNOWN, .pairs = UNKNOWN};
    ptrdiff_t width = UNKNOWN;
    Strided cos, sin;
    if (!PyArg_ParseTuple(args, "OOO:rotate", &x, &cos_in, &sin_in) ||
        !borrow_floats(loans, x, "x", STRIDED | WRITABLE, SHAPE(&r.rows, &r.heads, &width), &r.x) ||
        !borrow_floats(loans, cos_in, "cos", CONTIGUOUS, SHAPE(&r.rows, &r.pairs), &cos) ||
        !borrow_floats(loans, sin_in, "sin", CONTIGUOUS, SHAPE(&r.rows, &r.pairs), &sin))
        return false;
    if (r.pairs > width / 2) return FAIL(ValueError, "x must have two channels for each angle");
    r.cos = cos.data, r.sin = sin.data;
    COMPUTE(run_rotate(&r));
}

static bool mix_residuals(Loans *loans, PyObject *args) {
    PyObject *blocks, *x, *scorer_in, *out;
    Residuals r = {.count = UNKNOWN, .rows = UNKNOWN, .width = UNKNOWN};
    Strided scorer;
    if (!PyArg_ParseTuple(args, "OOOfO:mix_residuals", &blocks, &x, &scorer_in, &r.epsilon, &out) ||
        !borrow_floats(loans, blocks, "blocks", STRIDED, SHAPE(&r.count, &r.rows, &r.width),
                       &r.blocks) ||
        !borrow_floats(loans, x, "x", STRIDED, SHAPE(&r.rows, &r.width), &r.x) ||
        !borrow_floats(loans, scorer_in, "scorer", CONTIGUOUS, SHAPE(&r.width), &scorer) ||
        !borrow_floats(loans, out, "out", STRIDED | WRITABLE, SHAPE(&r.rows, &r.width), &r.out))
        return false;
    r.scorer = scorer.data;
    COMPUTE(run_mix_residuals(&r));
}

static bool choose(Loans *loans, PyObject *args) {
    PyObject *logits_in, *bias_in, *ids, *weights_in;
    Choice c = {.rows = UNKNOWN, .experts = UNKNOWN, .top_k = UNKNOWN};
    Strided logits, bias = {NULL}, weights;
    int renormalizes;
    if (!PyArg_ParseTuple(args, "OOpOO:choose", &logits_in, &bias_in, &renormalizes, &ids,
                          &weights_in) ||
        !borrow_floats(loans, logits_in, "logits", CONTIGUOUS, SHAPE(&c.rows, &c.experts),
                       &logits) ||
        (bias_in != Py_None &&
         !borrow_floats(loans, bias_in, "bias", CONTIGUOUS, SHAPE(&c.experts), &bias)) ||
        !borrow_ids(loans, ids, SHAPE(&c.rows, &c.top_k), &c.ids) ||
        !borrow_floats(loans, weights_in, "weights", WRITABLE, SHAPE(&c.rows, &c.top_k), &weights))
        return false;
    if (c.top_k < 1 || c.top_k > c.experts)
        return FAIL(ValueError, "ids must have room for at least one expert, and at most for all");
    c.logits = logits.data, c.bias = bias.data, c.weights = weights.data;
    c.renormalizes = renormalizes;
    COMPUTE(run_choose(&c));
}

static bool convolve(Loans *loans, PyObject *args) {
    PyObject *x_in, *weight_in, *state_in, *out_in;
    ptrdiff_t n = UNKNOWN, c = UNKNOWN, taps = UNKNOWN;
    Strided x, weight, state, out;
    if (!PyArg_ParseTuple(args, "OOOO:convolve", &x_in, &weight_in, &state_in, &out_in) ||
        !borrow_floats(loans, x_in, "x", CONTIGUOUS, SHAPE(&n, &c), &x) ||
        !borrow_floats(loans, weight_in, "weight", CONTIGUOUS, SHAPE(&taps, &c), &weight))
        return false;
    if (taps == 0) return FAIL(ValueError, "weight must have at least one tap");
    ptrdiff_t kept = taps - 1;
    if (!borrow_floats(loans, state_in, "state", WRITABLE, SHAPE(&kept, &c), &state) ||
        !borrow_floats(loans, out_in, "out", WRITABLE, SHAPE(&n, &c), &out))
        return false;
    Convolution convolution = {x.data, weight.data, state.data, out.data, n, c, taps};
    COMPUTE(run_convolve(&convolution));
}

static bool delta_rule(Loans *loans, PyObject *args) {
    PyObject *qkv_in, *a_in, *b_in, *a_log_in, *dt_bias_in, *bound, *before_in, *state_in, *out_in;
    ptrdiff_t n = UNKNOWN, h = UNKNOWN, d = UNKNOWN, three = 3;
    Strided qkv, a, b, a_log, dt_bias, before, state, out;
    if (!PyArg_ParseTuple(args, "OOOOOOOOO:delta_rule", &qkv_in, &a_in, &b_in, &a_log_in,
                          &dt_bias_in, &bound, &before_in, &state_in, &out_in) ||
        !borrow_floats(loans, qkv_in, "qkv", CONTIGUOUS, SHAPE(&n, &three, &h, &d), &qkv) ||
        !borrow_floats(loans, a_in, "a", CONTIGUOUS, SHAPE(&n, &h, &d), &a) ||
        !borrow_floats(loans, b_in, "b", CONTIGUOUS, SHAPE(&n, &h), &b) ||
        !borrow_floats(loans, a_log_in, "a_log", CONTIGUOUS, SHAPE(&h), &a_log) ||
        !borrow_floats(loans, dt_bias_in, "dt_bias", CONTIGUOUS, SHAPE(&h, &d), &dt_bias) ||
        !borrow_floats(loans, before_in, "before", CONTIGUOUS, SHAPE(&h, &d, &d), &before) ||
        !borrow_floats(loans, state_in, "state", WRITABLE, SHAPE(&h, &d, &d), &state) ||
        !borrow_floats(loans, out_in, "out", WRITABLE, SHAPE(&n, &h, &d), &out))
        return false;
    bool bounded = bound != Py_None;
    float lower_bound = bounded ? (float)PyFloat_AsDouble(bound) : 0;
    if (PyErr_Occurred()) return false;
    DeltaRule rule = {qkv.data, a.data, b.data, a_log.data, dt_bias.data, before.data,
                      state.data, out.data, n, h, d, bounded, lower_bound};
    if (n == 0) memmove(state.data, before.data, (size_t)(h * d * d) * sizeof(float));
    COMPUTE(run_delta_rule(&rule));
}

#define EACH_KERNEL(X)                                                                  \
    X(matmul) X(matmul_heads) X(glu) X(experts) X(mix) X(attend) X(normalize) X(rotate) \
    X(mix_residuals) X(choose) X(convolve) X(delta_rule) X(pick_positions) X(attend_chosen)

// However a kernel's function ends, what it borrowed is returned.
#define X(name)                                                  \
    static PyObject *py_##name(PyObject *self, PyObject *args) { \
        Loans loans = {NULL};                                    \
        bool done = name(&loans, args);                          \
        return_loans(&loans);                                    \
        return done ? Py_NewRef(Py_None) : NULL;                 \
    }
EACH_KERNEL(X)
#undef X

static PyObject *py_variants(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && variant_name(i); i++) {
        PyObject *name = PyUnicode_FromString(variant_name(i));
        if (!name || PyList_Append(names, name) != 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *py_select(PyObject *self, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s:select", &name)) return NULL;
    if (!select_variant(name))
        return PyErr_Format(PyExc_ValueError, "this CPU runs no variant named '%s'", name);
    Py_RETURN_NONE;
}

static PyObject *py_selected(PyObject *self, PyObject *unused) {
    return PyUnicode_FromString(selected_variant());
}

static PyObject *py_set_threads(PyObject *self, PyObject *args) {
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n:set_threads", &count)) return NULL;
    if (count < 1) return PyErr_Format(PyExc_ValueError, "threads must be at least 1");
    // It waits for any running operation.
    PyThreadState *thread = PyEval_SaveThread();
    threads_set_count(count);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *py_busy_s(PyObject *self, PyObject *unused) {
    return PyFloat_FromDouble((double)busy_ns / 1e9);
}

static PyMethodDef methods[] = {
    {"busy_s", py_busy_s, METH_NOARGS, NULL},
    {"variants", py_variants, METH_NOARGS, NULL},
    {"select", py_select, METH_VARARGS, NULL},
    {"selected", py_selected, METH_NOARGS, NULL},
    {"set_threads", py_set_threads, METH_VARARGS, NULL},
#define X(name) {#name, py_##name, METH_VARARGS, NULL},
    EACH_KERNEL(X)
#undef X
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "deltafin.client.kernels._native",
    .m_doc = "Threaded CPU kernels with float32 activations and sums.",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    kernels_init();
    PyObject *module = PyModule_Create(&definition);
    if (module && !stored_init(module)) Py_CLEAR(module);
    return module;
}
