// Attention for any mix of requests. A step with only decodes goes to decode.c instead.

#include "attention_strips.h"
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
        for (i64 start = first_key(&b), end = few.visible[few.rows - 1]; start < end; start += CHUNK) {
            KeyChunk chunk = find_chunk(&b, start, end);
            attend_chunk(a, &few, &chunk, (Ahead){chunk.next, a->kv_heads * head_size, head_size});
        }
        for (int row = 0; row < few.rows; row++) merge(out_of(&b, row), n, partial_at(partials, row, n), 1, 0);
    }
}

// The lengths and the block table change between a graph's replays, so they are checked on every run.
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

// An item is a token and a KV head. It computes the bands that begin at that token; most tokens begin none.
// So the number of items is known at capture, although the lengths are not.
Error attention(const Attention *a, i64 item) {
    Band b = band_at(a, item / a->kv_heads);
    b.kv_head = item % a->kv_heads;
    i64 row = b.first_row;
    for (b.first_row = ROUND_UP(row, BAND); b.first_row < row + b.group; b.first_row += BAND) {
        b.rows = MIN(BAND, b.tokens * b.group - b.first_row);
        if (b.rows <= FEW_ROWS) attend_few(b);
        else attend_many(&b);
    }
    return NULL;
}
