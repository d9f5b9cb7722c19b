// Conversions, norms, rope, activation, cache writes and quantising. An item is a token.

#include "functions.h"
#include "rows.h"

// Most kernels take and give float32. For 16-bit activations, this goes before and after them.
typedef struct {
    Rows x;
    i64 x_format, y_format;
    char *y;
} Convert;

INLINE void convert_as(enum Format from, enum Format to, const Convert *a, i64 token) {
    i64 n = a->x.width;
    for (i64 head = 0; head < a->x.heads; head++) {
        const char *x = (char *)a->x.data + place_of(&a->x, token, head) * width_of(from);
        char *y = a->y + (token * a->x.heads + head) * n * width_of(to);
        for (i64 i = 0; i < n; i += LANES) store_as(to, y, i, n, load_as(from, x, i, n));
    }
}

Error convert(const Convert *a, i64 token) {
    if (a->x_format == BFLOAT16 && a->y_format == FLOAT32) convert_as(BFLOAT16, FLOAT32, a, token);
    else if (a->x_format == FLOAT32 && a->y_format == BFLOAT16) convert_as(FLOAT32, BFLOAT16, a, token);
    else convert_as(a->x_format, a->y_format, a, token);
    return NULL;
}

typedef struct {
    char *y;
    i64 row_size, byte;
} Fill;

Error fill(const Fill *a, i64 token) {
    memset(a->y + token * a->row_size, a->byte, a->row_size);
    return NULL;
}

typedef struct {
    Rows x;
    const float *residual;      // with a residual, `total` gets x + residual, and that is normalised
    const float *gamma, *beta;  // beta may be NULL
    float *y, *rstd, *total;
    double epsilon;
} RmsNorm;

Error rms_norm(const RmsNorm *a, i64 token) {
    i64 n = a->x.width;
    for (i64 head = 0; head < a->x.heads; head++) {
        i64 row = token * a->x.heads + head;
        const float *x = row_of(&a->x, token, head);
        const float *gamma = a->gamma;
        if (a->residual) {
            const float *residual = a->residual + row * n;
            float *total = a->total + row * n;
            for (i64 i = 0; i < n; i += LANES) store(total, i, n, load(x, i, n) + load(residual, i, n));
            x = total;
        }
        Floats squares = {0};
        for (i64 i = 0; i < n; i += LANES) squares += load(x, i, n) * load(x, i, n);
        float rstd = a->rstd[row] = 1 / sqrtf(sum_lanes(squares) / n + (float)a->epsilon);
        float *y = a->y + row * n;
        for (i64 i = 0; i < n; i += LANES) store(y, i, n, load(x, i, n) * rstd * load(gamma, i, n));
        for (i64 i = 0; a->beta && i < n; i += LANES) store(y, i, n, load(y, i, n) + load(a->beta, i, n));
    }
    return NULL;
}

typedef struct {
    Rows x, cos, sin;      // the two values of a pair have a cosine and a sine each, or share them
    const i64 *positions;  // each token's row of cos and sin; if NULL, that row is the token's number
    i64 table_rows, pairs;
    float *y;  // may be x itself, if that is dense
} Rotary;

// Rotates the first 2 * pairs values of each head, and copies the rest.
Error rotary(const Rotary *a, i64 token) {
    i64 n = a->pairs;
    i64 to_second = a->cos.width - n;  // n, or 0 if they are shared
    i64 position = a->positions ? a->positions[token] : token;
    if (position < 0 || position >= a->table_rows) return "npu_mrope: a position is out of range.";
    const float *cos = row_of(&a->cos, position, 0);
    const float *sin = row_of(&a->sin, position, 0);
    for (i64 head = 0; head < a->x.heads; head++) {
        const float *x = row_of(&a->x, token, head);
        float *y = a->y + (token * a->x.heads + head) * a->x.width;
        for (i64 i = 0; i < n; i += LANES) {
            Floats first = load(x, i, n);
            Floats second = load(x + n, i, n);
            store(y, i, n, first * load(cos, i, n) - second * load(sin, i, n));
            store(y + n, i, n, second * load(cos + to_second, i, n) + first * load(sin + to_second, i, n));
        }
        memmove(y + 2 * n, x + 2 * n, (a->x.width - 2 * n) * sizeof(float));
    }
    return NULL;
}

