// Running a task on several threads. With OpenMP they are torch's own, so the two never compete for the cores.
// Without it, as under Apple's compiler, they are our own thread pool.
//
// A task must be complete once thread 0's call returns: another thread may come late, twice or never.

#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

typedef void (*Task)(void *argument, int thread);

// One turn of a loop that waits for another thread. After a while, that one may need this core.
INLINE void wait_a_moment(int turn) {
    if (turn < 2000) relax();
    else sched_yield();
}

#ifdef _OPENMP
#include <omp.h>

static void on_threads(int threads, Task task, void *argument) {
#pragma omp parallel num_threads(threads)
    task(argument, omp_get_thread_num());
}
#else
#include <pthread.h>

enum {
    IDLE_TURNS = 4000,     // before a helper sleeps: longer than the host takes between two steps
    STACK_SIZE = 8 << 20,  // the kernels work on the stack, and macOS would give a thread 512 KiB
};

typedef struct {
    pthread_mutex_t in_use, asleep;
    pthread_cond_t wake;
    int helpers;  // threads 1 onwards
    Task task;
    void *argument;
    _Atomic int invited;  // threads below this number may join the task
    _Atomic int inside;
    _Atomic i64 round;
} Pool;

#define EMPTY_POOL {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}
static Pool pool = EMPTY_POOL;

// A forked child has none of its parent's threads.
static void forget_pool(void) { pool = (Pool)EMPTY_POOL; }
static __attribute__((constructor)) void watch_forks(void) { pthread_atfork(NULL, NULL, forget_pool); }

static i64 next_round(i64 last) {
    for (int turn = 0; turn < IDLE_TURNS; turn++) {
        if (pool.round != last) return pool.round;
        wait_a_moment(turn);
    }
    pthread_mutex_lock(&pool.asleep);
    while (pool.round == last) pthread_cond_wait(&pool.wake, &pool.asleep);
    pthread_mutex_unlock(&pool.asleep);
    return pool.round;
}

static void *help(void *number) {
    int me = (intptr_t)number;
    for (i64 round = 0;;) {
        round = next_round(round);
        pool.inside++;  // before checking, so that the caller cannot both withdraw the task and miss this thread
        if (me < pool.invited) pool.task(pool.argument, me);
        pool.inside--;
    }
}

// If a thread cannot be created, the others do its share.
static void start_helpers(int wanted) {
    pthread_t thread;
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, STACK_SIZE);
    while (pool.helpers < wanted && !pthread_create(&thread, &options, help, (void *)(intptr_t)(pool.helpers + 1)))
        pool.helpers++;
    pthread_attr_destroy(&options);
}

static void on_threads(int threads, Task task, void *argument) {
    pthread_mutex_lock(&pool.in_use);
    if (pool.helpers < threads - 1) start_helpers(threads - 1);
    pool.task = task;
    pool.argument = argument;
    pool.invited = threads;
    pthread_mutex_lock(&pool.asleep);
    pool.round++;
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.asleep);

    task(argument, 0);
    pool.invited = 0;
    for (int turn = 0; pool.inside; turn++) wait_a_moment(turn);
    pthread_mutex_unlock(&pool.in_use);
}
#endif
