// The run job: every output of every sample, into one .npz file.

#include <algorithm>

#include "core/error.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/numpy.h"
#include "engine/engine_file.h"
#include "octile/evaluate.h"
#include "pipeline/outputs.h"
#include "pipeline/runner.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

/// One output's values for the samples so far, end to end and out of memory.
class OutputLog {
 public:
  /// `rows` is the number of samples in the feed that gave `value`.
  void add(const Tensor& value, std::int64_t rows) {
    type_ = append_to(spool_, value.type() == DataType::BFloat16 ? cast(value, DataType::Float32) : value).type;
    shapes_.push_back(value.shape());
    starts_with_rows_ = starts_with_rows_ && !value.shape().empty() && value.shape().front() == rows;
  }

  /// One array if the samples' shapes allow it, and else one for each sample.
  void add_arrays(const std::string& name, std::map<std::string, Array>& arrays) const {
    if (const std::optional<Shape> shape = joint_shape()) {
      arrays[name] = {spool_.bytes(), 0, type_, *shape};
      return;
    }
    std::int64_t offset = 0;
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      arrays[formatted("{}/{}", name, i)] = {spool_.bytes(), offset, type_, shapes_[i]};
      offset += element_count(shapes_[i]) * element_size(type_);
    }
  }

 private:
  [[nodiscard]] std::optional<Shape> joint_shape() const {
    if (shapes_.size() == 1) return shapes_.front();
    const int own_axes = starts_with_rows_ ? 1 : 0;
    Shape joint{0};
    joint.insert(joint.end(), shapes_.front().begin() + own_axes, shapes_.front().end());
    for (const Shape& shape : shapes_) {
      if (!std::equal(shape.begin() + own_axes, shape.end(), joint.begin() + 1, joint.end())) return std::nullopt;
      joint.front() += starts_with_rows_ ? shape.front() : 1;
    }
    return joint;
  }

  Spool spool_;
  DataType type_ = DataType::Unknown;
  std::vector<Shape> shapes_;
  bool starts_with_rows_ = true;
};

}  // namespace

RunResult run_model(const fs::path& model, const fs::path& output, const RunOptions& options) {
  check_outputs({output}, {model, options.engine, {options.data}});
  Session session = open_session(model, options.engine);
  const std::vector<TensorSpec>& inputs = session.model().graph.inputs;
  const Dataset dataset = open_dataset(options.data, inputs, session.model().metadata);
  const std::int64_t batch_size = choose_batch(session, dataset, options.data, options.batch);

  const std::vector<Input> described = describe_inputs(inputs);
  BatchRunner runner(session, inputs, options.data);
  std::map<std::string, OutputLog> logs;
  {
    Progress progress("Running", dataset.size);
    for_each_batch(dataset, inputs, batch_size, options.engine.threads, [&](const Batch& batch) {
      const std::vector<TensorMap> outputs = runner.run(batch);
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        for (const auto& [name, value] : outputs[i]) logs[name].add(value, rows_in(batch.samples[i].feed, described));
      }
      progress.advance(std::ssize(outputs));
    });
  }

  std::map<std::string, Array> arrays;
  for (const auto& [name, log] : logs) log.add_arrays(name, arrays);
  save_npz(arrays, output);
  RunResult result{.samples = dataset.size};
  for (const auto& [name, array] : arrays) result.arrays[name] = array.shape;
  return result;
}

}  // namespace octile
