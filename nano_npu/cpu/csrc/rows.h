// Reading and writing rows of any length and format, a vector at a time.

#pragma once

#include "vector.h"

// [tokens, heads, width], perhaps a slice of a wider tensor. It must match `Rows` in native.py.
typedef struct {
    const float *data;
    i64 token_stride, head_stride, heads, width;
} Rows;

INLINE i64 place_of(const Rows *rows, i64 token, i64 head) {
    return token * rows->token_stride + head * rows->head_stride;
}

INLINE const float *row_of(const Rows *rows, i64 token, i64 head) { return rows->data + place_of(rows, token, head); }

// Element i of an array of int32 or int64.
INLINE i64 index_at(const void *indices, i64 width, i64 i) {
    return width == 4 ? ((int32_t *)indices)[i] : ((i64 *)indices)[i];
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

static const i64 NO_END = INT64_MAX;  // as a row's length, it skips the checks where they cannot fail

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
    if (format == FLOAT16) return load_halves(from);
    return (Floats)(load_uint16(from) << 16);  // bfloat16 is the top of a float32
}

INLINE void store_as(enum Format format, char *row, i64 i, i64 n, Floats v) {
    if (format == FLOAT32) return store((float *)row, i, n, v);
    Floats last = {0};
    void *to = i + LANES <= n ? row + 2 * i : (char *)&last;
    if (format == FLOAT16) {
        store_halves(to, v);
    } else {  // to the nearest, and ties to even
        Bits bits = (Bits)choose(v == v, v, splat(NAN));
        store_uint16(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
    if (i + LANES > n) store_bytes(row + 2 * i, last, 2 * (n - i));
}

// The largest value of a row, or NaN if the row has a NaN.
INLINE float peak_of(const float *row, i64 n) {
    Floats top = splat(-INFINITY);
    Ints unordered = {0};
    for (i64 i = 0; i < n; i += LANES) {
        Floats v = i + LANES <= n ? AT(row + i) : choose(LANE < (int)(n - i), load(row, i, n), top);
        top = larger(v, top);
        unordered |= v != v;
    }
    return any(unordered) ? NAN : max_lane(top);
}
