// How a tile reads the scales, or the offsets, of one group of k after another.
// They are [groups, N], or once packing.py has laid them out like the weight, [panels, groups, PANEL].

#pragma once

#include "tile.h"

typedef struct {
    enum Format format;
    const char *next;  // for the tile's first column
    i64 to_next_group, to_next_panel, to_second_panel;  // in bytes; the last is to the tile's own
} Terms;

INLINE Terms first_terms(const Matmul *a, const Tile *t, i64 groups, const void *table, enum Format format) {
    i64 width = width_of(format);
    Terms terms = {format};
    terms.to_next_group = (a->terms_are_packed ? PANEL : a->n) * width;
    terms.to_next_panel = (a->terms_are_packed ? groups : 1) * PANEL * width;
    terms.to_second_panel = t->columns_apart / PANEL * terms.to_next_panel;
    terms.next = (char *)table + t->expert * groups * terms.to_next_group + t->column / PANEL * terms.to_next_panel;
    return terms;
}

// Fetches a later item's terms from memory, and this group's into the nearest cache, where weights have been since.
INLINE void prefetch_terms(int panels, const Terms *terms) {
    UNROLL for (int panel = 0; panel < panels; panel++) UNROLL for (int i = 0; i < 4 * PANEL; i += CACHE_LINE) {
        const char *own = terms->next + panel * terms->to_second_panel + i;
        __builtin_prefetch(own);
        __builtin_prefetch(own + 4 * terms->to_next_panel, 0, 2);
    }
}

static __attribute__((noinline, cold)) Floats load_last_terms(enum Format format, const char *panel, i64 i, i64 n) {
    return load_as(format, panel, i, n);
}

// Reads this group's terms for each of a tile's vectors, and moves on to the next group.
INLINE void take_terms(Floats *into, int panels, const Matmul *a, const Tile *t, Terms *terms) {
    const char *from[] = {terms->next, terms->next + terms->to_second_panel};
    if (!is_whole(panels, a, t)) {
        EACH_VECTOR(j) {
            i64 columns_left = a->n - column_of(t, j / 2 * 2);
            into[j] = load_last_terms(terms->format, from[j / 2], j % 2 * LANES, columns_left);
        }
    } else if (terms->format == BFLOAT16) {
        EACH_VECTOR(j) into[j] = load_as(BFLOAT16, from[j / 2], j % 2 * LANES, NO_END);
    } else if (terms->format == FLOAT16) {
        EACH_VECTOR(j) into[j] = load_as(FLOAT16, from[j / 2], j % 2 * LANES, NO_END);
    } else {
        EACH_VECTOR(j) into[j] = load_as(FLOAT32, from[j / 2], j % 2 * LANES, NO_END);
    }
    terms->next += terms->to_next_group;
}
