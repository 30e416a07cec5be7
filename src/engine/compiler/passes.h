#pragma once

// The rewrites between lowering and placement, in the order in which they run. None removes a rounding to 8 bits.

#include "engine/backend.h"
#include "engine/compiler/constants.h"
#include "engine/compiler/flow.h"
#include "graph/graph.h"

namespace octile::compiler {

/// Has a 3-D convolution slide along the depth itself, in place of reading a copy of its input for each tap.
void read_planes_in_place(Flow& flow, const Backend& backend);

/// Bypasses Reshapes that undo each other.
void cancel_reshapes(Flow& flow);

/// Replaces the arithmetic that spells LayerNorm or RMSNorm along one axis, with its gain and shift, by one op.
void recognize_normalizations(Flow& flow, const Backend& backend);

/// Replaces the two products of attention, and the scaling, masking and Softmax between them, by one op. With
/// `halves` it multiplies in FP16 where that cannot overflow.
void recognize_attention(Flow& flow, const Backend& backend, bool halves);

/// Gives an Attention the samples and heads that its model has made one axis, which no strides express.
void separate_heads(Flow& flow);

/// Has an Attention read the keys and values that several heads share, and not a copy for each.
void share_heads(Flow& flow);

/// Computes rotary positions, x * cos + Concat(-x2, x1) * sin, for each half apart, so that each is one chain.
void split_rotations(Flow& flow);

/// Replaces the arithmetic that spells SiLU, HardSigmoid, HardSwish or GELU by that activation.
void recognize_activations(Flow& flow, const Backend& backend);

/// Has arithmetic on broadcast tensors compute each distinct value once, and broadcasts its result instead.
void shrink_broadcasts(Flow& flow);

/// Keeps one of each set of views or element-wise steps that do the same to the same inputs.
void share_equal_ops(Flow& flow);

/// Has a Concat that repeats an earlier one and adds to it, as in DenseNet, take that one's result as its first part.
/// They can then share one buffer.
void nest_concatenations(Flow& flow);

/// Applies an activation before the Reshapes and Transposes that lie between it and a convolution.
void hoist_activations(Flow& flow);

/// Scales the left operand of a MatrixProduct in place of a result that is larger.
void hoist_factors(Flow& flow);

/// Applies a scale, a shift and an activation to each part of a Concat, where those are the results of convolutions.
void hoist_into_parts(Flow& flow);

/// Makes two layers of one whose halves are multiplied with each other, so that each can take in its own activation.
void split_gates(Flow& flow, WeightCache& cache);

/// Merges activations, residual additions and per-channel constants into the op before them.
void fuse(Flow& flow, const Backend& backend);

/// Has a matrix product write the shape that its rows are regrouped into, so that fusion sees what follows.
void absorb_reshapes(Flow& flow);

/// Spells out each PRelu that no convolution took.
void expand_prelus(Flow& flow);

/// Has FP32 convolutions read halves where the model's calibration, or else a bound, shows that to be safe. Their
/// results stay FP32.
void multiply_in_halves(Flow& flow, const Model& model, const Backend& backend);

/// Has each op write the format that its readers would convert its result to, so that the conversions vanish. Rounding
/// commutes with movement, maxima and clipping, so it travels back through those. A convolution can serve two formats.
void choose_formats(Flow& flow, const Backend& backend);

/// Stores as halves the FP32 tensors between quantized layers whose noise dwarfs that rounding.
void store_in_halves(Flow& flow, const Model& model);

/// Merges the products that make an Attention's queries, keys and values out of one tensor.
void merge_projections(Flow& flow, const Backend& backend, WeightCache& cache);

/// Makes one gated convolution of two that read the same tensor and whose results are multiplied.
void merge_gates(Flow& flow, const Backend& backend, WeightCache& cache);

/// Makes one product of those with packed weights that read the same tensor, with the gate that joins two of them and
/// the normalization before them.
void merge_packed_products(Flow& flow);

/// Turns a convolution of large image patches that do not overlap into a copy and a matrix product.
void unfold_patches(Flow& flow);

/// Gives the products that have a grid for each row a step that rounds their input, joined with the gains or the
/// normalization before it.
void round_rows(Flow& flow);

/// Has a convolution or a normalization apply the per-channel gains that lie between it and a rounding to 8 bits.
void absorb_gains(Flow& flow, const Backend& backend);

/// Has a sum of products multiply them itself.
void weigh_reductions(Flow& flow, const Backend& backend);

/// Joins element-wise steps whose results only the next one reads.
void link_chains(Flow& flow, const Backend& backend);

/// Moves each rounding of an element-wise result right behind its writer, where a back end can do both at once.
void round_early(Flow& flow);

/// Makes one Transpose of several that Reshapes lie between.
void merge_shuffles(Flow& flow);

/// Gives convolutions operands of rank 4 and the steps that work on rows operands of rank 2, with movements to and from
/// their nodes' shapes.
void expand_convolutions(Flow& flow, WeightCache& cache);

}  // namespace octile::compiler
