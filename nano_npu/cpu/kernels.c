// The hot operators, for a CPU. operators/ defines what they compute; kernels.py says when each applies.
//
// A kernel is a function of its arguments and of the number of one item of work: a row, a few columns of a
// weight, one head of a request. `run`, at the end, shares the items of a list of calls among the threads.
// Every argument is one 64-bit word, in the order of the kernel's struct. Strides count elements.

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#define INLINE static inline __attribute__((always_inline))  // so that tile sizes and formats are constants
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

typedef int64_t i64;
typedef const char *Error;  // what a kernel returns: NULL, or the message of an exception
enum Format { FLOAT32, FLOAT16, BFLOAT16, INT8 };

// Vectors. These are the compiler's own, and only this first block knows an instruction set.

enum { LANES = 8, CACHE_LINE = 64 };
typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(32), aligned(2)));
typedef uint32_t Bits __attribute__((vector_size(32), aligned(4)));
typedef uint16_t Pairs __attribute__((vector_size(32)));  // two int16 in each lane, which wrap around
typedef uint16_t HalfBits __attribute__((vector_size(16), aligned(2)));
#define AT(address) (*(Floats *)(address))

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats a, Floats b) { return (Floats)((mask & (Ints)a) | (~mask & (Ints)b)); }

INLINE float sum_lanes(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(PORTABLE)
#include <immintrin.h>

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_halves(void *to, Floats v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, 0)); }
INLINE Pairs load_pairs(const void *from) { return (Pairs)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE void relax(void) { _mm_pause(); }
INLINE int any(Ints mask) { return _mm256_movemask_ps((Floats)mask); }

INLINE Bits multiply_add_pairs(Pairs a, Pairs b, Bits c) {
    c += (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(c));  // or gcc makes all of a tile's products first, and runs out of registers
    return c;
}

INLINE Floats sum_each(const Floats v[LANES]) {
    Floats a = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    Floats b = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
    return _mm256_permute2f128_ps(a, b, 0x21) + _mm256_blend_ps(a, b, 0xf0);
}
#else
typedef _Float16 Halves __attribute__((vector_size(16), aligned(2)));
typedef int8_t Bytes __attribute__((vector_size(16), aligned(1)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats load_halves(const void *from) { return __builtin_convertvector(*(Halves *)from, Floats); }
INLINE void store_halves(void *to, Floats v) { *(Halves *)to = __builtin_convertvector(v, Halves); }
INLINE void relax(void) {}
INLINE int any(Ints m) { return m[0] | m[1] | m[2] | m[3] | m[4] | m[5] | m[6] | m[7]; }

INLINE Pairs load_pairs(const void *from) { return __builtin_convertvector(*(Bytes *)from, Pairs); }

INLINE Bits multiply_add_pairs(Pairs a, Pairs b, Bits c) {
    Ints firsts = ((Ints)((Bits)a << 16) >> 16) * ((Ints)((Bits)b << 16) >> 16);
    return c + (Bits)firsts + (Bits)(((Ints)a >> 16) * ((Ints)b >> 16));
}

// Lane i is the sum of the lanes of v[i].
INLINE Floats sum_each(const Floats v[LANES]) {
    Floats sums;
    for (int i = 0; i < LANES; i++) sums[i] = sum_lanes(v[i]);
    return sums;
}
#endif

static const Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};
static const float ROUNDER = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits

INLINE i64 width_of(enum Format format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }

INLINE float max_lane(Floats v) {
    float top = v[0];
    UNROLL for (int i = 1; i < LANES; i++) top = MAX(v[i], top);
    return top;
}

// The ends of rows are rare, so they take one slow copy, out of line.
static __attribute__((noinline, cold)) Floats load_bytes(const void *from, i64 size) {
    Floats v = {0};
    memcpy(&v, from, MAX(size, 0));
    return v;
}

static __attribute__((noinline, cold)) void store_bytes(void *to, Floats v, i64 size) {
    memcpy(to, &v, MAX(size, 0));
}

// Elements i onwards of a row of n, with zeros past its end.
INLINE Floats load(const float *row, i64 i, i64 n) {
    return i + LANES <= n ? AT(row + i) : load_bytes(row + i, 4 * (n - i));
}

INLINE void store(float *row, i64 i, i64 n, Floats v) {
    if (i + LANES <= n) AT(row + i) = v;
    else store_bytes(row + i, v, 4 * (n - i));
}

// The same, for a row of any format of floats.
INLINE Floats load_as(enum Format format, const char *row, i64 i, i64 n) {
    if (format == FLOAT32) return load((float *)row, i, n);
    Floats last;
    const void *from = i + LANES <= n ? row + 2 * i : (last = load_bytes(row + 2 * i, 2 * (n - i)), (char *)&last);
    return format == FLOAT16 ? load_halves(from) : (Floats)(__builtin_convertvector(*(HalfBits *)from, Bits) << 16);
}

INLINE void store_as(enum Format format, char *row, i64 i, i64 n, Floats v) {
    if (format == FLOAT32) return store((float *)row, i, n, v);
    Floats last = {0};
    void *to = i + LANES <= n ? row + 2 * i : (char *)&last;
    if (format == FLOAT16) {
        store_halves(to, v);
    } else {  // to the nearest, and ties to even
        Bits bits = (Bits)choose(v == v, v, splat(NAN));
        *(HalfBits *)to = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, HalfBits);
    }
    if (i + LANES > n) store_bytes(row + 2 * i, last, 2 * (n - i));
}

// The largest of a row. It is NaN if any is.
INLINE float peak_of(const float *row, i64 n) {
    Floats top = splat(-INFINITY);
    Ints unordered = {0};
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = i + LANES <= n ? AT(row + i) : choose(LANE < (int)(n - i), load(row, i, n), top);
        top = larger(v, top), unordered |= v != v;
    }
    return any(unordered) ? NAN : max_lane(top);
}

