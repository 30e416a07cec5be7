#pragma once

// ONNX Runtime's rewrites are trusted one by one, since it is the judge of every measurement. Those that stay on pay
// in speed, and tests/engine/ort/rewrites_test.cpp holds each to patterns that nearly fit it:
//
// - folding of constants, common subexpressions, and removal of Identity and Dropout;
// - scales, shifts, BatchNormalization, sums and activations joining a Conv, Gemm or MatMul;
// - GELU and SiLU, the moving of Transposes, and the blocked layout of convolutions.
//
// It can only be told which to leave out, so look for new ones whenever its version changes.

#include <string>

#include "graph/edit.h"

namespace octile {

constexpr const char* kDistrustedRewrites =
    // Seen to change results, or to leave a graph that does not load.
    "Pad_Fusion;ReluQuantRewrite;ClipQuantRewrite;DivMulFusion;CastElimination;LayerNormFusionL1;LayerNormFusionL2;"
    "SimplifiedLayerNormFusion;SkipLayerNormFusion;MatMulIntegerToFloatFusion;MatmulTransposeFusion;"
    // These match whole blocks of particular models, and assume what they do not check.
    "AttentionFusion;EmbedLayerNormFusion;GroupQueryAttentionFusion;GroupQueryAttentionPreNormFusion;"
    "BiasSkipLayerNormFusion;FastGeluFusion;SwiGluFusion;MatMulNBitsFusion;MatMulNBitsMlpFusion;MatMulNBitsQkvFusion;"
    "MatMulNBitsQLoRAFusion;DQMatMulNBitsFusion;DynamicQuantizeMatMulFusion;"
    // These gain too little to be worth a risk.
    "EliminateSlice;UnsqueezeElimination;ExpandElimination;PreShapeNodeElimination;NoopElimination;FuseReluClip;"
    "GemmSumFusion;GemmTransposeFusion;NotWhereFusion;MatMul_BatchNormalization_Fusion;LabelEncoderFusion;"
    "ReshapeFusion;SliceConcatToSpaceToDepthFusion;GatherSliceToSplitFusion;GatherToSliceFusion;BiasSoftmaxFusion;"
    "BiasDropoutFusion;MatMulActivationFusion;NhwcTransformer";

inline std::string distrusted_rewrites(const Graph& graph) {
  // A Transpose is moved even past a cubic Resize, whose kernel then cannot shrink the image.
  bool resizes_cubically = false;
  for_each_node(graph, [&](const Node& node) {
    resizes_cubically |= node.is("Resize") && node.attribute<std::string>("mode", "") == "cubic";
  });
  return std::string(kDistrustedRewrites) + (resizes_cubically ? ";TransposeOptimizer_CPUExecutionProvider" : "");
}

}  // namespace octile
