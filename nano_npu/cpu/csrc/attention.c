// Attention. The queries of a request that share a KV head are its rows: token by token, head by head.
// A band of rows meets the keys a chunk at a time, keeping for each row the largest score so far, the sum
// of the weights and the weighted sum of the values. So memory does not grow with the context.

#include "functions.h"
#include "rows.h"

enum {
    CHUNK = 32,                  // keys
    STRIP = 3 * LANES,           // rows that a prefill takes together
    BAND = 4 * STRIP,            // rows in one item of work
    DECODE_ROWS = LANES / 2,     // rows that a decode has room for
    FEW_ROWS = 3 * DECODE_ROWS,  // a band of no more is run as a decode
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

INLINE void prefetch_key(const Band *b, i64 place, i64 size) {
    for (i64 byte = 0; byte < size; byte += CACHE_LINE) {
        __builtin_prefetch(b->call->keys + place + byte);
        __builtin_prefetch(b->call->values + place + byte);
    }
}

// Decoding: up to DECODE_ROWS rows, so a vector runs along a head, and the cache is read where it lies.
// The lower half of a vector of scores holds each row's for one key, and the upper half for the next key.
INLINE void attend_rows(enum Format format, int rows, const Band *b) {
    const char *keys = b->call->keys;
    const char *values = b->call->values;
    i64 n = b->call->query.width;
    i64 padded = ROUND_UP(n, 2 * LANES);
    i64 end = visible(b, rows - 1);
    float queries[padded / LANES][DECODE_ROWS][LANES], outs[DECODE_ROWS][padded];
    Floats top = splat(NO_SCORE);
    Floats total = {0};
    Ints seen = {0};
    i64 places[CHUNK];
    i64 later[CHUNK];
    i64 more = locate(b, 0, end, later);
    for (i64 key = 0; key < more; key++) prefetch_key(b, later[key], n * width_of(format));
    memset(outs, 0, sizeof outs);
    for (int row = 0; row < rows; row++) {
        const float *query = query_of(b, row);
        const float scale = b->call->scale;
        for (i64 i = 0; i < n; i += LANES) AT(queries[i / LANES][row]) = load(query, i, n) * scale;
        seen[row] = visible(b, row);
        seen[DECODE_ROWS + row] = seen[row] - 1;
    }
    for (i64 start = 0; start < end; start += CHUNK) {
        i64 count = more;
        memcpy(places, later, sizeof places);
        more = locate(b, start + CHUNK, end, later);
        float weights[CHUNK][DECODE_ROWS];
        Floats old_top = top;
        for (i64 key = 0; key < count; key += 2) {
            for (i64 i = key; i < MIN(key + 2, more); i++) prefetch_key(b, later[i], n * width_of(format));
            const char *first = keys + places[key];
            const char *second = keys + places[MIN(key + 1, count - 1)];
            Floats products[LANES] = {0};
            for (i64 i = 0; i < n; i += LANES) {
                Floats two[2] = {load_as(format, first, i, n), load_as(format, second, i, n)};
                UNROLL for (int row = 0; row < rows; row++) UNROLL for (int j = 0; j < 2; j++) {
                    Floats *product = products + j * DECODE_ROWS + row;
                    *product = multiply_add(AT(queries[0][row] + i * DECODE_ROWS), two[j], *product);
                }
            }
            AT(weights[key]) = choose(seen > (int)(start + key), sum_each(products), splat(-INFINITY));
            top = larger(AT(weights[key]), top);
        }
        top = larger(top, swap_halves(top));
        Floats shrink = exponential(old_top - top);
        total *= shrink;
        for (i64 key = 0; key < count; key += 2) total += AT(weights[key]) = exponential(AT(weights[key]) - top);
        for (i64 i = 0; i < n; i += 2 * LANES) {
            Floats sums[DECODE_ROWS][2];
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
        float sum = total[row] + total[DECODE_ROWS + row];
        float inverse = sum ? 1 / sum : 0;
        float *out = out_of(b, row);
        for (i64 i = 0; i < n; i += LANES) store(out, i, n, AT(outs[row] + i) * inverse);
    }
}

INLINE void attend_few_as(enum Format format, Band b) {
    enum { AT_ONCE = MIN(DECODE_ROWS, 4) };  // each count gets code of its own, which takes time to compile
    for (; b.rows > 0; b.rows -= AT_ONCE, b.first_row += AT_ONCE) {
        if (b.rows >= AT_ONCE) attend_rows(format, AT_ONCE, &b);
        else if (b.rows == 1) attend_rows(format, 1, &b);
        else if (b.rows == 2) attend_rows(format, 2, &b);
        else attend_rows(format, 3, &b);
    }
}

static void attend_few(const Band *b) {
    if (b->call->format == FLOAT16) attend_few_as(FLOAT16, *b);  // the default gets code of its own
    else attend_few_as(b->call->format, *b);
}

// The chunk from `start` as float32 [CHUNK, pitch], with zeros from `end` on. It prefetches the next.
static void gather(const Band *b, i64 start, i64 end, i64 pitch, float *keys, float *values) {
    const Attention *a = b->call;
    i64 places[CHUNK];
    i64 later[CHUNK];
    i64 n = a->query.width;
    i64 format = a->format;
    i64 count = locate(b, start, end, places);
    i64 more = locate(b, start + CHUNK, end, later);
    for (i64 key = 0; key < count; key++, keys += pitch, values += pitch) {
        if (key < more) prefetch_key(b, later[key], n * width_of(format));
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

typedef Floats Strip[STRIP / LANES];  // one number for each of STRIP rows

// sums[i] += x[i * across + j * along] * strips[j], for four i and `count` j.
INLINE void strip_tile(Strip sums[4], const float *x, i64 across, i64 along, const Strip *strips, i64 count) {
    for (i64 j = 0; j < count; j++) UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++)
        sums[i][v] = multiply_add(splat(x[i * across + j * along]), strips[j][v], sums[i][v]);
}

// Prefill: many rows, so a vector runs across them, and the softmax needs no sums within a vector.
static void attend_many(const Band *b) {
    i64 n = b->call->query.width;
    i64 padded = ROUND_UP(n, 4);
    i64 strips = (b->rows + STRIP - 1) / STRIP;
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
        i64 real = MIN(row, b->rows - 1);
        i64 s = row / STRIP;
        i64 lane = row % STRIP;
        const float *query = query_of(b, real);
        const float scale = b->call->scale;
        for (i64 i = 0; i < n; i++) ((float *)queries[s][i])[lane] = query[i] * scale;
        ((float *)tops[s])[lane] = NO_SCORE;
        seen[s][lane] = visible(b, real);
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
                Floats top = tops[s][v];
                Floats total = {0};
                for (i64 key = 0; key < count; key++) top = larger(weights[key][v], top);
                for (i64 key = 0; key < count; key++) total += weights[key][v] = exponential(weights[key][v] - top);
                shrink[v] = exponential(tops[s][v] - top);
                tops[s][v] = top;
                totals[s][v] = totals[s][v] * shrink[v] + total;
            }
            for (i64 d = 0; d < padded; d += 4) {
                Strip sums[4];
                Strip *out = outs[s] + d;
                UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++)
                    sums[i][v] = out[i][v] * shrink[v];
                strip_tile(sums, values + d, 1, pitch, weights, count);
                UNROLL for (int i = 0; i < 4; i++) UNROLL for (int v = 0; v < 3; v++) out[i][v] = sums[i][v];
            }
        }
    }
    for (i64 row = 0; row < b->rows; row++) {
        i64 s = row / STRIP;
        i64 lane = row % STRIP;
        float total = ((float *)totals[s])[lane];
        float inverse = total ? 1 / total : 0;
        float *out = out_of(b, row);
        for (i64 i = 0; i < n; i++) out[i] = ((float *)outs[s][i])[lane] * inverse;
    }
}

