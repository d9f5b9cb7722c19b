// Prepares the rows of x for a product with an integer weight. An item is a token.

#include "functions.h"
#include "matmul.h"
#include "rows.h"

// The bytes of an IntegerRow of k values, in whole cache lines. Python asks for this.
i64 integer_row_size(i64 k, i64 groups) {
    return ROUND_UP(sizeof(IntegerRow) + 2 * (ROUND_UP(k, 2) + 2 * LANES) + 4 * groups, CACHE_LINE);
}

typedef struct {
    const void *x;
    i64 format, k;
    const float *scales;  // per row, for int8 input; may be NULL
    char *rows;
    i64 row_size, group_size;  // 0 if the weight has no groups
    float *lost;               // if not NULL, it gets the rounding error of x
} ToIntegers;

// With weights of up to 128, int32 holds the products of values whose magnitudes add up to 2^24. `add_nibbles` has
// weights of up to 240, which halves that. It does not matter in a small group: 512 / 2 * 240 * 2^15 < 2^31.
enum { SMALL_GROUP = 512 };

INLINE void round_row(IntegerRow *row, const float *x, i64 n, float largest_sum) {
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
    float for_sums = sum_lanes(sizes) / (largest_sum - n - 1024);
    row->scale = MAX(for_values, for_sums);  // NaN if x holds one
    row->sum = sum_lanes(sum);
    float inverse = 1 / row->scale;
    for (i64 i = 0; i < n; i += LANES)
        *(HalfBits *)(row->values + i) = __builtin_convertvector((Bits)(load(x, i, n) * inverse + ROUNDER), HalfBits);
}

INLINE void widen_row(IntegerRow *row, const int8_t *x, i64 n) {
    enum { BLOCK = 32 };  // a fixed count, which the compiler turns into vectors
    int16_t *values = row->values;
    i64 i = 0;
    for (int8_t block[BLOCK]; i + BLOCK <= n; i += BLOCK) {
        memcpy(block, x + i, BLOCK);
        for (int j = 0; j < BLOCK; j++) values[i + j] = block[j];
    }
    for (; i < n; i++) values[i] = x[i];
}

INLINE void sum_groups(IntegerRow *row, i64 n, i64 group_size) {
    for (i64 group = 0, i = 0; i < n; group++) {
        int32_t sums[K_MULTIPLE] = {0};
        for (i64 end = MIN(i + group_size, n); i < end; i += K_MULTIPLE)
            for (int j = 0; j < K_MULTIPLE; j++) sums[j] += row->values[i + j];
        int32_t total = 0;
        for (int j = 0; j < K_MULTIPLE; j++) total += sums[j];
        group_sums(row, n)[group] = total;
    }
}

// For Winograd's identity. Each even lane gets the products of its pair with the next.
INLINE uint32_t own_products_of_row(const int16_t *x, i64 n) {
    i64 i = 0;
    Bits sums = {0};
    for (; i + 2 * LANES < n; i += 2 * LANES)
        sums = integer_dot((Factors)*(Ints *)(x + i), (Factors)*(Ints *)(x + i + 2), sums);
    uint32_t total = 0;
    UNROLL for (int lane = 0; lane < LANES; lane += 2) total += sums[lane];
    for (; i + 4 <= n; i += 4) total += (uint32_t)(x[i] * x[i + 2]) + x[i + 1] * x[i + 3];
    return total;
}

// A value is 256 * high + low, and both bytes have a sign.
INLINE void split_into_planes(int16_t *x, i64 n) {
    for (i64 i = 0; i < n; i += 4) {
        int8_t planes[2][4];
        for (int j = 0; j < 4; j++) {
            planes[0][j] = x[i + j];
            planes[1][j] = (x[i + j] + 128) >> 8;
        }
        memcpy(x + i, planes, sizeof planes);
    }
}

Error to_integers(const ToIntegers *a, i64 token) {
    IntegerRow *row = (IntegerRow *)(a->rows + token * a->row_size);
    i64 n = a->k;
    if (a->format == INT8) {
        widen_row(row, (int8_t *)a->x + token * n, n);
        row->scale = a->scales ? a->scales[token] : 1;
    } else {
        round_row(row, (float *)a->x + token * n, n, a->group_size > SMALL_GROUP ? 0x1p23f : 0x1p24f);
        for (i64 i = 0; a->lost && i < n; i++)
            a->lost[token * n + i] = ((float *)a->x)[token * n + i] - row->values[i] * row->scale;
    }
    memset(row->values + n, 0, K_MULTIPLE * sizeof(int16_t));
    if (a->group_size) sum_groups(row, n, a->group_size);
    else if (SLOW_INTEGER_DOT) row->own_products = own_products_of_row(row->values, n);
    if (PLANES > 1) split_into_planes(row->values, n);
    return NULL;
}
