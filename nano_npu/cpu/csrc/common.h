// What every kernel uses.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))  // so that tile sizes and formats are constants
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

typedef int64_t i64;
typedef const char *Error;  // what a kernel returns: NULL, or the message of an exception
enum Format { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 };  // FORMATS in kernels/launch.py
enum { CACHE_LINE = 64 };

INLINE i64 width_of(enum Format format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }
