// The operators with weights or windows, and those that training adds.

#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/tensors.h"
#include "graph/recurrent.h"
#include "graph/window.h"
#include "train/torch/interpreter.h"

namespace octile::train {
namespace {

Shape sizes_from(const at::Tensor& x, std::int64_t axis) { return x.sizes().slice(axis).vec(); }

Shape axes_from(const at::Tensor& x, std::int64_t axis) {
  Shape axes(x.dim() - axis);
  std::iota(axes.begin(), axes.end(), axis);
  return axes;
}

/// LibTorch's windows pad both sides alike. Any other padding is applied here and cleared in `window`.
at::Tensor with_uneven_padding(const at::Tensor& x, SlidingWindow& window, double value) {
  if (window.pad_before == window.pad_after) return x;
  Shape pads;
  for (std::size_t axis = window.kernel.size(); axis-- > 0;) {
    pads.push_back(std::exchange(window.pad_before[axis], 0));
    pads.push_back(std::exchange(window.pad_after[axis], 0));
  }
  return at::constant_pad_nd(x, pads, value);
}

at::Tensor convolution(Call& c) {
  SlidingWindow window = sliding_window(c.node, sizes_from(c[0], 2), sizes_from(c[1], 2));
  const at::Tensor x = with_uneven_padding(c[0], window, 0);
  return at::convolution(x, c[1], c.optional(2), window.strides, window.pad_before, window.dilations, false,
                         Shape(window.kernel.size()), c.node.integer("group", 1));
}

at::Tensor transposed_convolution(Call& c) {
  c.require(!c.text("auto_pad", "").starts_with("SAME") && !c.node.attributes.contains("output_shape"),
            "automatic padding here");
  const SlidingWindow window = sliding_window(c.node, sizes_from(c[0], 2), sizes_from(c[1], 2));
  const Shape zeros(window.kernel.size());
  at::Tensor result = at::convolution(c[0], c[1], c.optional(2), window.strides, zeros, window.dilations, true,
                                      c.node.integers("output_padding", zeros), c.node.integer("group", 1));
  for (std::int64_t axis = 0; axis < std::ssize(zeros); ++axis) {
    result = result.slice(axis + 2, window.pad_before[axis], result.size(axis + 2) - window.pad_after[axis]);
  }
  return result;
}

at::Tensor gemm(Call& c) {
  const at::Tensor a = c.node.integer("transA", 0) != 0 ? c[0].t() : c[0];
  const at::Tensor b = c.node.integer("transB", 0) != 0 ? c[1].t() : c[1];
  const float alpha = c.node.attribute("alpha", 1.0F);
  return c.has(2) ? c[2].addmm(a, b, c.node.attribute("beta", 1.0F), alpha) : a.mm(b).mul(alpha);
}

at::Tensor einsum(Call& c) {
  std::vector<at::Tensor> operands(c.node.inputs.size());
  for (std::size_t input = 0; input < operands.size(); ++input) operands[input] = c[input];
  return at::einsum(c.text("equation", ""), operands);
}

/// Calls `pool(x, window, ceil_mode)` with two spatial axes, of which the first may be a new one.
template <typename Pool>
at::Tensor pool_planes(const Call& c, const Pool& pool) {
  SlidingWindow window = sliding_window(c.node, sizes_from(c[0], 2), c.node.integers("kernel_shape"));
  c.require(window.kernel.size() <= 2, "pooling in three dimensions");
  const bool ceil_mode = c.node.integer("ceil_mode", 0) != 0;
  if (window.kernel.size() == 2) return pool(c[0], window, ceil_mode);
  for (Shape* sizes : {&window.kernel, &window.strides, &window.dilations}) sizes->insert(sizes->begin(), 1);
  for (Shape* pads : {&window.pad_before, &window.pad_after}) pads->insert(pads->begin(), 0);
  return pool(c[0].unsqueeze(2), window, ceil_mode).squeeze(2);
}

at::Tensor max_pool(Call& c) {
  return pool_planes(c, [](const at::Tensor& given, SlidingWindow window, bool ceil_mode) {
    const at::Tensor x = with_uneven_padding(given, window, -std::numeric_limits<double>::infinity());
    return at::max_pool2d(x, window.kernel, window.strides, window.pad_before, window.dilations, ceil_mode);
  });
}

at::Tensor average_pool(Call& c) {
  const bool counts_padding = c.node.integer("count_include_pad", 0) != 0;
  return pool_planes(c, [&](const at::Tensor& given, const SlidingWindow& whole, bool ceil_mode) {
    c.require(whole.dilations == Shape{1, 1}, "a dilated average");
    const auto average = [&](const at::Tensor& values) {
      SlidingWindow window = whole;
      const at::Tensor x = with_uneven_padding(values, window, 0);
      return at::avg_pool2d(x, window.kernel, window.strides, window.pad_before, ceil_mode, counts_padding);
    };
    if (counts_padding || whole.pad_before == whole.pad_after) return average(given);
    return average(given).div(average(given.new_ones({1, 1, given.size(2), given.size(3)})));
  });
}

at::Tensor resize(Call& c) {
  const at::Tensor x = c[0];
  c.require(x.dim() == 4 && !c.node.attributes.contains("axes") && c.node.integer("antialias", 0) == 0,
            "such resizing");
  Shape sizes = c.integers(3);
  if (sizes.empty()) {
    const std::vector<float> scales = to_floats(from_torch(c.on_host(2)));
    for (std::int64_t axis = 0; axis < 4; ++axis) {
      const float size = static_cast<float>(x.size(axis)) * scales.at(axis);
      sizes.push_back(static_cast<std::int64_t>(size));
      c.require(static_cast<float>(sizes.back()) == size, "resizing to a fraction of a pixel");
    }
  }
  c.require(sizes[1] == x.size(1), "resizing the channels");
  const Shape plane{sizes[2], sizes[3]};
  const std::string mode = c.text("mode", "nearest");
  const std::string coordinates = c.text("coordinate_transformation_mode", "half_pixel");
  const bool centred = coordinates == "half_pixel" || coordinates == "pytorch_half_pixel";
  if (mode == "linear" && (centred || coordinates == "align_corners"))
    return at::upsample_bilinear2d(x, plane, !centred);
  const bool floors = c.text("nearest_mode", "") == "floor";
  const bool repeats = centred && c.text("nearest_mode", "round").starts_with("round") && plane[0] % x.size(2) == 0 &&
                       plane[1] % x.size(3) == 0;
  c.require(mode == "nearest" && ((coordinates == "asymmetric" && floors) || repeats), "this mode of resizing");
  return at::upsample_nearest2d(x, plane);
}

double epsilon(const Call& c) { return c.node.attribute("epsilon", 1e-5F); }

at::Tensor batch_norm(Call& c) {
  const bool live =
      c.pass.is_step && !c.pass.freezes_statistics && c.node.attributes.contains("live") && c[0].numel() > c[0].size(1);
  return at::batch_norm(c[0], c[1], c[2], c[3], c[4], live, 0.1, epsilon(c), true);
}

at::Tensor layer_norm(Call& c) {
  const at::Tensor scaled = at::layer_norm(c[0], sizes_from(c[0], c.axis(-1)), {}, {}, epsilon(c)).mul(c[1]);
  return c.has(2) ? scaled.add(c[2]) : scaled;
}

at::Tensor rms_norm(Call& c) {
  return c[0].mul(c[0].square().mean(axes_from(c[0], c.axis(-1)), true).add(epsilon(c)).rsqrt()).mul(c[1]);
}

at::Tensor snapped(const at::Tensor& x, const at::Tensor& scale, const std::optional<at::Tensor>& offset, double low,
                   double high) {
  // Values that round to the outermost levels are not clipped, and so have a gradient too.
  constexpr double kMargin = 0.49;
  const at::Tensor levels =
      at::hardtanh(offset ? x.div(scale).add(*offset) : x.div(scale), low - kMargin, high + kMargin);
  levels.detach().round_();  // Behind the back of autograd, which so takes it for the identity.
  return (offset ? levels.sub(*offset) : levels).mul(scale);
}

/// One direction of an LSTM or a GRU.
class Recurrence {
 public:
  Recurrence(const Call& c, std::int64_t direction, bool batch_first)
      : call_(c), weights_(c[RecurrentInput::kRecurrentWeights][direction]) {
    const at::Tensor x = batch_first ? c[0].transpose(0, 1) : c[0];
    const at::Tensor biases =
        c.has(RecurrentInput::kBiases) ? c[RecurrentInput::kBiases][direction] : x.new_zeros({2 * weights_.size(0)});
    projections_ = at::linear(x, c[RecurrentInput::kWeights][direction], biases.chunk(2)[0]).unbind();
    bias_ = biases.chunk(2)[1];
    const auto first = [&](int input) {
      return c.has(input) ? c[input].select(batch_first ? 1 : 0, direction)
                          : x.new_zeros({x.size(1), weights_.size(1)});
    };
    hidden = first(RecurrentInput::kFirstHidden);
    cell = first(RecurrentInput::kFirstCell);
  }

  /// The hidden state at each position.
  at::Tensor run(bool backwards) {
    std::vector<at::Tensor> states(projections_.size());
    for (std::int64_t step = 0; step < std::ssize(states); ++step) {
      const std::int64_t position = backwards ? std::ssize(states) - 1 - step : step;
      const at::Tensor old_hidden = hidden;
      const at::Tensor old_cell = cell;
      call_.node.is("LSTM") ? step_lstm(projections_[position]) : step_gru(projections_[position]);
      states[position] = hidden;
      if (!call_.has(RecurrentInput::kLengths)) continue;
      const at::Tensor within = call_[RecurrentInput::kLengths].gt(position).unsqueeze(1);
      states[position] = hidden.mul(within);
      hidden = hidden.where(within, old_hidden);
      cell = cell.where(within, old_cell);
    }
    return at::stack(states);
  }

  at::Tensor hidden;
  at::Tensor cell;

 private:
  [[nodiscard]] at::Tensor recur(const at::Tensor& state) const {
    const float scale = call_.node.attribute("hidden_scale", 0.0F);
    return at::linear(scale > 0 ? snapped(state, state.new_full({}, scale), {}, -128, 127) : state, weights_, bias_);
  }

  void step_lstm(const at::Tensor& projection) {
    const std::vector<at::Tensor> gates = projection.add(recur(hidden)).chunk(4, 1);  // Input, output, forget, cell.
    cell = gates[2].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[3].tanh()));
    hidden = gates[1].sigmoid().mul(cell.tanh());
  }

