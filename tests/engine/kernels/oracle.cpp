#include "engine/kernels/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/tensors.h"

namespace octile::testing {
namespace {

using Values = std::vector<double>;

template <typename T>
T load(const std::uint8_t* bytes, std::int64_t position) {
  T value;
  std::memcpy(&value, bytes + position * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(std::uint8_t* bytes, std::int64_t position, T value) {
  std::memcpy(bytes + position * sizeof(T), &value, sizeof(T));
}

template <typename T>
T saturated(double value) {
  return static_cast<T>(std::clamp(std::nearbyint(value), static_cast<double>(std::numeric_limits<T>::min()),
                                   static_cast<double>(std::numeric_limits<T>::max())));
}

/// By ONNX's definition: a sign, four bits of exponent with a bias of 7, and three of mantissa.
double float8_value(std::uint8_t bits) {
  const int exponent = bits >> 3 & 15;
  const double magnitude = exponent == 0 ? std::ldexp(bits & 7, -9) : std::ldexp(8 + (bits & 7), exponent - 10);
  return (bits & 127) == 127 ? NAN : bits < 128 ? magnitude : -magnitude;
}

std::uint8_t nearest_float8(double value) {
  if (std::isnan(value)) return 127;
  std::uint8_t bits = 0;
  for (; bits < 126; ++bits) {
    const double tie = (float8_value(bits) + float8_value(bits + 1)) / 2;
    if (std::abs(value) < tie || (std::abs(value) == tie && bits % 2 == 0)) break;
  }
  return std::signbit(value) ? bits + 128 : bits;
}

Values read_real(const Operand& operand, const Memory& memory) {
  Values values = read_stored(operand, memory);
  for (double& value : values) value = (value - operand.grid.zero_point) * operand.grid.scale;
  return values;
}

void write_real(const Operand& operand, Values values, Memory& memory) {
  if (is_8bit(operand.type)) {
    for (double& value : values) value = std::nearbyint(value / operand.grid.scale) + operand.grid.zero_point;
  } else if (operand.type == DataType::Float8E4M3) {
    for (double& value : values) value /= operand.grid.scale;
  }
  write_stored(operand, values, memory);
}

double activate(const Activation& activation, double x, std::int64_t channel) {
  const double alpha = activation.alpha;
  const double beta = activation.beta;
  switch (activation.kind) {
    using enum Activation::Kind;
    case None: return x;
    case Clip: return std::min(std::max(x, alpha), beta);
    case LeakyRelu: return x < 0 ? alpha * x : x;
    case PRelu: return x < 0 ? activation.slopes[channel] * x : x;
    case Sigmoid: return 1 / (1 + std::exp(-x));
    case Silu: return x / (1 + std::exp(-alpha * x - beta * x * x * x));
    case HardSigmoid: return std::clamp(alpha * x + beta, 0.0, 1.0);
    case HardSwish: return x * std::clamp(alpha * x + beta, 0.0, 1.0);
    case Tanh: return std::tanh(x);
    case Gelu: return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case Erf: return std::erf(x);
    case Exp: return std::exp(x);
    case Log: return std::log(x);
    case Sqrt: return std::sqrt(x);
    case Abs: return std::abs(x);
    case Round: return std::nearbyint(x);
    case RoundToFloat8: return float8_value(nearest_float8(x));
  }
  return x;
}

/// `element(n, c, y, x)` for every position of an N x C x H x W shape.
template <typename Element>
Values tabulate(const Shape& shape, const Element& element) {
  Values values;
  for (std::int64_t n = 0; n < shape[0]; ++n) {
    for (std::int64_t c = 0; c < shape[1]; ++c) {
      for (std::int64_t y = 0; y < shape[2]; ++y) {
        for (std::int64_t x = 0; x < shape[3]; ++x) values.push_back(element(n, c, y, x));
      }
    }
  }
  return values;
}

/// Calls `visit(tap, pixel)` for each tap of output (y, x)'s window that lies inside an input of shape `in`.
template <typename Visit>
void for_each_tap(const Window& window, const Shape& in, std::int64_t y, std::int64_t x, const Visit& visit) {
  for (std::int64_t i = 0; i < window.kernel[0]; ++i) {
    for (std::int64_t j = 0; j < window.kernel[1]; ++j) {
      const std::int64_t row = y * window.stride[0] + i * window.dilation[0] - window.pad[0];
      const std::int64_t column = x * window.stride[1] + j * window.dilation[1] - window.pad[1];
      if (row >= 0 && row < in[2] && column >= 0 && column < in[3]) {
        visit(i * window.kernel[1] + j, row * in[3] + column);
      }
    }
  }
}

/// The sums of (input - zero point) * weight, accumulated as `Sum`.
template <typename Sum>
Values convolution_sums(const Convolution& convolution, const Step& step, const Memory& memory) {
  const Operand& input = step.inputs[0];
  Values stored = read_stored(input, memory);
  if (convolution.input_step != 0) {
    for (double& value : stored) value = saturated<std::int16_t>(value / convolution.input_step);
  }
  if (convolution.row_grids) {
    const Values grids = read_real(step.inputs.back(), memory);
    const std::int64_t pixels = input.shape[2] * input.shape[3];
    for (std::int64_t i = 0; i < std::ssize(stored); ++i) {
      const std::int64_t at = i / pixels / input.shape[1] * 2 * pixels + i % pixels;
      stored[i] = stored[i] * grids[at] + grids[at + pixels];
    }
  }
  const std::vector<float> weights = to_floats(convolution.weights);
  const Planes planes = convolution.planes.value_or(Planes{});
  const std::int64_t depth = convolution.weights.shape()[1] / planes.kernel;
  const std::int64_t taps = convolution.weights.shape()[2] * convolution.weights.shape()[3];
  const std::int64_t filters_per_group = convolution.weights.shape()[0] / convolution.groups;
  const std::int64_t plane = input.shape[2] * input.shape[3];
  return tabulate(step.outputs[0].shape, [&](auto n, auto filter, auto y, auto x) {
    Sum sum = 0;
    for (std::int64_t deep = 0; deep < planes.kernel; ++deep) {
      const std::int64_t z = n % planes.outputs * planes.stride + deep * planes.dilation - planes.pad;
      if (z < 0 || z >= planes.inputs) continue;
      const std::int64_t first_channel =
          (n / planes.outputs * planes.inputs + z) * input.shape[1] + filter / filters_per_group * depth;
      for_each_tap(convolution.window, input.shape, y, x, [&](std::int64_t tap, std::int64_t pixel) {
        for (std::int64_t c = 0; c < depth; ++c) {
          sum += (static_cast<Sum>(stored[(first_channel + c) * plane + pixel]) - input.grid.zero_point) *
                 static_cast<Sum>(weights[((filter * planes.kernel + deep) * depth + c) * taps + tap]);
        }
      });
    }
    return static_cast<double>(sum);
  });
}

/// The filters of one half of a gate, as a layer of their own.
Convolution half_of(Convolution whole, std::int64_t half) {
  Shape shape = whole.weights.shape();
  shape[0] /= 2;
  const std::size_t bytes = whole.weights.byte_size() / 2;
  whole.weights = Tensor::copy_of(whole.weights.type(), shape,
                                  std::span(static_cast<const std::byte*>(whole.weights.data()) + half * bytes, bytes));
  for (std::vector<float>* values : {&whole.weight_scales, &whole.bias})
    values->erase(values->begin(), values->begin() + half * shape[0]);
  if (half == 1) whole.activation = {};
  whole.gate.reset();
  return whole;
}

double rounded(const InnerFormat& format, double value) {
  if (!is_8bit(format.type)) return value;
  const double level = std::nearbyint(value / format.grid.scale) + format.grid.zero_point;
  const int kept = format.type == DataType::Int8 ? saturated<std::int8_t>(level) : saturated<std::uint8_t>(level);
  return (kept - format.grid.zero_point) * double{format.grid.scale};
}

Values compute(const Convolution& convolution, const Step& step, const Memory& memory) {
  if (const auto& gate = convolution.gate) {
    Values gates = compute(half_of(convolution, 0), step, memory);
    std::ranges::transform(gates, compute(half_of(convolution, 1), step, memory), gates.begin(),
                           [&](double a, double b) { return rounded((*gate)[0], a) * rounded((*gate)[1], b); });
    return gates;
  }
  Values values = convolution.weights.type() == DataType::Int8 && !convolution.row_grids
                      ? convolution_sums<std::int64_t>(convolution, step, memory)
                      : convolution_sums<double>(convolution, step, memory);
  const Values residual = residual_of(step) ? read_real(step.inputs[1], memory) : Values(values.size(), 0.0);
  const Shape& shape = step.outputs[0].shape;
  const double unit = convolution.input_step != 0 ? convolution.input_step : step.inputs[0].grid.scale;
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t filter = i / (shape[2] * shape[3]) % shape[1];
    const double x = values[i] * unit * convolution.weight_scales[filter] + convolution.bias[filter];
    values[i] = convolution.residual_after_activation ? activate(convolution.activation, x, filter) + residual[i]
                                                      : activate(convolution.activation, x + residual[i], filter);
  }
  return values;
}

Values compute(const Pooling& pooling, const Step& step, const Memory& memory) {
  const Shape& in = step.inputs[0].shape;
  const Values input = read_real(step.inputs[0], memory);
  return tabulate(step.outputs[0].shape, [&](auto n, auto c, auto y, auto x) {
    double largest = -std::numeric_limits<double>::infinity();
    double sum = 0;
    int inside = 0;
    for_each_tap(pooling.window, in, y, x, [&](std::int64_t /*tap*/, std::int64_t pixel) {
      const double value = input[(n * in[1] + c) * in[2] * in[3] + pixel];
      largest = std::max(largest, value);
      sum += value;
      ++inside;
    });
    if (pooling.kind == Pooling::Kind::Max) return largest;
    return sum / (pooling.count_padding ? pooling.window.kernel[0] * pooling.window.kernel[1] : inside);
  });
}

double combine(Elementwise::Op op, double a, double b) {
  switch (op) {
    using enum Elementwise::Op;
    case Copy: return a;
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case Div: return a / b;
    case Max: return std::max(a, b);
    case Min: return std::min(a, b);
    case Pow: return std::pow(a, b);
    case Equal: return a == b ? 1 : 0;
    case Less: return a < b ? 1 : 0;
    case Keep: return b != 0 ? a : 0;
  }
  return a;
}

Values compute(const Elementwise& elementwise, const Step& step, const Memory& memory) {
  std::vector<Values> inputs;
  inputs.reserve(step.inputs.size());
  for (const Operand& input : step.inputs) inputs.push_back(read_real(input, memory));
  Values values = inputs[0];
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::size_t next = elementwise.op == Elementwise::Op::Copy ? 0 : 1;
    values[i] = activate(elementwise.activation, combine(elementwise.op, values[i], inputs[next++][i]), 0);
    for (const Elementwise::Link& link : elementwise.chain) {
      double other = inputs.at(next++)[i];
      if (link.product) other *= inputs.at(next++)[i];
      values[i] = activate(link.activation, combine(link.op, values[i], other), 0);
    }
  }
  return values;
}

/// Replaces each line of the step's input along `axis` with `transform(line)`.
template <typename Transform>
Values transform_lines(const Step& step, const Memory& memory, int axis, const Transform& transform) {
  Values input = read_real(step.inputs[0], memory);
  if (std::holds_alternative<Reduction>(step.operation) && step.inputs.size() > 1)
    std::ranges::transform(input, read_real(step.inputs[1], memory), input.begin(), std::multiplies());
  const std::int64_t length = step.inputs[0].shape[axis];
  const std::int64_t new_length = step.outputs[0].shape[axis];
  const std::int64_t inner = dense_strides(step.inputs[0].shape)[axis];
  Values output(element_count(step.outputs[0].shape));
  for (std::int64_t a = 0; a < std::ssize(input) / length / inner; ++a) {
    for (std::int64_t b = 0; b < inner; ++b) {
      Values line(length);
      for (std::int64_t i = 0; i < length; ++i) line[i] = input[(a * length + i) * inner + b];
      line = transform(line);
      for (std::int64_t i = 0; i < new_length; ++i) output[(a * new_length + i) * inner + b] = line[i];
    }
  }
  return output;
}

double sum_of(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

Values compute(const Reduction& reduction, const Step& step, const Memory& memory) {
  return transform_lines(step, memory, reduction.axis, [&](const Values& line) {
    if (reduction.op == Reduction::Op::Min) return Values{std::ranges::min(line)};
    if (reduction.op == Reduction::Op::SumOfSquares)
      return Values{std::inner_product(line.begin(), line.end(), line.begin(), 0.0)};
    if (reduction.op == Reduction::Op::Max) return Values{std::ranges::max(line)};
    return Values{sum_of(line) / (reduction.op == Reduction::Op::Mean ? static_cast<double>(line.size()) : 1)};
  });
}

Values softmax_of(Values line) {
  const double largest = std::ranges::max(line);
  for (double& value : line) value = std::exp(value - largest);
  const double sum = sum_of(line);
  for (double& value : line) value /= sum;
  return line;
}

Values compute(const Softmax& softmax, const Step& step, const Memory& memory) {
  return transform_lines(step, memory, softmax.axis, softmax_of);
}

Values compute(const Normalization& normalization, const Step& step, const Memory& memory) {
  return transform_lines(step, memory, 1, [&](Values line) {
    if (!normalization.normalizes) return line;
    const auto length = static_cast<double>(line.size());
    const double mean = normalization.center ? sum_of(line) / length : 0;
    for (double& value : line) value -= mean;
    const double variance = std::inner_product(line.begin(), line.end(), line.begin(), 0.0) / length;
    for (std::size_t i = 0; i < line.size(); ++i) {
      line[i] =
          line[i] / std::sqrt(variance + normalization.epsilon) * normalization.scales[i] + normalization.biases[i];
    }
    return line;
  });
}

/// Restates each row in steps of its own grid, and returns the grids.
Values move_onto_row_grids(Values& values, std::int64_t length) {
  Values grids;
  for (auto row = values.begin(); row != values.end(); row += length) {
    const double low = std::min(*std::min_element(row, row + length), 0.0);
    const double step = (std::max(*std::max_element(row, row + length), 1e-12) - low) / 255;
    const double first = std::nearbyint(low / step);
    std::transform(row, row + length, row, [&](double value) { return value / step - first; });
    grids.insert(grids.end(), {step, first * step});
  }
  return grids;
}

Values compute(const Moments& moments, const Step& step, const Memory& memory) {
  const Shape& in = step.inputs[0].shape;
  const Values input = read_real(step.inputs[0], memory);
  const std::int64_t pixels = in[2] * in[3];
  return tabulate(step.outputs[0].shape, [&](auto n, auto c, auto span, auto which) {
    const auto plane = input.begin() + (n * in[1] + c) * pixels;
    Values values(plane + span * moments.span, plane + std::min((span + 1) * moments.span, pixels));
    const double mean = sum_of(values) / static_cast<double>(values.size());
    for (double& value : values) value = (value - mean) * (value - mean);
    return which == 0 ? mean : sum_of(values) / static_cast<double>(values.size());
  });
}

Values compute(const GroupFactors& factors, const Step& step, const Memory& memory) {
  const Shape& in = step.inputs[0].shape;
  const Values moments = read_real(step.inputs[0], memory);
  const std::int64_t size = in[1] / factors.groups;
  return tabulate({1, 2, in[0], in[1]}, [&](auto /*one*/, auto which, auto n, auto c) {
    double mean = 0;
    double mean_square = 0;
    for (std::int64_t i = 0; i < size * in[2]; ++i) {
      const double* pair = &moments[((n * in[1] + c / size * size) * in[2] + i) * 2];
      const std::int64_t pixels = std::min(factors.span, factors.pixels - i % in[2] * factors.span);
      const double share = static_cast<double>(pixels) / static_cast<double>(size * factors.pixels);
      mean += share * pair[0];
      mean_square += share * (pair[1] + pair[0] * pair[0]);
    }
    const double factor = factors.scales[c] / std::sqrt(mean_square - mean * mean + factors.epsilon);
    return which == 0 ? factor : factors.biases[c] - mean * factor;
  });
}

/// Multiplies each matrix of `left` by the same one of `right`, which may be stored transposed.
Values multiply_matrices(const Values& left, const Values& right, const Shape& result, bool transposed) {
  const std::int64_t depth = std::ssize(left) / (element_count(result) / result[3]);
  return tabulate(result, [&](auto a, auto b, auto m, auto n) {
    const std::int64_t matrix = a * result[1] + b;
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) {
      sum += left[(matrix * result[2] + m) * depth + k] *
             right[matrix * depth * result[3] + (transposed ? n * depth + k : k * result[3] + n)];
    }
    return sum;
  });
}

Values compute(const MatrixProduct& /*product*/, const Step& step, const Memory& memory) {
  return multiply_matrices(read_real(step.inputs[0], memory), read_real(step.inputs[1], memory), step.outputs[0].shape,
                           false);
}

Values compute(const Attention& attention, const Step& step, const Memory& memory) {
  const Shape& shape = step.outputs[0].shape;
  const std::int64_t keys = step.inputs[1].shape[2];
  const auto for_each_head = [&](const Operand& shared) {
    const Values values = read_real(shared, memory);
    const std::int64_t depth = shared.shape[3];
    return tabulate({shape[0], shape[1], keys, depth}, [&](auto b, auto head, auto key, auto i) {
      return values[((b * shared.shape[1] + head * shared.shape[1] / shape[1]) * keys + key) * depth + i];
    });
  };
  Values weights = multiply_matrices(read_real(step.inputs[0], memory), for_each_head(step.inputs[1]),
                                     {shape[0], shape[1], shape[2], keys}, true);
  const Values mask = step.inputs.size() > 3 ? read_real(step.inputs[3], memory) : Values(weights.size(), 0.0);
  for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
    const bool later = attention.diagonal && i % keys > i / keys % shape[2] + *attention.diagonal;
    weights[i] =
        later ? -std::numeric_limits<double>::infinity() : weights[i] * attention.scale + mask[i % std::ssize(mask)];
  }
  for (auto row = weights.begin(); row != weights.end(); row += keys) {
    const Values scores(row, row + keys);
    const bool hidden = std::ranges::max(scores) == -std::numeric_limits<double>::infinity();
    std::ranges::copy(hidden ? Values(keys, 0.0) : softmax_of(scores), row);
  }
  return multiply_matrices(weights, for_each_head(step.inputs[2]), shape, false);
}

/// Moves one sample's state on by one position, whose projections are `x`.
void advance_state(const Recurrence& recurrence, const double* x, Values& hidden, Values& cell) {
  const std::size_t units = hidden.size();
  const std::int8_t* weight = recurrence.weights.values<std::int8_t>().data();
  Values h;
  for (const double scale : recurrence.weight_scales) {
    double sum = 0;
    for (const double value : hidden) sum += *weight++ * saturated<std::int8_t>(value / recurrence.hidden_scale);
    h.push_back(sum * scale * recurrence.hidden_scale);
  }
  for (std::size_t i = 0; i < units; ++i) {
    const auto gate = [&](std::size_t number) {
      return 1 / (1 + std::exp(-x[number * units + i] - h[number * units + i]));
    };
    if (h.size() == 4 * units) {
      cell[i] = gate(2) * cell[i] + gate(0) * std::tanh(x[3 * units + i] + h[3 * units + i]);
      hidden[i] = gate(1) * std::tanh(cell[i]);
    } else {
      const double candidate =
          std::tanh(x[2 * units + i] + gate(1) * (h[2 * units + i] + recurrence.candidate_bias[i]));
      hidden[i] = (1 - gate(0)) * candidate + gate(0) * hidden[i];
    }
  }
}

Values compute(const Recurrence& recurrence, const Step& step, const Memory& memory) {
  const Shape& shape = step.inputs[0].shape;
  const std::int64_t units = step.outputs[0].shape[2];
  const Values projections = read_real(step.inputs[0], memory);
  const Values first_hidden = read_real(step.inputs[1], memory);
  const Values first_cell = read_real(step.inputs[2], memory);
  const Values lengths = read_stored(step.inputs[3], memory);
  Values output(element_count(step.outputs[0].shape));
  for (std::int64_t sample = 0; sample < shape[1]; ++sample) {
    const auto row = [&](std::int64_t position) { return position * shape[1] + sample; };
    const std::int64_t length = std::min(static_cast<std::int64_t>(lengths[sample]), shape[0]);
    if (length <= 0) continue;
    Values hidden(first_hidden.begin() + sample * units, first_hidden.begin() + (sample + 1) * units);
    Values cell(first_cell.begin() + sample * units, first_cell.begin() + (sample + 1) * units);
    for (std::int64_t time = 0; time < length; ++time) {
      const std::int64_t position = recurrence.reverse ? length - 1 - time : time;
      advance_state(recurrence, &projections[row(position) * shape[2]], hidden, cell);
      std::ranges::copy(hidden, &output[row(position) * units]);
    }
    std::ranges::copy(hidden, &output[row(shape[0]) * units]);
    std::ranges::copy(cell, &output[row(shape[0] + 1) * units]);
  }
  return output;
}

Values compute(const Gather& /*gather*/, const Step& step, const Memory& memory) {
  const Values indices = read_stored(step.inputs[1], memory);
  return transform_lines(step, memory, 1, [&](const Values& line) {
    const auto length = static_cast<double>(line.size());
    Values picked;
    for (const double index : indices) {
      const double place = index < 0 ? index + length : index;
      picked.push_back(place >= 0 && place < length ? line[static_cast<std::size_t>(place)] : std::nan(""));
    }
    return picked;
  });
}

/// Doubles hold the integers of the tests exactly.
Values compute(const Integers& integers, const Step& step, const Memory& memory) {
  Values results = read_stored(step.inputs[0], memory);
  const Values second = read_stored(step.inputs[std::min<std::size_t>(1, step.inputs.size() - 1)], memory);
  const Values third = read_stored(step.inputs.back(), memory);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const double a = results[i];
    const double b = second[i];
    const std::array all{std::trunc(a),
                         a + b,
                         a - b,
                         a * b,
                         std::trunc(a / b),
                         a - b * std::floor(a / b),
                         std::max(a, b),
                         std::min(a, b),
                         a == b ? 1.0 : 0,
                         a < b ? 1.0 : 0,
                         a != 0 ? b : third[i]};
    results[i] = all.at(static_cast<std::size_t>(integers.op));
    if (step.outputs[0].type == DataType::Int32) results[i] = std::remainder(results[i], 0x1p32);
  }
  return results;
}

