// A weight, as packing.py lays it out, and the arguments of a product with it.
//
// A weight is packed in panels of PANEL columns, each a run of memory that is read in order: [K, PANEL] for
// float32 and float16, and [K / 2, PANEL, 2] for bfloat16 and int8, whose instructions like pairs.

#pragma once

#include "vector.h"

enum { PANEL = 2 * LANES };

INLINE i64 pair_size(enum Format format) { return 2 * PANEL * width_of(format); }
INLINE i64 panel_size(enum Format format, i64 k) { return (k + 1) / 2 * pair_size(format); }

// For int8 weights, a row of x is rounded to int16, which multiplies faster than float32.
typedef struct {
    float scale, sum;
    uint32_t own_products;  // see `integer_tile`
    int16_t values[];       // followed by zeros, and room for a whole last vector
} IntegerRow;

typedef struct {
    i64 expert, first_row, rows;
} Group;

// y = (x @ (weight + offset) + integer_bias) * scale + bias. All but the weight are [N], and optional.
// The rows come in groups: each with its own expert's weight, or else just blocks that fit the cache.
typedef struct {
    const char *x, *weight;  // x is float32 rows, or IntegerRows for an int8 weight
    float *y;
    i64 row_size, m, k, n;
    const Group *groups;  // or NULL, for blocks
    i64 block_rows;
    const float *bias, *scale, *offset;
    const int32_t *integer_bias;
} Matmul;
