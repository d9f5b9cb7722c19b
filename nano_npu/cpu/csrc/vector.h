// The vector layer: the only file that knows an instruction set, or how many lanes a vector has.
// The types are the compiler's own. Each instruction set supplies the same few functions.

#pragma once

#include "common.h"

#ifndef LANES
#define LANES 8  // float32 values in a vector. Panels and tiles follow from it, and Python asks for them.
#endif
_Static_assert(LANES == 4 || LANES == 8 || LANES == 16, "LANES must be 4, 8 or 16");

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(2)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));  // two int16 in each lane, which wrap around
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES), aligned(2)));
#define AT(address) (*(Floats *)(address))

static const int32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LANE (*(const Ints *)LANE_NUMBERS)  // each lane holds its own number

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }

#if LANES == 8 && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(PORTABLE)
#include <immintrin.h>

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, Floats v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, 0)); }
INLINE Pairs load_pairs(const void *from) { return (Pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE void relax(void) { _mm_pause(); }
INLINE int any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }
INLINE float sum_lanes(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
INLINE Floats swap_halves(Floats v) { return (Floats){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]}; }

INLINE Bits multiply_add_pairs(Pairs a, Pairs b, Bits c) {
    c += (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(c));  // or gcc makes all of a tile's products first, and runs out of registers
    return c;
}

INLINE Floats sum_each(const Floats v[LANES]) {
    Floats a = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    Floats b = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(a, b, 0x21) + _mm256_blend_ps(a, b, 0xf0);
}
#else  // any processor and any width
typedef _Float16 Halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef int8_t Bytes __attribute__((vector_size(2 * LANES), aligned(1)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats load_halves(const void *from) { return __builtin_convertvector(*(Halves *)from, Floats); }
INLINE void store_halves(void *to, Floats v) { *(Halves *)to = __builtin_convertvector(v, Halves); }
INLINE void relax(void) {}

INLINE Pairs load_pairs(const void *from) { return __builtin_convertvector(*(Bytes *)from, Pairs); }

INLINE Bits multiply_add_pairs(Pairs a, Pairs b, Bits c) {
    Ints firsts = ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16);
    return c + (Bits)firsts + (Bits)(((Ints)a >> 16) * ((Ints)b >> 16));
}

INLINE int any(Ints mask) {
    int found = 0;
    UNROLL for (int i = 0; i < LANES; i++) found |= mask[i];
    return found;
}

// Adds the upper half to the lower, again and again.
INLINE float sum_lanes(Floats v) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) UNROLL for (int i = 0; i < half; i++) v[i] += v[half + i];
    return v[0];
}

INLINE Floats swap_halves(Floats v) {
    Floats swapped;
    UNROLL for (int i = 0; i < LANES; i++) swapped[i] = v[(i + LANES / 2) % LANES];
    return swapped;
}

// Lane i is the sum of the lanes of v[i].
INLINE Floats sum_each(const Floats v[LANES]) {
    Floats sums;
    for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(v[i]);
    return sums;
}
#endif

INLINE float max_lane(Floats v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}
