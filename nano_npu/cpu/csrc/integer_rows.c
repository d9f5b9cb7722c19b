// Prepares the rows of x for a product with an int8 weight. An item is a token.

#include "functions.h"
#include "matmul.h"
#include "rows.h"

// The bytes of an IntegerRow of k values, in whole cache lines. Python asks for this.
i64 integer_row_size(i64 k) { return ROUND_UP(sizeof(IntegerRow) + 2 * (k + LANES) + 1, CACHE_LINE); }

typedef struct {
    const void *x;
    i64 format, k;
    const float *scales;  // per row, for int8 input; may be NULL
    char *rows;
    i64 row_size;
} ToIntegers;

INLINE void round_row(IntegerRow *row, const float *x, i64 n) {
    Floats top = {0};
    Floats sizes = {0};
    Floats sum = {0};
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = load(x, i, n);
        Floats size = larger(v, -v);
        top = larger(top, size);
        sizes += size;
        sum += v;
    }
    // The finest step at which a value plus a weight fits int16, and no sum of products can overflow int32.
    float for_values = fmaxf(max_lane(top) / (INT16_MAX - 128), 1e-30f);
    float for_sums = sum_lanes(sizes) / (0x1p24f - n - 1024);
    row->scale = MAX(for_values, for_sums);  // NaN if x holds one
    row->sum = sum_lanes(sum);
    float inverse = 1 / row->scale;
    for (i64 i = 0; i < n; i += LANES)
        *(HalfBits *)(row->values + i) = __builtin_convertvector((Bits)(load(x, i, n) * inverse + ROUNDER), HalfBits);
}

Error to_integers(const ToIntegers *a, i64 token) {
    IntegerRow *row = (IntegerRow *)(a->rows + token * a->row_size);
    i64 n = a->k;
    i64 i = 0;
    if (a->format == INT8) {
        const int8_t *x = (int8_t *)a->x + token * n;
        for (; i + 2 * LANES <= n; i += 2 * LANES) *(Ints *)(row->values + i) = (Ints)load_pairs(x + i);
        for (; i < ROUND_UP(n, 2); i++) row->values[i] = i < n ? x[i] : 0;
        row->scale = a->scales ? a->scales[token] : 1;
    } else {
        round_row(row, (float *)a->x + token * n, n);
    }
    // Each even lane gets the products of its pair with the next.
    const int16_t *x = row->values;
    Bits sums = {0};
    for (i = 0; i + 2 * LANES < n; i += 2 * LANES)
        sums = multiply_add_pairs((Pairs)*(Ints *)(x + i), (Pairs)*(Ints *)(x + i + 2), sums);
    uint32_t total = 0;
    UNROLL for (int lane = 0; lane < LANES; lane += 2) total += sums[lane];
    for (; i + 4 <= n; i += 4) total += (uint32_t)(x[i] * x[i + 2]) + x[i + 1] * x[i + 3];
    row->own_products = total;
    return NULL;
}
