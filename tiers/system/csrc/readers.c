// Threads that open, read and checksum units without the GIL. _readers.pyi documents the module.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef O_DIRECT
#define O_DIRECT 0
#endif
#ifdef __APPLE__
#include <pthread/qos.h>
#define st_mtim st_mtimespec
#endif

enum { URGENCIES = 4, WORTH_A_BELL = 8 };

// The library xxHash's streaming calls.
typedef struct {
    void *(*create)(void);
    int (*reset)(void *);
    int (*update)(void *, const void *, size_t);
    uint64_t (*digest)(const void *);
    int (*free)(void *);
} Hash;

typedef struct {
    const char *path;
    long long size, time;  // what the file must have; a `time` of -1 is any
    long long offset, length, page, start;
} Move;

typedef struct {
    long long start, length;
} Span;

typedef enum { QUEUED, RUNNING, ABANDONED, OVER } State;

// Only the thread that holds the GIL counts its references. The pool has one until it is taken.
typedef struct Read {
    PyObject_HEAD
    struct Read *previous, *next;
    PyObject *tag, *paths;
    Py_buffer slot;
    Move *moves;
    Span *spans;
    Py_ssize_t move_count, span_count;
    State state;
    int urgency;
    bool is_good;
    uint64_t checksum;
} Read;

typedef struct {
    Read *first, *last;
} Queue;

// It outlives its Python object for as long as a thread does, which may be for ever.
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    Queue queued[URGENCIES], over;
    int unfinished[URGENCIES], untaken, threads, wanted, users, bell;
    bool has_rung;
    long long alignment;
    Hash hash;
} Pool;

typedef struct {
    PyObject_HEAD
    Pool *pool;
} Readers;

static void append(Queue *queue, Read *read) {
    read->previous = queue->last, read->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = read;
    queue->last = read;
}

static void take_out(Queue *queue, Read *read) {
    *(read->previous ? &read->previous->next : &queue->first) = read->next;
    *(read->next ? &read->next->previous : &queue->last) = read->previous;
}

static long long round_up(long long size, long long step) { return (size + step - 1) / step * step; }

static int open_direct(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (file < 0 && errno == EINVAL) file = open(path, O_RDONLY | O_CLOEXEC);
#ifdef F_NOCACHE
    if (file >= 0) fcntl(file, F_NOCACHE, 1);
#endif
    return file;
}

static bool read_fully(int file, char *target, long long room, long long offset, long long needed) {
    for (long long done = 0; done < needed;) {
        // macOS refuses a read of 2 GiB.
        long long most = room - done < 1 << 30 ? room - done : 1 << 30;
        ssize_t count = pread(file, target + done, (size_t)most, offset + done);
        if (count > 0) {
            done += count;
        } else if (count == 0 || errno != EINTR) {
            // Some file systems accept the flag and then refuse the read.
            int flags = count < 0 && errno == EINVAL ? fcntl(file, F_GETFL) : 0;
            if (flags < 0 || !(flags & O_DIRECT) || fcntl(file, F_SETFL, flags & ~O_DIRECT))
                return false;
        }
    }
    return true;
}

static bool make_move(const Pool *pool, int file, const Move *move, char *slot) {
    long long lead = move->offset % pool->alignment;
    long long room = round_up(lead + move->length, pool->alignment);
    void *aside = NULL;
    if (move->page < 0 && posix_memalign(&aside, (size_t)pool->alignment, (size_t)room))
        return false;
    char *target = move->page < 0 ? aside : slot + move->page;
    bool is_good = read_fully(file, target, room, move->offset - lead, lead + move->length);
    if (is_good && target + lead != slot + move->start)
        memmove(slot + move->start, target + lead, (size_t)move->length);
    free(aside);
    return is_good;
}

static bool is_as_expected(int file, const Move *move) {
    struct stat status;
    if (fstat(file, &status) || status.st_size != move->size) return false;
    long long time = (long long)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
    return move->time == -1 || time == move->time;
}

static bool run(const Pool *pool, Read *read, void *digest) {
    char *slot = read->slot.buf;
    const Move *move = read->moves, *end = move + read->move_count;
    while (move < end) {
        const Move *first = move;
        int file = open_direct(first->path);
        if (file < 0) return false;
        bool is_good = true;
        for (; is_good && move < end && move->path == first->path; move++)
            is_good = make_move(pool, file, move, slot);
        is_good = is_good && is_as_expected(file, first);
        close(file);
        if (!is_good) return false;
    }
    pool->hash.reset(digest);
    for (const Span *span = read->spans; span < read->spans + read->span_count; span++)
        pool->hash.update(digest, slot + span->start, (size_t)span->length);
    read->checksum = pool->hash.digest(digest);
    return true;
}