Values compute(const Scan& scan, const Step& step, const Memory& memory) {
  return transform_lines(step, memory, scan.axis, [](Values line) {
    std::partial_sum(line.begin(), line.end(), line.begin());
    return line;
  });
}

Values compute(const Ranking& ranking, const Step& step, const Memory& memory) {
  return transform_lines(step, memory, ranking.axis, [&](const Values& line) {
    Values order(line.size());
    std::iota(order.begin(), order.end(), 0);
    const auto rank = [&](double i) {
      const double value = line[static_cast<std::size_t>(i)];
      return std::pair(std::isnan(value), std::isnan(value) ? 0 : value);
    };
    std::ranges::stable_sort(
        order, [&](double a, double b) { return ranking.largest ? rank(a) > rank(b) : rank(a) < rank(b); });
    order.resize(step.outputs[0].shape[ranking.axis]);
    return order;
  });
}

Values compute(const Pick& pick, const Step& step, const Memory& memory) {
  Values results = read_stored(step.inputs[0], memory);
  const Operand& table = step.inputs[1];
  Operand firsts = table;
  firsts.shape = step.inputs[0].shape;
  firsts.strides[pick.axis] = 0;
  for (std::size_t i = 0; const std::int64_t first : element_positions(firsts)) {
    const std::int64_t index = static_cast<std::int64_t>(results[i]) + (results[i] < 0 ? table.shape[pick.axis] : 0);
    const Operand one{.type = table.type,
                      .grid = table.grid,
                      .buffer = table.buffer,
                      .offset = first + index * table.strides[pick.axis]};
    results[i++] = index >= 0 && index < table.shape[pick.axis] ? read_real(one, memory)[0] : 0;
  }
  return results;
}

