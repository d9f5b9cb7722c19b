// Attention in a step with only decodes, which is limited by memory bandwidth.
//
// A token's KV heads lie side by side, and memory is far slower when each thread picks one head out of it.
// So threads share a request by its keys instead: each takes a part with all its heads, and then they merge.
// An item finds its request by its token, because a graph's update may divide the tokens in another way.

#include "attention_tile.h"

enum { MAX_PARTS = 8, KEYS_FOR_TWO_PARTS = 256, FIRST_BYTES = 8192 };

INLINE i64 keys_of(Band b) { return MAX(0, visible(&b, 0) - first_key(&b)); }
INLINE i64 parts_of(i64 length) { return MIN(2 * (1 + length / KEYS_FOR_TWO_PARTS), MAX_PARTS); }

INLINE float *partials_of(const Attention *a, i64 token, i64 part) {
    return a->partials + (token * MAX_PARTS + part) * a->query.heads * partial_floats(a->query.width);
}

// An item is a part of a token's keys. Short requests leave some unused.
Error decode_part(const Attention *a, i64 item) {
    i64 token = item / MAX_PARTS;
    i64 part = item % MAX_PARTS;
    const Band band = band_at(a, token);
    i64 length = keys_of(band);
    i64 parts = parts_of(length);
    if (part >= parts) return NULL;
    i64 chunks = (length + CHUNK - 1) / CHUNK;
    i64 first = first_key(&band) + chunks * part / parts * CHUNK;
    i64 end = first_key(&band) + MIN(chunks * (part + 1) / parts * CHUNK, length);

    i64 n = a->query.width;
    i64 heads = a->query.heads;
    i64 group = band.group;
    i64 head_size = n * width_of(a->format);
    i64 slot_size = a->kv_heads * head_size;
    float *partials = partials_of(a, token, part);
    clear_partials(partials, heads, n);
    for (i64 start = first; start < end; start += CHUNK) {
        KeyChunk chunk = find_chunk(&band, start, end);
        if (start == first) {  // no earlier chunk has prefetched this one
            prefetch(a->keys + chunk.places[0], FIRST_BYTES);
            prefetch(a->values + chunk.places[0], FIRST_BYTES);
        }
        FewRows few;
        for (i64 head = 0; head < heads; head += few.rows) {
            few.have_own_keys = group == 1 && head + AT_ONCE <= heads;  // a single row would leave lanes idle
            few.rows = few.have_own_keys ? AT_ONCE : MIN(AT_ONCE, group - head % group);
            few.head_offset = head / group * head_size;
            few.partials = partials + head * partial_floats(n);
            for (int row = 0; row < few.rows; row++) {
                few.queries[row] = row_of(&a->query, token, head + row);
                few.visible[row] = end;
            }
            // Each tile fetches its share of the next chunk, in the order of memory.
            i64 share = slot_size * few.rows / heads;
            attend_chunk(a, &few, &chunk, (Ahead){chunk.next + CHUNK * slot_size * head / heads, share, share});
        }
    }
    return NULL;
}

// An item is a token.
Error decode_merge(const Attention *a, i64 token) {
    i64 n = a->query.width;
    i64 heads = a->query.heads;
    i64 parts = parts_of(keys_of(band_at(a, token)));
    for (i64 head = 0; head < heads; head++)
        merge(a->out + (token * heads + head) * n, n, partial_at(partials_of(a, token, 0), head, n), parts, heads);
    return NULL;
}
