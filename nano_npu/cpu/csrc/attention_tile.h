// Attention for a few rows: a vector runs along a head, and the cache is read in place.

#pragma once

#include "attention.h"

enum { AT_ONCE = MIN(DECODE_ROWS, 4) };  // rows; each count gets code of its own, which takes time to compile

// A row's attention over some of its keys.
typedef struct {
    float top, total;  // the largest score, and the sum of the weights
    float sum[];       // of the weighted values
} Partial;

enum { PARTIAL_SCALARS = sizeof(Partial) / sizeof(float) };

INLINE i64 partial_floats(i64 n) { return PARTIAL_SCALARS + n; }

INLINE Partial *partial_at(const void *first, i64 i, i64 n) {
    return (Partial *)((float *)first + i * partial_floats(n));
}

INLINE void clear_partials(float *partials, i64 count, i64 n) {
    memset(partials, 0, count * partial_floats(n) * sizeof(float));
    for (i64 i = 0; i < count; i++) partial_at(partials, i, n)->top = NO_SCORE;
}

// A row's result, from `count` partials that lie `apart` partials apart.
static void merge(float *out, i64 n, const Partial *first, i64 count, i64 apart) {
    float top = NO_SCORE;
    float total = 0;
    float weights[count];
    for (i64 j = 0; j < count; j++) top = fmaxf(top, partial_at(first, j * apart, n)->top);
    for (i64 j = 0; j < count; j++) {
        const Partial *partial = partial_at(first, j * apart, n);
        weights[j] = expf(partial->top - top);
        total += weights[j] * partial->total;
    }
    float inverse = total ? 1 / total : 0;
    for (i64 i = 0; i < n; i += LANES) {
        Floats sum = {0};
        for (i64 j = 0; j < count; j++) sum += weights[j] * load(partial_at(first, j * apart, n)->sum, i, n);
        store(out, i, n, sum * inverse);
    }
}

typedef struct {
    int rows;
    int have_own_keys;  // whether each row has the next KV head, or all share one
    i64 head_offset;    // bytes from a chunk's places to the first row's KV head
    const float *queries[AT_ONCE];
    i64 visible[AT_ONCE];
    float *partials;
} FewRows;

typedef struct {
    i64 start, count;
    i64 places[CHUNK];
    i64 next;  // the place of the key after these, or of their first if there is none
} KeyChunk;

INLINE KeyChunk find_chunk(const Band *b, i64 start, i64 end) {
    KeyChunk chunk;
    i64 later[CHUNK];
    chunk.start = start;
    chunk.count = locate(b, start, end, chunk.places);
    chunk.next = locate(b, start + CHUNK, MIN(end, start + CHUNK + 1), later) ? later[0] : chunk.places[0];
    return chunk;
}

// What to prefetch meanwhile: for each key, `size` bytes, each time `step` further on.
typedef struct {
    i64 place, step, size;
} Ahead;

