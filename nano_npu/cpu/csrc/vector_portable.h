// The vector layer for any processor, in plain C. Flags can give it the shape of any other, as the tests do.

#ifndef LANES
#define LANES 8
#endif
#ifndef REGISTERS
#define REGISTERS 16
#endif
#ifndef DOT_DEPTH
#define DOT_DEPTH 2
#endif
#ifndef HAS_BFLOAT16_DOT
#define HAS_BFLOAT16_DOT 0
#endif
#define SLOW_INTEGER_DOT (DOT_DEPTH == 2 && REGISTERS == 16)
#define INSTRUCTIONS "portable"

#include "vector_types.h"

typedef _Float16 Halves __attribute__((vector_size(2 * LANES), aligned(2)));
typedef int8_t Weights __attribute__((vector_size(DOT_DEPTH * LANES), aligned(1)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats load_halves(const void *from) { return __builtin_convertvector(*(Halves *)from, Floats); }
INLINE void store_halves(void *to, Floats v) { *(Halves *)to = __builtin_convertvector(v, Halves); }
INLINE Bits load_uint16(const void *from) { return __builtin_convertvector(*(HalfBits *)from, Bits); }
INLINE void store_uint16(void *to, Bits v) { *(HalfBits *)to = __builtin_convertvector(v, HalfBits); }  // v < 2^16
INLINE Factors load_int8(const void *from) { return __builtin_convertvector(*(Weights *)from, Factors); }
INLINE Bits splat_word(const void *words, i64 i) { return (Bits){0} + ((uint32_t *)words)[i]; }  // in every lane
INLINE void relax(void) {}

// Factor i of each lane, with its sign.
INLINE Ints factor(Factors v, int i) {
    enum { BITS = 32 / DOT_DEPTH };
    return (Ints)((Bits)v << (32 - BITS * (i + 1))) >> (32 - BITS);
}

// c, plus the products of a lane's factors.
INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
    UNROLL for (int i = 0; i < DOT_DEPTH; i++) c += (Bits)(factor(a, i) * factor(b, i));
    return c;
}

// c, plus the products of a lane's two bfloat16.
INLINE Floats bfloat16_dot(Bits a, Bits b, Floats c) {
    c += (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
    return c + (Floats)(a << 16) * (Floats)(b << 16);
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

// Lane i is the sum of the lanes of v[i].
INLINE Floats sum_each(const Floats v[LANES]) {
    Floats sums;
    for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(v[i]);
    return sums;
}

INLINE Floats swap_halves(Floats v) {
    Floats swapped;
    UNROLL for (int i = 0; i < LANES; i++) swapped[i] = v[(i + LANES / 2) % LANES];
    return swapped;
}
