// Matrix products: how an item of work is cut into tiles.

#include "float_tiles.h"
#include "integer_tiles.h"

enum Kind { FLOAT_TILE, BFLOAT16_TILE, INTEGER_TILE, GROUP_TILE };
enum {
    TILE_PANELS = REGISTERS / 16,  // the tallest tile's sums then take three quarters of the registers
    WHOLE_TILES = 12,              // this many rows make whole tiles of every kind
    AHEAD = MAX(2 * LANES, 16) * CACHE_LINE,  // how far a decode prefetches; wider vectors need more
};

INLINE int tallest_tile(enum Kind kind) {
    if (kind == FLOAT_TILE || kind == BFLOAT16_TILE) return MAX_TILE_ROWS;
    if (PLANES > 1) return MAX_TILE_ROWS / PLANES;
    return kind == GROUP_TILE || SLOW_INTEGER_DOT ? 4 : MAX_TILE_ROWS;  // these need more registers for weights
}

INLINE void tile(enum Kind kind, enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    if (kind == FLOAT_TILE) float_tile(format, rows, panels, a, t);
    if (kind == BFLOAT16_TILE) bfloat16_tile(rows, panels, a, t);
    if (kind == INTEGER_TILE) integer_tile(rows, panels, a, t);
    if (kind == GROUP_TILE) group_tile(format, rows, panels, a, t);
}

// Each height gets code of its own, if it can occur: rows are shared evenly, so no tile is under half full.
INLINE void tile_of_height(enum Kind kind, enum Format format, i64 height, const Matmul *a, Tile t) {
    int tallest = tallest_tile(kind);
    if (height == 2 && tallest <= 4) tile(kind, format, 2, TILE_PANELS, a, t);
    if (height == 3) tile(kind, format, 3, TILE_PANELS, a, t);
    if (height == 4 && tallest >= 4) tile(kind, format, 4, TILE_PANELS, a, t);
    if (height == 5 && tallest >= 5) tile(kind, format, 5, TILE_PANELS, a, t);
    if (height == 6 && tallest >= 6) tile(kind, format, 6, TILE_PANELS, a, t);
}

// A tile at a group's first row and at one of its expert's 2 * `items` panels.
INLINE Tile tile_at(enum Format format, const Matmul *a, Group group, i64 panel, i64 items) {
    const char *start = a->weight + (group.expert * 2 * items + panel) * panel_size(format, a->k);
    return (Tile){.row = group.first_row, .column = panel * PANEL, .expert = group.expert, .panel = start};
}

// Memory-bound. Long runs that are read side by side are fastest. So the two panels are read at once, one
// from each half of the weight, and the next item carries on where each of them ends.
INLINE void multiply_few(enum Kind kind, enum Format format, const Matmul *a, Group group, i64 item, i64 items) {
    Tile t = tile_at(format, a, group, item, items);
    t.bytes_apart = items * panel_size(format, a->k);
    t.columns_apart = items * PANEL;
    t.ahead = t.panel + (format == INT4 ? 2 * AHEAD : AHEAD);  // int4 has no idle time in which to wait for memory
    t.ahead_step = size_of(format, 2);
    if (group.rows == 1) tile(kind, format, 1, 2, a, t);
    if (group.rows == 2) tile(kind, format, 2, 2, a, t);
}

// Compute-bound. The panels are neighbours, and stay in the cache while the rows are read.
INLINE void multiply_many(enum Kind kind, enum Format format, const Matmul *a, Group group, i64 item, i64 items) {
    i64 size = panel_size(format, a->k);
    i64 tiles = (group.rows + tallest_tile(kind) - 1) / tallest_tile(kind);
    for (i64 panel = 2 * item; panel < 2 * item + 2; panel += TILE_PANELS) {
        Tile t = tile_at(format, a, group, panel, items);
        t.bytes_apart = size;
        t.columns_apart = PANEL;
        t.ahead = t.panel + TILE_PANELS * size;
        t.ahead_step = (size_of(format, 2) + tiles - 1) / tiles;  // each tile fetches its share of the next panels
        if (kind == INTEGER_TILE && SLOW_INTEGER_DOT)
            for (int half = 0; half < 2; half++) t.own_products[half] = own_products(t.panel, a->k, half);
        for (i64 i = 0, shortest = group.rows / tiles, longer = group.rows % tiles; i < tiles; i++) {
            i64 height = shortest + (i < longer);
            prefetch_results(height, a, &t);
            tile_of_height(kind, format, height, a, t);
            t.row += height;
            t.ahead += t.ahead_step * (a->k / 2);
        }
    }
}

// An item is one group of rows by two panels.
INLINE Error multiply(enum Kind kind, enum Format format, const Matmul *a, i64 item) {
    i64 items = (a->n + 2 * PANEL - 1) / (2 * PANEL);  // of each group
    i64 first = item / items * a->block_rows;
    Group group = a->groups ? a->groups[item / items] : (Group){0, first, MIN(a->block_rows, a->m - first)};
    if (group.rows <= 2) multiply_few(kind, format, a, group, item % items, items);
    else multiply_many(kind, format, a, group, item % items, items);
    return NULL;
}

Error matmul_float32(const Matmul *a, i64 item) { return multiply(FLOAT_TILE, FLOAT32, a, item); }
Error matmul_float16(const Matmul *a, i64 item) { return multiply(FLOAT_TILE, FLOAT16, a, item); }
Error matmul_bfloat16(const Matmul *a, i64 item) { return multiply(FLOAT_TILE, BFLOAT16, a, item); }
Error matmul_int8(const Matmul *a, i64 item) { return multiply(INTEGER_TILE, INT8, a, item); }
Error matmul_int8_groups(const Matmul *a, i64 item) { return multiply(GROUP_TILE, INT8, a, item); }
Error matmul_int4_groups(const Matmul *a, i64 item) { return multiply(GROUP_TILE, INT4, a, item); }

Error matmul_bfloat16_dot(const Matmul *a, i64 item) {
    if (!HAS_BFLOAT16_DOT) return "This build has no products of bfloat16.";
    return multiply(BFLOAT16_TILE, BFLOAT16, a, item);
}
