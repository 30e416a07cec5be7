// Products with weights that stay in 4 or 8 bits. Each thread normalizes and rounds a band of rows for itself, and its
// tasks multiply that by a few panels each. All forms of the rows meet one copy of the weights.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "engine/cpu/kernel.h"
#include "engine/packed_weights.h"

namespace octile::cpu {
namespace {

/// With fewer rows, unpacking the weights for a matrix unit takes longer than it saves.
constexpr std::int64_t kLeastRowsForTiles = 24;
constexpr std::int64_t kMostBandBytes = 640 << 10;  // Beside a panel, in the second-level cache.

/// The columns of a product in whole panels. The second half of a gated one starts a panel of its own.
struct PanelPlan {
  PackedPanel form;
  int lanes = 0;
  std::int64_t outputs = 0;
  std::int64_t panels = 0;  ///< For one half.
  int halves = 1;

  [[nodiscard]] int width() const { return 2 * lanes; }
  [[nodiscard]] std::int64_t depth() const { return std::int64_t{form.blocks} * form.block; }
  [[nodiscard]] std::int64_t block_words() const {
    return lanes * (form.has_zero_points ? 2 : 1) + width() * form.block * form.bits / 32;
  }
  [[nodiscard]] std::int64_t panel_bytes() const { return form.blocks * block_words() * kWordBytes; }
  /// The two halves take turns, so that memory is read in order.
  [[nodiscard]] std::int64_t slot(std::int64_t column) const {
    const std::int64_t own = column % outputs;
    return (own / width() * halves + column / outputs) * width() + own % width();
  }
};

std::uint32_t panel_scale(float relative) {
  const auto bits = std::bit_cast<std::uint32_t>(relative);
  const std::uint32_t magnitude = std::max<std::uint32_t>((bits & INT32_MAX) + 0x1000, kPanelScaleBits);
  return (bits >> 16 & 0x8000) | (magnitude - kPanelScaleBits) >> 13;
}

/// From eight levels in their order to a panel's word.
std::uint32_t with_nibbles_apart(std::uint32_t word) {
  const auto spread = [](std::uint32_t four) {
    four = (four | four << 8) & 0x00FF00FF;
    return (four | four << 4) & 0x0F0F0F0F;
  };
  return spread(word & 0xFFFF) | spread(word >> 16) << 4;
}

Tensor pack_panels(const PackedProduct& product, const PanelPlan& plan) {
  Tensor packed = allocate_bytes(plan.panels * plan.halves * plan.panel_bytes());
  const int words = product.block * product.bits / 32;
  for (std::int64_t column = 0; column < std::ssize(product.bias); ++column) {
    const PackedRow row = packed_row(product, column);
    const float unit = row.unit();
    const std::int64_t lane = plan.slot(column) % plan.width();
    const int shift = lane < plan.lanes ? 0 : 16;
    auto* to = static_cast<std::uint32_t*>(packed.data()) +
               plan.slot(column) / plan.width() * plan.form.blocks * plan.block_words();
    const std::uint8_t* from = row.levels.data();
    for (int block = 0; block < plan.form.blocks; ++block) {
      std::exchange(to, to + plan.lanes)[lane % plan.lanes] |= panel_scale(unit > 0 ? row.scales[block] / unit : 0)
                                                               << shift;
      if (plan.form.has_zero_points)
        std::exchange(to, to + plan.lanes)[lane % plan.lanes] |= row.zero_point(block) << shift;
      for (int word = 0; word < words; ++word, from += kWordBytes, to += plan.width()) {
        std::memcpy(to + lane, from, kWordBytes);
        if (product.bits == 4) to[lane] = with_nibbles_apart(to[lane]);
      }
    }
  }
  return packed;
}

/// What does not depend on the number of rows.
struct PackedLayer {
  std::shared_ptr<const Tensor> panels;
  std::vector<float> factors;  ///< By slot.
  std::vector<float> bias;
  std::optional<Normalization> normalization;  ///< Readable in whole vectors.
};

PackedLayer prepare_layer(const PackedProduct& product, const PanelPlan& plan, WeightCache& cache) {
  const std::vector<float> zeros(plan.panels * plan.halves * plan.width());
  PackedLayer layer{cache.get(weights_key(product), [&] { return pack_panels(product, plan); }), zeros, zeros,
                    product.normalization};
  for (std::int64_t column = 0; column < std::ssize(product.bias); ++column) {
    layer.factors[plan.slot(column)] = product.factors[column] * packed_row(product, column).unit();
    layer.bias[plan.slot(column)] = product.bias[column];
  }
  if (layer.normalization) {
    layer.normalization->scales.resize(plan.depth() + kMaxLanes);
    layer.normalization->biases.resize(plan.depth() + kMaxLanes);
  }
  return layer;
}

Element element_for(const PackedProduct& product, std::int64_t rows, const KernelSet& set) {
  if (!product.coarse) return Element::Short;
  if (set.brain_floats && rows >= kLeastRowsForTiles && product.block >= 32) return Element::BrainFloat;
  // One row of 8-bit weights waits for memory in either form, so it may as well be exact.
  const bool waits = product.bits == 8 && rows == 1;
  return set.packed->bytes[product.bits / 8] && !waits ? Element::Byte : Element::Short;
}

struct RowsOperand : Place {
  RowsOperand() = default;
  explicit RowsOperand(const Operand& operand) : Place(operand), pitch(operand.strides[0]) {}