// A graph's update() changes the lengths and its user the table, so they are checked on every run.
Error check_attention(const Attention *a, i64 only_item) {
    if (a->query_ends[a->requests - 1] != a->tokens) return "Attention: the last query length must be T.";
    for (i64 r = 0; r < a->requests; r++) {
        i64 length = a->kv_lengths[r];
        i64 least = a->table || r == 0 ? 0 : a->kv_lengths[r - 1];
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
    i64 token = item / a->kv_heads;
    i64 r = 0;
    for (i64 last = a->requests - 1; r < last;) {
        i64 middle = (r + last) / 2;
        if (a->query_ends[middle] > token) last = middle;
        else r = middle + 1;
    }
    Band b = {.call = a, .request = r, .kv_head = item % a->kv_heads, .group = a->query.heads / a->kv_heads};
    b.first_token = r ? a->query_ends[r - 1] : 0;
    b.tokens = a->query_ends[r] - b.first_token;
    b.first_slot = r && !a->table ? a->kv_lengths[r - 1] : 0;
    b.length = a->kv_lengths[r] - b.first_slot;
    i64 row = (token - b.first_token) * b.group;
    for (b.first_row = ROUND_UP(row, BAND); b.first_row < row + b.group; b.first_row += BAND) {
        b.rows = MIN(BAND, b.tokens * b.group - b.first_row);
        if (b.rows <= FEW_ROWS) attend_few(&b);
        else attend_many(&b);
    }
    return NULL;
}
