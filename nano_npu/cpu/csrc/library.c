// The hot operators, for a CPU. nano_npu.operators defines what they compute; kernels/ says when each applies.
// This is the one file that is compiled, so the compiler reads its slow vector headers once.
//
// A kernel is a function of its arguments and of the number of one item of work: a row, a few columns of a
// weight, one head of a request. run.c shares the items of a list of calls among the threads.
// Every argument is one 64-bit word, in the order of the kernel's struct. Strides count elements.
// tests/cpu/test_cpu_kernels.py compares the fields of each launch with that struct.

#include "elementwise.c"
#include "integer_rows.c"
#include "matmul.c"
#include "moe.c"
#include "attention.c"
#include "decode.c"
#include "delta.c"
#include "sampling.c"
#include "run.c"

// What Python must know to lay out weights and to cut work into items.
const char *const instructions = INSTRUCTIONS;
const i64 lanes = LANES;
const i64 panel_columns = PANEL;
const i64 k_multiple = K_MULTIPLE;
const i64 dot_depth = DOT_DEPTH;
const i64 has_bfloat16_dot = HAS_BFLOAT16_DOT;
const i64 whole_tile_rows = WHOLE_TILES;
const i64 decode_parts = MAX_PARTS;
const i64 partial_scalars = PARTIAL_SCALARS;
