// The vector layer for AVX-512, with its VNNI and bfloat16 products where there are those too.

#include <immintrin.h>

#define LANES 16
#define REGISTERS 32
#define DOT_DEPTH 2
#define SLOW_INTEGER_DOT 0
#define INSTRUCTIONS "AVX-512"

#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_halves(void *to, Floats v) { _mm256_storeu_si256(to, _mm512_cvtps_ph(v, 0)); }
INLINE Bits load_uint16(const void *from) { return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE void store_uint16(void *to, Bits v) { *(HalfBits *)to = __builtin_convertvector(v, HalfBits); }
INLINE Factors load_int8(const void *from) { return (Factors)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE Bits splat_word(const void *words, i64 i) { return (Bits)_mm512_set1_epi32(((int32_t *)words)[i]); }
INLINE void relax(void) { _mm_pause(); }
INLINE int any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

// Each lane gets the value of the lane whose number differs from its own in this bit.
INLINE Floats exchange(Floats v, int bit) { return _mm512_permutexvar_ps((__m512i)(LANE ^ bit), v); }
INLINE Floats swap_halves(Floats v) { return exchange(v, LANES / 2); }

INLINE float sum_lanes(Floats v) {
    UNROLL for (int bit = 3; bit >= 0; bit--) v += exchange(v, 1 << bit);
    return v[0];
}

// The sums of neighbouring lanes: a's in the lower half, and b's in the upper.
INLINE Floats add_neighbours(Floats a, Floats b) {
    Floats evens = _mm512_permutex2var_ps(a, (__m512i)(2 * LANE), b);
    Floats odds = _mm512_permutex2var_ps(a, (__m512i)(2 * LANE + 1), b);
    return evens + odds;
}

INLINE Floats sum_fours(const Floats v[4]) {
    return add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
}

INLINE Floats sum_each(const Floats v[LANES]) {
    return sum_fours((Floats[]){sum_fours(v), sum_fours(v + 4), sum_fours(v + 8), sum_fours(v + 12)});
}

INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
#ifdef __AVX512VNNI__
    c = (Bits)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#else
    c += (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
    __asm__("" : "+v"(c));  // or gcc makes all of a tile's products first, and runs out of registers
    return c;
}

#ifdef __AVX512BF16__
#define HAS_BFLOAT16_DOT 1
INLINE Floats bfloat16_dot(Bits a, Bits b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
#define HAS_BFLOAT16_DOT 0
#endif