// e^x, as 2^n e^r with a small r. Zero below -80, so that no slow subnormal number follows.
INLINE Floats exponential(Floats x) {
    x = smaller(splat(88), x);
    Floats rounded = x * (float)M_LOG2E + ROUNDER, n = rounded - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    Floats series = splat(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(terms[i]));
    Floats power = (Floats)(((Bits)rounded + 127) << 23);
    return (Floats)((Ints)(series * power) & ~(x < -80));
}

// ln x for x > 0, as n ln 2 + ln m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
INLINE Floats logarithm(Floats x) {
    Ints n = ((Ints)x - (Ints)splat(M_SQRT1_2)) >> 23;
    Floats m = (Floats)((Bits)x - ((Bits)n << 23)), s = (m - 1) / (m + 1), s2 = s * s;
    Floats series = 2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7)));
    return __builtin_convertvector(n, Floats) * (float)M_LN2 + s * series;
}

// Conversions, norms, rope, activation, cache writes and quantising. An item is a token.

// [tokens, heads, width], perhaps a slice of a wider tensor.
typedef struct {
    const float *data;
    i64 token_stride, head_stride, heads, width;
} Rows;

INLINE i64 place_of(const Rows *rows, i64 token, i64 head) {
    return token * rows->token_stride + head * rows->head_stride;
}

INLINE const float *row_of(const Rows *rows, i64 token, i64 head) { return rows->data + place_of(rows, token, head); }

// The other kernels compute in float32. For 16-bit activations, this goes before and after them.
typedef struct {
    Rows x;
    i64 from, to;
    char *y;
} Convert;

Error convert(const Convert *a, i64 token) {
    i64 n = a->x.width, from = a->from, to = a->to;
    for (i64 head = 0; head < a->x.heads; head++) {
        const char *x = (char *)a->x.data + place_of(&a->x, token, head) * width_of(from);
        char *y = a->y + (token * a->x.heads + head) * n * width_of(to);
        for (i64 i = 0; i < n; i += LANES) store_as(to, y, i, n, load_as(from, x, i, n));
    }
    return NULL;
}

typedef struct {
    char *y;
    i64 row_size, byte;
} Fill;

Error fill(const Fill *a, i64 token) { return memset(a->y + token * a->row_size, a->byte, a->row_size), NULL; }

typedef struct {
    Rows x;
    const float *residual, *gamma;  // with a residual, `total` gets x + residual, and that is normalised
    float *y, *rstd, *total;
    double epsilon;
} RmsNorm;

Error rms_norm(const RmsNorm *a, i64 token) {
    i64 n = a->x.width;
    for (i64 head = 0; head < a->x.heads; head++) {
        i64 row = token * a->x.heads + head;
        const float *x = row_of(&a->x, token, head), *gamma = a->gamma;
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
    }
    return NULL;
}

typedef struct {
    Rows x, cos, sin;
    float *y;
} Rotary;

Error rotary(const Rotary *a, i64 token) {
    i64 n = a->x.width / 2;
    const float *cos = row_of(&a->cos, token, 0), *sin = row_of(&a->sin, token, 0);
    for (i64 head = 0; head < a->x.heads; head++) {
        const float *x = row_of(&a->x, token, head);
        float *y = a->y + (token * a->x.heads + head) * 2 * n;
        for (i64 i = 0; i < n; i += LANES) {
            Floats first = load(x, i, n), second = load(x + n, i, n);
            store(y, i, n, first * load(cos, i, n) - second * load(sin, i, n));
            store(y + n, i, n, second * load(cos + n, i, n) + first * load(sin + n, i, n));
        }
    }
    return NULL;
}

typedef struct {
    const float *x;
    float *y;
    i64 width;  // of y
} SwiGlu;

Error swiglu(const SwiGlu *a, i64 token) {
    i64 n = a->width;
    const float *gates = a->x + token * 2 * n, *ups = gates + n;
    float *y = a->y + token * n;
    for (i64 i = 0; i < n; i += LANES) {
        Floats gate = load(gates, i, n);
        store(y, i, n, gate / (1 + exponential(-gate)) * load(ups, i, n));
    }
    return NULL;
}

typedef struct {
    Rows updates;
    char *cache;  // [slots, heads, width]
    i64 format, slots;
    const void *indices;
    i64 index_width;
    double limit;  // on the size of a value
} Scatter;

Error scatter(const Scatter *a, i64 token) {
    i64 slot = a->index_width == 4 ? ((int32_t *)a->indices)[token] : ((i64 *)a->indices)[token];
    if (slot < 0 || slot >= a->slots) return "npu_scatter_nd_update_: an index is out of range.";
    i64 n = a->updates.width, format = a->format;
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
    float *scales;                 // each row's, found here, or if this is NULL:
    const float *factors, *zeros;  // each column's
} Quantize;

Error quantize(const Quantize *a, i64 token) {
    typedef int8_t Quantized __attribute__((vector_size(LANES)));
    i64 n = a->width;
    const float *x = a->x + token * n;
    Floats top = {0};  // compared as integers, by which NaN is the largest
    for (i64 i = 0; a->scales && i < n; i += LANES) {
        Ints size = (Ints)load(x, i, n) & INT32_MAX;
        top = choose(size > (Ints)top, (Floats)size, top);
    }
    float scale = any(top != top) ? NAN : max_lane(top) / 127;
    if (a->scales) a->scales[token] = scale;
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = a->scales ? load(x, i, n) / scale : load(x, i, n) * load(a->factors, i, n) + load(a->zeros, i, n);
        v = smaller(splat(127), larger(splat(-128), choose(v == v, v, splat(0))));
        Quantized y = __builtin_convertvector((Ints)(v + ROUNDER), Quantized);
        memcpy(a->y + token * n + i, &y, MIN(LANES, n - i));
    }
    return NULL;
}

