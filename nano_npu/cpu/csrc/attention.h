// What the attention kernels share.
//
// The queries of a request that share a KV head are its rows: token by token, head by head.
// A band is a range of rows. It reads the keys a chunk at a time, and keeps each row's largest score, the sum
// of the weights and the weighted sum of the values. So memory does not grow with the context.

#pragma once

#include "functions.h"
#include "rows.h"

enum {
    CHUNK = 32,                  // keys
    STRIP = 3 * LANES,           // rows that a prefill takes together
    BAND = 4 * STRIP,            // rows in one item of work
    DECODE_ROWS = LANES / 2,     // rows that a decode has room for
    FEW_ROWS = 3 * DECODE_ROWS,  // a band of at most this many rows runs as a decode
};
static const float NO_SCORE = -1e30f;  // finite, so that a row that sees no key makes no NaN

typedef struct {
    Rows query;
    const char *keys, *values;  // [slots, kv_heads, width]
    float *out;
    i64 format, slots, kv_heads, tokens, requests;
    const i64 *query_ends, *kv_lengths;  // kv_lengths are running totals too, when there is no table
    const int32_t *table;
    i64 table_width, block_size, causal;
    i64 window;  // the most keys that a query sees; it fits in 32 bits
    double scale;
    float *partials;  // for a decode: room for a Partial for each token, part and query head
} Attention;

typedef struct {
    const Attention *call;
    i64 request, kv_head, group;
    i64 first_token, tokens, first_slot, length;  // of the request
    i64 first_row, rows;
} Band;

// The band that begins at a token, with its request's fields filled in.
static Band band_at(const Attention *a, i64 token) {
    i64 r = 0;
    for (i64 last = a->requests - 1; r < last;) {
        i64 middle = (r + last) / 2;
        if (a->query_ends[middle] > token) last = middle;
        else r = middle + 1;
    }
    Band b = {.call = a, .request = r, .group = a->query.heads / a->kv_heads};
    b.first_token = r ? a->query_ends[r - 1] : 0;
    b.tokens = a->query_ends[r] - b.first_token;
    b.first_slot = r && !a->table ? a->kv_lengths[r - 1] : 0;
    b.length = a->kv_lengths[r] - b.first_slot;
    b.first_row = (token - b.first_token) * b.group;
    return b;
}

// Where the keys that a row of the band sees end. The causal mask is aligned to the last key.
INLINE i64 visible(const Band *b, i64 row) {
    return b->call->causal ? b->length - b->tokens + (b->first_row + row) / b->group + 1 : b->length;
}

// The first key that any row of the band sees.
INLINE i64 first_key(const Band *b) { return MAX(0, visible(b, 0) - b->call->window); }

// Which rows see a key, given how far each row's keys end after it.
INLINE Ints in_window(const Attention *a, Ints distance) { return (distance > 0) & (distance <= (int)a->window); }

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
    i64 count = MAX(0, MIN(CHUNK, end - start));
    i64 head_size = a->query.width * width_of(a->format);
    for (i64 i = 0; i < count;) {
        i64 slot = b->first_slot + start + i;
        i64 run = count - i;
        if (a->table) {
            i64 block = (start + i) / a->block_size;
            i64 within = (start + i) % a->block_size;
            slot = a->table[b->request * a->table_width + block] * a->block_size + within;
            run = MIN(run, a->block_size - within);
        }
        while (run--) places[i++] = (slot++ * a->kv_heads + b->kv_head) * head_size;
    }
    return count;
}

INLINE void prefetch(const char *start, i64 size) {
    for (i64 byte = 0; byte < size; byte += CACHE_LINE) __builtin_prefetch(start + byte);
}
