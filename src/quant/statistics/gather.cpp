#include "quant/statistics/gather.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "core/collective.h"
#include "core/machine.h"
#include "core/parallel.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "engine/session.h"
#include "quant/model/layers.h"
#include "quant/model/operator_traits.h"
#include "quant/model/preparation.h"
#include "quant/statistics/sample_sets.h"
#include "quant/statistics/statistics.h"

namespace octile {
namespace {

using Histograms = std::map<std::string, Histogram>;

constexpr std::int64_t kGpuBatch = 16;

int last_axis_of(const Graph& graph, const std::string& tensor) {
  const TensorSpec* spec = graph.spec(tensor);
  return spec && spec->has_rank ? static_cast<int>(spec->shape.size()) - 1 : -1;
}

/// A sum's channels may have offsets of their own. They are those of a convolution that it adds, or else the last axis.
int channel_axis_of_sum(const Graph& graph, const GraphIndex& index, const Node& sum) {
  constexpr int kMostFunctions = 4;
  for (const std::string& input : sum.inputs) {
    int writer = index.producer(input);
    for (int i = 0; i < kMostFunctions && writer >= 0 && has_trait(graph.nodes[writer], Trait::Elementwise); ++i)
      writer = index.producer(graph.nodes[writer].inputs[0]);
    if (writer >= 0 && has_trait(graph.nodes[writer], Trait::Convolves)) return 1;
  }
  return last_axis_of(graph, sum.outputs[0]);
}

int channel_axis_of(const Graph& graph, const GraphIndex& index, const std::string& tensor) {
  for (const int reader : index.consumers(tensor)) {
    const Node& node = graph.nodes[reader];
    if (!is_layer(node) || node.inputs[0] != tensor) continue;
    if (!node.is("MatMul")) return is_weighted(node) ? 1 : 2;
    return last_axis_of(graph, tensor);
  }
  const int writer = index.producer(tensor);
  return writer >= 0 && graph.nodes[writer].is("Add") ? channel_axis_of_sum(graph, index, graph.nodes[writer]) : -1;
}

/// Moves what it can, since a large model's histograms take gigabytes.
void merge_all(Histograms& into, Histograms other) {
  into.merge(other);
  for (const auto& [tensor, histogram] : other) merge_histograms(into[tensor], histogram);
}

void divide_counts(Histogram& histogram, std::uint64_t divisor) {
  const auto divide = [&](std::uint64_t& count) { count = (count + divisor - 1) / divisor; };
  divide(histogram.zeros);
  divide(histogram.non_finite);
  for (auto& [key, page] : histogram.pages) std::ranges::for_each(page, divide);
}

/// One thread's share of the work.
class Gatherer {
 public:
  Gatherer(Session session, const std::vector<Observer>& observers, const std::string& pad_mask)
      : session_(std::move(session)), observers_(observers), pad_mask_(pad_mask) {}

  void add(const Batch& batch) {
    if (batch.rows <= std::ssize(batch.samples)) {
      observe(batch.feed);
      return;
    }
    // Nothing tells which part of an inner tensor belongs to a row that only fills the batch. So a few samples at a
    // time fill a batch evenly, and their counts are divided.
    Histograms total = take();
    for (std::int64_t first = 0, count = 0; first < std::ssize(batch.samples); first += count) {
      count = std::ssize(batch.samples) - first;
      while (batch.rows % count != 0) --count;
      std::vector<Sample> repeated;
      repeated.reserve(batch.rows);
      for (std::int64_t row = 0; row < batch.rows; ++row) repeated.push_back(batch.samples[first + row % count]);
      observe(stack_samples(std::move(repeated), session_.model().graph.inputs).feed);
      for (auto& [tensor, histogram] : take()) {
        divide_counts(histogram, batch.rows / count);
        merge_histograms(total[tensor], histogram);
      }
    }
    on_host_ = std::move(total);
  }

  Histograms take() {
    merge_all(on_host_, session_.take_histograms());
    return std::exchange(on_host_, {});
  }

 private:
  void observe(const TensorMap& feed) {
    if (pad_mask_.empty()) {
      session_.observe(feed, observers_);
      return;
    }
    const TensorMap values = session_.run(feed);
    for (const Observer& observer : observers_) {
      const Tensor& whole = values.at(observer.tensor);
      const Tensor kept = without_padding(whole, feed.at(pad_mask_));
      const int merged_axes = static_cast<int>(whole.shape().size() - kept.shape().size());
      add_to_histogram(on_host_[observer.tensor], kept, observer.channel_axis - merged_axes);
    }
  }