  void step_gru(const at::Tensor& projection) {
    const std::vector<at::Tensor> given = projection.chunk(3, 1);  // Update, reset, candidate.
    const std::vector<at::Tensor> own = recur(hidden).chunk(3, 1);
    const at::Tensor reset = given[1].add(own[1]).sigmoid();
    const at::Tensor past =
        call_.node.integer("linear_before_reset", 0) != 0 ? reset.mul(own[2]) : recur(reset.mul(hidden)).chunk(3, 1)[2];
    hidden = given[2].add(past).tanh().lerp(hidden, given[0].add(own[0]).sigmoid());
  }

  const Call& call_;
  at::Tensor weights_;
  at::Tensor bias_;
  std::vector<at::Tensor> projections_;
};

at::Tensor recurrent(Call& c) {
  const std::vector<std::string> usual = c.node.is("LSTM") ? std::vector<std::string>{"Sigmoid", "Tanh", "Tanh"}
                                                           : std::vector<std::string>{"Sigmoid", "Tanh"};
  bool is_usual = !c.has(RecurrentInput::kPeepholes) && !c.node.attributes.contains("clip") &&
                  c.node.integer("input_forget", 0) == 0;
  for (std::size_t i = 0; const std::string& function : c.node.attribute("activations", usual)) {
    is_usual = is_usual && function == usual[i++ % usual.size()];
  }
  c.require(is_usual, "peepholes, clipping or other activations in a recurrent layer");

  const bool batch_first = c.node.integer("layout", 0) != 0;
  std::vector<at::Tensor> sequences;
  std::vector<at::Tensor> hiddens;
  std::vector<at::Tensor> cells;
  for (std::int64_t direction = 0; direction < c[RecurrentInput::kWeights].size(0); ++direction) {
    Recurrence recurrence(c, direction, batch_first);
    sequences.push_back(recurrence.run(direction == 1 || c.text("direction", "") == "reverse"));
    hiddens.push_back(recurrence.hidden);
    cells.push_back(recurrence.cell);
  }
  c.later_outputs = {at::stack(hiddens, batch_first ? 1 : 0), at::stack(cells, batch_first ? 1 : 0)};
  return batch_first ? at::stack(sequences, 1).permute({2, 0, 1, 3}) : at::stack(sequences, 1);
}