static void leave_and_unlock(Pool *pool) {
    bool is_last = --pool->users == 0;
    pthread_mutex_unlock(&pool->lock);
    if (!is_last) return;
    close(pool->bell);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

// Waking the daemon's loop costs more than a read's own bookkeeping, so reads gather, unless
// none as urgent is left to wait for. The loop also looks by itself while some are under way.
static bool should_ring(Pool *pool, const Read *read) {
    int others = 0;
    for (int urgency = 0; urgency <= read->urgency; urgency++) others += pool->unfinished[urgency];
    if (pool->has_rung || (others && pool->untaken < WORTH_A_BELL)) return false;
    return pool->has_rung = true;
}

static Read *next_read(Pool *pool) {
    while (pool->threads <= pool->wanted) {
        for (Queue *queue = pool->queued; queue < pool->queued + URGENCIES; queue++) {
            Read *read = queue->first;
            if (!read) continue;
            take_out(queue, read);
            read->state = RUNNING;
            return read;
        }
        pthread_cond_wait(&pool->has_work, &pool->lock);
    }
    pool->threads--;
    pthread_cond_signal(&pool->has_work);  // In case it was woken for a read.
    return NULL;
}

static void *work(void *argument) {
    Pool *pool = argument;
#ifdef __APPLE__  // As `raise_thread_priority` does for Python's readers.
    pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
    void *digest = pool->hash.create();
    pthread_mutex_lock(&pool->lock);
    for (Read *read; (read = next_read(pool));) {
        bool is_more = false;
        for (int i = 0; i < URGENCIES; i++) is_more = is_more || pool->queued[i].first;
        pthread_mutex_unlock(&pool->lock);
        if (is_more) pthread_cond_signal(&pool->has_work);
        bool is_good = digest && run(pool, read, digest);
        pthread_mutex_lock(&pool->lock);
        if (read->state == ABANDONED) pool->threads++;  // One too many now, so one will leave.
        else pool->unfinished[read->urgency]--;
        read->is_good = is_good, read->state = OVER;
        append(&pool->over, read);
        pool->untaken++;
        if (!should_ring(pool, read)) continue;
        pthread_mutex_unlock(&pool->lock);
        (void)!write(pool->bell, "!", 1);  // A full pipe wakes the loop as well.
        pthread_mutex_lock(&pool->lock);
    }
    pool->hash.free(digest);
    leave_and_unlock(pool);
    return NULL;
}

// With the lock held. Gives false if there is not one thread.
static bool start_threads(Pool *pool) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS), sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t id; pool->threads < pool->wanted && !pthread_create(&id, NULL, work, pool);) {
        pthread_detach(id);
        pool->threads++, pool->users++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool->threads > 0;
}

static PyTypeObject *read_type;

static void free_object(PyObject *self) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void free_read(Read *self) {
    PyBuffer_Release(&self->slot);
    Py_XDECREF(self->tag);
    Py_XDECREF(self->paths);
    PyMem_Free(self->moves);
    PyMem_Free(self->spans);
    free_object((PyObject *)self);
}

static bool fits(long long start, long long length, const Read *read) {
    if (start >= 0 && length >= 0 && start <= read->slot.len && length <= read->slot.len - start)
        return true;
    PyErr_SetString(PyExc_ValueError, "a read must lie within its slot");
    return false;
}

static bool parse_move(const Pool *pool, PyObject *given, Move *m, const Read *read) {
    PyObject *path;
    if (!PyTuple_Check(given)) return PyErr_BadArgument();
    if (!PyArg_ParseTuple(given, "(SLL)LLLL", &path, &m->size, &m->time, &m->offset, &m->length,
                          &m->page, &m->start) ||
        PyList_Append(read->paths, path) || !fits(m->start, m->length, read))
        return false;
    m->path = PyBytes_AsString(path);
    if (m->offset < 0) return fits(-1, 0, read);
    long long room = round_up(m->offset % pool->alignment + m->length, pool->alignment);
    return m->page < 0 || fits(m->page, room, read);
}

