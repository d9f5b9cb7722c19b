// The plain torch calls that layers make between Ascend's operators. An item is a token, or a row.

#include "functions.h"
#include "rows.h"

enum Operation { ADD, MULTIPLY, SIGMOID, SILU, SOFTPLUS, COSINE, SINE, FROM_INT32 };  // as in kernels/aten.py

typedef struct {
    Rows a, b;  // b may be one value wide, and only ADD and MULTIPLY use it
    i64 operation;
    float *y;  // may be a itself, if that is dense
} Pointwise;

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// For functions that are taken of a few values for each token, and so need not be fast.
static Floats lane_by_lane(float (*function)(float), Floats x) {
    for (int i = 0; i < LANES; i++) x[i] = function(x[i]);
    return x;
}

INLINE Floats apply(enum Operation operation, Floats a, Floats b) {
    if (operation == ADD) return a + b;
    if (operation == MULTIPLY) return a * b;
    if (operation == SIGMOID) return 1 / (1 + exponential(-a));
    if (operation == SILU) return a / (1 + exponential(-a));
    if (operation == SOFTPLUS) return lane_by_lane(softplus, a);
    if (operation == COSINE) return lane_by_lane(cosf, a);
    if (operation == SINE) return lane_by_lane(sinf, a);
    return __builtin_convertvector((Ints)a, Floats);
}

Error pointwise(const Pointwise *p, i64 token) {
    i64 n = p->a.width;
    for (i64 head = 0; head < p->a.heads; head++) {
        const float *a = row_of(&p->a, token, head);
        const float *b = row_of(&p->b, token, head);
        float *y = p->y + (token * p->a.heads + head) * n;
        for (i64 i = 0; i < n; i += LANES)
            store(y, i, n, apply(p->operation, load(a, i, n), p->b.width == 1 ? splat(*b) : load(b, i, n)));
    }
    return NULL;
}

typedef struct {
    Rows x;
    float *y;
} SumHeads;

Error sum_heads(const SumHeads *a, i64 token) {
    i64 n = a->x.width;
    for (i64 i = 0; i < n; i += LANES) {
        Floats sum = {0};
        for (i64 head = 0; head < a->x.heads; head++) sum += load(row_of(&a->x, token, head), i, n);
        store(a->y + token * n, i, n, sum);
    }
    return NULL;
}

typedef struct {
    const char *x;
    char *y;
    i64 x_stride, y_stride, row_size;  // in bytes
    i64 x_rows;
    const void *indices;  // which row of x each row of y gets, or NULL for its own
    i64 index_width;
} Gather;

Error gather_rows(const Gather *a, i64 row) {
    i64 source = a->indices ? index_at(a->indices, a->index_width, row) : row;
    if (source < 0 || source >= a->x_rows) return "index_select: an index is out of range.";
    memcpy(a->y + row * a->y_stride, a->x + source * a->x_stride, a->row_size);
    return NULL;
}
