#include "train/reconstruction.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/collective.h"
#include "core/error.h"
#include "core/metrics.h"
#include "core/progress.h"
#include "quant/plan/learned.h"
#include "train/block_task.h"

namespace octile::train {
namespace {

constexpr int kMostLayersInBlock = 6;
constexpr std::int64_t kBatch = 32;
constexpr std::int64_t kBatchOfSingles = 8;  ///< Where samples cannot run together.

/// Along the first axis.
Tensor concatenated(const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts[0];
  Shape shape = parts[0].shape();
  shape[0] *= std::ssize(parts);
  Tensor whole(parts[0].type(), shape);
  for (auto* place = static_cast<std::byte*>(whole.data()); const Tensor& part : parts) {
    std::memcpy(place, part.data(), part.byte_size());
    place += part.byte_size();
  }
  return whole;
}

/// Takes one block's task through its steps.
class BlockRun {
 public:
  BlockRun(Trainer& trainer, const BlockTask& block, const ReconstructionOptions& options, std::uint64_t seed)
      : trainer_(trainer),
        block_(block),
        options_(options),
        seed_(seed),
        samples_(block.feed().begin()->second->size()) {
    trainer_.start(block_.task());
    stacks_ = can_stack();
    first_error_ = nearest_error();
    const std::int64_t rows = stacks_ ? block.feed().begin()->second->shape(0)[0] : 1;
    batch_ = stacks_ ? std::max<std::int64_t>(kBatch / rows, 1) : kBatchOfSingles;
    is_held_ = stacks_ && world().size() == 1 && hold();
  }

  /// Goes on from the checkpoint's step if that is of the block at `place`, and returns the outcome.
  TensorMap run(int place, Checkpoint& checkpoint, Progress& progress) {
    std::int64_t done = checkpoint.count("block") == place ? checkpoint.count("steps") : 0;
    if (done > 0) trainer_.restore(checkpoint.sections.at("trainer"));
    progress.advance(done);
    while (done < options_.steps) {
      const std::int64_t count = std::min<std::int64_t>(trainer_.device().is_gpu ? 500 : 10, options_.steps - done);
      if (!std::isfinite(take_steps(done, count))) fail_input("Its error is not finite.");
      progress.advance(count);
      done += count;
      if (!checkpoint.is_due()) continue;
      checkpoint.sections["trainer"] = trainer_.state();
      checkpoint.set_count("block", place);
      checkpoint.set_count("steps", done);
      checkpoint.save();
    }
    return trainer_.run({}, block_.outcome());
  }

 private:
  [[nodiscard]] TensorMap feed_of(std::span<const std::int64_t> samples) const {
    TensorMap feed;
    for (const auto& [name, values] : block_.feed()) {
      std::vector<Tensor> parts;
      for (const std::int64_t sample : samples) parts.push_back(values->at(sample));
      feed[name] = concatenated(parts);
    }
    return feed;
  }
  [[nodiscard]] TensorMap feed_of(std::int64_t sample) const { return feed_of(std::span(&sample, 1)); }

  /// Whether samples can be joined along their first axes. Only a trial shows that.
  bool can_stack() {
    for (const auto& [name, values] : block_.feed()) {
      for (std::int64_t sample = 0; sample < samples_; ++sample) {
        if (values->shape(sample).empty() || values->shape(sample) != values->shape(0)) return false;
      }
    }
    const std::vector<std::int64_t> both{0, samples_ - 1};
    const TensorMap first = trainer_.run(feed_of(both[0]), block_.results());
    const TensorMap second = trainer_.run(feed_of(both[1]), block_.results());
    try {
      return std::ranges::all_of(trainer_.run(feed_of(both), block_.results()), [&](const auto& result) {
        const Tensor apart = concatenated({first.at(result.first), second.at(result.first)});
        Similarity similarity;
        similarity.add(apart, result.second);
        return apart.shape() == result.second.shape() && similarity.sqnr_db() > 25;
      });
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::BadInput) throw;
      return false;
    }
  }

  float nearest_error() {
    const std::int64_t count = std::min<std::int64_t>(samples_, 16);
    trainer_.restore(block_.nearest_parameters());
    float error = 0;
    for (std::int64_t sample = 0; sample < count; ++sample) {
      error += trainer_.run(feed_of(sample), {block_.error()}).at(block_.error()).values<float>()[0];
    }
    trainer_.restore(block_.first_parameters());
    return std::max(error / static_cast<float>(count), 1e-20F);
  }

