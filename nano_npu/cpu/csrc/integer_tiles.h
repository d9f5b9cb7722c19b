// Tiles for weights of int8 and int4. x is IntegerRows, and the sums are exact.
// A step is the DOT_DEPTH values of k that one `integer_dot` takes.

#pragma once

#include "group_terms.h"

enum { INT4_ZERO = 8 };  // int4 is packed without a sign, as its value plus this

typedef struct {
    Bits planes[PLANES];
} Sums;

INLINE const IntegerRow *integer_row(const Matmul *a, i64 row) { return (IntegerRow *)(a->x + row * a->row_size); }

INLINE Factors inputs_of(const IntegerRow *x, i64 step, int plane) {
    return (Factors)splat_word(x->values, step * PLANES + plane);
}

INLINE Factors factors_of(const char *panel, int half) { return (Factors)((Bits *)panel)[half]; }

// Half of a panel's columns, some steps further on. A factor of int4 holds a nibble for each of several steps.
INLINE Factors weights_of(enum Format format, const char *panel, int step, int half) {
    if (format == INT8) return load_int8(panel + (2 * step + half) * DOT_DEPTH * LANES);
    return factors_of(panel, half) >> 4 * step & 15;
}

INLINE void add_products(Sums *sums, const IntegerRow *x, i64 step, Factors w) {
    UNROLL for (int plane = 0; plane < PLANES; plane++)
        sums->planes[plane] = integer_dot(inputs_of(x, step, plane), w, sums->planes[plane]);
}

INLINE Ints total_of(Sums sums) {
    Bits total = {0};
    UNROLL for (int plane = 0; plane < PLANES; plane++) total += sums.planes[plane] << 8 * plane;
    return (Ints)total;
}

// Many cores add integers faster than they multiply them. There, tiles of several rows use Winograd's identity,
//     a u + b v = (a + v)(b + u) - a b - u v,
// for inputs a, b and weights u, v. The products a b are summed once per row, and u v once per column.
// The sums may wrap around meanwhile, and the result is still exact.
INLINE Bits own_products(const char *panel, i64 k, int half) {
    Bits sums = {0};
    for (i64 i = 0; i < k / 4; i++, panel += size_of(INT8, 4))
        sums = integer_dot(weights_of(INT8, panel, 0, half), weights_of(INT8, panel, 1, half), sums);
    return sums;
}

// int8, with a scale for each column.
INLINE void integer_tile(int rows, int panels, const Matmul *a, Tile t) {
    i64 step = 0;
    i64 n = a->n;
    const IntegerRow *x[MAX_TILE_ROWS];
    EACH_ROW(r) x[r] = integer_row(a, t.row + r);
    Sums sums[MAX_TILE_ROWS][MAX_TILE_VECTORS] = {0};
    if (SLOW_INTEGER_DOT && panels == 1) {
        EACH_ROW(r) EACH_VECTOR(j) sums[r][j].planes[0] = -t.own_products[j] - x[r]->own_products;
        for (i64 end = a->k / 4 * 2; step < end; step += 2, advance(INT8, panels, &t, 4)) {
            Factors u[2], v[2];
            EACH_VECTOR(j) u[j] = weights_of(INT8, t.panel, 0, j);
            EACH_VECTOR(j) v[j] = weights_of(INT8, t.panel, 1, j);
            EACH_ROW(r) EACH_VECTOR(j) {
                Bits *sum = sums[r][j].planes;
                *sum = integer_dot(inputs_of(x[r], step, 0) + v[j], inputs_of(x[r], step + 1, 0) + u[j], *sum);
            }
        }
    }
    for (i64 end = (a->k + DOT_DEPTH - 1) / DOT_DEPTH; step < end; step++, advance(INT8, panels, &t, DOT_DEPTH)) {
        Factors w[MAX_TILE_VECTORS];
        EACH_VECTOR(j) w[j] = weights_of(INT8, panel_of(&t, j), 0, j % 2);
        EACH_ROW(r) EACH_VECTOR(j) add_products(&sums[r][j], x[r], step, w[j]);
    }
    Ints totals[MAX_TILE_ROWS][MAX_TILE_VECTORS];
    EACH_ROW(r) EACH_VECTOR(j) totals[r][j] = total_of(sums[r][j]);
    for (i64 j = 0, first = t.expert * n; j < 2 * panels; j++) {
        i64 column = column_of(&t, j);
        Floats scale = load(a->scale + first, column, n);
        Floats bias = a->bias ? load(a->bias + first, column, n) : splat(0);
        Ints integer_bias = a->integer_bias ? (Ints)load((float *)a->integer_bias + first, column, n) : (Ints){0};
        for (int r = 0; r < rows; r++) {
            Floats y = __builtin_convertvector(totals[r][j] + integer_bias, Floats) * x[r]->scale;
            if (a->offset) y = multiply_add(load(a->offset + first, column, n), splat(x[r]->sum), y);
            store_result(a, t.row + r, column, multiply_add(y, scale, bias));
        }
    }
}