at::Tensor snap(Call& c) {
  return snapped(c[0], c[1], c.optional(2), c.node.attribute("low", 0.0F), c.node.attribute("high", 0.0F));
}

at::Tensor mix(Call& c) {
  return !c.pass.is_step ? c[0] : c[0].where(at::empty_like(c[0], at::kBool).bernoulli_(0.5), c[1]);
}

/// The penalty's value is never needed, and its slope alone takes half as many passes over the weights.
at::Tensor decide(Call& c) {
  const at::Tensor h = c[0].alias();
  if (!h.requires_grad()) return h;
  const at::Tensor centred = h.new_full({}, -1).add(h.detach(), 2);
  const at::Tensor slope = centred.abs().pow_(c[1].sub(1)).copysign_(centred);
  h.register_hook([slope, factor = c[1].mul(c[2]), share = c.pass.share](const at::Tensor& gradient) {
    return gradient.addcmul(slope, factor, -2 * share);
  });
  return h;
}

at::Tensor cross_entropy(Call& c) {
  return at::cross_entropy_loss(c[0].reshape({c[1].numel(), -1}), c[1].reshape({-1}), {}, at::Reduction::Mean, -100,
                                c.node.attribute("smoothing", 0.0F));
}

}  // namespace

Rules layer_rules() {
  return {
      {"AveragePool", average_pool},
      {"BatchNormalization", batch_norm},
      {"Conv", convolution},
      {"ConvTranspose", transposed_convolution},
      {"Einsum", einsum},
      {"GRU", recurrent},
      {"Gemm", gemm},
      {"GlobalAveragePool", [](Call& c) { return c[0].mean(axes_from(c[0], 2), true); }},
      {"GlobalMaxPool", [](Call& c) { return c[0].amax(axes_from(c[0], 2), true); }},
      {"InstanceNormalization", [](Call& c) { return at::group_norm(c[0], c[0].size(1), c[1], c[2], epsilon(c)); }},
      {"LSTM", recurrent},
      {"LayerNormalization", layer_norm},
      {"MatMul", [](Call& c) { return c[0].matmul(c[1]); }},
      {"MaxPool", max_pool},
      {"RMSNormalization", rms_norm},
      {"Resize", resize},
  };
}

Rules training_rules() {
  return {
      {"CrossEntropy", cross_entropy},
      {"Decide", decide},
      {"Mix", mix},
      {"Snap", snap},
      {"SquaredError", [](Call& c) { return at::mse_loss(c[0], c[1]); }},
  };
}

}  // namespace octile::train
