// An LSTM or a GRU, one round for each position after one that takes in the first state.
//
// Item     A block of samples by a block of units with all their gates, so that its sums become states in the
//          first-level cache. A task keeps its items from round to round, and so a thread keeps its weights.
// Order    Odd rounds take the items backwards. Weights that overflow a cache then still find their most recent part.
// State    Floats that only their item touches, and two copies in Int8: a round reads one and writes the other.

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "core/error.h"
#include "engine/cpu/input_chains.h"
#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

constexpr std::int64_t kBlockUnits = 64;    ///< A cache line of the Int8 state.
constexpr std::int64_t kBlockSamples = 48;  ///< Whole tiles for every multiplier.
constexpr std::int64_t kGateSumsBytes = kBlockSamples * 4 * kBlockUnits * kWordBytes;
constexpr int kByteShift = 128;  ///< Makes a signed byte unsigned.

const Multiplier& choose_multiplier(const KernelSet& set, std::int64_t samples) {
  if (set.tiles != nullptr && samples >= set.tiles->granule / 4) return *set.tiles;
  return set.bytes != nullptr ? *set.bytes : *set.shorts;
}

/// An operand whose last axis counts units, and the one before it samples.
struct StateOperand : Place {
  explicit StateOperand(const Operand& operand)
      : Place(operand), strides(operand.strides.rbegin(), operand.strides.rend()) {
    strides.resize(3);
  }

  [[nodiscard]] std::int64_t element(std::int64_t position, std::int64_t sample, std::int64_t unit) const {
    return unit * strides[0] + sample * strides[1] + position * strides[2];
  }

  Shape strides;  ///< From the last axis.
};

std::vector<int> sum_rows(const Tensor& weights) {
  std::vector<int> sums(weights.shape()[0]);
  for (std::int64_t row = 0; int& sum : sums) {
    const auto levels = weights.values<std::int8_t>().subspan(row++ * weights.shape()[1], weights.shape()[1]);
    sum = std::accumulate(levels.begin(), levels.end(), 0);
  }
  return sums;
}

class RecurrentLayer {
 public:
  RecurrentLayer(const Recurrence& recurrence, const Step& step, const Machine& machine, StepCache& cache)
      : vectors_(machine.set.vectors),
        length_(step.inputs[0].shape[0]),
        samples_(step.inputs[0].shape[1]),
        units_(recurrence.weights.shape()[1]),
        gates_(recurrence.weights.shape()[0] / units_),
        multiplier_(&choose_multiplier(machine.set, samples_)),
        chains_(machine.set.chains ? std::optional<InputChains>({machine.set.chains, units_}) : std::nullopt),
        block_units_(piece_length(units_, kBlockUnits, multiplier_->panel)),
        unit_blocks_(ceil_div(units_, block_units_)),
        words_(round_up(ceil_div(units_ * static_cast<int>(multiplier_->element), kWordBytes), multiplier_->granule)),
        pitch_(round_up(units_, kBlockUnits) + kBlockUnits),
        reverse_(recurrence.reverse),
        grid_{recurrence.hidden_scale},
        projections_(step.inputs[0]),
        first_hidden_(step.inputs[1]),
        first_cell_(step.inputs[2]),
        lengths_(step.inputs[3]),
        output_(step.outputs[0]),
        weights_(cache.get(
            {.weights = recurrence.weights, .weights_hash = recurrence.weights_hash},
            formatted("gates {} {} {}", chains_ ? 0 : static_cast<int>(multiplier_->element), words_, block_units_),
            [&] { return pack(recurrence.weights); })),
        floats_(DataType::Float32, {2, samples_, pitch_}),
        levels_(DataType::Int8, {2, samples_, pitch_}) {
    arrange_parameters(recurrence, *cache.keep("row sums", [&] { return sum_rows(recurrence.weights); }));
    for (std::int64_t row = 0; row < kBlockSamples; ++row)
      row_offsets_[row] = static_cast<std::int32_t>(row * row_bytes());
  }

  Kernel kernel(int threads) && {
    // Threads meet after every round, which takes about as long as this much work.
    constexpr std::int64_t kLeastWork = 500'000;
    constexpr std::int64_t kLoadCost = 2;
    const std::int64_t items = ceil_div(samples_, kBlockSamples) * unit_blocks_;
    const std::int64_t work = (samples_ + kLoadCost) * gates_ * units_ * units_;
    const std::int64_t tasks = std::clamp<std::int64_t>(work / kLeastWork, 1, std::min<std::int64_t>(threads, items));
    Kernel kernel{.name = "recurrence",
                  .tasks = tasks,
                  .scratch_bytes = scratch_bytes(),
                  .weights = weights_,
                  .rounds = length_ + 1};
    kernel.run = [self = std::move(*this), tasks, items](std::int64_t task, Workspace& workspace) mutable {
      const std::int64_t round = task / tasks;
      const std::int64_t begin = task % tasks * items / tasks;
      const std::int64_t end = (task % tasks + 1) * items / tasks;
      for (std::int64_t i = begin; i < end; ++i) self.run(round, round % 2 == 0 ? i : begin + end - 1 - i, workspace);
    };
    return kernel;
  }

