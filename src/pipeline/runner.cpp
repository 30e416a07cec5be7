#include "pipeline/runner.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/log.h"
#include "core/tensors.h"
#include "data/array.h"
#include "pipeline/samples.h"

namespace octile {
namespace {

bool has_spec(const std::vector<TensorSpec>& specs, const std::string& name) {
  return std::ranges::find(specs, name, &TensorSpec::name) != specs.end();
}

/// The axis of an output that holds the batch's `rows`, or -1.
int output_batch_axis(const TensorSpec& spec, const Shape& shape, std::int64_t rows) {
  const auto holds_rows = [&](int axis) { return axis >= 0 && axis < std::ssize(shape) && shape[axis] == rows; };
  const int declared = describe_inputs({spec}).front().batch_axis;
  if (holds_rows(declared)) return declared;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const bool dynamic = axis < std::ssize(spec.shape) && spec.shape[axis] < 0;
    if (holds_rows(axis) && (axis == 0 || dynamic)) return axis;
  }
  return -1;
}

}  // namespace

std::vector<std::string> counterparts(const std::vector<TensorSpec>& wanted, const std::vector<TensorSpec>& offered) {
  const bool by_name =
      std::ranges::all_of(wanted, [&](const TensorSpec& spec) { return has_spec(offered, spec.name); });
  if (!by_name && wanted.size() != offered.size()) return {};
  std::vector<std::string> names(wanted.size());
  std::ranges::transform(by_name ? wanted : offered, names.begin(), &TensorSpec::name);
  return names;
}

BatchRunner::BatchRunner(Session& session, const std::vector<TensorSpec>& fed, const DataOptions& options)
    : session_(session), inputs_(session.model().graph.inputs) {
  const Model& model = session.model();
  for (const TensorSpec& output : model.graph.outputs) {
    if (!model.graph.other_types.contains(output.name)) continue;
    fail_input("Cannot run '{}' on samples: its output '{}' is a sequence, map or optional. Export tensors instead.",
               model.source, output.name);
  }
  const std::vector<std::string> fed_names = counterparts(inputs_, fed);
  if (fed_names.size() != inputs_.size()) {
    fail_input("Cannot feed '{}': it takes {}, but the other model takes {}. Compare two forms of one model.",
               model.source, specs_text(model.graph.inputs), specs_text(fed));
  }
  for (std::size_t i = 0; i < inputs_.size(); ++i) inputs_[i].name = fed_names[i];
  links_ = state_links(options, model.graph.inputs);
  for (const StateLink& link : links_) {
    if (has_spec(model.graph.outputs, link.output)) continue;
    fail_input("'{}' has no output called '{}'. Give --state OUTPUT:{} with one of {}.", model.source, link.output,
               link.input, specs_text(model.graph.outputs));
  }
}

std::vector<TensorMap> BatchRunner::run(const Batch& batch) {
  const std::int64_t size = batch_size_for(inputs_, batch.rows);
  if (size == batch.rows) return run_once(batch);
  std::vector<TensorMap> by_sample;
  for (std::span rest(batch.samples); !rest.empty();) {
    const auto part = rest.first(std::min(size, std::ssize(rest)));
    for (TensorMap& outputs : run_once(stack_samples({part.begin(), part.end()}, inputs_)))
      by_sample.push_back(std::move(outputs));
    rest = rest.subspan(part.size());
  }
  return by_sample;
}

std::vector<TensorMap> BatchRunner::run_once(const Batch& batch) {
  if (!links_.empty() && batch.rows > 1) {
    fail_input(
        "Cannot carry a state through a batch fixed at {}. Give a folder with one whole batch in each .npz file.",
        batch.rows);
  }
  const Graph& graph = session_.model().graph;
  TensorMap feed;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    const TensorSpec& input = graph.inputs[i];
    feed[input.name] =
        cast(states_.contains(input.name) ? states_.at(input.name) : batch.feed.at(inputs_[i].name), input.type);
  }
  TensorMap outputs;
  try {
    outputs = session_.run(feed);
  } catch (const Error& error) {
    throw Error(error.kind(), formatted("{} (The sample was '{}'.)", error.what(), batch.samples.front().name));
  }
  for (const StateLink& link : links_) states_[link.input] = outputs.at(link.output);
  if (batch.rows == 1) return {outputs};

  std::vector<TensorMap> by_sample(batch.samples.size());
  for (const TensorSpec& spec : graph.outputs) {
    const Tensor& output = outputs.at(spec.name);
    const int axis = output_batch_axis(spec, output.shape(), batch.rows);
    if (axis < 0) by_sample.front()[spec.name] = output;
    const Array rows = array_of(output, spec.name);
    for (std::int64_t row = 0; axis >= 0 && row < std::ssize(by_sample); ++row) {
      by_sample[row][spec.name] = read_slice(rows, axis, row);
    }
  }
  return by_sample;
}

std::int64_t choose_batch(Session& session, const Dataset& dataset, const DataOptions& options,
                          std::int64_t requested) {
  constexpr std::int64_t kGpuBatch = 32;
  const std::int64_t fitting = batch_size_for(session.model().graph.inputs, requested);
  if (requested > 0 && fitting != requested) note("Running batches of {}, which the model fixes.", fitting);
  if (!options.states.empty()) return 1;
  const std::int64_t wanted = requested > 0 ? requested : session.on_gpu() ? kGpuBatch : 1;
  return usable_batch(session, dataset, std::min(wanted, dataset.size));
}

}  // namespace octile
