// Qualcomm's HTP, through ONNX Runtime's QNN provider or QAIRT's converter. A node runs on integers if all its inputs
// and results have grids of one width. Older chips have no FP16, so 16 bits stand in for floats wherever they can.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/tensors.h"
#include "targets/gelu.h"
#include "targets/next_steps.h"
#include "targets/qdq.h"
#include "targets/rows.h"

namespace octile {
namespace {

/// With 16-bit activations, the HTP drops the low byte of a convolution's sums: it cuts the bias toward 0, rounds the
/// zero point's term, and cuts the products. Gives the bias nearest to `wanted` among those that it cuts best.
std::int32_t bias_for_coarse_sums(double wanted, double zero_point_term) {
  constexpr double kStep = 256;
  const double drift = std::floor(zero_point_term / kStep + 0.5) * kStep - zero_point_term - kStep / 2;
  const double cut = std::nearbyint((wanted - drift) / kStep) * kStep;
  const double bias = std::clamp(wanted, cut > 0 ? cut : cut - kStep + 1, cut < 0 ? cut : cut + kStep - 1);
  return static_cast<std::int32_t>(std::clamp<double>(bias, INT32_MIN, INT32_MAX));
}

void fit_wide_biases(Model& model, const Statistics& /*statistics*/) {
  Graph& graph = model.graph;
  const GraphIndex index(graph);
  for (const Node& node : graph.nodes) {
    if (!node.is("Conv") || !node.has_input(2) || !is_int8_convolution(graph, index, node)) continue;
    const auto source = [&](int input) { return made_by(graph, index, node.inputs[input], "DequantizeLinear"); };
    const Tensor* zero_point = source(0)->has_input(2) ? graph.constant(source(0)->inputs[2]) : nullptr;
    if (!source(2) || !zero_point || zero_point->type() != DataType::UInt16) continue;
    const auto zero = static_cast<double>(to_integers(*zero_point).front());
    const std::vector<std::int64_t> weights = to_integers(graph.constants.at(source(1)->inputs[0]));
    Tensor& bias = graph.constants.at(source(2)->inputs[0]);
    bias = bias.clone();
    const std::int64_t taps = std::ssize(weights) / bias.size();
    for (auto kernel = weights.begin(); std::int32_t& level : bias.values<std::int32_t>()) {
      level = bias_for_coarse_sums(level, -zero * std::accumulate(kernel, kernel + taps, 0.0));
      kernel += taps;
    }
  }
}

}  // namespace

Target qnn_target(const std::string& variant) {
  variant_words("qnn", variant, {});
  Target target = accelerator({.name = "qnn",
                               .activations = {.kind = ActivationFormat::Kind::Asymmetric},
                               .weights = {.int32_bias = true},
                               .spread = Spread::Everywhere,
                               .has_wide_activations = true,
                               .avoids_float = true});
  list_operators(target, {.needs_quantized_result = true, .needs_wide = true},
                 {"Cos", "Div", "Elu", "Exp", "LogSoftmax", "Max", "Min", "Neg", "Reciprocal", "ReduceL2", "ReduceMax",
                  "ReduceSum", "Sin", "Softmax", "Sqrt"});
  target.adapt = join_gelus;  // The HTP has no Erf, and gets the quantized nodes around it wrong.
  target.finish = fit_wide_biases;
  target.write = [](const TargetExport& exported) {
    TargetFiles files;
    add_script(kHtpScript, {exported.output, {"--soc-model=57"}, "htp.onnx", "compiles it; name your chip"}, exported,
               files);
    return files;
  };
  return target;
}

}  // namespace octile