Values compute(const Resample& resample, const Step& step, const Memory& memory) {
  const Shape& in = step.inputs[0].shape;
  const Values input = read_real(step.inputs[0], memory);
  return tabulate(step.outputs[0].shape, [&](auto n, auto c, auto y, auto x) {
    const auto along_row = [&](std::int64_t row) {
      const double* line = &input[((n * in[1] + c) * in[2] + row) * in[3]];
      return std::lerp(line[resample.columns[x].first], line[resample.columns[x].second],
                       double{resample.columns[x].weight});
    };
    return std::lerp(along_row(resample.rows[y].first), along_row(resample.rows[y].second),
                     double{resample.rows[y].weight});
  });
}

/// Each pixel's weight along one axis, as a tent around the position.
Values tent(const GridSample& sample, double coordinate, std::int64_t length) {
  const double low = sample.align_corners ? 0 : -0.5;
  const double high = static_cast<double>(length - 1) - low;
  double x = std::lerp(low, high, (coordinate + 1) / 2);
  if (sample.nearest) x = std::nearbyint(x);
  while (sample.padding == GridSample::Padding::Reflection && low < high && (x < low || x > high))
    x = 2 * (x < low ? low : high) - x;
  if (sample.padding != GridSample::Padding::Zeros) x = std::clamp(x, 0.0, static_cast<double>(length - 1));
  Values weights(length);
  for (double pixel = 0; double& weight : weights) weight = std::max(0.0, 1 - std::abs(x - pixel++));
  return weights;
}

