// Attention for any mix of requests. A step of nothing but decodes goes to decode.c instead.

#include "attention_tile.h"

// A band of a few rows, such as a decode's or its drafts'.
static void attend_few(Band b) {
    const Attention *a = b.call;
    i64 n = a->query.width;
    i64 head_size = n * width_of(a->format);
    float partials[AT_ONCE * partial_floats(n)];
    for (; b.rows > 0; b.rows -= AT_ONCE, b.first_row += AT_ONCE) {
        FewRows few = {.rows = MIN(b.rows, AT_ONCE), .partials = partials};
        for (int row = 0; row < few.rows; row++) {
            few.queries[row] = query_of(&b, row);
            few.visible[row] = visible(&b, row);
        }
        clear_partials(partials, few.rows, n);
        for (i64 start = 0, end = few.visible[few.rows - 1]; start < end; start += CHUNK) {
            KeyChunk chunk = find_chunk(&b, start, end);
            attend_chunk(a, &few, &chunk, (Ahead){chunk.next, a->kv_heads * head_size, head_size});
        }
        for (int row = 0; row < few.rows; row++) merge(out_of(&b, row), n, partial_at(partials, row, n), 1, 0);
    }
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
        if (b.rows <= FEW_ROWS) attend_few(b);
        else attend_many(&b);
    }
    return NULL;
}
