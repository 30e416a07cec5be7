#include "data/feeder.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/tensors.h"

namespace octile {
namespace {

std::vector<TensorSpec> specs_of(const std::vector<Input>& inputs) {
  std::vector<TensorSpec> specs(inputs.size());
  std::ranges::transform(inputs, specs.begin(), &Input::spec);
  return specs;
}

/// The user's settings over the model's record, which a preset makes irrelevant.
Recipe requested_recipe(const std::string& settings, const std::string& record) {
  const bool has_preset = !settings.empty() && settings.substr(0, settings.find(' ')).find('=') == std::string::npos;
  return parse_recipe(settings, record.empty() || has_preset ? Recipe{} : parse_recorded_recipe(record));
}

}  // namespace

Feeder::Feeder(const DataOptions& options, const std::vector<TensorSpec>& inputs,
               const std::map<std::string, std::string>& model_metadata)
    : recipe_requested_(!options.preprocess.empty()) {
  const std::vector<StateLink> links = state_links(options, inputs);
  std::vector<Input> sized = describe_inputs(inputs, options);
  for (std::size_t i = 0; i < sized.size(); ++i) {
    Input& input = sized[i];
    // A batch size in the options is about running, and says nothing of the samples.
    if (input.fixed_batch() >= 0) input.spec.shape[input.batch_axis] = Input{inputs[i], input.batch_axis}.fixed_batch();
    const bool is_state = std::ranges::find(links, input.spec.name, &StateLink::input) != links.end();
    (is_state ? states_ : required_).push_back(std::move(input));
  }
  if (required_.empty()) fail_input("The model has no input that could take samples. Check the model and --state.");

  const std::string record = model_metadata.contains(kRecipeKey) ? model_metadata.at(kRecipeKey) : "";
  if (!recipe_requested_ && (record.empty() || required_.size() > 1)) return;
  recipe_ = resolve_recipe(requested_recipe(options.preprocess, record), only_input("images").spec);
  if (recipe_requested_ && !record.empty() && record != record_recipe(*recipe_)) {
    warn("The model was calibrated with other preprocessing ({}). Leave out the preprocessing options to use that.",
         record);
  }
}

const Input& Feeder::only_input(const std::string& source) const {
  if (required_.size() > 1) {
    fail_input(
        "Cannot feed {} to a model with several inputs: {}. Give .npz data with an array named after each, or "
        "--state OUTPUT:INPUT for those that carry a state.",
        source, specs_text(specs_of(required_)));
  }
  return required_.front();
}

void Feeder::expect_images(const std::string& source, bool may_be_raw) {
  if (recipe_) return;
  const TensorSpec& input = only_input(source).spec;
  recipe_ = resolve_recipe({}, input);
  if (may_be_raw || input.type == DataType::UInt8) return;
  fail_input(
      "Cannot use the images in {}: the model does not say how they were prepared in training. Give --preprocess "
      "imagenet, yolo, unit (0 to 1) or raw (0 to 255), or --mean and --std.",
      source);
}

bool Feeder::holds_pixels(DataType type) const {
  // Bytes for an input that takes bytes may be prepared already, so a mere record does not apply to them.
  return recipe_ && type == DataType::UInt8 && (recipe_requested_ || required_.front().spec.type != DataType::UInt8);
}

Tensor Feeder::from_image(Image image, const std::string& source) const {
  return fit_to_input(preprocess(std::move(image), *recipe_), required_.front(), source);
}

Tensor Feeder::from_array(const Tensor& array, const Input& input, const std::string& source) const {
  if (holds_pixels(array.type()) && input.spec.name == required_.front().spec.name) {
    return from_image(image_from_array(array, source), source);
  }
  return fit_to_input(array, input, source);
}

void Feeder::add_initial_states(TensorMap& feed) const {
  for (const Input& state : states_) {
    if (feed.contains(state.spec.name)) continue;
    TensorSpec spec = state.spec;
    if (spec.has_rank && state.batch_axis >= 0) spec.shape[state.batch_axis] = rows_in(feed, required_);
    if (!is_static(spec)) {
      fail_input("Cannot start the state {} at zero: its size is not known. Give it with --shape.", specs_text({spec}));
    }
    feed[spec.name] = Tensor(spec.type, spec.shape);
  }
}

}  // namespace octile
