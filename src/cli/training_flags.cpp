#include "cli/training_flags.h"

#include <limits>

#include "cli/common_flags.h"
#include "core/text.h"

namespace octile::cli {
namespace {

/// From 0 to under `limit`.
double number_under(const std::string& text, double limit, const char* expected) {
  const std::optional<double> value = parse_number(text);
  if (!value || *value < 0 || *value >= limit) throw BadValue{expected};
  return *value;
}

void set_bits(RefinementOptions& options, const std::string& given) {
  const std::string text = lower_case(given);
  const auto bits = [](char digit) {
    if (digit < '2' || digit > '8')
      throw BadValue{
          "2 to 8, or one for weights and one for activations, as in w4a8 or w8a16; w4 or w8 for weights alone; or "
          "fp8"};
    return digit - '0';
  };
  options.float8 = text == "fp8";
  if (options.float8) return;
  if (text == "w4" || text == "w8") {
    std::tie(options.weight_bits, options.activation_bits) = std::pair(text[1] - '0', 32);
    return;
  }
  const bool is_wide = text.size() == 5 && text.ends_with("a16");
  const bool has_both = (text.size() == 4 || is_wide) && text[0] == 'w' && text[2] == 'a';
  options.weight_bits = bits(has_both ? text[1] : text.size() == 1 ? text[0] : '?');
  options.activation_bits = is_wide ? 16 : bits(text.back());
}

}  // namespace

FlagGroup refinement_flags(RefinementOptions& options) {
  const auto set_rounding = [&options](const std::string& value) {
    options.rounding =
        static_cast<Rounding>(choice_of(value, {"auto", "nearest", "gptq", "adaround", "brecq", "qdrop"}));
  };
  const auto set_sparsity = [&options](const std::string& value) {
    options.two_of_four = value == "2:4";
    if (!options.two_of_four) options.sparsity = number_under(value, 1, "a share from 0 to under 1, or 2:4");
  };
  return {"Weights and bits",
          {
              {"--bits", "N|wNaM",
               "2 to 8, or for weights and activations apart: w4a8, or w8a16; fp8; w4 or w8 for weights alone "
               "(default: 8)",
               [&options](const std::string& value) { set_bits(options, value); }},
              {"--rounding", "METHOD", "auto (default), nearest, gptq, adaround, brecq or qdrop", set_rounding},
              {"--steps", "N", "Of learned rounding, for each block (default: 10000 on a GPU, else 1000)",
               store_count(options.steps)},
              {"--sparsity", "SHARE|2:4", "Prune this share of the weights, or two of every four", set_sparsity},
              {"--reestimate-batch-norm", "", "Correct the statistics of BatchNorm nodes that are kept",
               assign(options.reestimate_batch_norm, true)},
              {"--cache-mb", "N", "Cached activations beyond this go to temporary files (default: 2048)",
               store_count(options.cache_mb)},
          }};
}

FlagGroup recipe_flags(TrainingRecipe& recipe, const char* batch_names) {
  constexpr double kAny = std::numeric_limits<double>::infinity();
  const auto set_optimizer = [&recipe](const std::string& value) {
    recipe.optimizer = static_cast<Optimizer>(choice_of(value, {"auto", "sgd", "adam"}));
  };
  const auto set_schedule = [&recipe](const std::string& value) {
    recipe.schedule = static_cast<Schedule>(choice_of(value, {"cosine", "step", "constant"}));
  };
  const auto set_rate = [&recipe](const std::string& value) {
    recipe.rate = number_under(value, kAny, "a number above 0");
    if (recipe.rate == 0) throw BadValue{"a number above 0"};
  };
  const auto set_decay = [&recipe](const std::string& value) {
    recipe.weight_decay = number_under(value, kAny, "a number, 0 or more");
  };
  const auto set_smoothing = [&recipe](const std::string& value) {
    recipe.label_smoothing = number_under(value, 1, "a share from 0 to under 1");
  };
  return {
      "Training",
      {
          {"--epochs", "N", "Passes over the data (default: 3, or 10 for fresh weights)", store_count(recipe.epochs)},
          {batch_names, "N", "Samples in one step (default: 64)", store_count(recipe.batch)},
          {"--optimizer", "NAME", "sgd or adam (default: sgd for fresh weights, else adam)", set_optimizer},
          {"--rate", "X", "The highest learning rate", set_rate},
          {"--schedule", "NAME", "cosine (default), step or constant", set_schedule},
          {"--weight-decay", "X", "Of the layers' weights", set_decay},
          {"--label-smoothing", "X", "The share of each label that is spread over all classes", set_smoothing},
          {"--flip", "", "Mirror images by chance", assign(recipe.flip, true)},
          {"--shift", "PIXELS", "Move images by up to so much each way", store_count(recipe.shift)},
          {"--distill", "", "QAT: follow the float model's outputs instead of the labels",
           assign(recipe.distill, true)},
          {"--fixed-scales", "", "QAT: keep the calibrated scales instead of learning them",
           assign(recipe.fixed_scales, true)},
      }};
}

}  // namespace octile::cli
