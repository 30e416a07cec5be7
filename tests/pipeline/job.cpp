#include "job.h"

#include <algorithm>

#include "core/files.h"
#include "core/metrics.h"
#include "core/tensors.h"
#include "data/numpy.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "support/reference/reference.h"

namespace octile::testing {

Sampler uniform(const Shape& shape, float low, float high) {
  return [=](std::uint32_t seed) {
    return TensorMap{{"x", random_tensor(DataType::Float32, shape, seed + 1000, low, high)}};
  };
}

Tensor uneven_weights(const Shape& shape, int axis, const std::vector<float>& factors) {
  Tensor weights = random_tensor(DataType::Float32, shape, 77);
  const std::int64_t run = dense_strides(shape)[axis];
  for (std::int64_t i = 0; float& value : weights.values<float>())
    value *= factors[i++ / run % shape[axis] % factors.size()];
  return weights;
}

QuantizeJob::QuantizeJob() {
  options.data.path = folder / "samples";
  options.engine.device = "cpu";
  options.engine.threads = 1;
}

void QuantizeJob::write_samples(const std::string& name, const Sampler& sampler, std::uint32_t count) const {
  std::filesystem::remove_all(folder / name);
  std::filesystem::create_directory(folder / name);
  for (std::uint32_t i = 0; i < count; ++i) save_npz(sampler(i), folder / name / (std::to_string(1000 + i) + ".npz"));
}

void QuantizeJob::quantize_model(const Model& model, const Sampler& sampler, std::uint32_t count) {
  save_model(model, folder / "float.onnx");
  write_samples("samples", sampler, count);
  sampler_ = sampler;
  run();
}

void QuantizeJob::run() {
  result = quantize(folder / "float.onnx", folder / "q.onnx", options);
  EXPECT_EQ(checker_complaint(folder / "q.onnx"), "");
}

std::string QuantizeJob::error() {
  return error_of([&] { run(); });
}

TensorMap QuantizeJob::outputs_of(const std::filesystem::path& model, const TensorMap& feed) {
  return OrtSession(load_model(model), {.threads = 1, .optimize = false}).run(feed);
}

double QuantizeJob::sqnr(const std::string& output, std::uint32_t samples) const {
  const OrtOptions plain{.threads = 1, .optimize = false};
  const OrtSession reference(load_model(folder / "float.onnx"), plain);
  const OrtSession quantized(load_model(folder / "q.onnx"), plain);
  Similarity similarity;
  for (std::uint32_t seed = 500; seed < 500 + samples; ++seed) {
    similarity.add(reference.run(sampler_(seed)).at(output), quantized.run(sampler_(seed)).at(output));
  }
  return similarity.sqnr_db();
}

QuantGrid QuantizeJob::grid_of(const std::string& tensor) const {
  const std::vector<TensorPlan> tensors = plan().tensors;
  return tensors.at(std::ranges::find(tensors, tensor, &TensorPlan::name) - tensors.begin()).grid;
}

std::string QuantizeJob::bytes_of(const std::string& name) const {
  return std::string(map_file(folder / name, "file").text());
}

std::string QuantizeJob::said() const {
  std::string text;
  for (const std::string& note : result.notes) text += note + "\n";
  for (const std::string& warning : result.warnings) text += "warning: " + warning + "\n";
  for (const FloatLayer& layer : result.float_layers) text += layer.name + ": " + layer.reason + "\n";
  return text;
}

}  // namespace octile::testing
