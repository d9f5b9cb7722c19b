// Attention for many rows, as in a prefill: each lane holds one row, so the softmax needs no sum across lanes.
// Scores are kept in units of ln 2, since a power of two takes fewer steps than an exponential.

#pragma once

#include "attention.h"

enum { WIDE_CHUNK = 2 * CHUNK };  // keys that a strip reads at once

typedef Floats Strip[STRIP / LANES];  // one number for each of STRIP rows

// Loops that the compiler unrolls, so that each of a tile's sums is a register.
#define EACH_PART(v) UNROLL for (int v = 0; v < STRIP / LANES; v++)
#define EACH_SUM(i, v) UNROLL for (int i = 0; i < 4; i++) EACH_PART(v)
#define ALIGNED __attribute__((aligned(CACHE_LINE)))

// The running state of a strip's online softmax.
typedef struct {
    Strip top, total;     // the largest score, and the sum of the weights
    int32_t seen[STRIP];  // where each row's keys end
} Softmax;

// The chunk from `start` as float32 [CHUNK, pitch], with zeros from `end` on. It prefetches a later one.
static void gather(const Band *b, i64 start, i64 end, i64 pitch, float *keys, float *values) {
    const Attention *a = b->call;
    i64 places[CHUNK];
    i64 later[CHUNK];
    i64 n = a->query.width;
    i64 format = a->format;
    i64 count = locate(b, start, end, places);
    i64 more = locate(b, start + WIDE_CHUNK, end, later);
    for (i64 key = 0; key < count; key++, keys += pitch, values += pitch) {
        if (key < more) {
            prefetch(a->keys + later[key], n * width_of(format));
            prefetch(a->values + later[key], n * width_of(format));
        }
        const char *own_key = a->keys + places[key];
        const char *own_value = a->values + places[key];
        for (i64 i = 0; i < n; i += LANES) {
            AT(keys + i) = load_as(format, own_key, i, n);
            AT(values + i) = load_as(format, own_value, i, n);
        }
    }
    memset(keys, 0, (CHUNK - count) * pitch * sizeof(float));
    memset(values, 0, (CHUNK - count) * pitch * sizeof(float));
}

// sums[i] += x[i * across + j * along] * strips[j], for four i and `count` j.
INLINE void strip_tile(Strip sums[4], const float *x, i64 across, i64 along, const Strip *strips, i64 count) {
    for (i64 j = 0; j < count; j++) {
        Strip strip;  // read once: gcc would read it again for each i, and the reads would limit the speed
        EACH_PART(v) strip[v] = ((volatile Floats *)strips[j])[v];
        EACH_SUM(i, v) sums[i][v] = multiply_add(splat(x[i * across + j * along]), strip[v], sums[i][v]);
    }
}

// Turns the scores of `count` keys from `start` into weights. Earlier keys' weights must `shrink` to match them.
INLINE void to_weights(const Attention *a, Softmax *softmax, Strip *scores, i64 start, i64 count, Strip shrink) {
    // Within the last row's window, every row sees the keys that the first row sees.
    i64 seen_by_all = softmax->seen[STRIP - 1] - start <= a->window ? softmax->seen[0] - start : 0;
    for (i64 key = MAX(0, seen_by_all); key < count; key++) EACH_PART(v) {
        Ints sees = in_window(a, *(Ints *)(softmax->seen + v * LANES) - (int)(start + key));
        scores[key][v] = choose(sees, scores[key][v], splat(-INFINITY));
    }
    Strip top, total;
    EACH_PART(v) top[v] = softmax->top[v];
    for (i64 key = 0; key < count; key++) EACH_PART(v) top[v] = larger(scores[key][v], top[v]);
    EACH_PART(v) shrink[v] = power_of_two(softmax->top[v] - top[v]);
    EACH_PART(v) total[v] = softmax->total[v] * shrink[v];
    for (i64 key = 0; key < count; key++) EACH_PART(v) {
        scores[key][v] = power_of_two(scores[key][v] - top[v]);
        total[v] += scores[key][v];
    }
    EACH_PART(v) softmax->top[v] = top[v];
    EACH_PART(v) softmax->total[v] = total[v];
}

