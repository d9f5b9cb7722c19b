// What this machine can do at best, on all of OpenMP's threads. measure_cpu.py builds and runs it.
//
// It measures once for each line of its input, and keeps its memory in between. A virtual machine's host takes
// a freed gigabyte back, which stalls whatever is timed in the next seconds.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "vector.h"

enum { SIZE = 1 << 30, HUGE_PAGE = 2 << 20, SUMS = REGISTERS * 3 / 4, TURNS = 20000000, REPEATS = 5 };

static volatile float sink;

// Reads `size` bytes, as several streams side by side.
INLINE void read_streams(const char *memory, i64 size, int streams) {
    Bits seen = {0};
    i64 length = size / streams;
    for (i64 i = 0; i < length; i += CACHE_LINE) UNROLL for (int s = 0; s < streams; s++)
        UNROLL for (int j = 0; j < CACHE_LINE; j += sizeof(Bits)) seen |= *(Bits *)(memory + s * length + i + j);
    sink = sum_lanes((Floats)seen);
}

static double bytes_a_second(const char *memory, int streams) {
    double begin = omp_get_wtime();
#pragma omp parallel
    {
        i64 share = SIZE / omp_get_num_threads() / HUGE_PAGE * HUGE_PAGE;
        const char *own = memory + share * omp_get_thread_num();
        if (streams == 1) read_streams(own, share, 1);
        if (streams == 2) read_streams(own, share, 2);
        if (streams == 4) read_streams(own, share, 4);
    }
    return SIZE / (omp_get_wtime() - begin);
}

static double flops_a_second(void) {
    double begin = omp_get_wtime();
#pragma omp parallel
    {
        Floats factor = splat(sink);
        Floats sums[SUMS];
        for (int i = 0; i < SUMS; i++) sums[i] = splat(i);
        for (int turn = 0; turn < TURNS; turn++) {
            _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) sums[i] = multiply_add(sums[i], factor, factor);
        }
        _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) sink = sum_lanes(sums[i]);
    }
    return 2.0 * LANES * SUMS * TURNS * omp_get_max_threads() / (omp_get_wtime() - begin);
}

static void measure(const char *memory) {
    double bandwidth = 0;
    double arithmetic = 0;
    for (int i = 0; i < REPEATS; i++) {
        for (int streams = 1; streams <= 4; streams *= 2) bandwidth = fmax(bandwidth, bytes_a_second(memory, streams));
        sink = 0.5;
        arithmetic = fmax(arithmetic, flops_a_second());
    }
    printf("%s, %d threads: %.1f GB/s, %.0f float32 GFLOP/s\n", INSTRUCTIONS, omp_get_max_threads(), bandwidth / 1e9,
           arithmetic / 1e9);
    fflush(stdout);
}

int main(void) {
    char *memory = aligned_alloc(HUGE_PAGE, SIZE);
    madvise(memory, SIZE, MADV_HUGEPAGE);
    memset(memory, 0x3c, SIZE);
    while (getchar() == '\n') measure(memory);
}