  [[nodiscard]] Block part(const Workspace& workspace, std::int64_t row, std::int64_t rows, std::int64_t column,
                           std::int64_t columns) const {
    return block(workspace, row * pitch + column, rows, pitch, columns);
  }

  std::int64_t pitch = 0;
};

class PackedKernel {
 public:
  PackedKernel(const PackedProduct& product, const Step& step, const Machine& machine, const PanelPlan& plan,
               std::shared_ptr<const PackedLayer> layer)
      : set_(machine.set),
        plan_(plan),
        layer_(std::move(layer)),
        activation_{product.activation.kind, product.activation.alpha, product.activation.beta},
        input_(step.inputs[0]),
        output_(step.outputs[0]),
        rows_(step.inputs[0].shape[0]),
        length_(step.inputs[0].shape[1]),
        element_(element_for(product, rows_, set_)) {
    if (step.inputs.size() > 1) residual_ = RowsOperand(step.inputs[1]);
    const std::int64_t headers = element_ == Element::BrainFloat ? 0 : plan.depth() / plan.form.span();
    // An odd number of lines keeps the rows from sharing their sets of the cache.
    staged_pitch_ =
        round_up(headers * std::int64_t{sizeof(SpanHeader)} + plan.depth() * (element_ == Element::Byte ? 1 : 2), 128) +
        64;
    band_ = piece_length(rows_, std::clamp<std::int64_t>(kMostBandBytes / staged_pitch_ / 32 * 32, 32, kMostStagedRows),
                         32);
    group_ = std::clamp<std::int64_t>(plan.panels / (16 * machine.threads), 1, rows_ == 1 ? 8 : 2);
    line_at_ = scratch_.take(plan.depth());
    staged_at_ = scratch_.take(band_ * staged_pitch_ / kWordBytes);
    for (std::int64_t& at : sums_at_) at = scratch_.take(band_ * group_ * plan.width());
    if (element_ == Element::BrainFloat) unpacked_at_ = scratch_.take(plan.depth() * plan.width() / 2);
  }

  [[nodiscard]] Kernel kernel() const {
    const char* name = element_ == Element::BrainFloat ? "bf16" : element_ == Element::Byte ? "bytes" : "shorts";
    return {.name = std::string("packed ") + name,
            .tasks = ceil_div(rows_, band_) * groups(),
            .scratch_bytes = scratch_.bytes(),
            .weights = layer_->panels,
            .run = *this};
  }

  void operator()(std::int64_t task, Workspace& workspace) const {
    const VectorKernels& vectors = *set_.vectors;
    auto* const scratch = reinterpret_cast<float*>(workspace.scratch);
    const std::int64_t row = task / groups() * band_;
    const std::int64_t rows = std::min(band_, rows_ - row);
    if (std::exchange(workspace.staged, row) != row) stage(row, rows, workspace);
    const std::int64_t first = task % groups() * group_;
    const std::int64_t panels = std::min(group_, plan_.panels - first);
    const std::int64_t pitch = panels * plan_.width();
    for (std::int64_t i = 0; i < panels * plan_.halves; ++i) {
      multiply(first * plan_.halves + i, rows, scratch,
               scratch + sums_at_[i % plan_.halves] + i / plan_.halves * plan_.width(), pitch);
    }
    float* const results = scratch + sums_at_[0];
    float* const others = scratch + sums_at_[1];
    vectors.activate(activation_, results, rows * pitch);
    if (plan_.halves == 2) vectors.combine(Elementwise::Op::Mul, results, others, rows * pitch);
    const std::int64_t column = first * plan_.width();
    const std::int64_t columns = std::min(pitch, plan_.outputs - column);
    if (residual_) {
      vectors.load(residual_->part(workspace, row, rows, column, columns), others, pitch);
      vectors.combine(Elementwise::Op::Add, results, others, rows * pitch);
    }
    vectors.store(results, pitch, output_.part(workspace, row, rows, column, columns));
  }