// Matrix products. A weight is packed in panels of 16 columns, each a run of memory that is read in order:
// [K, 16] for float32 and float16, and [K / 2, 16, 2] for bfloat16 and int8, whose instructions like pairs.
// A tile, some rows by one or two panels, keeps its sums in registers. Each sum runs over k in order,
// whatever the tile, so a row's result never depends on the rest of the batch.

enum { PANEL = 2 * LANES, TILE_ROWS = 6, INTEGER_TILE_ROWS = 4, AHEAD = 8 * CACHE_LINE };

// For int8 weights, a row of x is rounded to int16, which multiplies faster than float32.
typedef struct {
    float scale, sum;
    uint32_t own_products;  // see `integer_tile`
    int16_t values[];       // followed by zeros, and room for a whole last vector
} IntegerRow;

typedef struct {
    const void *x;
    i64 format, k;
    const float *scales;  // per row, for int8 input; may be NULL
    char *rows;
    i64 row_size;
} ToIntegers;

INLINE void round_row(IntegerRow *row, const float *x, i64 n) {
    Floats top = {0}, sizes = {0}, sum = {0};
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = load(x, i, n), size = larger(v, -v);
        top = larger(top, size), sizes += size, sum += v;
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
    i64 n = a->k, i = 0;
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
    uint32_t total = sums[0] + sums[2] + sums[4] + sums[6];
    for (; i + 4 <= n; i += 4) total += (uint32_t)(x[i] * x[i + 2]) + x[i + 1] * x[i + 3];
    row->own_products = total;
    return NULL;
}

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

typedef struct {
    i64 row, column, expert;
    Bits own_products[2];  // of an int8 panel's columns; see `integer_tile`
    const char *panel;
    const char *ahead;  // what to prefetch meanwhile,
    i64 ahead_step;     // and how many bytes of it for each pair of k
} Tile;

INLINE i64 pair_size(enum Format format) { return 2 * PANEL * width_of(format); }
INLINE i64 panel_size(enum Format format, i64 k) { return (k + 1) / 2 * pair_size(format); }

// Eight columns of a panel, for the first or the second k of a pair.
INLINE Floats load_weights(enum Format format, const char *pair, int second, int half) {
    if (format == FLOAT32) return AT(pair + 64 * second + 32 * half);
    if (format == FLOAT16) return load_halves(pair + 32 * second + 16 * half);
    Bits both = *(Bits *)(pair + 32 * half);
    return (Floats)(second ? both & 0xffff0000 : both << 16);
}

INLINE void prefetch_pair(enum Format format, int panels, const char *ahead, i64 size) {
    UNROLL for (int panel = 0; panel < panels; panel++) UNROLL for (int i = 0; i < pair_size(format); i += CACHE_LINE)
        __builtin_prefetch(ahead + panel * size + i);
}

INLINE void float_tile(enum Format format, int rows, int panels, const Matmul *a, Tile t) {
    i64 k = a->k, n = a->n, size = panel_size(format, k);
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
    for (i64 i = 0; i < k / 4; i++, panel += 2 * pair_size(INT8))
        sums = multiply_add_pairs(load_pairs(panel + half * 16), load_pairs(panel + pair_size(INT8) + half * 16), sums);
    return sums;
}

INLINE Pairs pair_of(const IntegerRow *row, i64 i) { return (Pairs)((Ints){0} + ((int32_t *)row->values)[i]); }

INLINE void integer_tile(int rows, int panels, const Matmul *a, Tile t) {
    i64 i = 0, n = a->n, size = panel_size(INT8, a->k);
    const IntegerRow *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = (IntegerRow *)(a->x + (t.row + r) * a->row_size);
    Bits sums[TILE_ROWS][4] = {0};
    if (panels == 1) {
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2; j++)
            sums[r][j] = -t.own_products[j] - x[r]->own_products;
        for (i64 end = a->k / 4 * 2; i < end; i += 2, t.panel += 2 * pair_size(INT8), t.ahead += 2 * t.ahead_step) {
            __builtin_prefetch(t.ahead, 0, 3);
            Pairs w[4];
            UNROLL for (int j = 0; j < 4; j++) w[j] = load_pairs(t.panel + j * 16);
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int j = 0; j < 2; j++)
                sums[r][j] = multiply_add_pairs(pair_of(x[r], i) + w[2 + j], pair_of(x[r], i + 1) + w[j], sums[r][j]);
        }
    }
    for (i64 end = (a->k + 1) / 2; i < end; i++, t.panel += pair_size(INT8), t.ahead += t.ahead_step) {
        prefetch_pair(INT8, panels, t.ahead, size);
        Pairs w[4];
        UNROLL for (int j = 0; j < 2 * panels; j++) w[j] = load_pairs(t.panel + j / 2 * size + j % 2 * 16);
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
    i64 across = (a->n + 2 * PANEL - 1) / (2 * PANEL), size = panel_size(format, a->k);
    i64 first = item / across * a->block_rows;
    Group group = a->groups ? a->groups[item / across] : (Group){0, first, MIN(a->block_rows, a->m - first)};
    i64 rows = group.rows;
    Tile t = {.row = group.first_row, .column = item % across * 2 * PANEL, .expert = group.expert};
    t.panel = a->weight + (t.expert * across + item % across) * 2 * size;

    if (rows <= 2) {  // Memory sets the pace. Both panels go at once, to have enough sums under way.
        t.ahead = t.panel + AHEAD, t.ahead_step = pair_size(format);
        if (rows == 1) tile(format, 1, 2, a, t);
        if (rows == 2) tile(format, 2, 2, a, t);
        return;
    }
    i64 tallest = format == INT8 ? INTEGER_TILE_ROWS : TILE_ROWS, tiles = (rows + tallest - 1) / tallest;
    t.ahead_step = (pair_size(format) + tiles - 1) / tiles;  // each tile fetches its share of the next panel
    for (int panel = 0; panel < 2; panel++, t.panel += size, t.column += PANEL) {
        t.row = group.first_row, t.ahead = t.panel + size;
        for (int half = 0; format == INT8 && half < 2; half++) t.own_products[half] = own_products(t.panel, a->k, half);
        for (i64 i = 0, shortest = rows / tiles, longer = rows % tiles; i < tiles; i++) {
            i64 height = shortest + (i < longer);
            if (height == 2 && format == INT8) tile(format, 2, 1, a, t);
            if (height == 3) tile(format, 3, 1, a, t);
            if (height == 4) tile(format, 4, 1, a, t);
            if (height == 5 && format != INT8) tile(format, 5, 1, a, t);
            if (height == 6 && format != INT8) tile(format, 6, 1, a, t);
            t.row += height, t.ahead += t.ahead_step * (a->k / 2);
        }
    }
}

