// Preloaded into a daemon of any release: its direct reads share one drive of SLOW_DRIVE bytes a
// second, which serves them in turn.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double free_at;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static ssize_t slowed(int file, double asked_at, ssize_t size) {
    if (size <= 0 || !(fcntl(file, F_GETFL) & O_DIRECT)) return size;
    pthread_mutex_lock(&lock);
    double due = free_at = (free_at > asked_at ? free_at : asked_at) + size / atof(getenv("SLOW_DRIVE"));
    pthread_mutex_unlock(&lock);
    struct timespec until = {(time_t)due, (long)(1e9 * (due - (time_t)due))};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) {}
    return size;
}

#define WRAP(name, parameters, arguments)                      \
    ssize_t name parameters {                                  \
        static __typeof__(&name) real;                         \
        if (!real) real = dlsym(RTLD_NEXT, #name);             \
        double asked_at = now();                               \
        return slowed(f, asked_at, real arguments);            \
    }

WRAP(pread, (int f, void *b, size_t n, off_t o), (f, b, n, o))
WRAP(pread64, (int f, void *b, size_t n, off64_t o), (f, b, n, o))
WRAP(preadv64, (int f, const struct iovec *v, int n, off64_t o), (f, v, n, o))
WRAP(preadv64v2, (int f, const struct iovec *v, int n, off64_t o, int g), (f, v, n, o, g))