  bool hold() {
    std::int64_t bytes = 0;
    for (const auto& [name, value] : feed_of(0)) {
      if (value.shape()[0] != 1) return false;
      bytes += static_cast<std::int64_t>(value.byte_size()) * samples_;
    }
    if (!trainer_.device().is_gpu && bytes > options_.cache_bytes) return false;
    for (std::int64_t sample = 0; sample < samples_; ++sample) {
      if (!trainer_.hold(feed_of(sample), sample, samples_)) return false;
    }
    return true;
  }

  /// This process's share of these samples.
  [[nodiscard]] std::vector<Part> parts_of(std::span<const std::int64_t> drawn) const {
    const Share own = own_share(batch_);
    const std::int64_t size = stacks_ ? own.end - own.begin : 1;
    std::vector<Part> parts;
    for (std::int64_t first = own.begin; first < own.end; first += size) {
      parts.push_back({feed_of(drawn.subspan(first, size)), static_cast<float>(size) / static_cast<float>(batch_)});
    }
    return parts;
  }

  float take_steps(std::int64_t first, std::int64_t count) {
    std::vector<Step> steps;
    std::vector<std::int64_t> rows;
    for (std::int64_t step = first; step < first + count; ++step) {
      const std::uint64_t seed = seed_for(seed_, step);
      steps.push_back(block_.schedule(step, options_.steps, first_error_));
      steps.back().seed = seed + world().rank();
      for (std::int64_t row = 0; row < batch_; ++row)
        rows.push_back(static_cast<std::int64_t>(seed_for(seed, row) % samples_));
    }
    if (is_held_) return trainer_.steps(Tensor::from({count, batch_}, rows), steps);
    float loss = 0;
    for (std::int64_t i = 0; i < count; ++i)
      loss = trainer_.step(parts_of(std::span(rows).subspan(i * batch_, batch_)), steps[i]);
    return loss;
  }

  Trainer& trainer_;
  const BlockTask& block_;
  const ReconstructionOptions& options_;
  std::uint64_t seed_;
  std::int64_t samples_;
  std::int64_t batch_ = 0;
  float first_error_ = 0;
  bool stacks_ = false;
  bool is_held_ = false;
};

std::vector<Block> blocks_of(const Graph& graph, const Plan& plan, Rounding method) {
  std::vector<int> layers;
  for (int position = 0; position < std::ssize(graph.nodes); ++position) {
    const LayerPlan* layer = find_int8_layer(plan, graph.nodes[position].name);
    if (layer && layer->weights) layers.push_back(position);
  }
  return find_blocks(graph, layers, method == Rounding::AdaRound ? 1 : kMostLayersInBlock);
}

}  // namespace

Reconstruction reconstruct(Trainer& trainer, Walk start, const ReconstructionOptions& options, Checkpoint& checkpoint,
                           Plan& plan) {
  Model model = start.model();
  absorb_bias_corrections(model.graph, plan);
  free_batch_size(model.graph);
  const std::vector<Block> blocks = blocks_of(model.graph, plan, options.method);
  const GridFamilies families = find_grid_families(model.graph, plan);
  std::set<std::string> settled;
  for (const auto& [tensor, family] : families) {
    if (!options.learns_scales) settled.insert(family);
  }

  Walk rounded = start;
  Walk& exact = start;
  Reconstruction result;
  Progress progress("Learning roundings", std::ssize(blocks) * options.steps);
  for (const Block& block : blocks) {
    exact.advance(block.first, {});
    rounded.advance(block.first, plan);
    BlockData data{rounded.tensors(), exact.tensors()};
    exact.advance(block.end, {});
    data.exact_results = exact.tensors();
    const BlockTask task(model, block, plan, families, settled, options.method, data);
    data = {};

    const std::string section = formatted("block{}", block.first);
    const bool is_resumed = checkpoint.sections.contains(section);
    if (is_resumed) {
      progress.advance(options.steps);
    } else {
      try {
        if (task.results().empty()) fail_input("Nothing reads its results.");
        TensorMap outcome = BlockRun(trainer, task, options, seed_for(options.seed, block.first))
                                .run(block.first, checkpoint, progress);
        checkpoint.sections[section] = std::move(outcome);
      } catch (const Error& error) {
        if (error.kind() != Error::Kind::BadInput) throw;
        result.skipped.push_back(
            formatted("The block of '{}' keeps its rounding. {}", model.graph.nodes[block.first].name, error.what()));
        continue;
      }
      checkpoint.sections.erase("trainer");
      checkpoint.set_count("steps", 0);
      if (checkpoint.is_due()) checkpoint.save();
    }
    task.adopt(checkpoint.sections.at(section), plan, settled);
    ++result.blocks;
    result.resumed_blocks += is_resumed ? 1 : 0;
  }
  return result;
}

}  // namespace octile::train
