// The run job: every output of every sample, into one .npz file.

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/data_files.h"
#include "data/numpy.h"
#include "engine/engine_file.h"
#include "octile/evaluate.h"
#include "pipeline/input_ranges.h"
#include "pipeline/outputs.h"
#include "pipeline/records.h"
#include "pipeline/runner.h"
#include "pipeline/samples.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

/// One output's values for the samples so far, end to end and out of memory.
class OutputLog {
 public:
  /// `rows` is the number of samples in the feed that gave `value`.
  void add(const Tensor& value, std::int64_t rows) {
    type_ = value.type() == DataType::BFloat16 ? DataType::Float32 : value.type();
    if (type_ == DataType::String) {
      std::ranges::copy(strings_of(value), std::back_inserter(strings_));
    } else {
      append_to(spool_, cast(value, type_));
    }
    shapes_.push_back(value.shape());
    starts_with_rows_ = starts_with_rows_ && !value.shape().empty() && value.shape().front() == rows;
  }

  /// One array if the samples' shapes allow it, and else one for each sample.
  void add_arrays(const std::string& name, std::map<std::string, Array>& arrays) const {
    Array next = elements(name);
    if (const std::optional<Shape> shape = joint_shape()) {
      next.shape = *shape;
      arrays[name] = next;
      return;
    }
    for (std::size_t i = 0; i < shapes_.size(); ++i) {
      next.shape = shapes_[i];
      arrays[formatted("{}/{}", name, i)] = next;
      next.offset += next.byte_size();
    }
  }

 private:
  [[nodiscard]] Array elements(const std::string& name) const {
    if (type_ != DataType::String) return {spool_.bytes(), 0, type_};
    Tensor all(type_, {std::ssize(strings_)});
    std::ranges::copy(strings_, strings_of(all).begin());
    return array_of(all, formatted("the output '{}'", name));
  }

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
  std::vector<std::string> strings_;  ///< These stay in memory, since the longest decides how all are stored.
  DataType type_ = DataType::Unknown;
  std::vector<Shape> shapes_;
  bool starts_with_rows_ = true;
};

}  // namespace

RunResult run_model(const fs::path& model, const fs::path& output, const RunOptions& options) {
  check_outputs({output}, {model, options.engine, {options.data}});
  Session session = open_session(model, options.engine, array_names(options.data));
  const std::vector<TensorSpec>& inputs = session.model().graph.inputs;
  const Dataset dataset = open_data(options.data, session.model(), options.engine, false);
  const std::int64_t batch_size = choose_batch(session, dataset, options.data, options.batch);

  const std::vector<Input> described = describe_inputs(inputs);
  BatchRunner runner(session, inputs, options.data);
  std::map<std::string, OutputLog> logs;
  InputRangeCheck ranges(session.model(), pad_mask_of(session.model(), ""));
  {
    Progress progress("Running", dataset.size);
    for_each_batch(dataset, inputs, batch_size, options.engine.threads, [&](const Batch& batch) {
      const std::vector<TensorMap> outputs = runner.run(batch);
      for (std::size_t i = 0; i < outputs.size(); ++i) {
        for (const auto& [name, value] : outputs[i]) logs[name].add(value, rows_in(batch.samples[i].feed, described));
        ranges.add(batch.samples[i].feed);
      }
      progress.advance(std::ssize(outputs));
    });
  }
  for (const std::string& sentence : ranges.warnings()) warn("{}", sentence);

  std::map<std::string, Array> arrays;
  for (const auto& [name, log] : logs) log.add_arrays(name, arrays);
  save_npz(arrays, output);
  RunResult result{.samples = dataset.size};
  for (const auto& [name, array] : arrays) result.arrays[name] = array.shape;
  return result;
}

}  // namespace octile
