// The vector layer for 64-bit Arm, with its dot products of int8 where there are those too.

#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#ifdef __ARM_FEATURE_DOTPROD
#define DOT_DEPTH 4
#else
#define DOT_DEPTH 2
#endif
#define SLOW_INTEGER_DOT 0
#define HAS_BFLOAT16_DOT 0
#define INSTRUCTIONS "NEON"

#include "vector_types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }  // NEON's own max and min treat NaN differently
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE void store_halves(void *to, Floats v) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(v))); }
INLINE Bits load_uint16(const void *from) { return (Bits)vmovl_u16(vld1_u16(from)); }
INLINE void store_uint16(void *to, Bits v) { vst1_u16(to, vmovn_u32((uint32x4_t)v)); }
INLINE Bits splat_word(const void *words, i64 i) { return (Bits)vld1q_dup_u32((uint32_t *)words + i); }
INLINE void relax(void) { __asm__ volatile("isb"); }
INLINE int any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE float sum_lanes(Floats v) { return vaddvq_f32(v); }
INLINE Floats swap_halves(Floats v) { return vextq_f32(v, v, 2); }
INLINE Floats sum_each(const Floats v[LANES]) { return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])); }

#if DOT_DEPTH == 4
INLINE Factors load_int8(const void *from) { return (Factors)vld1q_s8(from); }

INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
    return (Bits)vdotq_s32((int32x4_t)c, (int8x16_t)a, (int8x16_t)b);
}
#else
INLINE Factors load_int8(const void *from) { return (Factors)vmovl_s8(vld1_s8(from)); }

INLINE Bits integer_dot(Factors a, Factors b, Bits c) {
    int32x4_t lower = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    int32x4_t upper = vmull_high_s16((int16x8_t)a, (int16x8_t)b);
    return c + (Bits)vpaddq_s32(lower, upper);
}
#endif
