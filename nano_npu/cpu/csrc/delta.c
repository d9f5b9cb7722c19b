// The recurrent gated delta rule. An item is one head of a request.
// Each row of its state [V, K] changes on its own, so a row is read once and stays in cache for every token.

#include "rows.h"

enum { MAX_DELTA_TOKENS = 16, MAX_DELTA_KEY = 512 };  // MAX_DELTA_TOKENS in kernels/attention.py

typedef struct {
    Rows q, k, v;
    const float *log_decay, *beta;             // [T, N]
    const int32_t *lengths, *accepted, *slots;  // accepted may be NULL
    char *pool;
    i64 format, num_slots, num_tokens;
    double scale;
    float *y;
} DeltaRule;

INLINE float row_product(const float *x, const float *y, i64 n) {
    Floats sum = {0};
    for (i64 i = 0; i < n; i += LANES) sum = multiply_add(load(x, i, n), load(y, i, n), sum);
    return sum_lanes(sum);
}

INLINE char *state_row(const DeltaRule *a, i64 token, i64 head, i64 row) {
    i64 rows_before = (a->slots[token] * a->v.heads + head) * a->v.width + row;
    return a->pool + rows_before * a->k.width * width_of(a->format);
}

Error delta_rule(const DeltaRule *a, i64 item) {
    i64 request = item / a->v.heads;
    i64 head = item % a->v.heads;
    i64 key_head = head / (a->v.heads / a->k.heads);
    i64 n = a->k.width;
    i64 format = a->format;

    i64 first = 0;
    for (i64 earlier = 0; earlier < request; earlier++) first += a->lengths[earlier];
    i64 length = a->lengths[request];
    i64 accepted = a->accepted ? a->accepted[request] : 1;
    if (first < 0 || first + length > a->num_tokens || length > MAX_DELTA_TOKENS || accepted < 1 || accepted > length)
        return "npu_recurrent_gated_delta_rule: a length or a number of accepted tokens is out of range.";

    float decays[MAX_DELTA_TOKENS];
    for (i64 token = first; token < first + length; token++) {
        if (a->slots[token] < 0 || a->slots[token] >= a->num_slots)
            return "npu_recurrent_gated_delta_rule: a slot is out of range.";
        decays[token - first] = expf(a->log_decay[token * a->v.heads + head]);
    }

    float state[MAX_DELTA_KEY];
    for (i64 row = 0; row < a->v.width; row++) {
        const char *from = state_row(a, first + accepted - 1, head, row);
        for (i64 i = 0; i < n; i += LANES) store(state, i, n, load_as(format, from, i, n));
        for (i64 token = first; token < first + length; token++) {
            const float *k = row_of(&a->k, token, key_head);
            float decay = decays[token - first];
            float recalled = decay * row_product(state, k, n);
            float correction = a->beta[token * a->v.heads + head] * (row_of(&a->v, token, head)[row] - recalled);
            char *to = state_row(a, token, head, row);
            for (i64 i = 0; i < n; i += LANES) {
                Floats updated = load(state, i, n) * decay + load(k, i, n) * correction;
                store(state, i, n, updated);
                store_as(format, to, i, n, updated);
            }
            float out = row_product(state, row_of(&a->q, token, key_head), n);
            a->y[(token * a->v.heads + head) * a->v.width + row] = (float)a->scale * out;
        }
    }
    return NULL;
}