static bool parse_read(const Pool *pool, PyObject *args, Read *read) {
    PyObject *tag, *moves, *starts, *lengths;
    if (!PyArg_ParseTuple(args, "Oiw*O!O!O!:submit", &tag, &read->urgency, &read->slot,
                          &PyList_Type, &moves, &PyList_Type, &starts, &PyList_Type, &lengths))
        return false;
    read->tag = Py_NewRef(tag);
    read->move_count = PyList_Size(moves), read->span_count = PyList_Size(starts);
    if (read->urgency < 0 || read->urgency >= URGENCIES ||
        PyList_Size(lengths) != read->span_count)
        return PyErr_BadArgument();
    read->paths = PyList_New(0);
    read->moves = PyMem_New(Move, read->move_count);
    read->spans = PyMem_New(Span, read->span_count);
    if (!read->paths || !read->moves || !read->spans) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < read->move_count; i++)
        if (!parse_move(pool, PyList_GetItem(moves, i), &read->moves[i], read)) return false;
    for (Py_ssize_t i = 0; i < read->span_count; i++) {
        Span *span = &read->spans[i];
        span->start = PyLong_AsLongLong(PyList_GetItem(starts, i));
        span->length = PyErr_Occurred() ? 0 : PyLong_AsLongLong(PyList_GetItem(lengths, i));
        if (PyErr_Occurred() || !fits(span->start, span->length, read)) return false;
    }
    return true;
}

static PyObject *submit(Readers *self, PyObject *args) {
    Pool *pool = self->pool;
    Read *read = (Read *)PyType_GenericAlloc(read_type, 0);
    if (read && !parse_read(pool, args, read)) Py_CLEAR(read);
    if (!read) return NULL;
    pthread_mutex_lock(&pool->lock);
    append(&pool->queued[read->urgency], read);
    pool->unfinished[read->urgency]++;
    pthread_mutex_unlock(&pool->lock);
    return Py_NewRef((PyObject *)read);
}

// One thread, which wakes the next. Waking one for each read would cost more than submitting it.
static PyObject *wake(Readers *self, PyObject *unused) {
    pthread_cond_signal(&self->pool->has_work);
    Py_RETURN_NONE;
}

static PyObject *hurry(Readers *self, PyObject *args) {
    Pool *pool = self->pool;
    Read *read;
    int urgency;
    if (!PyArg_ParseTuple(args, "O!i:hurry", read_type, &read, &urgency)) return NULL;
    pthread_mutex_lock(&pool->lock);
    if (0 <= urgency && urgency < read->urgency && read->state <= RUNNING) {
        if (read->state == QUEUED) {
            take_out(&pool->queued[read->urgency], read);
            append(&pool->queued[urgency], read);
        }
        pool->unfinished[read->urgency]--, pool->unfinished[urgency]++;
        read->urgency = urgency;
    }
    pthread_mutex_unlock(&pool->lock);
    Py_RETURN_NONE;
}

static PyObject *cancel(Readers *self, PyObject *args) {
    Pool *pool = self->pool;
    Read *read;
    if (!PyArg_ParseTuple(args, "O!:cancel", read_type, &read)) return NULL;
    pthread_mutex_lock(&pool->lock);
    bool is_queued = read->state == QUEUED;
    if (is_queued) {
        take_out(&pool->queued[read->urgency], read);
        pool->unfinished[read->urgency]--;
        read->state = OVER;
    }
    pthread_mutex_unlock(&pool->lock);
    if (is_queued) {
        Py_CLEAR(read->tag);
        Py_DECREF((PyObject *)read);
    }
    return PyBool_FromLong(is_queued);
}

static PyObject *is_running(Readers *self, PyObject *args) {
    Read *read;
    if (!PyArg_ParseTuple(args, "O!:is_running", read_type, &read)) return NULL;
    pthread_mutex_lock(&self->pool->lock);
    bool found = read->state == RUNNING;
    pthread_mutex_unlock(&self->pool->lock);
    return PyBool_FromLong(found);
}

static PyObject *abandon(Readers *self, PyObject *args) {
    Pool *pool = self->pool;
    Read *read;
    if (!PyArg_ParseTuple(args, "O!:abandon", read_type, &read)) return NULL;
    pthread_mutex_lock(&pool->lock);
    bool found = read->state == RUNNING;
    if (found) {
        read->state = ABANDONED;
        pool->unfinished[read->urgency]--, pool->threads--;
        start_threads(pool);
    }
    pthread_mutex_unlock(&pool->lock);
    return PyBool_FromLong(found);
}