Values compute(const GridSample& sample, const Step& step, const Memory& memory) {
  const Shape& in = step.inputs[0].shape;
  const Shape& out = step.outputs[0].shape;
  const Values input = read_real(step.inputs[0], memory);
  const Values grid = read_real(step.inputs[1], memory);
  return tabulate(out, [&](auto n, auto c, auto y, auto x) {
    const double* place = &grid[((n * out[2] + y) * out[3] + x) * 2];
    const Values columns = tent(sample, place[0], in[3]);
    const double* row = &input[(n * in[1] + c) * in[2] * in[3]];
    double sum = 0;
    for (const double weight : tent(sample, place[1], in[2])) {
      sum += weight * std::inner_product(columns.begin(), columns.end(), row, 0.0);
      row += in[3];
    }
    return sum;
  });
}

Values compute(const PackedProduct& product, const Step& step, const Memory& memory) {
  const std::int64_t depth = step.inputs[0].shape[1];
  const Step rows{.inputs = {step.inputs[0]}, .outputs = {step.inputs[0]}};
  const Values input =
      product.normalization ? compute(*product.normalization, rows, memory) : read_real(step.inputs[0], memory);
  std::vector<Values> columns;
  for (const PackedMatrix& part : product.parts) {
    const std::int64_t blocks = part.scales.shape()[1];
    for (std::int64_t row = 0; row < part.scales.shape()[0]; ++row) {
      Values& weights = columns.emplace_back();
      for (std::int64_t i = 0; i < depth; ++i) {
        const std::int64_t block = row * blocks + i / product.block;
        const std::int64_t bit = (row * blocks * product.block + i) * product.bits;
        const int level = part.levels.values<std::uint8_t>()[bit / 8] >> (bit % 8) & ((1 << product.bits) - 1);
        const int zero =
            part.zero_points.size() > 0 ? part.zero_points.values<std::uint8_t>()[block] : 1 << (product.bits - 1);
        weights.push_back(double{part.scales.values<float>()[block]} * (level - zero));
      }
    }
  }
  const std::int64_t width = step.outputs[0].shape[1];
  Values result =
      step.inputs.size() > 1 ? read_real(step.inputs[1], memory) : Values(element_count(step.outputs[0].shape));
  for (std::int64_t i = 0; i < std::ssize(result); ++i) {
    const auto sum = [&](std::int64_t column) {
      return std::inner_product(columns[column].begin(), columns[column].end(), &input[i / width * depth], 0.0) *
                 product.factors[column] +
             product.bias[column];
    };
    result[i] += activate(product.activation, sum(i % width), 0) * (product.gated ? sum(width + i % width) : 1);
  }
  return result;
}

}  // namespace

