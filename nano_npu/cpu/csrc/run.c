// Running a list of calls. Each thread has its own share of a call's jobs, so it reads memory in order;
// when that is done it takes from the others' shares. A call ends when its jobs are done, not when every
// thread has arrived, so a thread that has lost its core to another process delays one job at most.
// Job numbers continue through the whole list, so no counter is ever reset.

#include "threads.c"

typedef struct {
    Error (*kernel)(const void *arguments, i64 item);
    i64 items, items_per_job, words;
    i64 arguments[];
} Call;

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic i64 value;
} Counter;

// The next job of a share that runs from `first` to `end`, or -1.
INLINE i64 claim(Counter *next, i64 first, i64 end) {
    i64 value = atomic_load(&next->value);
    while (MAX(value, first) < end)
        if (atomic_compare_exchange_weak(&next->value, &value, MAX(value, first) + 1)) return MAX(value, first);
    return -1;
}

typedef struct {
    const Call *first, *end;
    int threads;
    Counter *next;  // in each thread's share
    _Atomic Error error;
    Counter done;
} Run;

static void work(void *argument, int me) {
    Run *run = argument;
    const Call *call = run->first;
    int threads = run->threads;
    for (i64 base = 0; call < run->end; call = (Call *)(call->arguments + call->words)) {
        i64 jobs = (call->items + call->items_per_job - 1) / call->items_per_job;
        i64 mine = 0;
        // A single job always goes to thread 0, which keeps a series of small calls in one core's cache.
        for (int i = 0; i < (jobs > 1 ? threads : me == 0); i++) {
            int share = (me + i) % threads;
            i64 first = base + (jobs * share + threads - 1) / threads;
            i64 last = base + (jobs * (share + 1) + threads - 1) / threads;
            for (i64 job; (job = claim(run->next + share, first, last)) >= 0; mine++) {
                i64 item = (job - base) * call->items_per_job;
                i64 stop = MIN(item + call->items_per_job, call->items);
                for (Error failure; item < stop && !run->error; item++)
                    if ((failure = call->kernel(call->arguments, item))) run->error = failure;
            }
        }
        if (mine) atomic_fetch_add(&run->done.value, mine);
        base += jobs;
        for (int turn = 0; atomic_load(&run->done.value) < base; turn++) wait_a_moment(turn);
    }
}

Error run(const char *calls, i64 size, int threads) {
    const Call *first = (Call *)calls;
    const Call *end = (Call *)(calls + size);
    if ((Call *)(first->arguments + first->words) == end && first->items <= first->items_per_job) threads = 1;
    Counter next[threads];
    memset(next, 0, sizeof next);
    Run run = {first, end, threads, next};
    if (threads > 1) on_threads(threads, work, &run);
    else work(&run, 0);
    return run.error;
}
