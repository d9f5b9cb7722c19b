// A tile of a matrix product: some rows by one or two panels, whose sums stay in registers.
// Each sum runs over k in order, whatever the tile, so a row's result never depends on the rest of the batch.

#pragma once

#include "matmul.h"
#include "rows.h"

enum { MAX_TILE_ROWS = 6, MAX_TILE_VECTORS = 4 };

typedef struct {
    i64 row, column, expert;
    Bits own_products[2];  // of an int8 panel's columns; see `integer_tile`
    const char *panel;
    i64 bytes_apart, columns_apart;  // from the first panel to the second
    const char *ahead;  // what to prefetch meanwhile,
    i64 ahead_step;     // and how many bytes of it for each pair of k
} Tile;

// Loops that the compiler unrolls, so that each sum is a register. A panel is two vectors wide.
#define EACH_ROW(r) UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR(j) UNROLL for (int j = 0; j < 2 * panels; j++)

// The current read position in vector j's panel.
INLINE const char *panel_of(const Tile *t, int j) { return t->panel + j / 2 * t->bytes_apart; }

INLINE i64 column_of(const Tile *t, int j) { return t->column + j / 2 * t->columns_apart + j % 2 * LANES; }

// Whether all of a tile's columns exist.
INLINE int is_whole(int panels, const Matmul *a, const Tile *t) { return column_of(t, 2 * panels - 1) + LANES <= a->n; }

// Advances by some number of k, and prefetches the same amount.
INLINE void advance(enum Format format, int panels, Tile *t, int k) {
    UNROLL for (int panel = 0; panel < panels; panel++) UNROLL for (int i = 0; i < size_of(format, k); i += CACHE_LINE)
        __builtin_prefetch(t->ahead + panel * t->bytes_apart + i);
    t->ahead += k / 2 * t->ahead_step;
    t->panel += size_of(format, k);
}

INLINE void store_result(const Matmul *a, i64 row, i64 column, Floats v) {
    if (a->y_format == FLOAT32) store((float *)a->y + row * a->n, column, a->n, v);
    else store_as(a->y_format, a->y + 2 * row * a->n, column, a->n, v);
}

// A tile's rows of y are too far apart for the hardware prefetcher. They arrive while the sums are computed.
INLINE void prefetch_results(i64 rows, const Matmul *a, const Tile *t) {
    i64 width = width_of(a->y_format);
    for (i64 r = 0; r < rows; r++) __builtin_prefetch(a->y + ((t->row + r) * a->n + t->column) * width, 1);
}

// Adds the bias to a tile's results, and writes them to y.
INLINE void store_tile(int rows, int panels, const Matmul *a, const Tile *t, Floats sums[][MAX_TILE_VECTORS]) {
    i64 n = a->n;
    if (a->y_format == FLOAT32 && !a->bias && is_whole(panels, a, t)) {  // the usual case
        EACH_ROW(r) EACH_VECTOR(j) AT((float *)a->y + (t->row + r) * n + column_of(t, j)) = sums[r][j];
        return;
    }
    Floats results[MAX_TILE_ROWS][MAX_TILE_VECTORS];  // a copy, since indexing `sums` would take it out of registers
    EACH_ROW(r) EACH_VECTOR(j) results[r][j] = sums[r][j];
    for (int j = 0; j < 2 * panels; j++) {
        i64 column = column_of(t, j);
        Floats bias = a->bias ? load(a->bias + t->expert * n, column, n) : splat(0);
        for (int r = 0; r < rows; r++) store_result(a, t->row + r, column, results[r][j] + bias);
    }
}
