#include "quant/model/operator_traits.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace octile {

bool has_trait(const Node& node, Trait trait) {
  using enum Trait;
  static const std::unordered_map<std::string_view, std::vector<Trait>> kTraits{
      {"Abs", {Elementwise}},
      {"Add", {Elementwise, JoinsOperands}},
      {"ArgMax", {Selects}},
      {"ArgMin", {Selects}},
      {"Attention", {FloatProduct}},
      {"AveragePool", {Pools}},
      {"BatchNormalization", {Elementwise}},
      {"Ceil", {RoundsToWhole}},
      {"Clip", {Elementwise}},
      {"Compress", {Selects, RowsFromData}},
      {"Concat", {JoinsOperands}},
      {"ConstantOfShape", {MakesFromSizes}},
      {"Conv", {Weighted, Convolves}},
      {"ConvTranspose", {Weighted, Convolves}},
      {"DeformConv", {FloatProduct}},
      {"Div", {Elementwise, JoinsOperands}},
      {"Einsum", {FloatProduct}},
      {"Elu", {Elementwise}},
      {"Erf", {Elementwise}},
      {"Expand", {TakesSizes}},
      {"Flatten", {Reshapes, Permutes, MovesData, KeepsGrid}},
      {"Floor", {RoundsToWhole}},
      {"Gather", {MovesData}},
      {"Gelu", {Elementwise}},
      {"Gemm", {Weighted}},
      {"GlobalAveragePool", {Pools}},
      {"GlobalMaxPool", {Pools}},
      {"HardSigmoid", {Elementwise}},
      {"HardSwish", {Elementwise}},
      {"Hardmax", {Selects}},
      {"Identity", {Reshapes, Permutes, MovesData, KeepsGrid}},
      {"LeakyRelu", {Elementwise, Rectifies}},
      {"MatMul", {Weighted}},
      {"Max", {JoinsOperands}},
      {"MaxPool", {Pools, KeepsGrid}},
      {"Mean", {JoinsOperands}},
      {"Min", {JoinsOperands}},
      {"Mish", {Elementwise}},
      {"Mul", {Elementwise, JoinsOperands}},
      {"Neg", {Elementwise}},
      {"NonMaxSuppression", {Selects, RowsFromData}},
      {"NonZero", {Selects, RowsFromData}},
      {"PRelu", {Elementwise}},
      {"RandomNormalLike", {ReadsOnlyShape}},
      {"RandomUniformLike", {ReadsOnlyShape}},
      {"Range", {MakesFromSizes}},
      {"Relu", {Elementwise, Rectifies}},
      {"Reshape", {Reshapes, Permutes, MovesData, KeepsGrid, TakesSizes}},
      {"Resize", {TakesSizes}},
      {"Round", {RoundsToWhole}},
      {"Selu", {Elementwise}},
      {"Shape", {ReadsOnlyShape}},
      {"Sigmoid", {Elementwise}},
      {"Size", {ReadsOnlyShape}},
      {"Slice", {MovesData, KeepsGrid, TakesSizes}},
      {"Softplus", {Elementwise}},
      {"Split", {MovesData, TakesSizes}},
      {"SplitToSequence", {TakesSizes}},
      {"Squeeze", {Reshapes, Permutes, MovesData, KeepsGrid}},
      {"Sub", {Elementwise, JoinsOperands}},
      {"Sum", {JoinsOperands}},
      {"Tanh", {Elementwise}},
      {"Tile", {TakesSizes}},
      {"TopK", {Selects}},
      {"Transpose", {Permutes, MovesData, KeepsGrid}},
      {"Unique", {Selects, RowsFromData}},
      {"Unsqueeze", {Reshapes, Permutes, MovesData, KeepsGrid}},
  };
  const auto row = kTraits.find(node.op);
  return node.domain.empty() && row != kTraits.end() && std::ranges::count(row->second, trait) > 0;
}

}  // namespace octile
