/* Starts the library's threads. Any thread may call these functions. */
#pragma once

#include "base/util.h"

#include <pthread.h>
#include <rlx/rlx.h>

/* True on the threads that rlx_thread_start() has started. */
extern RLX_THREAD_LOCAL bool rlx_thread_is_own;

/* Starts a thread that takes none of the application's signals. `name` has at most 15 letters. */
rlxResult_t rlx_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *arg);

/* Calls `run` on each of `count` items at once, as each may wait for the others, and returns when
 * all are done. Either all run or none does. */
rlxResult_t rlx_thread_each(void (*run)(void *item), void *items, size_t count, size_t item_bytes);

/* For a thread that works while the program computes. If the caller is bound to one CPU, as mpirun
 * leaves it, the thread moves to the parent process's other CPUs. Given the choice, the scheduler
 * would often wake it on the caller's, where it only takes turns with the computation. */
void rlx_thread_unbind(pthread_t thread);
