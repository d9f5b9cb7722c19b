// The hot operators, for a CPU. nano_npu.operators defines what they compute; kernels/ says when each applies.
// This is the one file that is compiled, so the compiler reads its slow vector headers once.
//
// A kernel is a function of its arguments and of the number of one item of work: a row, a few columns of a
// weight, one head of a request. run.c shares the items of a list of calls among the threads.
// Every argument is one 64-bit word, in the order of the kernel's struct. Strides count elements.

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

// Exports the size of a kernel's struct, which Python checks on every call.
// Declaring the kernel again makes the compiler check that it is the right struct.
#define KERNEL(name, Arguments)         \
    Error name(const Arguments *, i64); \
    const i64 name##_size = sizeof(Arguments)

KERNEL(convert, Convert);
KERNEL(fill, Fill);
KERNEL(rms_norm, RmsNorm);
KERNEL(rotary, Rotary);
KERNEL(partial_rotary, PartialRotary);
KERNEL(swiglu, SwiGlu);
KERNEL(scatter, Scatter);
KERNEL(quantize, Quantize);
KERNEL(gather_rows, Gather);
KERNEL(to_integers, ToIntegers);
KERNEL(matmul_float32, Matmul);
KERNEL(matmul_float16, Matmul);
KERNEL(matmul_bfloat16, Matmul);
KERNEL(matmul_bfloat16_dot, Matmul);
KERNEL(matmul_int8, Matmul);
KERNEL(matmul_int8_groups, Matmul);
KERNEL(matmul_int4_groups, Matmul);
KERNEL(find_groups, FindGroups);
KERNEL(gating, Gating);
KERNEL(sort_choices, SortChoices);
KERNEL(permute, Permute);
KERNEL(unpermute, Unpermute);
KERNEL(check_attention, Attention);
KERNEL(attention, Attention);
KERNEL(decode_part, Attention);
KERNEL(decode_merge, Attention);
KERNEL(delta_rule, DeltaRule);
KERNEL(gumbel, Gumbel);
KERNEL(top_k_top_p, TopKTopP);
KERNEL(argmax, ArgMax);
