#include "train/epochs.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <limits>
#include <numeric>

#include "core/collective.h"
#include "core/log.h"
#include "core/metrics.h"
#include "core/parallel.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "data/batches.h"
#include "data/inputs.h"
#include "train/augmentation.h"
#include "train/recipe.h"

namespace octile::train {
namespace {

/// The label of a row that only fills a fixed batch, which CrossEntropy leaves out.
constexpr std::int64_t kNoLabel = -100;
constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();

std::vector<TensorSpec> with_free_batch(const std::vector<TensorSpec>& specs) {
  std::vector<TensorSpec> freed;
  for (Input& input : describe_inputs(specs)) {
    if (input.fixed_batch() > 0) input.spec.shape[input.batch_axis] = -1;
    freed.push_back(std::move(input.spec));
  }
  return freed;
}

Tensor history_tensor(const std::vector<EpochResult>& epochs) {
  std::vector<double> values;
  for (const EpochResult& epoch : epochs) {
    values.insert(values.end(), {epoch.training_loss.value_or(kAbsent), epoch.validation_loss,
                                 epoch.validation_top1.value_or(kAbsent)});
  }
  return Tensor::from({std::ssize(epochs), 3}, values);
}

std::vector<EpochResult> history_of(const Tensor& tensor) {
  const auto present = [](double value) { return std::isnan(value) ? std::nullopt : std::optional(value); };
  const std::span<const double> values = tensor.values<double>();
  std::vector<EpochResult> epochs;
  for (std::size_t i = 0; i < values.size(); i += 3)
    epochs.push_back({present(values[i]), values[i + 1], present(values[i + 2])});
  return epochs;
}

/// By top-1 and then by loss. Distillation goes by its loss alone, which unlike top-1 is steady on few samples.
std::int64_t best_of(const std::vector<EpochResult>& epochs, bool distills) {
  const auto rank = [&](const EpochResult& epoch) {
    if (!std::isfinite(epoch.validation_loss)) return std::pair(-1.0, 0.0);
    return std::pair(distills ? 0 : epoch.validation_top1.value_or(0), -epoch.validation_loss);
  };
  return std::ranges::max_element(epochs, {}, rank) - epochs.begin();
}

class Loop {
 public:
  Loop(Trainer& trainer, const ModelTask& task, const TrainingData& data, const TrainingRecipe& recipe,
       Checkpoint& checkpoint)
      : trainer_(trainer),
        task_(task),
        data_(data),
        recipe_(recipe),
        checkpoint_(checkpoint),
        inputs_(data.inputs),
        batch_(std::min(recipe.batch, data.training.size)),
        steps_in_epoch_(data.training.size / batch_),
        steps_(steps_in_epoch_ * recipe.epochs) {
    trainer_.start(task.task());
    try_batches();
  }

  TrainResult run() {
    TrainResult result{trainer_.device().name, data_.training.size, data_.validation.size};
    done_ = result.resumed_steps = checkpoint_.count("steps");
    if (checkpoint_.sections.contains("history")) {
      trainer_.restore(checkpoint_.sections.at("trainer"));
      epochs_ = history_of(checkpoint_.sections.at("history").at("epochs"));
      loss_sum_ = checkpoint_.sections.at("history").at("loss").values<double>()[0];
    } else {
      end_epoch(std::nullopt);
    }
    while (std::ssize(epochs_) <= recipe_.epochs) {
      train_epoch(std::ssize(epochs_));
      end_epoch(std::exchange(loss_sum_, 0) / static_cast<double>(steps_in_epoch_));
    }
    trainer_.restore(checkpoint_.sections.at("best"));
    result.epochs = epochs_;
    result.best_epoch = best_of(epochs_, recipe_.distill);
    return result;
  }

