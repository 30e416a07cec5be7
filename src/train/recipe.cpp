#include "train/recipe.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "train/checkpoint.h"

namespace octile::train {

TrainingRecipe settled_recipe(const TrainOptions& options, bool has_labels) {
  TrainingRecipe recipe = options.recipe;
  if (recipe.epochs < 0 || recipe.batch < 1 || recipe.shift < 0 || options.classes < 0 || !(recipe.rate >= 0) ||
      !(recipe.weight_decay.value_or(0) >= 0) || !(recipe.label_smoothing >= 0 && recipe.label_smoothing < 1)) {
    fail_input("Cannot train: the batch must be positive, the label smoothing under 1, and no setting negative.");
  }
  if (options.qat && (options.fresh || options.classes > 0)) {
    fail_input(
        "Cannot combine --qat with --fresh or --classes: calibration needs a trained model. Train in float first.");
  }
  if (options.qat && options.qat->refinement.float8)
    fail_input("Cannot combine --qat with FP8. Use 'octile quantize'.");
  if (!options.qat && (recipe.distill || recipe.fixed_scales)) fail_input("--distill and --fixed-scales need --qat.");
  if (!options.qat && !has_labels) {
    fail_input("Cannot train on '{}': it has no labels. Use class folders, a 'file label' list, or --labels.",
               options.data.path.string());
  }
  recipe.distill = recipe.distill || !has_labels;
  if (recipe.epochs == 0) recipe.epochs = options.fresh ? 10 : 3;
  if (recipe.optimizer == Optimizer::Auto) recipe.optimizer = options.fresh ? Optimizer::Sgd : Optimizer::Adam;
  const bool is_sgd = recipe.optimizer == Optimizer::Sgd;
  if (!recipe.weight_decay) recipe.weight_decay = !options.fresh ? 0 : is_sgd ? 5e-4 : 0.05;
  if (recipe.rate > 0) return recipe;
  const RefinementOptions bits = options.qat ? options.qat->refinement : RefinementOptions{};
  const bool has_little_to_learn =
      options.qat && std::min(bits.weight_bits, bits.activation_bits) == 8 && bits.sparsity == 0 && !bits.two_of_four;
  if (options.fresh) {
    recipe.rate = is_sgd ? 0.1 : 1e-3;
  } else {
    recipe.rate = (is_sgd ? 1e-3 : 1e-4) / (has_little_to_learn ? 10 : 1);
  }
  return recipe;
}

double rate_factor(Schedule schedule, std::int64_t step, std::int64_t steps) {
  constexpr double kWarmUp = 0.05;
  const double done = static_cast<double>(step) / static_cast<double>(steps);
  const double rise = std::min((done + 1 / static_cast<double>(steps)) / kWarmUp, 1.0);
  if (schedule == Schedule::Cosine) return rise * (1 + std::cos(std::numbers::pi * done)) / 2;
  if (schedule == Schedule::Constant || done < 0.5) return rise;
  return done < 0.75 ? 0.1 : 0.01;
}

std::vector<std::int64_t> shuffled(std::int64_t count, std::uint64_t seed) {
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (std::int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[seed_for(seed, i) % (i + 1)]);
  return order;
}

}  // namespace octile::train
