// Mixtures of experts. Each token chooses k of them, and each choice becomes a row.

#include "functions.h"
#include "matmul.h"
#include "rows.h"

typedef struct {
    const i64 *group_list;
    i64 experts, are_counts;  // or else running totals
    Group *groups;            // room for the smaller of `experts` and `m`
    i64 m;
} FindGroups;

// Lists the experts that have rows, so that a decode step spends no jobs on all the others.
Error find_groups(const FindGroups *a, i64 only_item) {
    memset(a->groups, 0, MIN(a->experts, a->m) * sizeof(Group));
    for (i64 expert = 0, first = 0, count = 0; expert < a->experts; expert++) {
        i64 rows = a->group_list[expert] - (a->are_counts ? 0 : first);
        if (rows < 0 || rows > a->m - first) return "npu_grouped_matmul: group_list does not fit x.";
        if (rows) a->groups[count++] = (Group){expert, first, rows};
        first += rows;
    }
    return NULL;
}

// The indices of the k best scores, best first. The lower index wins a tie.
static void find_best(const float *scores, i64 n, int32_t *best, i64 k) {
    for (i64 i = 0; i < n; i++) {
        i64 place = MIN(i, k);
        for (; place > 0 && scores[i] > scores[best[place - 1]]; place--)
            if (place < k) best[place] = best[place - 1];
        if (place < k) best[place] = i;
    }
}

typedef struct {
    const float *x, *bias;  // the bias changes the choice, but not the weights
    i64 tokens, experts, k;
    float *weights;
    int32_t *ids, *row_idx;  // row_idx may be NULL
    i64 sigmoid, normalize, groups, top_groups, best_per_group;
    double gain, epsilon;
} Gating;

Error gating(const Gating *a, i64 token) {
    i64 n = a->experts;
    i64 k = a->k;
    i64 size = n / a->groups;
    const float *x = a->x + token * n;
    const float peak = peak_of(x, n);
    float scores[n];
    float swayed[n];
    float total = 0;
    for (i64 i = 0; i < n; i += LANES)
        store(scores, i, n, a->sigmoid ? 1 / (1 + exponential(-load(x, i, n))) : exponential(load(x, i, n) - peak));
    for (i64 i = 0; i < n; i++) total += scores[i];
    for (i64 i = 0; i < n; i++) swayed[i] = (scores[i] /= a->sigmoid ? 1 : total) + (a->bias ? a->bias[i] : 0);

    if (a->top_groups < a->groups) {
        float merits[a->groups];
        int32_t order[a->groups], best[2];
        for (i64 group = 0; group < a->groups; group++) {
            const float *own = swayed + group * size;
            find_best(own, size, best, a->best_per_group);
            merits[group] = own[best[0]] + (a->best_per_group == 2 ? own[best[1]] : 0);
        }
        find_best(merits, a->groups, order, a->groups);
        for (i64 dropped = a->top_groups; dropped < a->groups; dropped++)
            for (i64 i = 0; i < size; i++) swayed[order[dropped] * size + i] = -INFINITY;
    }
    int32_t *ids = a->ids + token * k;
    find_best(swayed, n, ids, k);
    float chosen = a->epsilon;
    for (i64 j = 0; j < k; j++) chosen += scores[ids[j]];
    for (i64 j = 0; j < k; j++) {
        a->weights[token * k + j] = scores[ids[j]] / (a->normalize ? chosen : 1) * (float)a->gain;
        if (a->row_idx) a->row_idx[token * k + j] = j * a->tokens + token;
    }
    return NULL;
}

typedef struct {
    const int32_t *ids;
    i64 choices, first_expert, experts;
    int32_t *row_indices;  // each choice's row, or -1 if its expert is not among these
    i64 *counts;
} SortChoices;

Error sort_choices(const SortChoices *a, i64 only_item) {
    i64 starts[a->experts];
    memset(a->counts, 0, sizeof starts);
    for (i64 i = 0; i < a->choices; i++) {
        i64 expert = a->ids[i] - a->first_expert;
        a->row_indices[i] = expert >= 0 && expert < a->experts ? a->counts[expert]++ : -1;
    }
    for (i64 expert = 0, total = 0; expert < a->experts; total += a->counts[expert++]) starts[expert] = total;
    for (i64 i = 0; i < a->choices; i++)
        if (a->row_indices[i] >= 0) a->row_indices[i] += starts[a->ids[i] - a->first_expert];
    return NULL;
}

typedef struct {
    const char *x;
    char *rows;
    const int32_t *row_indices;
    i64 k, row_size;
} Permute;

Error permute(const Permute *a, i64 token) {
    for (const int32_t *place = a->row_indices + token * a->k, *end = place + a->k; place < end; place++)
        if (*place >= 0) memcpy(a->rows + *place * a->row_size, a->x + token * a->row_size, a->row_size);
    return NULL;
}

typedef struct {
    const float *rows, *weights;
    const int32_t *row_indices;
    float *y;
    i64 count, k, width;
} Unpermute;

Error unpermute(const Unpermute *a, i64 token) {
    i64 n = a->width;
    float *y = memset(a->y + token * n, 0, n * sizeof(float));
    for (i64 choice = token * a->k; choice < (token + 1) * a->k; choice++) {
        i64 place = a->row_indices[choice];
        float weight = a->weights[choice];
        if (weight == 0) continue;
        if (place < 0 || place >= a->count) return "npu_moe_token_unpermute: sorted_indices is out of range.";
        const float *row = a->rows + place * n;
        for (i64 i = 0; i < n; i += LANES) store(y, i, n, load(y, i, n) + weight * load(row, i, n));
    }
    return NULL;
}