Error matmul_float32(const Matmul *a, i64 item) { return multiply(FLOAT32, a, item), NULL; }
Error matmul_float16(const Matmul *a, i64 item) { return multiply(FLOAT16, a, item), NULL; }
Error matmul_bfloat16(const Matmul *a, i64 item) { return multiply(BFLOAT16, a, item), NULL; }
Error matmul_int8(const Matmul *a, i64 item) { return multiply(INT8, a, item), NULL; }

// Mixtures of experts. Each token chooses k of them, and each choice becomes a row.

typedef struct {
    const i64 *group_list;
    i64 experts, are_counts;  // or else running totals
    Group *groups;            // room for the fewer of `experts` and `m`
    i64 m;
} FindGroups;

// Lists the experts that have rows, so that a decode step spends no jobs on all the others.
Error find_groups(const FindGroups *a, i64 only_item) {
    memset(a->groups, 0, MIN(a->experts, a->m) * sizeof(Group));
    for (i64 expert = 0, first = 0, count = 0; expert < a->experts; expert++) {
        i64 rows = a->group_list[expert] - (a->are_counts ? 0 : first);
        if (rows < 0 || rows > a->m - first) return "npu_grouped_matmul: group_list does not fit x.";
        if (rows) a->groups[count++] = (Group){expert, first, rows};
        first += rows;
    }
    return NULL;
}

// The indices of the k best scores, best first. The lower index wins a tie.
static void find_best(const float *scores, i64 n, int32_t *best, i64 k) {
    for (i64 i = 0; i < n; i++) {
        i64 place = MIN(i, k);
        for (; place > 0 && scores[i] > scores[best[place - 1]]; place--)
            if (place < k) best[place] = best[place - 1];
        if (place < k) best[place] = i;
    }
}

typedef struct {
    const float *x, *bias;  // the bias sways the choice, but not the weights
    i64 tokens, experts, k;
    float *weights;
    int32_t *ids, *row_idx;  // row_idx may be NULL
    i64 sigmoid, groups, top_groups, best_per_group;
    double gain, epsilon;
} Gating;

Error gating(const Gating *a, i64 token) {
    i64 n = a->experts, k = a->k, size = n / a->groups;
    const float *x = a->x + token * n, peak = peak_of(x, n);
    float scores[n], swayed[n], total = 0;
    for (i64 i = 0; i < n; i += LANES)
        store(scores, i, n, a->sigmoid ? 1 / (1 + exponential(-load(x, i, n))) : exponential(load(x, i, n) - peak));
    for (i64 i = 0; i < n; i++) total += scores[i];
    for (i64 i = 0; i < n; i++) swayed[i] = (scores[i] /= a->sigmoid ? 1 : total) + (a->bias ? a->bias[i] : 0);

    if (a->top_groups < a->groups) {
        float merits[a->groups];
        int32_t order[a->groups], best[2];
        for (i64 group = 0; group < a->groups; group++) {
            const float *own = swayed + group * size;
            find_best(own, size, best, a->best_per_group);
            merits[group] = own[best[0]] + (a->best_per_group == 2 ? own[best[1]] : 0);
        }
        find_best(merits, a->groups, order, a->groups);
        for (i64 dropped = a->top_groups; dropped < a->groups; dropped++)
            for (i64 i = 0; i < size; i++) swayed[order[dropped] * size + i] = -INFINITY;
    }
    int32_t *ids = a->ids + token * k;
    find_best(swayed, n, ids, k);
    float chosen = a->epsilon;
    for (i64 j = 0; j < k; j++) chosen += scores[ids[j]];
    for (i64 j = 0; j < k; j++) {
        a->weights[token * k + j] = scores[ids[j]] / (a->sigmoid ? chosen : 1) * (float)a->gain;
        if (a->row_idx) a->row_idx[token * k + j] = j * a->tokens + token;
    }
    return NULL;
}

typedef struct {
    const int32_t *ids;
    i64 choices, first_expert, experts;
    int32_t *places;  // each choice's row, or -1 if its expert is not among these
    i64 *counts;
} SortChoices;

Error sort_choices(const SortChoices *a, i64 only_item) {
    i64 starts[a->experts];
    memset(a->counts, 0, sizeof starts);
    for (i64 i = 0; i < a->choices; i++) {
        i64 expert = a->ids[i] - a->first_expert;
        a->places[i] = expert >= 0 && expert < a->experts ? a->counts[expert]++ : -1;
    }
    for (i64 expert = 0, total = 0; expert < a->experts; total += a->counts[expert++]) starts[expert] = total;
    for (i64 i = 0; i < a->choices; i++)
        if (a->places[i] >= 0) a->places[i] += starts[a->ids[i] - a->first_expert];
    return NULL;
}

typedef struct {
    const char *x;
    char *rows;
    const int32_t *places;
    i64 k, row_size;
} Permute;

