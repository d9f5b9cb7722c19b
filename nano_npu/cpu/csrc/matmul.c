// Matrix products.
//
// A tile, some rows by one or two panels, keeps its sums in registers. Each sum runs over k in order,
// whatever the tile, so a row's result never depends on the rest of the batch.

#include "matmul.h"
#include "rows.h"

enum { TILE_ROWS = 6, INTEGER_TILE_ROWS = 4, AHEAD = 8 * CACHE_LINE };
enum { WHOLE_TILES = 12 };         // so many rows make whole tiles of either kind
enum { PAIRS_BYTES = 2 * LANES };  // of the int8 weights that `load_pairs` reads
_Static_assert(WHOLE_TILES % TILE_ROWS == 0 && WHOLE_TILES % INTEGER_TILE_ROWS == 0, "tiles must fill a block");

typedef struct {
    i64 row, column, expert;
    Bits own_products[2];  // of an int8 panel's columns; see `integer_tile`
    const char *panel;
    const char *ahead;  // what to prefetch meanwhile,
    i64 ahead_step;     // and how many bytes of it for each pair of k
} Tile;

// Half of a panel's columns, for the first or the second k of a pair.
INLINE Floats load_weights(enum Format format, const char *pair, int second, int half) {
    if (format == FLOAT32) return AT(pair + 4 * PANEL * second + 4 * LANES * half);
    if (format == FLOAT16) return load_halves(pair + 2 * PANEL * second + 2 * LANES * half);
    Bits both = *(Bits *)(pair + 4 * LANES * half);
    return (Floats)(second ? both & 0xffff0000 : both << 16);
}

INLINE void prefetch_pair(enum Format format, int panels, const char *ahead, i64 size) {
    UNROLL for (int panel = 0; panel < panels; panel++) UNROLL for (int i = 0; i < pair_size(format); i += CACHE_LINE)
        __builtin_prefetch(ahead + panel * size + i);
}

INLINE void float_tile(enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    i64 k = a->k;
    i64 n = a->n;
    i64 size = panel_size(format, k);
    const float *x = (float *)a->x + t.row * k;
    Floats sums[TILE_ROWS][4] = {0};
    for (i64 i = 0; i < k; i += 2, t.panel += pair_size(format), t.ahead += t.ahead_step) {
        prefetch_pair(format, panels, t.ahead, size);
        UNROLL for (int second = 0; second < 2; second++) {
            if (second && __builtin_expect(i + 1 == k, 0)) break;
            Floats w[4];
            UNROLL for (int j = 0; j < 2 * panels; j++)
                w[j] = load_weights(format, t.panel + j / 2 * size, second, j % 2);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2 * panels; j++)
                sums[r][j] = multiply_add(splat(x[r * k + i + second]), w[j], sums[r][j]);
        }
    }
    Floats results[TILE_ROWS][4];  // a copy, which can be indexed without taking `sums` out of registers
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2 * panels; j++) results[r][j] = sums[r][j];
    for (i64 j = 0, column = t.column; j < 2 * panels; j++, column += LANES) {
        Floats bias = a->bias ? load(a->bias + t.expert * n, column, n) : splat(0);
        for (int r = 0; r < rows; r++) store(a->y + (t.row + r) * n, column, n, results[r][j] + bias);
    }
}

// Many cores add integers faster than they multiply them. So tiles of several rows use Winograd's identity,
//     a u + b v = (a + v)(b + u) - a b - u v,
// for inputs a, b and weights u, v. The products a b are summed once per row, and u v once per column.
// The sums may wrap around meanwhile, and the result is still exact.
INLINE Bits own_products(const char *panel, i64 k, int half) {
    Bits sums = {0};
    for (i64 i = 0; i < k / 4; i++, panel += 2 * pair_size(INT8)) {
        const char *pairs = panel + half * PAIRS_BYTES;
        sums = multiply_add_pairs(load_pairs(pairs), load_pairs(pairs + pair_size(INT8)), sums);
    }
    return sums;
}

INLINE Pairs pair_of(const IntegerRow *row, i64 i) { return (Pairs)((Ints){0} + ((int32_t *)row->values)[i]); }

