// Normalization, attention and products of two computed tensors. Like the strided steps they convert blocks of their
// operands to floats in working memory, and they multiply those with the float convolutions' inner loop.

#include "engine/cpu/transformer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "graph/token_rounding.h"

namespace octile::cpu {
namespace {

/// Rows of a result that one task computes: whole tiles of every multiplier.
constexpr int kTaskRows = 48;
constexpr int kMostLoneQueries = 4;

/// The matrices of an operand of rank 4.
class Matrices {
 public:
  explicit Matrices(const Operand& operand) : place_(operand), shape_(operand.shape), strides_(operand.strides) {}

  [[nodiscard]] std::int64_t count() const { return shape_[0] * shape_[1]; }
  [[nodiscard]] std::int64_t rows() const { return shape_[2]; }
  [[nodiscard]] std::int64_t columns() const { return shape_[3]; }
  /// Floats from one row to the next in working memory.
  [[nodiscard]] std::int64_t pitch() const { return round_up(columns(), 2 * kMaxLanes); }

  [[nodiscard]] Matrices transposed() const {
    Matrices result = *this;
    std::swap(result.shape_[2], result.shape_[3]);
    std::swap(result.strides_[2], result.strides_[3]);
    return result;
  }

  /// At most kTaskRows rows.
  [[nodiscard]] Block band(const Workspace& workspace, std::int64_t matrix, std::int64_t first_row) const {
    return place_.block(workspace, start(matrix) + first_row * strides_[2],
                        std::min<std::int64_t>(kTaskRows, rows() - first_row), strides_[2], columns(), strides_[3]);
  }
  [[nodiscard]] Block whole(const Workspace& workspace, std::int64_t matrix) const {
    return place_.block(workspace, start(matrix), rows(), strides_[2], columns(), strides_[3]);
  }

  /// Lays a matrix out as a multiplier's weights, in rows() * pitch() floats.
  void pack(const VectorKernels& vectors, const Workspace& workspace, std::int64_t matrix, float* packed) const {
    const std::int64_t panel = vectors.floats.panel;
    for (std::int64_t first = 0; first < columns(); first += panel, packed += rows() * panel) {
      const std::int64_t width = std::min(panel, columns() - first);
      if (width < panel) std::fill_n(packed, rows() * panel, 0.0F);
      vectors.load(
          place_.block(workspace, start(matrix) + first * strides_[3], rows(), strides_[2], width, strides_[3]), packed,
          panel);
    }
  }

 private:
  [[nodiscard]] std::int64_t start(std::int64_t matrix) const {
    return matrix / shape_[1] * strides_[0] + matrix % shape_[1] * strides_[1];
  }

