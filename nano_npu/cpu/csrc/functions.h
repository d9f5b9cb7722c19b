// The exponential and the logarithm of each lane.

#pragma once

#include "vector.h"

static const float ROUNDER = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits

// 2^x for x <= 127, as 2^n 2^r with a small r. The terms are fitted, to an error of 2e-7 of the result.
// The result is zero for x below -115, so that no slow subnormal number follows.
INLINE Floats power_of_two(Floats x) {
    Floats rounded = x + (ROUNDER + 127);  // its low bits are then the exponent of the nearest power
    Floats r = x - (rounded - (ROUNDER + 127));
    Floats series = splat(1.326472e-3f);
    const float terms[] = {9.671513e-3f, 5.550734e-2f, 0.2402224f, 0.6931470f, 1};
    UNROLL for (int i = 0; i < 5; i++) series = multiply_add(series, r, splat(terms[i]));
    Floats power = (Floats)((Bits)rounded << 23);
    return (Floats)((Ints)(series * power) & ~(x < -115));
}

INLINE Floats exponential(Floats x) { return power_of_two(smaller(splat(88), x) * (float)M_LOG2E); }

// ln x for x > 0, as n ln 2 + ln m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
INLINE Floats logarithm(Floats x) {
    Ints n = ((Ints)x - (Ints)splat(M_SQRT1_2)) >> 23;
    Floats m = (Floats)((Bits)x - ((Bits)n << 23));
    Floats s = (m - 1) / (m + 1);
    Floats s2 = s * s;
    Floats series = 2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7)));
    return __builtin_convertvector(n, Floats) * (float)M_LN2 + s * series;
}
