// The threads and the scratch memory that all operations share.
#pragma once

#include <stddef.h>

// `thread` is below pool_thread_limit(), and differs between tasks that run at the same time.
typedef void Task(const void *context, ptrdiff_t index, int thread);

void pool_init(void);
void pool_set_threads(ptrdiff_t count);
int pool_threads(void);

// One operation runs at a time. The functions after these two are for use between them.
void pool_enter(void);
void pool_leave(void);

int pool_thread_limit(void);
// Aligned to a cache line and valid until the next call; NULL if memory ran out.
float *pool_scratch(ptrdiff_t floats);
// Runs tasks [0, count) and returns when all are done. `work` is their rough total, in
// multiply-adds: too little is not worth sharing.
void pool_run(Task *task, const void *context, ptrdiff_t count, ptrdiff_t work);