 private:
  [[nodiscard]] std::int64_t groups() const { return ceil_div(plan_.panels, group_); }

  void stage(std::int64_t first, std::int64_t rows, const Workspace& workspace) const {
    const VectorKernels& vectors = *set_.vectors;
    float* const line = reinterpret_cast<float*>(workspace.scratch) + line_at_;
    for (std::int64_t row = 0; row < rows; ++row) {
      vectors.load(input_.part(workspace, first + row, 1, 0, length_), line, length_);
      if (layer_->normalization)
        vectors.normalize(*layer_->normalization, floats_like({.columns = length_}, line, 0), line, 0);
      std::fill(line + length_, line + plan_.depth(), 0.0F);
      std::byte* const staged = workspace.scratch + staged_at_ * kWordBytes + row * staged_pitch_;
      if (element_ == Element::BrainFloat) {
        vectors.to_brain_floats(line, plan_.depth(), staged);
      } else {
        vectors.stage_levels(line, plan_.form, element_, staged);
      }
    }
  }

  /// With the factors and the bias.
  void multiply(std::int64_t index, std::int64_t rows, float* scratch, float* sums, std::int64_t pitch) const {
    PackedPanel panel = plan_.form;
    panel.data = static_cast<const std::byte*>(layer_->panels->data()) + index * plan_.panel_bytes();
    const auto* const staged = reinterpret_cast<const std::byte*>(scratch + staged_at_);
    if (element_ == Element::BrainFloat) {
      auto* const weights = reinterpret_cast<std::byte*>(scratch + unpacked_at_);
      set_.vectors->unpack_brain_floats(panel, weights);
      multiply_rows(*set_.brain_floats, {staged, staged_pitch_, rows, plan_.depth() / 2}, weights, plan_.width(), sums,
                    pitch);
    } else {
      const auto& by_bits = element_ == Element::Byte ? set_.packed->bytes : set_.packed->shorts;
      by_bits[panel.bits / 8](panel, {staged, staged_pitch_, static_cast<int>(rows), sums, pitch});
    }
    set_.vectors->requantize({.sums = sums,
                              .sums_type = DataType::Float32,
                              .sums_pitch = pitch,
                              .pixels = rows,
                              .channels = plan_.width(),
                              .scales = &layer_->factors[index * plan_.width()],
                              .biases = &layer_->bias[index * plan_.width()],
                              .output_pitch = pitch,
                              .floats = sums});
  }

  KernelSet set_;
  PanelPlan plan_;
  std::shared_ptr<const PackedLayer> layer_;
  Function activation_;
  RowsOperand input_;
  RowsOperand output_;
  std::optional<RowsOperand> residual_;
  std::int64_t rows_;
  std::int64_t length_;
  Element element_;
  std::int64_t staged_pitch_ = 0;
  std::int64_t band_ = 0;   ///< Rows of a task,
  std::int64_t group_ = 0;  ///< and its panels of each half.
  ScratchPlan scratch_;
  std::int64_t line_at_ = 0;
  std::int64_t staged_at_ = 0;
  std::array<std::int64_t, 2> sums_at_{};
  std::int64_t unpacked_at_ = 0;
};

}  // namespace

Kernel make_kernel(const PackedProduct& product, const Step& step, const Machine& machine, StepCache& cache) {
  PanelPlan plan{.form = {.bits = product.bits,
                          .block = product.block,
                          .blocks = static_cast<int>(product.parts[0].scales.shape()[1]),
                          .has_zero_points = has_zero_points(product)},
                 .lanes = machine.set.vectors->lanes,
                 .outputs = step.outputs[0].shape[1],
                 .halves = product.gated ? 2 : 1};
  plan.panels = ceil_div(plan.outputs, plan.width());
  auto layer = cache.keep("layer", [&] { return prepare_layer(product, plan, cache.shared()); });
  return PackedKernel(product, step, machine, plan, std::move(layer)).kernel();
}

}  // namespace octile::cpu