typedef struct {
    const char *x;
    char *y;
    i64 format, width;  // of y
} SwiGlu;

INLINE void swiglu_as(enum Format format, const SwiGlu *a, i64 token) {
    i64 n = a->width;
    i64 size = n * width_of(format);
    const char *gates = a->x + token * 2 * size;
    const char *ups = gates + size;
    char *y = a->y + token * size;
    for (i64 i = 0; i < n; i += LANES) {
        Floats gate = load_as(format, gates, i, n);
        store_as(format, y, i, n, gate / (1 + exponential(-gate)) * load_as(format, ups, i, n));
    }
}

Error swiglu(const SwiGlu *a, i64 token) {
    if (a->format == FLOAT32) swiglu_as(FLOAT32, a, token);
    else if (a->format == BFLOAT16) swiglu_as(BFLOAT16, a, token);
    else swiglu_as(FLOAT16, a, token);
    return NULL;
}

typedef struct {
    Rows updates;
    char *cache;  // [slots, heads, width]
    i64 format, slots;
    const void *indices;
    i64 index_width;
    double limit;  // on the absolute value
} Scatter;

Error scatter(const Scatter *a, i64 token) {
    i64 slot = index_at(a->indices, a->index_width, token);
    if (slot < 0 || slot >= a->slots) return "npu_scatter_nd_update_: an index is out of range.";
    i64 n = a->updates.width;
    i64 format = a->format;
    Floats limit = splat(a->limit);
    for (i64 head = 0; head < a->updates.heads; head++) {
        const float *from = row_of(&a->updates, token, head);
        char *to = a->cache + (slot * a->updates.heads + head) * n * width_of(format);
        for (i64 i = 0; i < n; i += LANES)
            store_as(format, to, i, n, smaller(limit, larger(-limit, load(from, i, n))));
    }
    return NULL;
}

typedef struct {
    const float *x;
    int8_t *y;
    i64 width;
    float *scales;                 // an output: each row's scale. If NULL, the factors and zeros are used
    const float *factors, *zeros;  // one of each for each column
    i64 divides, integer_zeros;    // whether the factors divide, and whether the zeros are really int32
} Quantize;

INLINE Floats by_columns(const Quantize *a, Floats x, i64 i) {
    Floats factor = load(a->factors, i, a->width);
    Floats zero = load(a->zeros, i, a->width);
    if (a->integer_zeros) zero = __builtin_convertvector((Ints)zero, Floats);
    return a->divides ? x / factor + zero : x * factor + zero;
}

Error quantize(const Quantize *a, i64 token) {
    typedef int8_t Quantized __attribute__((vector_size(LANES)));
    i64 n = a->width;
    const float *x = a->x + token * n;
    Floats top = {0};  // compared as integers, so that NaN is the largest
    for (i64 i = 0; a->scales && i < n; i += LANES) {
        Ints size = (Ints)load(x, i, n) & INT32_MAX;
        top = choose(size > (Ints)top, (Floats)size, top);
    }
    float scale = any(top != top) ? NAN : max_lane(top) / 127;
    if (a->scales) a->scales[token] = scale;
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = a->scales ? load(x, i, n) / scale : by_columns(a, load(x, i, n), i);
        v = smaller(splat(127), larger(splat(-128), choose(v == v, v, splat(0))));
        Quantized y = __builtin_convertvector((Ints)(v + ROUNDER), Quantized);
        memcpy(a->y + token * n + i, &y, MIN(LANES, n - i));
    }
    return NULL;
}

typedef struct {
    const char *x;
    char *y;
    const int32_t *indices;  // which row of x each row of y gets
    i64 x_rows, row_size;
} Gather;

Error gather_rows(const Gather *a, i64 row) {
    i64 source = a->indices[row];
    if (source < 0 || source >= a->x_rows) return "index_select: an index is out of range.";
    memcpy(a->y + row * a->row_size, a->x + source * a->row_size, a->row_size);
    return NULL;
}
