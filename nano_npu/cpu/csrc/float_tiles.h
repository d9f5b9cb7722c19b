// Tiles for weights of floats. The sums are float32.

#pragma once

#include "tile.h"

// Half of a panel's columns, for the first or the second k of a pair.
INLINE Floats load_weights(enum Format format, const char *pair, int second, int half) {
    if (format == FLOAT32) return AT(pair + 4 * PANEL * second + 4 * LANES * half);
    if (format == FLOAT16) return load_halves(pair + 2 * PANEL * second + 2 * LANES * half);
    Bits both = ((volatile Bits *)pair)[half];  // read twice, since a tall tile has no register to keep it in
    return (Floats)(second ? both & 0xffff0000 : both << 16);
}

// x is float32, and the weights are widened as they are read.
INLINE void float_tile(enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    i64 k = a->k;
    const float *x = (float *)a->x + t.row * k;
    Floats sums[MAX_TILE_ROWS][MAX_TILE_VECTORS] = {0};
    for (i64 i = 0; i < k; i += 2, advance(format, panels, &t, 2)) {
        UNROLL for (int second = 0; second < 2; second++) {
            if (second && __builtin_expect(i + 1 == k, 0)) break;
            Floats w[MAX_TILE_VECTORS];
            EACH_VECTOR(j) w[j] = load_weights(format, panel_of(&t, j), second, j % 2);
            EACH_ROW(r) EACH_VECTOR(j) sums[r][j] = multiply_add(splat(x[r * k + i + second]), w[j], sums[r][j]);
        }
    }
    store_tile(rows, panels, a, &t, sums);
}

// x is bfloat16 too, and K is even. An instruction takes a pair of k.
INLINE void bfloat16_tile(int rows, int panels, const Matmul *a, Tile t) {
#if HAS_BFLOAT16_DOT
    i64 pairs = a->k / 2;
    const char *x = a->x + t.row * a->row_size;
    Floats sums[MAX_TILE_ROWS][MAX_TILE_VECTORS] = {0};
    for (i64 i = 0; i < pairs; i++, advance(BFLOAT16, panels, &t, 2)) {
        Bits w[MAX_TILE_VECTORS];
        EACH_VECTOR(j) w[j] = ((Bits *)panel_of(&t, j))[j % 2];
        EACH_ROW(r) EACH_VECTOR(j) sums[r][j] = bfloat16_dot(splat_word(x, r * pairs + i), w[j], sums[r][j]);
    }
    store_tile(rows, panels, a, &t, sums);
#endif
}