 private:
  struct Item {
    std::int64_t first_sample = 0;
    std::int64_t samples = 0;
    std::int64_t first_unit = 0;
    std::int64_t units = 0;
  };

  [[nodiscard]] std::int64_t row_bytes() const { return round_up(words_ * kWordBytes, kMaxVectorBytes); }
  [[nodiscard]] std::int64_t block_filters() const { return gates_ * block_units_; }
  /// Where a row of the weights comes among the filters, which are ordered by block, gate and unit.
  [[nodiscard]] std::int64_t filter_of(std::int64_t row) const {
    const std::int64_t unit = row % units_;
    return unit / block_units_ * block_filters() + row / units_ * block_units_ + unit % block_units_;
  }

  /// The sums, then the state as chains, or as rows and a spare one.
  [[nodiscard]] std::int64_t scratch_bytes() const {
    return kGateSumsBytes +
           (chains_ ? chains_->bytes(std::min(samples_, kBlockSamples)) : (kBlockSamples + 1) * row_bytes());
  }

  float* hidden(std::int64_t sample, std::int64_t unit) {
    return static_cast<float*>(floats_.data()) + sample * pitch_ + unit;
  }
  float* cell(std::int64_t sample, std::int64_t unit) { return hidden(samples_ + sample, unit); }
  /// The item's part of the Int8 state that `round` writes.
  Block levels(std::int64_t round, const Item& item) {
    const std::int64_t first = (round % 2 * samples_ + item.first_sample) * pitch_ + item.first_unit;
    return {static_cast<std::byte*>(levels_.data()) + first, DataType::Int8, grid_, item.samples, pitch_, item.units};
  }

  /// By panel, word and filter.
  [[nodiscard]] Tensor pack(const Tensor& weights) const {
    if (chains_) {
      return chains_->pack_weights(weights, unit_blocks_ * gates_, [&](std::int64_t row) {
        return filter_of(row) / block_units_ * InputChains::kPanel + filter_of(row) % block_units_;
      });
    }
    const std::int64_t panel = multiplier_->panel;
    const auto size = static_cast<std::int64_t>(multiplier_->element);
    const std::int64_t per_word = kWordBytes / size;
    Tensor packed = allocate_bytes(unit_blocks_ * block_filters() * words_ * kWordBytes);
    const std::int8_t* weight = weights.values<std::int8_t>().data();
    for (std::int64_t row = 0; row < gates_ * units_; ++row) {
      const std::int64_t filter = filter_of(row);
      const std::int64_t first = (filter / panel * words_ * panel + filter % panel) * per_word;
      for (std::int64_t column = 0; column < units_; ++column, ++weight) {
        const std::int64_t at = first + column / per_word * panel * per_word + column % per_word;
        if (size == 2) static_cast<std::int16_t*>(packed.data())[at] = std::int16_t{*weight};
        if (size == 1) static_cast<std::int8_t*>(packed.data())[at] = *weight;
      }
    }
    return packed;
  }

  void arrange_parameters(const Recurrence& recurrence, const std::vector<int>& row_sums) {
    const bool shifts_inputs = multiplier_->element == Element::Byte;
    scales_.resize(unit_blocks_ * block_filters());
    initial_sums_.resize(scales_.size());
    for (std::int64_t row = 0; row < gates_ * units_; ++row) {
      scales_[filter_of(row)] = recurrence.weight_scales[row] * recurrence.hidden_scale;
      if (shifts_inputs) initial_sums_[filter_of(row)] = -kByteShift * row_sums[row];
    }
    candidate_bias_ = recurrence.candidate_bias;
    candidate_bias_.resize(pitch_);
  }

  void run(std::int64_t round, std::int64_t index, Workspace& workspace) {
    Item item{.first_sample = index / unit_blocks_ * kBlockSamples, .first_unit = index % unit_blocks_ * block_units_};
    item.samples = std::min(kBlockSamples, samples_ - item.first_sample);
    item.units = std::min(block_units_, units_ - item.first_unit);
    float* const state = hidden(item.first_sample, item.first_unit);
    if (round == 0) {
      load_first(first_hidden_, item, state, workspace);
      load_first(first_cell_, item, cell(item.first_sample, item.first_unit), workspace);
    } else {
      if (std::exchange(workspace.staged, item.first_sample) != item.first_sample) stage(round - 1, item, workspace);
      multiply(reverse_ ? length_ - round : round - 1, item, workspace);
      for (std::int64_t row = 0; row < item.samples; ++row) advance(round - 1, item, row, workspace);
    }
    vectors_->store(state, pitch_, levels(round, item));
  }

  void load_first(const StateOperand& first, const Item& item, float* state, const Workspace& workspace) const {
    for (std::int64_t row = 0; row < item.samples; ++row) {
      const std::int64_t element = first.element(0, item.first_sample + row, item.first_unit);
      vectors_->load(first.block(workspace, element, 1, 0, item.units, first.strides[0]), state + row * pitch_, pitch_);
    }
  }

