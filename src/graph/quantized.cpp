#include "graph/quantized.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "graph/edit.h"

namespace octile {

bool is_quantized(const Node& node) {
  constexpr std::array<std::string_view, 7> kOfOnnxRuntime{"DynamicQuantizeLSTM",
                                                           "DynamicQuantizeMatMul",
                                                           "GatherBlockQuantized",
                                                           "MatMulIntegerToFloat",
                                                           "MatMulNBits",
                                                           "QAttention",
                                                           "QGemm"};
  const std::string& op = node.op;
  return op.starts_with("QLinear") || op.ends_with("uantizeLinear") || op.ends_with("Integer") ||
         (node.domain == "com.microsoft" && std::ranges::count(kOfOnnxRuntime, op) > 0);
}

bool is_quantized(const Graph& graph) {
  bool found = false;
  for_each_node(graph, [&](const Node& node) { found = found || is_quantized(node); });
  return found;
}

Tensor shifted_to_unsigned(const Tensor& levels) {
  Tensor result(DataType::UInt8, levels.shape());
  std::ranges::transform(levels.values<std::int8_t>(), result.values<std::uint8_t>().begin(),
                         [](int level) { return static_cast<std::uint8_t>(level + kUnsignedShift); });
  return result;
}

}  // namespace octile