  Session session_;
  const std::vector<Observer>& observers_;
  const std::string& pad_mask_;
  Histograms on_host_;
};

/// The tensors that together hold exactly the values of `tensor`, if all are `known`. Else none.
std::vector<std::string> parts_of(const Graph& graph, const GraphIndex& index, const std::string& tensor,
                                  const std::set<std::string>& known) {
  if (index.producer(tensor) < 0) return {};
  const Node& node = graph.nodes[index.producer(tensor)];
  if (!node.is("Concat") && !has_trait(node, Trait::Permutes)) return {};
  const std::vector<std::string> parts = node.is("Concat") ? node.inputs : std::vector{node.inputs[0]};
  const bool are_known = std::ranges::all_of(parts, [&](const std::string& part) { return known.contains(part); });
  return are_known ? parts : std::vector<std::string>{};
}

/// The wanted batch, or 1 if the model declares a dynamic batch but cannot run one.
std::int64_t gpu_batch(Session& session, const Dataset& dataset, const GatherOptions& options) {
  const std::int64_t wanted = options.batch > 0 ? options.batch : kGpuBatch;
  const std::vector<TensorSpec>& inputs = session.model().graph.inputs;
  const Sample first = dataset.read(0);
  if (batch_size_for(inputs, 2) == batch_size_for(inputs, 1) || !can_stack(first, first, inputs)) return 1;
  try {
    session.run(stack_samples(std::vector(wanted, first), inputs).feed);
    return wanted;
  } catch (const Error&) {
    return 1;
  }
}

}  // namespace

Histograms gather_histograms(const Model& model, const std::vector<std::string>& tensors, const Dataset& dataset,
                             const GatherOptions& options) {
  Histograms total;
  if (tensors.empty()) return total;
  const GraphIndex index(model.graph);
  std::vector<Observer> observers;
  std::vector<std::string> observed;
  std::map<int, std::pair<std::string, std::vector<std::string>>> derived;  // In the order of the graph.
  const std::set<std::string> known(tensors.begin(), tensors.end());
  for (const std::string& tensor : tensors) {
    const int axis = channel_axis_of(model.graph, index, tensor);
    std::vector<std::string> parts = parts_of(model.graph, index, tensor, known);
    if (axis < 0 && options.pad_mask.empty() && !parts.empty()) {
      derived[index.producer(tensor)] = {tensor, std::move(parts)};
    } else {
      observers.push_back({observed.emplace_back(tensor), axis});
    }
  }
  EngineOptions engine = options.engine;
  engine.threads = 1;
  engine.float_precision = FloatPrecision::Fp32;
  Session session(with_outputs(model, observed), engine);
  session.backend()->stop_tuning();
  const std::vector<TensorSpec>& inputs = model.graph.inputs;
  const int threads = resolve_threads(options.engine.threads);
  Progress progress(options.title, dataset.size);

  std::vector<Gatherer> gatherers;
  if (session.on_gpu()) {
    const std::int64_t batch_size = gpu_batch(session, dataset, options);
    gatherers.emplace_back(std::move(session), observers, options.pad_mask);
    for_each_batch(dataset, inputs, batch_size, threads, [&](const Batch& batch) {
      gatherers[0].add(batch);
      progress.advance(std::ssize(batch.samples));
    });
  } else {
    const std::int64_t batch_size = batch_size_for(inputs, 1);
    const std::int64_t batches = ceil_div(dataset.size, batch_size);
    while (std::ssize(gatherers) < std::min<std::int64_t>(threads, batches)) {
      gatherers.emplace_back(session.new_context(), observers, options.pad_mask);
    }
    for_each_in_parallel(batches, threads, [&](std::int64_t batch, int worker) {
      std::vector<Sample> samples;
      const std::int64_t end = std::min((batch + 1) * batch_size, dataset.size);
      for (std::int64_t position = batch * batch_size; position < end; ++position) {
        Sample sample = dataset.read(position);
        if (!samples.empty() && !can_stack(samples[0], sample, inputs)) {
          gatherers[worker].add(stack_samples(std::exchange(samples, {}), inputs));
        }
        samples.push_back(std::move(sample));
        progress.advance();
      }
      gatherers[worker].add(stack_samples(std::move(samples), inputs));
    });
  }
  for (Gatherer& gatherer : gatherers) merge_all(total, gatherer.take());
  for (const std::string& tensor : tensors) total.try_emplace(tensor);
  for (const auto& [tensor, parts] : std::views::values(derived)) {
    Histogram& sum = total.at(tensor);
    for (const std::string& part : parts) merge_histograms(sum, total.at(part));
    sum.channel_min = sum.channel_max = {};
  }
  return total;
}

Histograms gather_together(const Model& model, const std::vector<std::string>& tensors, const Dataset& dataset,
                           const GatherOptions& options) {
  if (world().size() == 1) return gather_histograms(model, tensors, dataset, options);
  const Dataset share = own_share_of(dataset, model.graph.inputs);
  Statistics own;
  if (share.size > 0) own.tensors = gather_histograms(model, tensors, share, options);
  Histograms total;
  for (const std::string& bytes : world().all_gather(statistics_bytes(own))) {
    merge_all(total, parse_statistics(bytes, "of another process").tensors);
  }
  return total;
}

}  // namespace octile