std::vector<std::int64_t> element_positions(const Operand& operand) {
  std::vector<std::int64_t> positions{operand.offset};
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t position : positions) {
      for (std::int64_t i = 0; i < operand.shape[axis]; ++i) longer.push_back(position + i * operand.strides[axis]);
    }
    positions = std::move(longer);
  }
  return positions;
}

std::vector<double> read_stored(const Operand& operand, const Memory& memory) {
  const std::uint8_t* bytes = memory[operand.buffer].data();
  Values values;
  for (const std::int64_t at : element_positions(operand)) {
    switch (operand.type) {
      case DataType::Int8: values.push_back(load<std::int8_t>(bytes, at)); break;
      case DataType::UInt8: values.push_back(load<std::uint8_t>(bytes, at)); break;
      case DataType::Int32: values.push_back(load<std::int32_t>(bytes, at)); break;
      case DataType::Int64: values.push_back(static_cast<double>(load<std::int64_t>(bytes, at))); break;
      case DataType::Float16: values.push_back(half_to_float(load<std::uint16_t>(bytes, at))); break;
      case DataType::Float8E4M3: values.push_back(float8_value(bytes[at])); break;
      default: values.push_back(load<float>(bytes, at));
    }
  }
  return values;
}

void write_stored(const Operand& operand, const std::vector<double>& values, Memory& memory) {
  std::uint8_t* bytes = memory[operand.buffer].data();
  auto value = values.begin();
  for (const std::int64_t at : element_positions(operand)) {
    switch (operand.type) {
      case DataType::Int8: store(bytes, at, saturated<std::int8_t>(*value)); break;
      case DataType::UInt8: store(bytes, at, saturated<std::uint8_t>(*value)); break;
      case DataType::Int32: store(bytes, at, saturated<std::int32_t>(*value)); break;
      case DataType::Int64: store(bytes, at, saturated<std::int64_t>(*value)); break;
      case DataType::Float16: store(bytes, at, float_to_half(static_cast<float>(*value))); break;
      case DataType::Float8E4M3: bytes[at] = nearest_float8(*value); break;
      default: store(bytes, at, static_cast<float>(*value));
    }
    ++value;
  }
}

void run_oracle(const Step& step, Memory& memory) {
  if (run_generation_oracle(step, memory)) return;
  const auto result_of = [&](const auto& operation) {
    if constexpr (requires { compute(operation, step, memory); }) return compute(operation, step, memory);
    return Values();
  };
  const Values result = std::visit(result_of, step.operation);
  Values gained = result;
  const Shape& shape = step.outputs[0].shape;
  for (std::size_t i = 0; i < gained.size() && !step.gains.empty(); ++i) {
    gained[i] *= step.gains[i / dense_strides(shape)[1] % shape[1]];
  }
  const auto* normalization = std::get_if<Normalization>(&step.operation);
  const bool rounds_rows = normalization && normalization->rounds_rows;
  if (rounds_rows) write_real(step.outputs.back(), move_onto_row_grids(gained, shape[1]), memory);
  write_real(step.outputs[0], gained, memory);
  if (step.outputs.size() > (rounds_rows ? 2U : 1U)) write_real(step.outputs[1], result, memory);
}

}  // namespace octile::testing
