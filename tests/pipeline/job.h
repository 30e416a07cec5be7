#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "octile/quantize.h"
#include "quant/plan.h"
#include "support/fixtures.h"
#include "support/model_builder.h"

namespace octile::testing {

/// Makes the feed of the sample with this number.
using Sampler = std::function<TensorMap(std::uint32_t)>;

/// Uniform values for the input "x".
Sampler uniform(const Shape& shape, float low = -1.0F, float high = 1.0F);

/// Random weights whose slices along `axis` are multiplied by `factors` in turn.
Tensor uneven_weights(const Shape& shape, int axis, const std::vector<float>& factors);

/// Runs the quantize job on files, and judges what it wrote in ONNX Runtime with optimizations off.
class QuantizeJob : public ::testing::Test {
 protected:
  QuantizeJob();

  /// Writes the model and `count` samples, and quantizes.
  void quantize_model(const Model& model, const Sampler& sampler, std::uint32_t count = 24);
  void write_samples(const std::string& name, const Sampler& sampler, std::uint32_t count) const;
  /// Quantizes the same files again.
  void run();
  [[nodiscard]] std::string error();

  /// Of the written model against the float one, on samples that the job has not seen.
  [[nodiscard]] double sqnr(const std::string& output, std::uint32_t samples = 6) const;
  [[nodiscard]] static TensorMap outputs_of(const std::filesystem::path& model, const TensorMap& feed);

  [[nodiscard]] Plan plan() const { return load_plan(folder / "q.plan.json"); }
  [[nodiscard]] QuantGrid grid_of(const std::string& tensor) const;
  [[nodiscard]] std::string bytes_of(const std::string& name) const;
  /// All notes, warnings and reasons for float layers, one on each line.
  [[nodiscard]] std::string said() const;

  ModelBuilder b;
  ScratchFolder folder;
  QuantizeOptions options;
  QuantizeResult result;

 private:
  Sampler sampler_;
};

}  // namespace octile::testing