 private:
  /// Finds the number of classes, and whether the model takes any number of samples at once, whatever it declares.
  void try_batches() {
    const Sample sample = data_.training.read(0);
    const auto scores_for = [&](std::int64_t count, const std::vector<TensorSpec>& inputs) {
      return trainer_.run(stack_samples(std::vector(count, sample), inputs).feed, {task_.scores()}).at(task_.scores());
    };
    part_size_ = batch_size_for(inputs_, 1);
    const Tensor alone = scores_for(1, inputs_);
    const std::int64_t rows = std::max(part_size_, std::ssize(sample.labels));
    classes_ = alone.size() / rows;
    if (!sample.labels.empty() && (classes_ < 2 || class_count(alone.shape()) != classes_)) {
      if (!recipe_.distill) {
        fail_input(
            "Cannot train on labels: the first output is {}, not one row of class scores for each sample. With --qat, "
            "use --distill.",
            shape_text(alone.shape()));
      }
      classes_ = 0;
    }
    const std::vector<TensorSpec> freed = with_free_batch(inputs_);
    try {
      if (!can_stack(sample, sample, freed)) return;
      const Tensor together = scores_for(2 * part_size_, freed);
      if (together.size() != 2 * alone.size()) return;
      Similarity similarity;
      similarity.add(alone.values<float>(), together.values<float>().last(alone.size()));
      if (similarity.sqnr_db() < 15) return;
      inputs_ = freed;
      part_size_ = batch_;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::BadInput) throw;
    }
  }

  [[nodiscard]] Sample read(const Dataset& dataset, std::int64_t position, std::optional<std::uint64_t> seed) const {
    Sample sample = dataset.read(position);
    if (classes_ == 0) sample.labels.clear();
    if (sample.labels.empty() && !recipe_.distill)
      fail_input("Cannot train with {}: it has no label. Label every sample.", sample.name);
    for (const std::int64_t label : sample.labels) {
      if (label >= 0 && label < classes_) continue;
      fail_input(
          "Cannot train with {}: its label is {}, and the model has {} classes. Use --classes or --label-offset.",
          sample.name, label, classes_);
    }
    if (!seed || (!recipe_.flip && recipe_.shift == 0)) return sample;
    if (std::ranges::none_of(sample.feed, [](const auto& input) { return is_image(input.second); })) {
      fail_input("Cannot augment {}: the model has no four-dimensional float input. Drop --flip and --shift.",
                 sample.name);
    }
    for (auto& [name, tensor] : sample.feed) {
      if (is_image(tensor)) tensor = augmented(tensor, recipe_.flip, recipe_.shift, seed_for(*seed, position));
    }
    return sample;
  }

  /// These samples, out of `total` in the step, in as few parts as the model allows.
  [[nodiscard]] std::vector<Part> parts_of(const Dataset& dataset, std::span<const std::int64_t> positions,
                                           std::int64_t total, std::optional<std::uint64_t> seed) const {
    std::vector<Sample> samples(positions.size());
    for_each_in_parallel(std::ssize(samples), data_.threads,
                         [&](std::int64_t i, int) { samples[i] = read(dataset, positions[i], seed); });
    std::vector<std::vector<Sample>> groups;
    for (Sample& sample : samples) {
      const auto found = std::ranges::find_if(groups, [&](const std::vector<Sample>& group) {
        return std::ssize(group) < part_size_ && can_stack(group[0], sample, inputs_);
      });
      (found == groups.end() ? groups.emplace_back() : *found).push_back(std::move(sample));
    }
    std::vector<Part> parts;
    for (std::vector<Sample>& group : groups) {
      std::vector<std::int64_t> labels;
      for (const Sample& sample : group) labels.insert(labels.end(), sample.labels.begin(), sample.labels.end());
      const float share = static_cast<float>(group.size()) / static_cast<float>(total);
      Batch batch = stack_samples(std::move(group), inputs_);
      if (!labels.empty()) {
        labels.resize(std::max(batch.rows, std::ssize(labels)), kNoLabel);
        batch.feed[task_.labels()] = Tensor::from({std::ssize(labels)}, labels);
      }
      parts.push_back({std::move(batch.feed), share});
    }
    return parts;
  }

