#include "quant/methods/moments.h"

#include <algorithm>
#include <numeric>

#include "core/tensors.h"
#include "graph/edit.h"
#include "graph/window.h"
#include "quant/plan/grids.h"

namespace octile {
namespace {

/// Reads the vectors of one sample by their number.
class Vectors {
 public:
  /// `kernel` is empty for a matrix product.
  Vectors(const Node& node, const Shape& shape, const Shape& kernel) {
    if (kernel.empty()) {
      channels_ = shape.back();
      count_ = element_count(shape) / std::max<std::int64_t>(channels_, 1);
      return;
    }
    channels_ = shape[1];
    spatial_.assign(shape.begin() + 2, shape.end());
    window_ = sliding_window(node, spatial_, kernel);
    count_ = shape[0] * element_count(window_.output);
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

  void read(const float* values, std::int64_t number, float* into) const {
    const std::int64_t positions = element_count(window_.output);
    const std::int64_t plane = element_count(spatial_);
    const std::int64_t taps = element_count(window_.kernel);
    const float* image = values + number / positions * channels_ * plane;
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const std::int64_t offset = offset_of(number % positions, tap);
      for (std::int64_t channel = 0; channel < channels_; ++channel) {
        into[channel * taps + tap] = offset < 0 ? 0 : image[channel * plane + offset];
      }
    }
  }

 private:
  /// Within a plane; -1 in the padding.
  [[nodiscard]] std::int64_t offset_of(std::int64_t position, std::int64_t tap) const {
    std::int64_t offset = 0;
    std::int64_t stride = 1;
    for (std::int64_t axis = std::ssize(spatial_) - 1; axis >= 0; --axis) {
      const std::int64_t index = position % window_.output[axis] * window_.strides[axis] - window_.pad_before[axis] +
                                 tap % window_.kernel[axis] * window_.dilations[axis];
      if (index < 0 || index >= spatial_[axis]) return -1;
      offset += index * stride;
      stride *= spatial_[axis];
      position /= window_.output[axis];
      tap /= window_.kernel[axis];
    }
    return offset;
  }

  Shape spatial_;
  SlidingWindow window_;
  std::int64_t channels_ = 0;
  std::int64_t count_ = 0;
};

/// Collects vectors, and adds them to the sums many at a time.
class Sums {
 public:
  Sums(const Algebra& algebra, const Matrix& weights, std::int64_t groups, const Inheritance& inheritance)
      : algebra_(algebra),
        inheritance_(inheritance),
        weights_(weights),
        inputs_(kRows, groups * weights.columns()),
        inherited_(inheritance.rounded ? kRows : 0, inputs_.columns()) {
    const std::int64_t width = weights.columns();
    const std::int64_t outputs = weights.rows() / groups;
    for (std::int64_t group = 0; group < groups; ++group) {
      moments_.push_back({{width, width}, {inheritance.rounded ? outputs : 0, width}, {1, width}, {1, outputs}});
    }
  }

  void add(const Vectors& vectors, std::int64_t number, const float* exact, const float* rounded) {
    float* input = inputs_[filled_];
    vectors.read(rounded, number, input);
    if (inheritance_.rounded) {
      float* inherited = inherited_[filled_];
      vectors.read(exact, number, inherited);
      for (std::int64_t i = 0; i < inputs_.columns(); ++i) {
        if (inheritance_.grid) input[i] = snap(input[i], *inheritance_.grid);
        inherited[i] -= input[i];
      }
    }
    if (++filled_ == kRows) flush();
  }

  std::vector<InputMoments> means() && {
    flush();
    for (const InputMoments& group : moments_) {
      const float factor = 1 / static_cast<float>(std::max<std::int64_t>(group.count, 1));
      for (const Matrix* sum : {&group.gram, &group.cross, &group.mean_input, &group.mean_drift}) {
        for (float& value : std::span((*sum)[0], sum->tensor().size())) value *= factor;
      }
    }
    return std::move(moments_);
  }

 private:
  static constexpr std::int64_t kRows = 2048;

  void flush() {
    if (filled_ == 0) return;
    const std::int64_t width = weights_.columns();
    const std::int64_t outputs = weights_.rows() / std::ssize(moments_);
    const Matrix ones(Tensor::from({filled_, 1}, std::vector(filled_, 1.0F)));
    for (std::int64_t group = 0; InputMoments& sums : moments_) {
      const Matrix x = inputs_.block(0, group * width, filled_, width);
      algebra_.add_gram(sums.gram, x);
      sums.mean_input.add(0, 0, algebra_.by_columns(ones, x));
      if (inheritance_.rounded) {
        const Matrix drift = algebra_.by_rows(inherited_.block(0, group * width, filled_, width),
                                              weights_.block(group * outputs, 0, outputs, width));
        sums.cross.add(0, 0, algebra_.by_columns(drift, x));
        sums.mean_drift.add(0, 0, algebra_.by_columns(ones, drift));
      }
      sums.count += filled_;
      ++group;
    }
    filled_ = 0;
  }

  const Algebra& algebra_;
  Inheritance inheritance_;
  const Matrix& weights_;
  Matrix inputs_;
  Matrix inherited_;
  std::int64_t filled_ = 0;
  std::vector<InputMoments> moments_;
};

Tensor counted_input(const Node& node, const Walk& walk, std::int64_t sample) {
  const std::string& input = node.inputs[0];
  return node.is("Conv") ? walk.tensors().at(input)->at(sample) : walk.unpadded(input, sample);
}

/// A step that visits all of `count` positions and spreads any few of them evenly.
std::int64_t scattering_step(std::int64_t count) {
  auto step = static_cast<std::int64_t>(static_cast<double>(count) * 0.618);
  while (count > 1 && std::gcd(step, count) != 1) ++step;
  return step;
}

}  // namespace

std::vector<InputMoments> measure_moments(const Algebra& algebra, const Node& node, const Matrix& weights,
                                          const Walk& exact, const Inheritance& inheritance) {
  const Shape& weight_shape = constant_input(exact.model().graph, node, 1)->shape();
  const Shape kernel = node.is("Conv") ? Shape(weight_shape.begin() + 2, weight_shape.end()) : Shape{};
  // Neighbouring patches say much the same, so a fixed number for each weight of a row is enough. Fitting a drift takes
  // more.
  const std::int64_t each =
      ceil_div(inheritance.rounded ? 16384 + 8 * weights.columns() : 4096 + 4 * weights.columns(), exact.size());
  Sums sums(algebra, weights, node.integer("group", 1), inheritance);
  for (std::int64_t sample = 0; sample < exact.size(); ++sample) {
    const Tensor wanted = counted_input(node, exact, sample);
    const Tensor given = inheritance.rounded ? counted_input(node, *inheritance.rounded, sample) : wanted;
    if (wanted.shape() != given.shape()) continue;  // Its size depends on the data.
    const Vectors vectors(node, given.shape(), kernel);
    const std::int64_t step = scattering_step(vectors.count());
    for (std::int64_t i = 0; i < std::min(each, vectors.count()); ++i) {
      sums.add(vectors, (sample * each + i) % vectors.count() * step % vectors.count(), wanted.values<float>().data(),
               given.values<float>().data());
    }
  }
  return std::move(sums).means();
}

}  // namespace octile