Error permute(const Permute *a, i64 token) {
    for (const int32_t *place = a->places + token * a->k, *end = place + a->k; place < end; place++)
        if (*place >= 0) memcpy(a->rows + *place * a->row_size, a->x + token * a->row_size, a->row_size);
    return NULL;
}

typedef struct {
    const float *rows, *weights;
    const int32_t *places;
    float *y;
    i64 count, k, width;
} Unpermute;

Error unpermute(const Unpermute *a, i64 token) {
    i64 n = a->width;
    float *y = memset(a->y + token * n, 0, n * sizeof(float));
    for (i64 choice = token * a->k; choice < (token + 1) * a->k; choice++) {
        i64 place = a->places[choice];
        float weight = a->weights[choice];
        if (weight == 0) continue;
        if (place < 0 || place >= a->count) return "npu_moe_token_unpermute: sorted_indices is out of range.";
        const float *row = a->rows + place * n;
        for (i64 i = 0; i < n; i += LANES) store(y, i, n, load(y, i, n) + weight * load(row, i, n));
    }
    return NULL;
}

// Attention. The queries of a request that share a KV head are its rows: token by token, head by head.
// A band of rows meets the keys a chunk at a time, keeping for each row the largest score so far, the sum
// of the weights and the weighted sum of the values. So memory does not grow with the context.

enum { CHUNK = 32, STRIP = 3 * LANES, BAND = 4 * STRIP, QUAD = LANES / 2, FEW_ROWS = 3 * QUAD };
static const float NO_SCORE = -1e30f;  // finite, so that a row that sees no key makes no NaN

typedef struct {
    Rows query;
    const char *keys, *values;  // [slots, kv_heads, width]
    float *out;
    i64 format, slots, kv_heads, tokens, requests;
    const i64 *query_ends, *kv_lengths;  // kv_lengths are running totals too, when there is no table
    const int32_t *table;
    i64 table_width, block_size, causal;
    double scale;
} Attention;

typedef struct {
    const Attention *call;
    i64 request, kv_head, group;
    i64 first_token, tokens, first_slot, length;  // of the request
    i64 first_row, rows;
} Band;

// How many keys a row of the band sees. The causal mask is aligned to the last key.
INLINE i64 visible(const Band *b, i64 row) {
    return b->call->causal ? b->length - b->tokens + (b->first_row + row) / b->group + 1 : b->length;
}

INLINE i64 token_of(const Band *b, i64 row) { return b->first_token + (b->first_row + row) / b->group; }
INLINE i64 head_of(const Band *b, i64 row) { return b->kv_head * b->group + (b->first_row + row) % b->group; }

INLINE const float *query_of(const Band *b, i64 row) {
    return row_of(&b->call->query, token_of(b, row), head_of(b, row));
}

INLINE float *out_of(const Band *b, i64 row) {
    const Rows *query = &b->call->query;
    return b->call->out + (token_of(b, row) * query->heads + head_of(b, row)) * query->width;
}

// Where a chunk's keys are in the cache, in bytes. Returns how many there are.
static i64 locate(const Band *b, i64 start, i64 end, i64 places[CHUNK]) {
    const Attention *a = b->call;
    i64 count = MAX(0, MIN(CHUNK, end - start)), head_size = a->query.width * width_of(a->format);
    for (i64 i = 0; i < count;) {
        i64 slot = b->first_slot + start + i, run = count - i;
        if (a->table) {
            i64 block = (start + i) / a->block_size, within = (start + i) % a->block_size;
            slot = a->table[b->request * a->table_width + block] * a->block_size + within;
            run = MIN(run, a->block_size - within);
        }
        while (run--) places[i++] = (slot++ * a->kv_heads + b->kv_head) * head_size;
    }
    return count;
}

INLINE void prefetch_key(const Band *b, i64 place, i64 size) {
    for (i64 byte = 0; byte < size; byte += CACHE_LINE) {
        __builtin_prefetch(b->call->keys + place + byte);
        __builtin_prefetch(b->call->values + place + byte);
    }
}

// Decoding: up to four rows, so a vector runs along a head, and the cache is read where it lies.
// A vector of scores holds the four rows' for one key, and then for the next.
INLINE void attend_quad(enum Format format, int rows, const Band *b) {
    const char *keys = b->call->keys, *values = b->call->values;
    i64 n = b->call->query.width, padded = ROUND_UP(n, 2 * LANES), end = visible(b, rows - 1);
    float queries[padded / LANES][QUAD][LANES], outs[QUAD][padded];
    Floats top = splat(NO_SCORE), total = {0};
    Ints seen = {0};
    i64 places[CHUNK], later[CHUNK], more = locate(b, 0, end, later);
    for (i64 key = 0; key < more; key++) prefetch_key(b, later[key], n * width_of(format));
    memset(outs, 0, sizeof outs);
    for (int row = 0; row < rows; row++) {
        const float *query = query_of(b, row), scale = b->call->scale;
        for (i64 i = 0; i < n; i += LANES) AT(queries[i / LANES][row]) = load(query, i, n) * scale;
        seen[row] = visible(b, row), seen[QUAD + row] = seen[row] - 1;
    }
    for (i64 start = 0; start < end; start += CHUNK) {
        i64 count = more;
        memcpy(places, later, sizeof places);
        more = locate(b, start + CHUNK, end, later);
        float weights[CHUNK][QUAD];
        Floats old_top = top;
        for (i64 key = 0; key < count; key += 2) {
            for (i64 i = key; i < MIN(key + 2, more); i++) prefetch_key(b, later[i], n * width_of(format));
            const char *first = keys + places[key], *second = keys + places[MIN(key + 1, count - 1)];
            Floats products[LANES] = {0};
            for (i64 i = 0; i < n; i += LANES) {
                Floats two[2] = {load_as(format, first, i, n), load_as(format, second, i, n)};
                UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++) {
                    Floats *product = products + j * QUAD + row;
                    *product = multiply_add(AT(queries[0][row] + i * QUAD), two[j], *product);
                }
            }
            AT(weights[key]) = choose(seen > (int)(start + key), sum_each(products), splat(-INFINITY));
            top = larger(AT(weights[key]), top);
        }
        top = larger(top, (Floats){top[4], top[5], top[6], top[7], top[0], top[1], top[2], top[3]});
        Floats shrink = exponential(old_top - top);
        total *= shrink;
        for (i64 key = 0; key < count; key += 2) total += AT(weights[key]) = exponential(AT(weights[key]) - top);
        for (i64 i = 0; i < n; i += 2 * LANES) {
            Floats sums[QUAD][2];
            UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++)
                sums[row][j] = AT(outs[row] + i + j * LANES) * shrink[row];
            for (i64 key = 0; key < count; key++) UNROLL for (int j = 0; j < 2; j++) {
                Floats value = load_as(format, values + places[key], i + j * LANES, n);
                UNROLL for (int row = 0; row < rows; row++)
                    sums[row][j] = multiply_add(splat(weights[key][row]), value, sums[row][j]);
            }
            UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++)
                AT(outs[row] + i + j * LANES) = sums[row][j];
        }
    }
    for (int row = 0; row < rows; row++) {
        float sum = total[row] + total[QUAD + row], inverse = sum ? 1 / sum : 0, *out = out_of(b, row);
        for (i64 i = 0; i < n; i += LANES) store(out, i, n, AT(outs[row] + i) * inverse);
    }
}

