// Sampling. An item is a row.

#include "functions.h"
#include "rows.h"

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

// -ln(-ln(1 - v)) for a uniform v. The largest noise comes from v near 0, where float32 is most precise.
Error gumbel(const Gumbel *a, i64 row) {
    i64 n = a->width;
    float *noise = a->noise + row * n;
    Bits low = (Bits){0} + a->seeds[row][0];
    Bits high = (Bits){0} + a->seeds[row][1];
    Bits first = scramble(low ^ scramble(high + 1));
    Bits second = scramble(high ^ scramble(first + 1));
    for (i64 i = 0; i < n; i += LANES) {
        Bits bits = scramble(scramble((Bits)LANE + (uint32_t)i + first) ^ second);
        Floats v = smaller((__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
        Floats u = 1 - v;
        Floats rounded_away = v - (1 - u);
        store(noise, i, n, rounded_away - logarithm(u));
    }
    for (i64 i = 0; i < n; i += LANES) store(noise, i, n, -logarithm(load(noise, i, n)));
    return NULL;
}

// An integer that sorts as its float does, and back again.
INLINE Bits sort_key(Floats v) { return (Bits)(v + 0) ^ ((Bits)((Ints)(v + 0) >> 31) | 0x80000000); }
INLINE float from_sort_key(uint32_t key) { return ((Floats)(Bits){key >> 31 ? key ^ 0x80000000 : ~key})[0]; }

// Sums the weights of a row's values, lowest value first, and returns the first value at which the sum
// exceeds `budget`. Instead of a sort, three histograms find its key, some bits at a time.
static float find_cut(const float *x, const float *weights, i64 n, double *budget) {
    enum { DIGIT = 11, BINS = 1 << DIGIT };
    uint32_t key = 0;
    uint32_t known = 0;
    for (int shift = 2 * DIGIT; shift >= 0; known |= (BINS - 1u) << shift, shift -= DIGIT) {
        double bins[BINS] = {0};
        for (i64 i = 0; i < n; i += LANES) {
            Bits keys = sort_key(load(x, i, n));
            Floats own = choose((keys & known) == key, load(weights, i, n), splat(0));
            if (!any(own > 0)) continue;
            UNROLL for (int lane = 0; lane < LANES; lane++) bins[keys[lane] >> shift & (BINS - 1)] += own[lane];
        }
        uint32_t bin = 0;
        uint32_t last = BINS - 1;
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
    i64 n = a->width;
    i64 k = a->k ? a->k[row] : n;
    if (k < 1) return "npu_top_k_top_p: k is out of range.";
    const float *x = a->x + row * n;
    const float p = a->p ? a->p[row] : 1;
    const float peak = peak_of(x, n);
    float *y = a->y + row * n;  // it holds the weights meanwhile
    float cut = -INFINITY;
    if (!isfinite(peak)) {  // a row that is not finite stays so
        memcpy(y, x, n * sizeof(float));
        return NULL;
    }

    if (k < n) {  // The maxima of k ranges are k values, so no value below all of them needs to be counted.
        float floor = peak;
        for (i64 i = 0; i < k; i++) floor = fminf(floor, peak_of(x + i * (n / k), n / k));
        Ints counted = {0};
        for (i64 i = 0; i < n; i += LANES) {
            Ints counts = (load(x, i, n) >= floor) & (LANE < (int)(n - i));
            store(y, i, n, choose(counts, splat(1), splat(0)));
            counted -= counts;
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
            store(y, i, n, weights);
            total += sum_lanes(weights);
        }
        double budget = total * (1 - p);
        cut = find_cut(x, y, n, &budget);
        ties = budget / exponential(splat(cut - peak))[0];
    }
    for (i64 i = 0; i < n; i += LANES) store(y, i, n, choose(load(x, i, n) < cut, splat(-INFINITY), load(x, i, n)));
    for (i64 i = 0, previous = -1; ties >= 1 && i < n; i++) {  // each is rejected only after another is found
        if (x[i] != cut) continue;
        if (previous >= 0) {
            y[previous] = -INFINITY;
            ties--;
        }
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

// The first NaN, or else the first of the largest. Vectors skip most of the values before it.
Error argmax(const ArgMax *a, i64 row) {
    const float *x = a->x + row * a->stride;
    const float peak = peak_of(x, a->width);
    i64 best = 0;
    while (best + LANES < a->width && !any((AT(x + best) == peak) | (AT(x + best) != AT(x + best)))) best += LANES;
    while (x[best] != peak && !isnan(x[best])) best++;
    a->values[row] = x[best];
    a->indices[row] = best;
    return NULL;
}