  /// Brings all the units that `round` wrote for the item's samples into the multiplier's form.
  void stage(std::int64_t round, const Item& item, const Workspace& workspace) {
    const Block block = levels(round, {item.first_sample, item.samples, 0, units_});
    std::byte* const rows = workspace.scratch + kGateSumsBytes;
    if (chains_) return chains_->make(block, rows);
    vectors_->stage(block, multiplier_->element, rows, row_bytes() / static_cast<int>(multiplier_->element));
  }

  /// `position` says which projections are likely to be needed next.
  void multiply(std::int64_t position, const Item& item, const Workspace& workspace) const {
    static constexpr std::int32_t kOneRun = 0;
    auto* const sums = reinterpret_cast<std::int32_t*>(workspace.scratch);
    if (chains_) {
      for (std::int64_t gate = 0; gate < gates_; ++gate) {
        const std::int64_t first = projections_.element(position, item.first_sample, gate * units_ + item.first_unit);
        const Upcoming projections{projections_.address(workspace, first), projections_.bytes(projections_.strides[1]),
                                   projections_.bytes(item.units)};
        chains_->multiply(workspace.scratch + kGateSumsBytes, *weights_, item.first_unit / block_units_ * gates_ + gate,
                          static_cast<int>(block_units_), sums + gate * block_units_, block_filters(), projections);
      }
      return;
    }
    const Rows rows{workspace.scratch + kGateSumsBytes,
                    row_offsets_.data(),
                    static_cast<int>(item.samples),
                    &kOneRun,
                    1,
                    static_cast<int>(words_)};
    for (std::int64_t done = 0; done < block_filters(); done += multiplier_->panel) {
      const std::int64_t filter = item.first_unit * gates_ + done;
      const std::byte* const panel = static_cast<const std::byte*>(weights_->data()) + filter * words_ * kWordBytes;
      multiplier_->multiply({rows, panel, multiplier_->panel, &initial_sums_[filter], sums + done, block_filters()});
    }
  }

  /// Turns one row of sums into the next state, and writes what the output holds of this sample at this time.
  void advance(std::int64_t time, const Item& item, std::int64_t row, Workspace& workspace) {
    static constexpr std::array<float, kBlockUnits + kMaxLanes> kZeros{};
    const std::int64_t sample = item.first_sample + row;
    std::int32_t declared = 0;
    std::memcpy(&declared, lengths_.address(workspace, lengths_.element(0, 0, sample)), sizeof declared);
    const std::int64_t length = std::min<std::int64_t>(declared, length_);
    const auto write = [&](std::int64_t position, const float* values) {
      const std::int64_t element = output_.element(position, sample, item.first_unit);
      vectors_->store(values, block_units_, output_.block(workspace, element, 1, 0, item.units, output_.strides[0]));
    };
    if (time < length) {
      const std::int64_t position = reverse_ ? length - 1 - time : time;
      update(position, item, row, workspace);
      write(position, hidden(sample, item.first_unit));
    } else {
      write(time, kZeros.data());
    }
    if (time + 1 < length_) return;
    write(length_, length > 0 ? hidden(sample, item.first_unit) : kZeros.data());
    write(length_ + 1, length > 0 ? cell(sample, item.first_unit) : kZeros.data());
  }

  void update(std::int64_t position, const Item& item, std::int64_t row, Workspace& workspace) {
    const std::int64_t sample = item.first_sample + row;
    const std::int64_t stride = projections_.strides[0];
    const std::int64_t element = projections_.element(position, sample, item.first_unit);
    vectors_->load(projections_.block(workspace, element, gates_, units_ * stride, item.units, stride), workspace.first,
                   block_units_);
    vectors_->update_cells({.sums = reinterpret_cast<const std::int32_t*>(workspace.scratch) + row * block_filters(),
                            .scales = &scales_[item.first_unit * gates_],
                            .gates = workspace.first,
                            .pitch = block_units_,
                            .candidate_bias = gates_ == 3 ? &candidate_bias_[item.first_unit] : nullptr,
                            .hidden = hidden(sample, item.first_unit),
                            .cell = cell(sample, item.first_unit)});
  }

  const VectorKernels* vectors_;
  std::int64_t length_, samples_, units_, gates_;
  const Multiplier* multiplier_;
  std::optional<InputChains> chains_;  ///< They take the multiplier's place where the machine has them.
  std::int64_t block_units_, unit_blocks_;
  std::int64_t words_;  ///< In a row of inputs.
  std::int64_t pitch_;  ///< From one sample's state to the next.
  bool reverse_;
  Grid grid_;
  StateOperand projections_, first_hidden_, first_cell_, lengths_, output_;
  std::shared_ptr<const Tensor> weights_;
  std::vector<float> scales_;
  std::vector<std::int32_t> initial_sums_;
  std::vector<float> candidate_bias_;
  std::array<std::int32_t, kBlockSamples> row_offsets_{};
  Tensor floats_;  ///< The hidden states, then the cell states.
  Tensor levels_;
};

}  // namespace

Kernel make_kernel(const Recurrence& recurrence, const Step& step, const Machine& machine, StepCache& cache) {
  return RecurrentLayer(recurrence, step, machine, cache).kernel(machine.threads);
}

}  // namespace octile::cpu