INLINE void attend_few_as(enum Format format, Band b) {
    for (; b.rows > 0; b.rows -= QUAD, b.first_row += QUAD) {
        if (b.rows == 1) attend_quad(format, 1, &b);
        else if (b.rows == 2) attend_quad(format, 2, &b);
        else if (b.rows == 3) attend_quad(format, 3, &b);
        else attend_quad(format, QUAD, &b);
    }
}

static void attend_few(const Band *b) {
    if (b->call->format == FLOAT16) attend_few_as(FLOAT16, *b);  // the default gets code of its own
    else attend_few_as(b->call->format, *b);
}

// The chunk from `start` as float32 [CHUNK, pitch], with zeros from `end` on. It prefetches the next.
static void gather(const Band *b, i64 start, i64 end, i64 pitch, float *keys, float *values) {
    const Attention *a = b->call;
    i64 places[CHUNK], later[CHUNK], n = a->query.width, format = a->format;
    i64 count = locate(b, start, end, places), more = locate(b, start + CHUNK, end, later);
    for (i64 key = 0; key < count; key++, keys += pitch, values += pitch) {
        if (key < more) prefetch_key(b, later[key], n * width_of(format));
        const char *own_key = a->keys + places[key], *own_value = a->values + places[key];
        for (i64 i = 0; i < n; i += LANES)
            AT(keys + i) = load_as(format, own_key, i, n), AT(values + i) = load_as(format, own_value, i, n);
    }
    memset(keys, 0, (CHUNK - count) * pitch * sizeof(float));
    memset(values, 0, (CHUNK - count) * pitch * sizeof(float));
}

typedef Floats Strip[STRIP / LANES];  // one number for each of 24 rows

// sums[i] += x[i * across + j * along] * strips[j], for four i and `count` j.
INLINE void strip_tile(Strip sums[4], const float *x, i64 across, i64 along, const Strip *strips, i64 count) {
    for (i64 j = 0; j < count; j++) UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++)
        sums[i][v] = multiply_add(splat(x[i * across + j * along]), strips[j][v], sums[i][v]);
}

// Prefill: many rows, so a vector runs across them, and the softmax needs no sums within a vector.
static void attend_many(const Band *b) {
    i64 n = b->call->query.width, padded = ROUND_UP(n, 4), strips = (b->rows + STRIP - 1) / STRIP;
    Strip queries[strips][n] __attribute__((aligned(CACHE_LINE)));
    Strip outs[strips][padded] __attribute__((aligned(CACHE_LINE)));
    Strip tops[strips], totals[strips];
    i64 pitch = ROUND_UP(n, LANES);
    float keys[CHUNK * pitch] __attribute__((aligned(CACHE_LINE)));
    float values[CHUNK * pitch] __attribute__((aligned(CACHE_LINE)));
    int32_t seen[strips][STRIP];
    memset(outs, 0, sizeof outs);
    memset(totals, 0, sizeof totals);
    for (i64 row = 0; row < strips * STRIP; row++) {
        i64 real = MIN(row, b->rows - 1), s = row / STRIP, lane = row % STRIP;
        const float *query = query_of(b, real), scale = b->call->scale;
        for (i64 i = 0; i < n; i++) ((float *)queries[s][i])[lane] = query[i] * scale;
        ((float *)tops[s])[lane] = NO_SCORE, seen[s][lane] = visible(b, real);
    }
    for (i64 start = 0, end = visible(b, b->rows - 1); start < end; start += CHUNK) {
        gather(b, start, end, pitch, keys, values);
        for (i64 s = 0; s < strips; s++) {
            i64 count = MIN(CHUNK, ROUND_UP(seen[s][STRIP - 1] - start, 4));
            if (count <= 0) continue;
            Strip weights[CHUNK] __attribute__((aligned(CACHE_LINE))), shrink;
            for (i64 key = 0; key < count; key += 4) {
                Strip sums[4] = {0};
                strip_tile(sums, keys + key * pitch, pitch, 1, queries[s], n);
                UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++)
                    weights[key + i][v] = sums[i][v];
            }
            for (i64 key = MAX(0, seen[s][0] - start); key < count; key++) UNROLL for (int v = 0; v < 3; v++) {
                Ints sees = *(Ints *)(seen[s] + v * LANES) > (int)(start + key);
                weights[key][v] = choose(sees, weights[key][v], splat(-INFINITY));
            }
            for (int v = 0; v < 3; v++) {
                Floats top = tops[s][v], total = {0};
                for (i64 key = 0; key < count; key++) top = larger(weights[key][v], top);
                for (i64 key = 0; key < count; key++) total += weights[key][v] = exponential(weights[key][v] - top);
                shrink[v] = exponential(tops[s][v] - top);
                tops[s][v] = top, totals[s][v] = totals[s][v] * shrink[v] + total;
            }
            for (i64 d = 0; d < padded; d += 4) {
                Strip sums[4], *out = outs[s] + d;
                UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++)
                    sums[i][v] = out[i][v] * shrink[v];
                strip_tile(sums, values + d, 1, pitch, weights, count);
                UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++) out[i][v] = sums[i][v];
            }
        }
    }
    for (i64 row = 0; row < b->rows; row++) {
        i64 s = row / STRIP, lane = row % STRIP;
        float total = ((float *)totals[s])[lane], inverse = total ? 1 / total : 0, *out = out_of(b, row);
        for (i64 i = 0; i < n; i++) out[i] = ((float *)outs[s][i])[lane] * inverse;
    }
}

