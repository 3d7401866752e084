// Worker threads for small, frequent calls. The caller works too, and waits only for tasks that a
// worker has taken, never for a worker to arrive.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_THREADS = 256,
    SPIN_NS = 250000,  // bridges the gap between two calls, yet leaves the cores to the daemon
    MIN_SHARED_WORK = 1 << 16,
    STACK_BYTES = 1 << 20,
};

// Each thread sleeps on a condition of its own: signalling a shared one can block on a waiter
// that was woken earlier and has not run since.
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t signal;
    atomic_bool asleep;
} Sleeper;

static pthread_mutex_t operation_lock = PTHREAD_MUTEX_INITIALIZER;
static Sleeper sleepers[MAX_THREADS];  // the first is the caller's
static atomic_int threads;
static int started;  // threads that exist, counting the caller
static float *scratch;
static ptrdiff_t scratch_floats;

// A worker reads `task`, `context` and `count` only after taking tasks from `untaken`. The call
// cannot end before those are finished, so even a late worker never sees a stale call.
static struct {
    _Alignas(128) _Atomic ptrdiff_t untaken;
    Task *task;
    const void *context;
    ptrdiff_t count;
    _Alignas(128) _Atomic ptrdiff_t unfinished;
} call;

int64_t threads_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// The caller waits for the end of its call, and a worker for tasks.
static bool is_ready(int thread) {
    return thread == 0 ? call.unfinished == 0 : call.untaken > 0 && thread < threads;
}

static bool spin_until_ready(int thread) {
    int64_t deadline = threads_now_ns() + SPIN_NS;
    do {
        for (int i = 0; i < 64; i++) {
            if (is_ready(thread)) return true;
            relax();
        }
        sched_yield();
    } while (threads_now_ns() < deadline);
    return false;
}

static void sleep_until_woken(int thread) {
    Sleeper *self = &sleepers[thread];
    pthread_mutex_lock(&self->lock);
    // Set before the last look, so that whoever changes the answer later sees a sleeper.
    self->asleep = true;
    if (is_ready(thread)) self->asleep = false;
    while (self->asleep) pthread_cond_wait(&self->signal, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

static void wait_until_ready(int thread) {
    while (!is_ready(thread) && !spin_until_ready(thread)) sleep_until_woken(thread);
}

static void wake_and_unlock(Sleeper *sleeper) {
    sleeper->asleep = false;
    pthread_mutex_unlock(&sleeper->lock);
    pthread_cond_signal(&sleeper->signal);
}

// Returns false if it passed over a worker that was just falling asleep.
static bool wake_workers(ptrdiff_t tasks) {
    bool all = true;
    for (int i = 1; i < started && i < threads && i < tasks; i++) {
        if (!sleepers[i].asleep) continue;
        if (pthread_mutex_trylock(&sleepers[i].lock) == 0) wake_and_unlock(&sleepers[i]);
        else all = false;
    }
    return all;
}

// Runs neighbouring tasks, since they read neighbouring memory, and fewer as the end nears, so
// that the threads finish together. Returns false if none was left.
static bool run_some(int thread) {
    ptrdiff_t left = call.untaken, taken;
    do {
        if (left == 0) return false;
        taken = 1 + left / (4 * threads);
    } while (!atomic_compare_exchange_weak(&call.untaken, &left, left - taken));
    ptrdiff_t first = call.count - left;
    for (ptrdiff_t i = first; i < first + taken; i++) call.task(call.context, i, thread);
    if (atomic_fetch_sub(&call.unfinished, taken) == taken && sleepers[0].asleep) {
        pthread_mutex_lock(&sleepers[0].lock);
        wake_and_unlock(&sleepers[0]);
    }
    return true;
}

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument;
    for (;;) {
        wait_until_ready(thread);
        run_some(thread);
    }
    return NULL;
}

static void init_sleeper(Sleeper *sleeper) {
    pthread_mutex_init(&sleeper->lock, NULL);
    pthread_cond_init(&sleeper->signal, NULL);
    sleeper->asleep = false;
}

static void start_workers(void) {
    // Workers inherit the mask, so signals go to threads that can run Python's handlers.
    sigset_t all, before;
    sigfillset(&all);
    // A fault must still reach its handler, such as a file cut short beneath its mapping.
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
#ifdef __APPLE__  // Or a worker may run on a slow core, and hold up every step.
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
    for (; started < threads; started++) {
        pthread_t id;
        init_sleeper(&sleepers[started]);
        if (pthread_create(&id, &attributes, work, (void *)(intptr_t)started) != 0) {
            threads = started;  // the results are the same on fewer
            break;
        }
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void forget_workers(void) {
    started = 1;
    init_sleeper(&sleepers[0]);
}

static void after_fork_in_child(void) {
    forget_workers();
    threads_leave();
}

static long usable_cpus(void) {
#ifdef __linux__
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

void threads_init(void) {
    forget_workers();
    threads_set_count(usable_cpus());
    // Holding the lock across a fork means that the child never inherits half an operation.
    pthread_atfork(threads_enter, threads_leave, after_fork_in_child);
}

void threads_set_count(ptrdiff_t count) {
    threads_enter();
    threads = count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : (int)count;
    threads_leave();
}

void threads_enter(void) { pthread_mutex_lock(&operation_lock); }

void threads_leave(void) { pthread_mutex_unlock(&operation_lock); }

int threads_count(void) { return threads; }

// Workers beyond a lowered count are included: one may take a task before it sees the change.
int threads_limit(void) { return started > threads ? started : threads; }

float *threads_scratch(ptrdiff_t floats) {
    // Kept between calls: fresh pages would cost more than a small product.
    if (!scratch || floats > scratch_floats) {
        void *grown;
        if (posix_memalign(&grown, 128, (size_t)(floats + 1) * sizeof(float)) != 0) return NULL;
        free(scratch);
        scratch = grown;
        scratch_floats = floats;
    }
    return scratch;
}

void threads_run(Task *task, const void *context, ptrdiff_t count, ptrdiff_t total_work) {
    if (threads == 1 || count < 2 || total_work < MIN_SHARED_WORK) {
        for (ptrdiff_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    if (started < threads) start_workers();
    call.task = task;
    call.context = context;
    call.count = count;
    call.unfinished = count;
    call.untaken = count;
    bool awake = false;
    do {
        awake = awake || wake_workers(count);
    } while (run_some(0));
    wait_until_ready(0);
}
