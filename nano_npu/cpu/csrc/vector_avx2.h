// The vector layer for AVX2, with AVX-VNNI where there is that too.

#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
#define DOT_DEPTH 2
#define HAS_BFLOAT16_DOT 0
#define INSTRUCTIONS "AVX2"

#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, Floats v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, 0)); }
INLINE Bits load_uint16(const void *from) { return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE Factors load_int8(const void *from) { return (Factors)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE void relax(void) { _mm_pause(); }
INLINE int any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }
INLINE float sum_lanes(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
INLINE Floats swap_halves(Floats v) { return (Floats){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]}; }

// As a float, which measures faster on Zen than the same instruction for integers.
INLINE Bits splat_word(const void *words, i64 i) { return (Bits)_mm256_set1_ps(((float *)words)[i]); }

INLINE void store_uint16(void *to, Bits v) {
    __m256i all = (__m256i)v;
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}

INLINE Floats sum_each(const Floats v[LANES]) {
    Floats a = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    Floats b = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(a, b, 0x21) + _mm256_blend_ps(a, b, 0xf0);
}

#ifdef __AVXVNNI__
#define SLOW_INTEGER_DOT 0
INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
    return (Bits)_mm256_dpwssd_avx_epi32((__m256i)c, (__m256i)a, (__m256i)b);
}
#else
#define SLOW_INTEGER_DOT 1
INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
    c += (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(c));  // or gcc makes all of a tile's products first, and runs out of registers
    return c;
}
#endif