// A graph's update() changes the lengths and its user the table, so they are checked on every run.
Error check_attention(const Attention *a, i64 only_item) {
    if (a->query_ends[a->requests - 1] != a->tokens) return "Attention: the last query length must be T.";
    for (i64 r = 0; r < a->requests; r++) {
        i64 length = a->kv_lengths[r], least = a->table || r == 0 ? 0 : a->kv_lengths[r - 1];
        if (a->query_ends[r] < (r ? a->query_ends[r - 1] : 0))
            return "Attention: query lengths must be running totals.";
        if (length < least || length > (a->table ? a->table_width * a->block_size : a->slots))
            return "Attention: a KV length does not fit the keys or the block table.";
        for (i64 i = 0; a->table && i * a->block_size < length; i++) {
            i64 block = a->table[r * a->table_width + i];
            if (block < 0 || block * a->block_size >= a->slots) return "Attention: a block id is out of range.";
        }
    }
    return NULL;
}

// An item is a token and a KV head, and does the bands that begin at that token: most have none.
// So the number of items is known at capture, although the lengths are not.
Error attention(const Attention *a, i64 item) {
    i64 token = item / a->kv_heads, r = 0;
    for (i64 last = a->requests - 1; r < last;) {
        i64 middle = (r + last) / 2;
        if (a->query_ends[middle] > token) last = middle;
        else r = middle + 1;
    }
    Band b = {.call = a, .request = r, .kv_head = item % a->kv_heads, .group = a->query.heads / a->kv_heads};
    b.first_token = r ? a->query_ends[r - 1] : 0, b.tokens = a->query_ends[r] - b.first_token;
    b.first_slot = r && !a->table ? a->kv_lengths[r - 1] : 0, b.length = a->kv_lengths[r] - b.first_slot;
    i64 row = (token - b.first_token) * b.group;
    for (b.first_row = ROUND_UP(row, BAND); b.first_row < row + b.group; b.first_row += BAND) {
        b.rows = MIN(BAND, b.tokens * b.group - b.first_row);
        (b.rows <= FEW_ROWS ? attend_few : attend_many)(&b);
    }
    return NULL;
}

// Sampling. An item is a row.

typedef struct {
    const uint32_t (*seeds)[2];
    float *noise;
    i64 width;
} Gumbel;