INLINE void integer_tile(int rows, int panels, const Matmul *a, Tile t) {
    i64 i = 0;
    i64 n = a->n;
    i64 size = panel_size(INT8, a->k);
    const IntegerRow *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = (IntegerRow *)(a->x + (t.row + r) * a->row_size);
    Bits sums[TILE_ROWS][4] = {0};
    if (panels == 1) {
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2; j++)
            sums[r][j] = -t.own_products[j] - x[r]->own_products;
        for (i64 end = a->k / 4 * 2; i < end; i += 2, t.panel += 2 * pair_size(INT8), t.ahead += 2 * t.ahead_step) {
            UNROLL for (int byte = 0; byte < 2 * pair_size(INT8); byte += CACHE_LINE)
                __builtin_prefetch(t.ahead + byte, 0, 3);
            Pairs w[4];
            UNROLL for (int j = 0; j < 4; j++) w[j] = load_pairs(t.panel + j * PAIRS_BYTES);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2; j++)
                sums[r][j] = multiply_add_pairs(pair_of(x[r], i) + w[2 + j], pair_of(x[r], i + 1) + w[j], sums[r][j]);
        }
    }
    for (i64 end = (a->k + 1) / 2; i < end; i++, t.panel += pair_size(INT8), t.ahead += t.ahead_step) {
        prefetch_pair(INT8, panels, t.ahead, size);
        Pairs w[4];
        UNROLL for (int j = 0; j < 2 * panels; j++) w[j] = load_pairs(t.panel + j / 2 * size + j % 2 * PAIRS_BYTES);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2 * panels; j++)
            sums[r][j] = multiply_add_pairs(pair_of(x[r], i), w[j], sums[r][j]);
    }
    Ints results[TILE_ROWS][4];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2 * panels; j++) results[r][j] = (Ints)sums[r][j];
    for (i64 j = 0, column = t.column, first = t.expert * n; j < 2 * panels; j++, column += LANES) {
        Floats scale = load(a->scale + first, column, n);
        Floats bias = a->bias ? load(a->bias + first, column, n) : splat(0);
        Ints integer_bias = a->integer_bias ? (Ints)load((float *)a->integer_bias + first, column, n) : (Ints){0};
        for (int r = 0; r < rows; r++) {
            Floats y = __builtin_convertvector(results[r][j] + integer_bias, Floats) * x[r]->scale;
            if (a->offset) y = multiply_add(load(a->offset + first, column, n), splat(x[r]->sum), y);
            store(a->y + (t.row + r) * n, column, n, multiply_add(y, scale, bias));
        }
    }
}

INLINE void tile(enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    if (format == INT8) integer_tile(rows, panels, a, t);
    else float_tile(format, rows, panels, a, t);
}

// An item is one group of rows by two panels.
INLINE void multiply(enum Format format, const Matmul *a, i64 item) {
    i64 across = (a->n + 2 * PANEL - 1) / (2 * PANEL);
    i64 size = panel_size(format, a->k);
    i64 first = item / across * a->block_rows;
    Group group = a->groups ? a->groups[item / across] : (Group){0, first, MIN(a->block_rows, a->m - first)};
    i64 rows = group.rows;
    Tile t = {.row = group.first_row, .column = item % across * 2 * PANEL, .expert = group.expert};
    t.panel = a->weight + (t.expert * across + item % across) * 2 * size;

    if (rows <= 2) {  // Memory sets the pace. Both panels go at once, to have enough sums under way.
        t.ahead = t.panel + AHEAD;
        t.ahead_step = pair_size(format);
        if (rows == 1) tile(format, 1, 2, a, t);
        if (rows == 2) tile(format, 2, 2, a, t);
        return;
    }
    i64 tallest = format == INT8 ? INTEGER_TILE_ROWS : TILE_ROWS;
    i64 tiles = (rows + tallest - 1) / tallest;
    t.ahead_step = (pair_size(format) + tiles - 1) / tiles;  // each tile fetches its share of the next panel
    for (int panel = 0; panel < 2; panel++, t.panel += size, t.column += PANEL) {
        t.row = group.first_row;
        t.ahead = t.panel + size;
        for (int half = 0; format == INT8 && half < 2; half++) t.own_products[half] = own_products(t.panel, a->k, half);
        for (i64 i = 0, shortest = rows / tiles, longer = rows % tiles; i < tiles; i++) {
            i64 height = shortest + (i < longer);
            if (height == 2 && format == INT8) tile(format, 2, 1, a, t);
            if (height == 3) tile(format, 3, 1, a, t);
            if (height == 4) tile(format, 4, 1, a, t);
            if (height == 5 && format != INT8) tile(format, 5, 1, a, t);
            if (height == 6 && format != INT8) tile(format, 6, 1, a, t);
            t.row += height;
            t.ahead += t.ahead_step * (a->k / 2);
        }
    }
}

Error matmul_float32(const Matmul *a, i64 item) {
    multiply(FLOAT32, a, item);
    return NULL;
}

Error matmul_float16(const Matmul *a, i64 item) {
    multiply(FLOAT16, a, item);
    return NULL;
}

Error matmul_bfloat16(const Matmul *a, i64 item) {
    multiply(BFLOAT16, a, item);
    return NULL;
}

Error matmul_int8(const Matmul *a, i64 item) {
    multiply(INT8, a, item);
    return NULL;
}
