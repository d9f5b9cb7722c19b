// A weight, as packing.py lays it out, and the arguments of a product with it.
//
// A weight is packed in panels of PANEL columns, each a run of memory that is read in order. A panel is
// [K / depth, PANEL, depth], where the depth is the number of k that an instruction needs side by side:
// 1 for float32 and float16, 2 for bfloat16, DOT_DEPTH for int8, and 8 for int4.

#pragma once

#include "vector.h"

enum { PANEL = 2 * LANES, K_MULTIPLE = 8 };  // zeros pad K to a multiple

// The bytes that this many k take in a panel.
INLINE i64 size_of(enum Format format, i64 k) { return format == INT4 ? k * PANEL / 2 : k * PANEL * width_of(format); }
INLINE i64 panel_size(enum Format format, i64 k) { return size_of(format, ROUND_UP(k, K_MULTIPLE)); }

// For integer weights, a row of x is rounded to int16, which multiplies faster than float32. Where
// `integer_dot` takes int8, each four values are kept as two planes: their low bytes, and then their high ones.
typedef struct {
    float scale, sum;
    uint32_t own_products;  // see `integer_tile`
    int16_t values[];       // followed by zeros, room for a whole last vector, and `group_sums`
} IntegerRow;

enum { PLANES = DOT_DEPTH / 2 };

// The sum of the values in each group of k that share a weight's scale.
INLINE float *group_sums(const IntegerRow *row, i64 k) { return (float *)(row->values + ROUND_UP(k, 2) + 2 * LANES); }

// Some rows of x, and the expert whose weight multiplies them.
typedef struct {
    i64 expert, first_row, rows;
} Group;

// y = (x @ (weight + offset) + integer_bias) * scale + bias. All but the weight are [N], and optional.
// With a `group_size`, scale and offset have a row [N] for each group of k.
// The rows come in groups: each with its own expert's weight, or else just blocks that fit the cache.
typedef struct {
    const char *x, *weight;  // x is rows of floats, or IntegerRows for an integer weight
    char *y;
    i64 y_format, row_size, m, k, n;
    const Group *groups;  // or NULL, for blocks
    i64 block_rows;
    const float *bias, *scale, *offset;
    const int32_t *integer_bias;
    i64 group_size;
    i64 scale_format, offset_format, terms_are_packed;  // only with groups may they be 16-bit floats, or packed
} Matmul;
