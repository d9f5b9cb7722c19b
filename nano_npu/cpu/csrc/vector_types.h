// Vectors of LANES lanes, each of 32 bits. A cast between two of the same size keeps the bits.

#pragma once

#include "common.h"

_Static_assert(LANES == 4 || LANES == 8 || LANES == 16, "LANES must be 4, 8 or 16");

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(2)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES), aligned(2)));
#define AT(address) (*(Floats *)(address))

// What `integer_dot` multiplies: DOT_DEPTH integers in each lane. The type is unsigned so that sums wrap around.
#if DOT_DEPTH == 2
typedef uint16_t Factors __attribute__((vector_size(4 * LANES)));
#else
typedef uint8_t Factors __attribute__((vector_size(4 * LANES)));
#endif

static const int32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#define LANE (*(const Ints *)LANE_NUMBERS)  // each lane holds its own number

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }
