// Normalization, attention and products of two computed tensors. Like the strided steps they convert blocks of their
// operands to floats in working memory, and they multiply those with the float convolutions' inner loop.

#include "engine/cpu/transformer.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "graph/token_rounding.h"

namespace octile::cpu {
namespace {

constexpr int kTaskRows = 64;  ///< The most rows of a result that one task computes.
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

  /// Of a whole band.
  [[nodiscard]] std::int64_t band_rows() const { return rows() <= kTaskRows ? rows() : 48; }
  [[nodiscard]] std::int64_t bands() const { return ceil_div(rows(), band_rows()); }
  [[nodiscard]] Block band(const Workspace& workspace, std::int64_t matrix, std::int64_t first_row) const {
    return place_.block(workspace, start(matrix) + first_row * strides_[2], std::min(band_rows(), rows() - first_row),
                        strides_[2], columns(), strides_[3]);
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

/// Multiplies rows of floats by the first `columns` of a packed matrix of `right`, as deep as the rows are long. The
/// result has the pitch of `right`.
void multiply(const Multiplier& multiplier, const Block& left, const Matrices& right, std::int64_t columns,
              const float* packed, float* result) {
  for (std::int64_t first = 0; first < columns; first += multiplier.panel) {
    multiply_rows(multiplier, {left.data, left.row_stride * kWordBytes, left.rows, left.columns},
                  reinterpret_cast<const std::byte*>(packed + first * right.rows()),
                  std::min<std::int64_t>(multiplier.panel, columns - first), result + first, right.pitch());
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
  const std::int64_t pitch = round_up(length, machine.set.vectors->lanes);
  const std::int64_t batch =
      padded.rounds_rows ? 1 : std::clamp<std::int64_t>(kBlockFloats / pitch, 1, kMostNormalizedRows);
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, source = Place(input), stride = input.strides[0],
                    all_rows = input.shape[0],
                    values_at = plan.take(batch * pitch)](std::int64_t item, Workspace& workspace) {
    float* const values = reinterpret_cast<float*>(workspace.scratch) + values_at;
    const std::int64_t first = item * batch;
    const std::int64_t rows = std::min(batch, all_rows - first);
    const Block lines = source.block(workspace, first * stride, rows, stride, length);
    const bool in_place = padded.normalizes && has_whole_vectors(lines, vectors.lanes);
    if (!in_place) vectors.load(lines, values, pitch);
    if (padded.normalizes)
      vectors.normalize(padded, in_place ? lines : floats_like(lines, values, pitch), values, pitch);
    const auto block_of = [&](std::size_t i) {
      const auto& [place, row_stride] = outputs[i];
      return place.block(workspace, first * row_stride, rows, row_stride, length);
    };
    for (std::size_t i = outputs.size() - (padded.rounds_rows ? 1 : 0); i-- > 0;) {
      Block block = block_of(i);
      if (i == 0 && !gains.empty()) vectors.scale_columns(values, rows, pitch, gains.data());
      if (i == 0 && padded.rounds_rows)
        block.grid =
            find_row_grid(vectors, values, length, reinterpret_cast<float*>(block_of(outputs.size() - 1).data));
      vectors.store(values, pitch, block);
    }
  };
  Kernel kernel = kernel_of_items(normalization.normalizes ? "normalize" : "round rows",
                                  ceil_div(input.shape[0], batch), 4 * batch * length, run);
  kernel.scratch_bytes = plan.bytes();
  return kernel;
}

Kernel make_kernel(const MatrixProduct& /*product*/, const Step& step, const Machine& machine) {
  const Matrices left(step.inputs[0]);
  const Matrices right(step.inputs[1]);
  const Matrices output(step.outputs[0]);
  const std::int64_t bands = left.bands();
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, packed = plan.take(right.rows() * right.pitch()),
                    rows = plan.take(kTaskRows * left.pitch()),
                    sums = plan.take(kTaskRows * right.pitch())](std::int64_t task, Workspace& workspace) {
    auto* const scratch = reinterpret_cast<float*>(workspace.scratch);
    const std::int64_t matrix = task / bands;
    if (std::exchange(workspace.staged, matrix) != matrix) right.pack(vectors, workspace, matrix, scratch + packed);
    const Block band = left.band(workspace, matrix, task % bands * left.band_rows());
    vectors.load(band, scratch + rows, left.pitch());
    multiply(vectors.floats, floats_like(band, scratch + rows, left.pitch()), right, right.columns(), scratch + packed,
             scratch + sums);
    vectors.store(scratch + sums, right.pitch(), output.band(workspace, matrix, task % bands * left.band_rows()));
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
  const std::int64_t bands = queries.bands();
  // Packing the keys and values would take a decoder's lone query longer than using them.
  const bool packs = queries.rows() * (queries.count() / keys.count()) > kMostLoneQueries ||
                     step.inputs[1].type != DataType::Float32 || step.inputs[2].type != DataType::Float32 ||
                     (queries.columns() | values.columns()) % machine.set.vectors->lanes != 0;
  ScratchPlan plan;
  const auto run = [=, &vectors = *machine.set.vectors, packed_keys = plan.take(keys.rows() * keys.pitch()),
                    packed_values = plan.take(values.rows() * values.pitch()),
                    rows_at = plan.take(kTaskRows * std::max(queries.pitch(), values.pitch())),
                    scores_at = plan.take(kTaskRows * keys.pitch()),
                    mask_at = plan.take(kTaskRows * keys.pitch())](std::int64_t task, Workspace& workspace) {
    auto* const scratch = reinterpret_cast<float*>(workspace.scratch);
    const std::int64_t head = task / bands;
    const std::int64_t first = task % bands * queries.band_rows();
    const std::int64_t shared = head / (queries.count() / keys.count());
    if (packs && std::exchange(workspace.staged, shared) != shared) {
      keys.pack(vectors, workspace, shared, scratch + packed_keys);
      values.pack(vectors, workspace, shared, scratch + packed_values);
    }
    const Block band = queries.band(workspace, head, first);
    float* const rows = scratch + rows_at;
    float* const scores = scratch + scores_at;
    vectors.load(band, rows, queries.pitch());
    const std::int64_t first_seen = first + 1 + attention.diagonal.value_or(keys.columns());
    const std::int64_t seen = std::min(keys.columns(), first_seen + band.rows - 1);
    if (packs)
      multiply(vectors.floats, floats_like(band, rows, queries.pitch()), keys, seen, scratch + packed_keys, scores);
    for (std::int64_t row = 0; !packs && row < band.rows; ++row)
      vectors.dot_rows(key_rows.whole(workspace, shared), rows + row * queries.pitch(), scores + row * keys.pitch());
    Block addends = mask ? mask->band(workspace, head % mask->count(), first) : Block{};
    if (addends.type != DataType::Float32 || addends.column_stride != 1)
      vectors.load(std::exchange(addends, floats_like(addends, scratch + mask_at, keys.pitch())), scratch + mask_at,
                   keys.pitch());
    std::array<float, kTaskRows> shares{};
    vectors.weigh_scores({scores, band.rows, packs ? seen : keys.columns(), keys.pitch(), attention.scale,
                          reinterpret_cast<const float*>(addends.data), addends.row_stride, first_seen, shares.data()});
    if (packs) {
      multiply(vectors.floats, floats_like({.rows = band.rows, .columns = seen}, scores, keys.pitch()), values,
               values.columns(), scratch + packed_values, rows);
    }
    for (std::int64_t row = 0; !packs && row < band.rows; ++row)
      vectors.weigh_rows(values.whole(workspace, shared), scores + row * keys.pitch(), rows + row * values.pitch());
    const Block sums =
        floats_like({.rows = band.rows, .columns = round_up(values.columns(), vectors.lanes)}, rows, values.pitch());
    vectors.combine_in_place(Elementwise::Op::Mul, sums,
                             {.data = reinterpret_cast<std::byte*>(shares.data()), .row_stride = 1, .column_stride = 0},
                             sums);
    vectors.store(rows, values.pitch(), output.band(workspace, head, first));
  };
  return {.name = "attention", .tasks = queries.count() * bands, .scratch_bytes = plan.bytes(), .run = run};
}

}  // namespace octile::cpu
