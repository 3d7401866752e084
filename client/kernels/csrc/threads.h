// The threads and the scratch memory that all operations share.
#pragma once

#include <stddef.h>
#include <stdint.h>

// `thread` is below threads_limit(), and differs between tasks that run at the same time.
typedef void Task(const void *context, ptrdiff_t index, int thread);

void threads_init(void);
void threads_set_count(ptrdiff_t count);
int threads_count(void);
int64_t threads_now_ns(void);

// One operation runs at a time. The functions after these two are for use between them.
void threads_enter(void);
void threads_leave(void);

int threads_limit(void);
// Aligned to a cache line and valid until the next call; NULL if memory ran out.
float *threads_scratch(ptrdiff_t floats);
// Runs tasks [0, count) and returns when all are done. `work` is their rough total, in
// multiply-adds: too little is not worth sharing.
void threads_run(Task *task, const void *context, ptrdiff_t count, ptrdiff_t work);