  Place place_;
  Shape shape_;
  Shape strides_;
};

/// Multiplies `rows` rows of `left`, `pitch` apart, by a packed matrix of `right`. The result has the pitch of `right`.
void multiply(const Multiplier& multiplier, const float* left, std::int64_t rows, std::int64_t pitch,
              const Matrices& right, const float* packed, float* result) {
  for (std::int64_t first = 0; first < right.columns(); first += multiplier.panel) {
    multiply_rows(multiplier, {reinterpret_cast<const std::byte*>(left), pitch * kWordBytes, rows, right.rows()},
                  reinterpret_cast<const std::byte*>(packed + first * right.rows()),
                  std::min<std::int64_t>(multiplier.panel, right.columns() - first), result + first, right.pitch());
  }
}

/// A Softmax that gives zeros for a row of minus infinity.
void weigh(const VectorKernels& vectors, float* scores, std::int64_t count) {
  if (std::all_of(scores, scores + count,
                  [](float score) { return score == -std::numeric_limits<float>::infinity(); })) {
    std::fill_n(scores, count, 0.0F);
  } else {
    vectors.softmax_rows(scores, 1, count, 0);
  }
}

/// Also leaves it in `numbers`, as a Normalization that rounds its rows does.
Grid find_row_grid(const VectorKernels& vectors, const float* values, std::int64_t length, float* numbers) {
  float low = 0;
  float high = kLeastTokenPeak;
  vectors.fold_rows(Fold::Min, values, 1, length, &low);
  vectors.fold_rows(Fold::Max, values, 1, length, &high);
  const float step = numbers[0] = (high - low) / 255;
  const float first = std::nearbyint(low / step);
  numbers[1] = first * step;
  return {step, std::isfinite(first) ? static_cast<int>(-first) : 0};
}

}  // namespace

Kernel make_kernel(const Normalization& normalization, const Step& step, const Machine& machine) {
  using enum Elementwise::Op;
  const Operand& input = step.inputs[0];
  const std::int64_t length = input.shape[1];
  Normalization padded = normalization;
  padded.scales.resize(length + kMaxLanes);
  padded.biases.resize(length + kMaxLanes);
  std::vector<float> gains = step.gains;
  if (!gains.empty()) gains.resize(length + kMaxLanes);
  std::vector<std::pair<Place, std::int64_t>> outputs;
  outputs.reserve(step.outputs.size());
  for (const Operand& output : step.outputs) outputs.emplace_back(Place(output), output.strides[0]);
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, source = Place(input), stride = input.strides[0],
                    values_at = plan.take(length)](std::int64_t row, Workspace& workspace) {
    float* const values = reinterpret_cast<float*>(workspace.scratch) + values_at;
    const Block line = source.block(workspace, row * stride, 1, 0, length);
    const bool in_place = padded.normalizes && has_whole_vectors(line, vectors.lanes);
    if (!in_place) vectors.load(line, values, length);
    if (padded.normalizes)
      vectors.normalize(padded, in_place ? reinterpret_cast<const float*>(line.data) : values, length, values);
    const auto block_of = [&](std::size_t i) {
      return outputs[i].first.block(workspace, row * outputs[i].second, 1, 0, length);
    };
    for (std::size_t i = outputs.size() - (padded.rounds_rows ? 1 : 0); i-- > 0;) {
      Block block = block_of(i);
      if (i == 0 && !gains.empty()) vectors.combine(Mul, values, gains.data(), length);
      if (i == 0 && padded.rounds_rows)
        block.grid =
            find_row_grid(vectors, values, length, reinterpret_cast<float*>(block_of(outputs.size() - 1).data));
      vectors.store(values, length, block);
    }
  };
  Kernel kernel =
      kernel_of_items(normalization.normalizes ? "normalize" : "round rows", input.shape[0], 4 * length, run);
  kernel.scratch_bytes = plan.bytes();
  return kernel;
}

Kernel make_kernel(const MatrixProduct& /*product*/, const Step& step, const Machine& machine) {
  const Matrices left(step.inputs[0]);
  const Matrices right(step.inputs[1]);
  const Matrices output(step.outputs[0]);
  const std::int64_t bands = ceil_div(left.rows(), kTaskRows);
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, packed = plan.take(right.rows() * right.pitch()),
                    rows = plan.take(kTaskRows * left.pitch()),
                    sums = plan.take(kTaskRows * right.pitch())](std::int64_t task, Workspace& workspace) {
    auto* const scratch = reinterpret_cast<float*>(workspace.scratch);
    const std::int64_t matrix = task / bands;
    if (std::exchange(workspace.staged, matrix) != matrix) right.pack(vectors, workspace, matrix, scratch + packed);
    const Block band = left.band(workspace, matrix, task % bands * kTaskRows);
    vectors.load(band, scratch + rows, left.pitch());
    multiply(vectors.floats, scratch + rows, band.rows, left.pitch(), right, scratch + packed, scratch + sums);
    vectors.store(scratch + sums, right.pitch(), output.band(workspace, matrix, task % bands * kTaskRows));
  };
  return {.name = "matrix product", .tasks = left.count() * bands, .scratch_bytes = plan.bytes(), .run = run};
}

Kernel make_kernel(const Attention& attention, const Step& step, const Machine& machine) {
  const Matrices queries(step.inputs[0]);
  const Matrices key_rows(step.inputs[1]);
  const Matrices keys = key_rows.transposed();
  const Matrices values(step.inputs[2]);
  const Matrices output(step.outputs[0]);
  const std::optional<Matrices> mask = step.inputs.size() > 3 ? std::optional(Matrices(step.inputs[3])) : std::nullopt;
  const std::int64_t bands = ceil_div(queries.rows(), kTaskRows);
  // Packing the keys and values would take a decoder's lone query longer than using them.
  const bool packs = queries.rows() * (queries.count() / keys.count()) > kMostLoneQueries ||
                     step.inputs[1].type != DataType::Float32 || step.inputs[2].type != DataType::Float32 ||
                     queries.columns() % machine.set.vectors->lanes != 0;
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, packed_keys = plan.take(keys.rows() * keys.pitch()),
                    packed_values = plan.take(values.rows() * values.pitch()),
                    rows_at = plan.take(kTaskRows * queries.pitch()), scores_at = plan.take(kTaskRows * keys.pitch()),
                    mask_at = plan.take(kTaskRows * keys.pitch())](std::int64_t task, Workspace& workspace) {
    auto* const scratch = reinterpret_cast<float*>(workspace.scratch);
    const std::int64_t head = task / bands;
    const std::int64_t first = task % bands * kTaskRows;
    const std::int64_t shared = head / (queries.count() / keys.count());
    if (packs && std::exchange(workspace.staged, shared) != shared) {
      keys.pack(vectors, workspace, shared, scratch + packed_keys);
      values.pack(vectors, workspace, shared, scratch + packed_values);
    }
    const Block band = queries.band(workspace, head, first);
    float* const rows = scratch + rows_at;
    float* const scores = scratch + scores_at;
    vectors.load(band, rows, queries.pitch());
    float scale = attention.scale;
    const Block scaled =
        floats_like({.rows = band.rows, .columns = round_up(band.columns, vectors.lanes)}, rows, queries.pitch());
    vectors.combine_in_place(Elementwise::Op::Mul, scaled,
                             {.data = reinterpret_cast<std::byte*>(&scale), .column_stride = 0}, scaled);
    if (packs) multiply(vectors.floats, rows, band.rows, queries.pitch(), keys, scratch + packed_keys, scores);
    for (std::int64_t row = 0; !packs && row < band.rows; ++row)
      vectors.dot_rows(key_rows.whole(workspace, shared), rows + row * queries.pitch(), scores + row * keys.pitch());
    if (mask) {
      vectors.load(mask->band(workspace, head % mask->count(), first), scratch + mask_at, keys.pitch());
      vectors.combine(Elementwise::Op::Add, scores, scratch + mask_at, band.rows * keys.pitch());
    }
    for (std::int64_t row = 0; row < band.rows; ++row) {
      const std::int64_t seen = std::min(keys.columns(), first + row + 1 + attention.diagonal.value_or(keys.columns()));
      float* const line = scores + row * keys.pitch();
      weigh(vectors, line, seen);
      if (seen < keys.columns()) std::fill(line + seen, line + keys.columns(), 0.0F);
    }
    if (packs) multiply(vectors.floats, scores, band.rows, keys.pitch(), values, scratch + packed_values, rows);
    for (std::int64_t row = 0; !packs && row < band.rows; ++row)
      vectors.weigh_rows(values.whole(workspace, shared), scores + row * keys.pitch(), rows + row * values.pitch());
    vectors.store(rows, values.pitch(), output.band(workspace, head, first));
  };
  return {.name = "attention", .tasks = queries.count() * bands, .scratch_bytes = plan.bytes(), .run = run};
}

}  // namespace octile::cpu
