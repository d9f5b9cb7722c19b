// How a tile reads the scales, or the offsets, of one group of k after another.
// They are [groups, N], or once packing.py has laid them out like the weight, [panels, groups, PANEL].

#pragma once

#include "tile.h"

typedef struct {
    enum Format format;
    const char *next;  // the next group's term for the tile's first column
    i64 group_stride;  // in bytes, like the next two
    i64 panel_stride;
    i64 bytes_apart;  // from the tile's first panel to its second, which need not be a neighbour
} Terms;

INLINE Terms first_terms(const Matmul *a, const Tile *t, i64 groups, const void *table, enum Format format) {
    i64 width = width_of(format);
    Terms terms = {format};
    terms.group_stride = (a->terms_are_packed ? PANEL : a->n) * width;
    terms.panel_stride = (a->terms_are_packed ? groups : 1) * PANEL * width;
    terms.bytes_apart = t->columns_apart / PANEL * terms.panel_stride;
    terms.next = (char *)table + t->expert * groups * terms.group_stride + t->column / PANEL * terms.panel_stride;
    return terms;
}

// Terms are fetched twice: from memory some panels ahead, and again just before their use, since by then the
// weights have pushed them out of the nearest cache.
INLINE void prefetch_terms(int panels, const Terms *terms) {
    enum { PANELS_AHEAD = 4, MOST_BYTES = PANEL * sizeof(float) };
    UNROLL for (int panel = 0; panel < panels; panel++) UNROLL for (int i = 0; i < MOST_BYTES; i += CACHE_LINE) {
        const char *own = terms->next + panel * terms->bytes_apart + i;
        __builtin_prefetch(own);
        __builtin_prefetch(own + PANELS_AHEAD * terms->panel_stride, 0, 2);
    }
}

static __attribute__((noinline, cold)) Floats load_last_terms(enum Format format, const char *panel, i64 i, i64 n) {
    return load_as(format, panel, i, n);
}

// Reads this group's terms for each of a tile's vectors, and moves on to the next group.
INLINE void take_terms(Floats *into, int panels, const Matmul *a, const Tile *t, Terms *terms) {
    const char *from[] = {terms->next, terms->next + terms->bytes_apart};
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
    terms->next += terms->group_stride;
}
