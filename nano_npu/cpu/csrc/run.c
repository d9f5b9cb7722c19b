// Running a list of calls. Each thread has its own share of a call's jobs, so it reads memory in order;
// when that is done it takes from the others' shares. A call ends when its jobs are done, not when every
// thread has arrived, so a thread that has lost its core to another process delays one job at most.
// Job numbers continue through the whole list, so no counter is ever reset.
//
// A decode is limited by memory bandwidth. So a thread that waits for the others prefetches its next weights.

#include "threads.c"

typedef struct {
    Error (*kernel)(const void *arguments, i64 item);
    i64 items, items_per_job, words;
    const char *weight;  // to prefetch, or NULL. The kernel reads its two halves at once; see `multiply_few`
    i64 weight_size;
    i64 arguments[];
} Call;

enum { MAX_PREFETCHED = 1 << 16 };  // bytes of each half, which must stay in the core's cache until they are used

INLINE const Call *after(const Call *call) { return (Call *)(call->arguments + call->words); }

// Where a thread's share of `count` things begins.
INLINE i64 share_start(i64 count, int thread, int threads) { return (count * thread + threads - 1) / threads; }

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
    const Call *upcoming = call;  // the next call that has a weight
    i64 prefetched = 0;
    for (i64 base = 0; call < run->end; call = after(call)) {
        i64 jobs = (call->items + call->items_per_job - 1) / call->items_per_job;
        i64 mine = 0;
        // A single job always goes to thread 0, which keeps a series of small calls in one core's cache.
        for (int i = 0; i < (jobs > 1 ? threads : me == 0); i++) {
            int share = (me + i) % threads;
            i64 first = base + share_start(jobs, share, threads);
            i64 last = base + share_start(jobs, share + 1, threads);
            for (i64 job; (job = claim(run->next + share, first, last)) >= 0; mine++) {
                i64 item = (job - base) * call->items_per_job;
                i64 stop = MIN(item + call->items_per_job, call->items);
                for (Error failure; item < stop && !run->error; item++)
                    if ((failure = call->kernel(call->arguments, item))) run->error = failure;
            }
        }
        if (mine) atomic_fetch_add(&run->done.value, mine);
        base += jobs;

        for (; upcoming < run->end && (upcoming <= call || !upcoming->weight); upcoming = after(upcoming)) prefetched = 0;
        if (upcoming < run->end) {
            i64 half = upcoming->weight_size / 2;
            const char *own = upcoming->weight + half / upcoming->items * share_start(upcoming->items, me, threads);
            for (; prefetched < MIN(half / threads, MAX_PREFETCHED) && run->done.value < base; prefetched += CACHE_LINE) {
                __builtin_prefetch(own + prefetched, 0, 2);  // into L2
                __builtin_prefetch(own + half + prefetched, 0, 2);
            }
        }
        for (int turn = 0; run->done.value < base; turn++) wait_a_moment(turn);
    }
}

Error run(const char *calls, i64 size, int threads) {
    const Call *first = (Call *)calls;
    const Call *end = (Call *)(calls + size);
    if (after(first) == end && first->items <= first->items_per_job) threads = 1;
    Counter next[threads];
    memset(next, 0, sizeof next);
    Run run = {first, end, threads, next};
    if (threads > 1) on_threads(threads, work, &run);
    else work(&run, 0);
    return run.error;
}
