// The vector layer. Kernels are written once, in the compiler's own vector types (vector_types.h) and the few
// functions below. A file for each instruction set supplies them, and vector_portable.h says what they mean.
//
//   LANES, REGISTERS   float32 values in a vector, and vectors in registers. Panels and tiles follow from them.
//   DOT_DEPTH          the products that `integer_dot` sums in a lane: 2 of int16, or 4 of int8
//   SLOW_INTEGER_DOT   whether it is faster to replace half of those products with additions
//   HAS_BFLOAT16_DOT   whether there is a `bfloat16_dot`
//
//   in each lane       multiply_add, larger, smaller, integer_dot, bfloat16_dot
//   across lanes       any, sum_lanes, sum_each, swap_halves
//   in memory          load_halves, store_halves, load_uint16, store_uint16, load_int8, splat_word
//   while spinning     relax

#pragma once

#if defined(PORTABLE)
#include "vector_portable.h"
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#include "vector_avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "vector_avx2.h"
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include "vector_neon.h"
#else
#include "vector_portable.h"
#endif

INLINE float max_lane(Floats v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}