// The lower half of a vector of scores holds each row's for one key, and the upper half for the next key.
// `bound` is the head size, or NO_END if that is whole pairs of vectors.
INLINE void attend_tile(enum Format format, i64 bound, int rows, int have_own_keys, const Attention *a,
                        const FewRows *few, const KeyChunk *chunk, Ahead ahead) {
    i64 n = a->query.width;
    i64 head_size = n * width_of(format);
    i64 count = chunk->count;
    const char *keys = a->keys + few->head_offset;
    const char *values = a->values + few->head_offset;
    const float scale = a->scale;
    Floats old_top = splat(NO_SCORE);
    Ints seen = {0};
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++) {
        old_top[j * DECODE_ROWS + row] = partial_at(few->partials, row, n)->top;
        seen[j * DECODE_ROWS + row] = few->visible[row] - chunk->start - j;
    }

    float weights[CHUNK][DECODE_ROWS];
    Floats top = old_top;
    for (i64 key = 0; key < count; key += 2) {
        UNROLL for (int j = 0; j < 2; j++) prefetch(a->keys + ahead.place + (key + j) * ahead.step, ahead.size);
        const char *pair[2] = {keys + chunk->places[key], keys + chunk->places[MIN(key + 1, count - 1)]};
        Floats products[LANES] = {0};
        for (i64 i = 0; i < n; i += LANES) UNROLL for (int j = 0; j < 2; j++) {
            Floats k;
            UNROLL for (int row = 0; row < rows; row++) {
                if (row == 0 || have_own_keys) k = load_as(format, pair[j] + row * head_size, i, bound);
                Floats *product = products + j * DECODE_ROWS + row;
                *product = multiply_add(load(few->queries[row], i, bound), k, *product);
            }
        }
        Ints sees = in_window(a, seen - (int)key);
        AT(weights[key]) = choose(sees, sum_each(products) * scale, splat(-INFINITY));
        top = larger(AT(weights[key]), top);
    }

    top = larger(top, swap_halves(top));
    Floats shrink = exponential(old_top - top);
    Floats total = {0};
    for (i64 key = 0; key < count; key += 2) total += AT(weights[key]) = exponential(AT(weights[key]) - top);
    total += swap_halves(total);
    UNROLL for (int row = 0; row < rows; row++) {
        Partial *partial = partial_at(few->partials, row, n);
        partial->top = top[row];
        partial->total = partial->total * shrink[row] + total[row];
    }

    const char *later = a->values + ahead.place;
    i64 fetches = (CHUNK * 2 * LANES + n - 1) / n;  // in each pass of this loop
    for (i64 i = 0; i < n; i += 2 * LANES, later += fetches * ahead.step) {
        Floats sums[AT_ONCE][2];
        UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++)
            sums[row][j] = load(partial_at(few->partials, row, n)->sum, i + j * LANES, bound) * shrink[row];
        for (i64 key = 0; key < count; key++) UNROLL for (int j = 0; j < 2; j++) {
            Floats v;
            if (j == 0 && key < fetches) prefetch(later + key * ahead.step, ahead.size);
            UNROLL for (int row = 0; row < rows; row++) {
                const char *value = values + chunk->places[key] + row * head_size;
                if (row == 0 || have_own_keys) v = load_as(format, value, i + j * LANES, bound);
                sums[row][j] = multiply_add(splat(weights[key][row]), v, sums[row][j]);
            }
        }
        UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++)
            store(partial_at(few->partials, row, n)->sum, i + j * LANES, bound, sums[row][j]);
    }
}

INLINE void attend_chunk_as(enum Format format, i64 bound, const Attention *a, const FewRows *few,
                            const KeyChunk *chunk, Ahead ahead) {
    if (few->have_own_keys) attend_tile(format, bound, AT_ONCE, 1, a, few, chunk, ahead);
    else if (few->rows == AT_ONCE) attend_tile(format, bound, AT_ONCE, 0, a, few, chunk, ahead);
    else if (few->rows == 1) attend_tile(format, bound, 1, 0, a, few, chunk, ahead);
    else if (few->rows == 2) attend_tile(format, bound, 2, 0, a, few, chunk, ahead);
    else if (AT_ONCE > 3) attend_tile(format, bound, 3, 0, a, few, chunk, ahead);
}

// Adds a chunk of keys to the rows' partials. The usual formats and head sizes get code of their own.
static void attend_chunk(const Attention *a, const FewRows *few, const KeyChunk *chunk, Ahead ahead) {
    int is_whole = a->query.width % (2 * LANES) == 0;
    if (is_whole && a->format == FLOAT16) attend_chunk_as(FLOAT16, NO_END, a, few, chunk, ahead);
    else if (is_whole && a->format == BFLOAT16) attend_chunk_as(BFLOAT16, NO_END, a, few, chunk, ahead);
    else attend_chunk_as(a->format, a->query.width, a, few, chunk, ahead);
}
