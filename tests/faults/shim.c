// Preloaded into every process of a campaign. It lists the file operations below FAULT_ROOT,
// or fails one of them, as the shared file FAULT_CONTROL says.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { OFF, LIST, FULL, BROKEN, KILL };
enum { LONGEST = 1024 };

static struct {
    int mode, nth, seen, has_struck;
    char pattern[LONGEST];
} *control;
static const char *root, *listing;

__attribute__((constructor)) static void start(void) {
    root = getenv("FAULT_ROOT");
    listing = getenv("FAULT_LIST");
    int file = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_CONTROL"), O_RDWR);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

// Says whether the operation fails. Without a `name`, it is on the open file `at`.
static int fails(const char *operation, int at, const char *name, int takes_room) {
    char path[LONGEST] = "", link[32], line[2 * LONGEST];
    if (!control || control->mode == OFF) return 0;
    if (!name || name[0] != '/') {
        snprintf(link, sizeof link, at == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", at);
        if (readlink(link, path, sizeof path - 1) < 0) return 0;
    }
    if (name) snprintf(path + strlen(path), LONGEST - strlen(path), *path ? "/%s" : "%s", name);
    if (strncmp(path, root, strlen(root))) return 0;
    int length = snprintf(line, sizeof line, "%s %s", operation, path + strlen(root));
    if (control->mode == LIST) {
        int file = syscall(SYS_openat, AT_FDCWD, listing, O_WRONLY | O_APPEND);
        line[length] = '\n';
        syscall(SYS_write, file, line, length + 1);
        close(file);
        return 0;
    }
    int is_due = !fnmatch(control->pattern, line, FNM_PATHNAME) &&
                 __atomic_add_fetch(&control->seen, 1, __ATOMIC_SEQ_CST) == control->nth;
    if (is_due) control->has_struck = 1;
    if (is_due && control->mode == KILL) kill(getpid(), SIGKILL);
    // A disk that has filled up stays full.
    errno = control->mode == FULL ? ENOSPC : EIO;
    return control->mode == FULL ? control->has_struck && takes_room : is_due;
}

static int exists(int at, const char *name) {
    return !syscall(SYS_faccessat, at, name, F_OK);
}

static int is_at_end(int file) {
    struct stat status;
    return !fstat(file, &status) && lseek(file, 0, SEEK_CUR) >= status.st_size;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, parameters, arguments, failure) \
    type name parameters {                               \
        static __typeof__(&name) real;                   \
        int before = errno;                              \
        if (failure) return -1;                          \
        errno = before;                                  \
        if (!real) real = REAL(name);                    \
        return real arguments;                           \
    }

static int opened(int at, const char *name, int flags, va_list more) {
    int is_new = flags & O_CREAT && !exists(at, name);
    if (fails(is_new ? "create" : "open", at, name, is_new)) return -1;
    return syscall(SYS_openat, at, name, flags, va_arg(more, int));
}

#define OPEN(name, at, ...)                          \
    int name(__VA_ARGS__, int flags, ...) {          \
        va_list more;                                \
        va_start(more, flags);                       \
        int file = opened(at, path, flags, more);    \
        va_end(more);                                \
        return file;                                 \
    }

OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat64, at, int at, const char *path)
// Reading a whole file ends with a call that finds nothing, which is no operation of its own.
WRAP(ssize_t, read, (int f, void *b, size_t n), (f, b, n),
     !is_at_end(f) && fails("read", f, NULL, 0))
WRAP(ssize_t, pread64, (int f, void *b, size_t n, off64_t o), (f, b, n, o),
     fails("read", f, NULL, 0))
WRAP(ssize_t, preadv64v2, (int f, const struct iovec *v, int n, off64_t o, int g), (f, v, n, o, g),
     fails("read", f, NULL, 0))
WRAP(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), fails("write", f, NULL, 1))
WRAP(ssize_t, pwrite64, (int f, const void *b, size_t n, off64_t o), (f, b, n, o),
     fails("write", f, NULL, 1))
WRAP(int, ftruncate64, (int f, off64_t n), (f, n), fails("truncate", f, NULL, 0))
WRAP(int, rename, (const char *a, const char *b), (a, b), fails("rename", AT_FDCWD, a, 1))
WRAP(int, unlink, (const char *a), (a), fails("unlink", AT_FDCWD, a, 0))
WRAP(int, unlinkat, (int at, const char *a, int g), (at, a, g), fails("unlink", at, a, 0))
WRAP(int, rmdir, (const char *a), (a), fails("rmdir", AT_FDCWD, a, 0))
WRAP(int, mkdir, (const char *a, mode_t m), (a, m),
     !exists(AT_FDCWD, a) && fails("mkdir", AT_FDCWD, a, 1))

// No power is cut here, so the flush itself would only take time.
int fsync(int file) { return fails("sync", file, NULL, 1) ? -1 : 0; }

int statvfs64(const char *path, struct statvfs64 *status) {
    int failed = REAL(statvfs64)(path, status);
    if (control->mode == FULL && control->has_struck) status->f_bavail = status->f_bfree = 0;
    return failed;
}

DIR *opendir(const char *path) {
    return fails("list", AT_FDCWD, path, 0) ? NULL : REAL(opendir)(path);
}