static PyObject *take(Readers *self, PyObject *unused) {
    Pool *pool = self->pool;
    pthread_mutex_lock(&pool->lock);
    Read *read = pool->over.first;
    pool->over = (Queue){NULL, NULL}, pool->untaken = 0, pool->has_rung = false;
    pthread_mutex_unlock(&pool->lock);
    PyObject *results = PyList_New(0);
    for (Read *next; read; read = next) {
        PyObject *result = read->is_good ? Py_BuildValue("OK", read->tag, read->checksum)
                                         : Py_BuildValue("OO", read->tag, Py_None);
        if (results && (!result || PyList_Append(results, result))) Py_CLEAR(results);
        Py_XDECREF(result);
        next = read->next;
        // Or a tag that holds its read would keep the slot mapped for ever.
        Py_CLEAR(read->tag);
        Py_DECREF((PyObject *)read);
    }
    return results;
}

static PyObject *resize(Readers *self, PyObject *args) {
    Pool *pool = self->pool;
    int count;
    if (!PyArg_ParseTuple(args, "i:resize", &count)) return NULL;
    pthread_mutex_lock(&pool->lock);
    pool->wanted = count < 0 ? 0 : count;
    bool has_threads = start_threads(pool);
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    if (count > 0 && !has_threads) return PyErr_Format(PyExc_RuntimeError, "can't start a thread");
    Py_RETURN_NONE;
}

static PyObject *new_readers(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    unsigned long long calls[5];
    long long alignment;
    int bell;
    if (!PyArg_ParseTuple(args, "(KKKKK)Li:Readers", calls, calls + 1, calls + 2, calls + 3,
                          calls + 4, &alignment, &bell))
        return NULL;
    if (alignment < 512 || alignment & (alignment - 1))
        return PyErr_Format(PyExc_ValueError, "alignment must be a power of two");
    Readers *self = (Readers *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Pool *pool = calloc(1, sizeof(Pool));
    if (!pool || (pool->bell = fcntl(bell, F_DUPFD_CLOEXEC, 0)) < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        free(pool);
        Py_DECREF((PyObject *)self);
        return NULL;
    }
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pool->users = 1, pool->alignment = alignment;
    pool->hash = (Hash){(void *)calls[0], (void *)calls[1], (void *)calls[2], (void *)calls[3],
                        (void *)calls[4]};
    self->pool = pool;
    return (PyObject *)self;
}

// Reads that have not been taken are never freed, since a thread may yet write to their slots.
static void free_readers(Readers *self) {
    if (self->pool) {
        pthread_mutex_lock(&self->pool->lock);
        self->pool->wanted = 0;
        pthread_cond_broadcast(&self->pool->has_work);
        leave_and_unlock(self->pool);
    }
    free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
#define X(name, flags) {#name, (PyCFunction)name, flags, NULL},
    X(submit, METH_VARARGS) X(hurry, METH_VARARGS) X(cancel, METH_VARARGS)
    X(is_running, METH_VARARGS) X(abandon, METH_VARARGS) X(resize, METH_VARARGS)
    X(wake, METH_NOARGS) X(take, METH_NOARGS)
#undef X
    {NULL, NULL, 0, NULL},
};

static PyTypeObject *add_type(PyObject *module, PyType_Spec spec) {
    spec.flags |= Py_TPFLAGS_IMMUTABLETYPE;
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "deltafin.tiers.system._readers",
    .m_doc = "Threads that read and checksum units without the GIL.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__readers(void) {
    PyType_Slot read[] = {{Py_tp_dealloc, free_read}, {0}};
    PyType_Slot readers[] = {
        {Py_tp_new, new_readers}, {Py_tp_dealloc, free_readers}, {Py_tp_methods, methods}, {0}};
#define SPEC(type, flags, slots) \
    (PyType_Spec){"deltafin.tiers.system._readers." #type, sizeof(type), 0, flags, slots}
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    read_type = add_type(module, SPEC(Read, Py_TPFLAGS_DISALLOW_INSTANTIATION, read));
    if (!read_type || !add_type(module, SPEC(Readers, 0, readers))) Py_CLEAR(module);
    return module;
}