INLINE Bits scramble(Bits x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

// -ln(-ln(1 - v)) for a uniform v. The winners come from v near 0, where float32 is finest.
Error gumbel(const Gumbel *a, i64 row) {
    i64 n = a->width;
    float *noise = a->noise + row * n;
    Bits low = (Bits){0} + a->seeds[row][0], high = (Bits){0} + a->seeds[row][1];
    Bits first = scramble(low ^ scramble(high + 1)), second = scramble(high ^ scramble(first + 1));
    for (i64 i = 0; i < n; i += LANES) {
        Bits bits = scramble(scramble((Bits)LANE + (uint32_t)i + first) ^ second);
        Floats v = smaller((__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
        Floats u = 1 - v, rounded_away = v - (1 - u);
        store(noise, i, n, rounded_away - logarithm(u));
    }
    for (i64 i = 0; i < n; i += LANES) store(noise, i, n, -logarithm(load(noise, i, n)));
    return NULL;
}

// An integer that sorts as its float does, and back again.
INLINE Bits sort_key(Floats v) { return (Bits)(v + 0) ^ ((Bits)((Ints)(v + 0) >> 31) | 0x80000000); }
INLINE float from_sort_key(uint32_t key) { return ((Floats)(Bits){key >> 31 ? key ^ 0x80000000 : ~key})[0]; }

// Spends `budget` on the weights of a row's values, lowest value first, and returns the first value that
// it cannot pay for in full. Instead of a sort, three histograms find its key, some bits at a time.
static float find_cut(const float *x, const float *weights, i64 n, double *budget) {
    enum { DIGIT = 11, BINS = 1 << DIGIT };
    uint32_t key = 0, known = 0;
    for (int shift = 2 * DIGIT; shift >= 0; known |= (BINS - 1u) << shift, shift -= DIGIT) {
        double bins[BINS] = {0};
        for (i64 i = 0; i < n; i += LANES) {
            Bits keys = sort_key(load(x, i, n));
            Floats own = choose((keys & known) == key, load(weights, i, n), splat(0));
            if (!any(own > 0)) continue;
            UNROLL for (int lane = 0; lane < LANES; lane++) bins[keys[lane] >> shift & (BINS - 1)] += own[lane];
        }
        uint32_t bin = 0, last = BINS - 1;
        while (last > 0 && bins[last] == 0) last--;
        while (bin < last && bins[bin] <= *budget) *budget -= bins[bin++];
        key |= bin << shift;
    }
    return from_sort_key(key);
}

typedef struct {
    const float *x, *p;  // p or k may be NULL
    const int32_t *k;
    float *y;
    i64 width;
} TopKTopP;

Error top_k_top_p(const TopKTopP *a, i64 row) {
    i64 n = a->width, k = a->k ? a->k[row] : n;
    if (k < 1) return "npu_top_k_top_p: k is out of range.";
    const float *x = a->x + row * n, p = a->p ? a->p[row] : 1, peak = peak_of(x, n);
    float *y = a->y + row * n, cut = -INFINITY;  // y holds the weights meanwhile
    if (!isfinite(peak)) return memcpy(y, x, n * sizeof(float)), NULL;

    if (k < n) {  // The peaks of k stretches are k values, so none below them all need be counted.
        float floor = peak;
        for (i64 i = 0; i < k; i++) floor = fminf(floor, peak_of(x + i * (n / k), n / k));
        Ints counted = {0};
        for (i64 i = 0; i < n; i += LANES) {
            Ints counts = (load(x, i, n) >= floor) & (LANE < (int)(n - i));
            store(y, i, n, choose(counts, splat(1), splat(0))), counted -= counts;
        }
        double surplus = -k;
        for (int lane = 0; lane < LANES; lane++) surplus += counted[lane];
        cut = find_cut(x, y, n, &surplus);
    }
    double ties = 0;  // how many of the values that equal the cut are rejected too
    if (p < 1) {
        double total = 0;
        for (i64 i = 0; i < n; i += LANES) {
            Ints kept = (load(x, i, n) >= cut) & (LANE < (int)(n - i));
            Floats weights = any(kept) ? choose(kept, exponential(load(x, i, n) - peak), splat(0)) : splat(0);
            store(y, i, n, weights), total += sum_lanes(weights);
        }
        double budget = total * (1 - p);
        cut = find_cut(x, y, n, &budget);
        ties = budget / exponential(splat(cut - peak))[0];
    }
    for (i64 i = 0; i < n; i += LANES) store(y, i, n, choose(load(x, i, n) < cut, splat(-INFINITY), load(x, i, n)));
    for (i64 i = 0, previous = -1; ties >= 1 && i < n; i++) {  // each goes only once another is found
        if (x[i] != cut) continue;
        if (previous >= 0) y[previous] = -INFINITY, ties--;
        previous = i;
    }
    return NULL;
}

typedef struct {
    const float *x;
    i64 stride, width;
    float *values;
    i64 *indices;
} ArgMax;

// The first NaN, or else the first of the largest. Vectors find the stretch that holds it.
Error argmax(const ArgMax *a, i64 row) {
    enum { STRETCH = 32 * LANES };
    const float *x = a->x + row * a->stride;
    i64 n = a->width, best = 0;
    for (i64 start = 0; start < n && !isnan(x[best]); start += STRETCH) {
        if (start + STRETCH <= n) {
            Ints lower = ~(Ints){0};
            for (i64 i = start; i < start + STRETCH; i += LANES) lower &= AT(x + i) <= x[best];
            if (!any(~lower)) continue;
        }
        for (i64 i = start; i < MIN(start + STRETCH, n) && !isnan(x[best]); i++)
            if (!(x[i] <= x[best])) best = i;
    }
    a->values[row] = x[best], a->indices[row] = best;
    return NULL;
}

// Running a list of calls. Each thread has its own share of a call's jobs, so it reads memory in order;
// when that is done it takes from the others' shares. A call ends when its jobs are done, not when every
// thread has arrived, so a thread that has lost its core to another process holds up one job at most.
// Jobs are numbered on through the whole list, which is why no counter is ever reset.

typedef struct {
    Error (*kernel)(const void *arguments, i64 item);
    i64 items, items_per_job, words;
    i64 arguments[];
} Call;

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic i64 value;
} Counter;

// The next job of a share that runs from `first` to `end`, or -1.
INLINE i64 claim(Counter *next, i64 first, i64 end) {
    i64 value = atomic_load(&next->value);
    while (MAX(value, first) < end)
        if (atomic_compare_exchange_weak(&next->value, &value, MAX(value, first) + 1)) return MAX(value, first);
    return -1;
}

static void work(const Call *call, const Call *end, int me, int threads, Counter *next, Counter *done,
                 _Atomic Error *error) {
    for (i64 base = 0; call < end; call = (Call *)(call->arguments + call->words)) {
        i64 jobs = (call->items + call->items_per_job - 1) / call->items_per_job, mine = 0;
        // A lone job is always the first thread's, which keeps a run of small calls in one core's cache.
        for (int i = 0; i < (jobs > 1 ? threads : me == 0); i++) {
            int share = (me + i) % threads;
            i64 first = base + (jobs * share + threads - 1) / threads;
            i64 last = base + (jobs * (share + 1) + threads - 1) / threads;
            for (i64 job; (job = claim(next + share, first, last)) >= 0; mine++) {
                i64 item = (job - base) * call->items_per_job, stop = MIN(item + call->items_per_job, call->items);
                for (Error failure; item < stop && !*error; item++)
                    if ((failure = call->kernel(call->arguments, item))) *error = failure;
            }
        }
        if (mine) atomic_fetch_add(&done->value, mine);
        base += jobs;
        for (int spins = 0; atomic_load(&done->value) < base; spins++) {
            if (spins < 2000) relax();
            else sched_yield();
        }
    }
}

Error run(const char *calls, i64 size, int threads) {
    const Call *first = (Call *)calls, *end = (Call *)(calls + size);
    if ((Call *)(first->arguments + first->words) == end && first->items <= first->items_per_job) threads = 1;
    Counter next[threads], done = {0};
    _Atomic Error error = NULL;
    memset(next, 0, sizeof next);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (threads > 1)
    work(first, end, omp_get_thread_num(), threads, next, &done, &error);
#else
    work(first, end, 0, 1, next, &done, &error);
#endif
    return error;
}