// For a single row, separating the nibbles is half of the work. So the upper one of each byte stays where it is,
// and its products, which are 16 times too large, get sums of their own.
INLINE void add_nibbles(Sums *lower, Sums *upper, const IntegerRow *x, i64 step, Factors nibbles) {
    UNROLL for (int byte = 0; byte < sizeof nibbles[0]; byte++, step += 2) {
        add_products(lower, x, step, nibbles >> 8 * byte & 0x0f);
        add_products(upper, x, step + 1, nibbles >> 8 * byte & 0xf0);
    }
}

// int8 or int4, with a scale for each group of k. The integer sums restart in each group.
INLINE void group_tile(enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    enum { STEPS = K_MULTIPLE / DOT_DEPTH };
    const int keeps_upper = format == INT4 && rows == 1 && DOT_DEPTH == 2;  // 0xf0 does not fit an int8
    const float zero = format == INT4 ? INT4_ZERO : 0;
    i64 k = a->k;
    i64 groups = (k + a->group_size - 1) / a->group_size;
    const IntegerRow *x[MAX_TILE_ROWS];
    EACH_ROW(r) x[r] = integer_row(a, t.row + r);
    Terms scale = first_terms(a, &t, groups, a->scale, a->scale_format);
    Terms offset = first_terms(a, &t, groups, a->offset, a->offset_format);
    Floats results[MAX_TILE_ROWS][MAX_TILE_VECTORS] = {0};
    for (i64 group = 0, step = 0; group < groups; group++) {
        prefetch_terms(panels, &scale);
        if (a->offset) prefetch_terms(panels, &offset);

        Sums sums[MAX_TILE_ROWS][MAX_TILE_VECTORS] = {0};
        Sums upper[MAX_TILE_VECTORS] = {0};
        i64 end = (MIN((group + 1) * a->group_size, k) + DOT_DEPTH - 1) / DOT_DEPTH;
        _Pragma("GCC unroll 2") for (; step < end; step += STEPS, advance(format, panels, &t, K_MULTIPLE)) {
            if (keeps_upper) {
                EACH_VECTOR(j) add_nibbles(&sums[0][j], &upper[j], x[0], step, factors_of(panel_of(&t, j), j % 2));
                continue;
            }
            UNROLL for (int i = 0; i < STEPS; i++) {
                Factors w[MAX_TILE_VECTORS];
                EACH_VECTOR(j) w[j] = weights_of(format, panel_of(&t, j), i, j % 2);
                EACH_ROW(r) EACH_VECTOR(j) add_products(&sums[r][j], x[r], step + i, w[j]);
            }
        }
        Ints totals[MAX_TILE_ROWS][MAX_TILE_VECTORS];
        EACH_ROW(r) EACH_VECTOR(j) totals[r][j] = total_of(sums[r][j]) + (total_of(upper[j]) >> 4);

        Floats scales[MAX_TILE_VECTORS];
        Floats offsets[MAX_TILE_VECTORS] = {0};
        take_terms(scales, panels, a, &t, &scale);
        if (a->offset) take_terms(offsets, panels, a, &t, &offset);
        EACH_VECTOR(j) EACH_ROW(r) {
            Floats y = __builtin_convertvector(totals[r][j], Floats);
            y = multiply_add(offsets[j] - zero, splat(group_sums(x[r], k)[group]), y);
            results[r][j] = multiply_add(y, scales[j], results[r][j]);
        }
    }
    EACH_ROW(r) EACH_VECTOR(j) results[r][j] *= x[r]->scale;
    store_tile(rows, panels, a, &t, results);
}