// Adds the wide chunk from `start` to a strip's `outs`. Its queries and outs are [n, STRIP].
INLINE void attend_strip(const Attention *a, Softmax *softmax, const Strip *queries, Strip *outs, i64 n, i64 start,
                         const float *keys, const float *values, i64 pitch) {
    i64 count = MIN(WIDE_CHUNK, ROUND_UP(softmax->seen[STRIP - 1] - start, 4));
    if (count <= 0) return;
    Strip scores[WIDE_CHUNK] ALIGNED;
    for (i64 key = 0; key < count; key += 4) {
        Strip sums[4] = {0};
        strip_tile(sums, keys + key * pitch, pitch, 1, queries, n);
        EACH_SUM(i, v) scores[key + i][v] = sums[i][v];
    }
    Strip shrink;
    to_weights(a, softmax, scores, start, count, shrink);
    for (i64 d = 0; d < n; d += 4) {
        Strip sums[4];
        EACH_SUM(i, v) sums[i][v] = outs[d + i][v] * shrink[v];
        strip_tile(sums, values + d, 1, pitch, scores, count);
        EACH_SUM(i, v) outs[d + i][v] = sums[i][v];
    }
}

// Loads the queries of the strip from `first_row`. Rows past the band's end repeat its last.
INLINE void begin_strip(const Band *b, i64 first_row, Softmax *softmax, Strip *queries) {
    i64 n = b->call->query.width;
    const float scale = b->call->scale * M_LOG2E;
    const float *rows[STRIP];
    for (int lane = 0; lane < STRIP; lane++) {
        i64 row = MIN(first_row + lane, b->rows - 1);
        rows[lane] = query_of(b, row);
        softmax->seen[lane] = visible(b, row);
        prefetch((char *)rows[lane], n * sizeof(float));
    }
    for (i64 i = 0; i < n; i++) EACH_PART(v) {
        Floats part;
        UNROLL for (int lane = 0; lane < LANES; lane++) part[lane] = rows[v * LANES + lane][i];
        queries[i][v] = part * scale;
    }
    EACH_PART(v) softmax->top[v] = splat(NO_SCORE);
    EACH_PART(v) softmax->total[v] = splat(0);
}

// Writes out the results of the strip from `first_row`.
INLINE void end_strip(const Band *b, i64 first_row, const Softmax *softmax, const Strip *outs) {
    i64 n = b->call->query.width;
    for (i64 lane = 0; lane < MIN(STRIP, b->rows - first_row); lane++) {
        float total = ((float *)softmax->total)[lane];
        float inverse = total ? 1 / total : 0;
        float *out = out_of(b, first_row + lane);
        for (i64 i = 0; i < n; i += LANES) {
            Floats part;
            UNROLL for (int j = 0; j < LANES; j++) part[j] = ((float *)outs[i + j])[lane];
            store(out, i, n, part * inverse);
        }
    }
}

static void attend_many(const Band *b) {
    i64 n = b->call->query.width;
    i64 pitch = ROUND_UP(n, LANES);
    i64 strips = (b->rows + STRIP - 1) / STRIP;
    Softmax softmaxes[strips];
    Strip queries[strips][n] ALIGNED;
    Strip outs[strips][pitch] ALIGNED;
    float keys[WIDE_CHUNK * pitch] ALIGNED;
    float values[WIDE_CHUNK * pitch] ALIGNED;
    memset(outs, 0, sizeof outs);

    for (i64 s = 0; s < strips; s++) begin_strip(b, s * STRIP, softmaxes + s, queries[s]);
    for (i64 start = first_key(b), end = visible(b, b->rows - 1); start < end; start += WIDE_CHUNK) {
        for (i64 key = 0; key < WIDE_CHUNK; key += CHUNK)
            gather(b, start + key, end, pitch, keys + key * pitch, values + key * pitch);
        for (i64 s = 0; s < strips; s++)
            attend_strip(b->call, softmaxes + s, queries[s], outs[s], n, start, keys, values, pitch);
    }
    for (i64 s = 0; s < strips; s++) end_strip(b, s * STRIP, softmaxes + s, outs[s]);
}