  void train_epoch(std::int64_t epoch) {
    const std::uint64_t seed = seed_for(recipe_.seed, epoch);
    const std::vector<std::int64_t> order = shuffled(data_.training.size, seed);
    const Share own = own_share(batch_);
    const auto read_ahead = [&](std::int64_t step) {
      const auto positions = std::span(order).subspan(step % steps_in_epoch_ * batch_ + own.begin, own.end - own.begin);
      return std::async(std::launch::async, [=, this] { return parts_of(data_.training, positions, batch_, seed); });
    };
    const std::int64_t end = epoch * steps_in_epoch_;
    Progress progress(formatted("Epoch {} of {}", epoch, recipe_.epochs), steps_in_epoch_);
    progress.advance(done_ + steps_in_epoch_ - end);
    for (auto next = read_ahead(done_); done_ < end;) {
      const std::vector<Part> parts = next.get();
      if (done_ + 1 < end) next = read_ahead(done_ + 1);
      // The last steps adapt the weights to the statistics that will be written. A single sample has none to trust.
      const bool freezes = part_size_ == 1 || (task_.is_quantized() && 4 * done_ >= 3 * steps_);
      const float loss = trainer_.step(
          parts, {task_.rates(rate_factor(recipe_.schedule, done_, steps_)), {}, seed_for(seed, done_), freezes});
      if (!std::isfinite(loss))
        fail_input("Training diverged in step {}: the loss is not finite. Lower --rate, and check the data's range.",
                   done_ + 1);
      loss_sum_ += loss;
      ++done_;
      progress.advance();
      if (checkpoint_.is_due()) save();
    }
  }

  [[nodiscard]] EpochResult validate() {
    EpochResult result;
    Accuracy accuracy;
    for (std::int64_t first = 0; first < data_.validation.size; first += batch_) {
      std::vector<std::int64_t> positions(std::min(batch_, data_.validation.size - first));
      std::iota(positions.begin(), positions.end(), first);
      for (const Part& part : parts_of(data_.validation, positions, data_.validation.size, std::nullopt)) {
        const TensorMap values = trainer_.run(part.feed, {task_.task().loss, task_.scores()});
        result.validation_loss += part.share * values.at(task_.task().loss).values<float>()[0];
        if (!part.feed.contains(task_.labels())) continue;
        for (std::int64_t row = 0; const std::int64_t label : part.feed.at(task_.labels()).values<std::int64_t>()) {
          if (label != kNoLabel)
            accuracy.add(values.at(task_.scores()).values<float>().subspan(row * classes_, classes_), label);
          ++row;
        }
      }
    }
    if (accuracy.samples > 0) result.validation_top1 = accuracy.top1();
    return result;
  }

  void end_epoch(std::optional<double> training_loss) {
    EpochResult& epoch = epochs_.emplace_back(validate());
    epoch.training_loss = training_loss;
    note("{}: validation loss {:.4g}{}", training_loss ? formatted("Epoch {}", epochs_.size() - 1) : "Before training",
         epoch.validation_loss,
         epoch.validation_top1 ? formatted(", top-1 {:.2f}%", 100 * *epoch.validation_top1) : "");
    if (best_of(epochs_, recipe_.distill) + 1 == std::ssize(epochs_)) {
      TensorMap& best = checkpoint_.sections["best"] = trainer_.state();
      std::erase_if(best, [](const auto& entry) { return entry.first.starts_with("optimizer:"); });
    }
    if (checkpoint_.is_due()) save();
  }

  void save() {
    checkpoint_.sections["trainer"] = trainer_.state();
    checkpoint_.sections["history"] = {{"epochs", history_tensor(epochs_)},
                                       {"loss", Tensor::from<double>({}, {loss_sum_})}};
    checkpoint_.set_count("steps", done_);
    checkpoint_.save();
  }

  Trainer& trainer_;
  const ModelTask& task_;
  const TrainingData& data_;
  const TrainingRecipe& recipe_;
  Checkpoint& checkpoint_;
  std::vector<TensorSpec> inputs_;
  std::int64_t batch_;
  std::int64_t steps_in_epoch_;
  std::int64_t steps_;
  std::int64_t part_size_ = 1;
  std::int64_t classes_ = 0;  ///< 0 if labels mean nothing to this model.

  std::int64_t done_ = 0;
  double loss_sum_ = 0;  ///< Of this epoch.
  std::vector<EpochResult> epochs_;
};

}  // namespace

TrainResult run_epochs(Trainer& trainer, const ModelTask& task, const TrainingData& data, const TrainingRecipe& recipe,
                       Checkpoint& checkpoint) {
  return Loop(trainer, task, data, recipe, checkpoint).run();
}

}  // namespace octile::train
