// Included first, this lets a processor with only AVX2 run the kernels' AVX-512 and VNNI, in SIMDe's plain C.

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The kernels' empty assembly asks for a register of 512 bits.
#define __asm__(...)

// SIMDe 0.7 lacks the first three, and gives the fourth the wrong arguments.
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16
#define _mm512_cvtepu16_epi32(words) __builtin_convertvector((HalfBits)(words), Bits)
typedef _Float16 SixteenHalves __attribute__((vector_size(32)));
#define _mm512_cvtph_ps(halves) __builtin_convertvector((SixteenHalves)(halves), __m512)
#define _mm512_cvtps_ph(floats, rounding) ((__m256i)__builtin_convertvector(floats, SixteenHalves))

// Inlined in every tile, these would take minutes to compile.
#undef _mm512_dpwssd_epi32
#undef _mm512_dpbf16_ps
#define APART static __attribute__((noinline))
APART __m512i _mm512_madd_apart(__m512i a, __m512i b) { return simde_mm512_madd_epi16(a, b); }
APART __m512i _mm512_dpwssd_apart(__m512i c, __m512i a, __m512i b) { return simde_mm512_dpwssd_epi32(c, a, b); }
APART __m512 _mm512_dpbf16_apart(__m512 c, __m512bh a, __m512bh b) { return simde_mm512_dpbf16_ps(c, a, b); }
#define _mm512_madd_epi16 _mm512_madd_apart
#define _mm512_dpwssd_epi32 _mm512_dpwssd_apart
#define _mm512_dpbf16_ps _mm512_dpbf16_apart

// AVX-VNNI is AVX-512's instruction under another name.
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#if defined(PRETEND_AVX_VNNI)
#define __AVXVNNI__
#else
#define __AVX512F__
#define __AVX512BW__
#endif
#ifdef PRETEND_EXTENSIONS
#define __AVX512VNNI__
#define __AVX512BF16__
#endif
