#include "generation/stepper.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/tensors.h"
#include "engine/devices.h"
#include "generation/decoder.h"

namespace octile {
namespace {

/// A GPU records a step anew for each capacity, so there are few.
constexpr std::int64_t kLeastCapacity = 512;

std::vector<std::int32_t> counting_from(std::int64_t first, std::int64_t count) {
  std::vector<std::int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), static_cast<std::int32_t>(first));
  return numbers;
}

}  // namespace

void DeviceArray::reserve(Backend& backend, std::int64_t bytes) {
  constexpr std::int64_t kLeastBytes = 16 << 10;
  if (bytes <= bytes_ && memory_) return;
  *this = {};
  memory_ = backend.allocate(std::max(bytes, kLeastBytes));
  bytes_ = std::max(bytes, kLeastBytes);
}

Stepper::Stepper(Export model, const GeneratorOptions& options, Ending ending)
    : backend_(open_backend(options.engine)) {
  Stepping stepping = make_stepping(std::move(model.decoder), model.settings, options, ending);
  const auto open = [&](Model& part) { return Session(std::move(part), options.engine, backend_, {}); };
  step_ = open(stepping.step);
  if (stepping.memory && model.encoder) {
    memory_ = open(*stepping.memory);
    model.encoder = plain_encoder(*std::move(model.encoder));
    encoder_ = open(*model.encoder);
  }
  caches_ = std::move(stepping.caches);
  cache_memory_.resize(caches_.size());
  context_ = stepping.context;
  vocabulary_ = stepping.vocabulary;

  // Compiles for one token and for a prompt, which packs the weights.
  is_native_ = true;
  for (const std::int64_t tokens : {1, 16}) {
    ShapeMap shapes;
    for (const TensorSpec& input : step_->model().graph.inputs) {
      Shape& shape = shapes[input.name] = input.shape;
      if (shape[0] < 0) shape[0] = 1;
      std::ranges::replace(shape, -1, shape.size() == 4 ? kLeastCapacity : tokens);
    }
    is_native_ &= step_->output_shapes(shapes).has_value();
  }
}

std::int64_t Stepper::sequence_bytes(const CacheInput& cache) const {
  return cache.heads * (cache.holds_source ? source_capacity_ : capacity_) * cache.entry_bytes;
}

std::int64_t Stepper::begin(std::size_t sequences, std::int64_t length, std::span<const Tensor> sources) {
  backend_->wait();
  sequences_ = static_cast<std::int64_t>(sequences);
  const auto doubled = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(length)));
  capacity_ = std::max(std::min(doubled, round_up(context_, kCacheGranule)), kLeastCapacity);
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    if (!caches_[i].holds_source) cache_memory_[i].reserve(*backend_, sequences_ * sequence_bytes(caches_[i]));
  }
  if (encoder_) encode(sources);
  return std::min(capacity_, context_) - 1;
}

void Stepper::encode(std::span<const Tensor> sources) {
  const Graph& encoder = encoder_.value().model().graph;
  std::vector<Tensor> states;
  source_ends_.clear();
  for (const Tensor& source : sources) {
    states.push_back(encoder_.value().run({{encoder.inputs[0].name, source}}).at(encoder.outputs[0].name));
    source_ends_.push_back(static_cast<std::int32_t>(states.back().shape().at(1) - 1));
  }
  all_source_ends_.assign(*backend_, source_ends_);
  source_capacity_ = round_up(std::ranges::max(source_ends_) + 1, kLeastCapacity);
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    if (caches_[i].holds_source) cache_memory_[i].reserve(*backend_, sequences_ * sequence_bytes(caches_[i]));
  }
  tokens_.assign(*backend_, Tokens{0});
  DeviceArray state;
  DeviceArray receipts;
  for (std::int64_t sequence = 0; Tensor& encoded : states) {
    const std::int64_t length = encoded.shape()[1];
    positions_.assign(*backend_, counting_from(0, length));
    state.reserve(*backend_, static_cast<std::int64_t>(encoded.byte_size()));
    backend_->upload(state.at(), encoded.data(), encoded.byte_size());
    receipts.reserve(*backend_, length * std::int64_t{sizeof(std::int32_t)});
    DeviceTensorMap inputs{{kTokensInput, {tokens_.at(), {1, 1}}},
                           {kPositionsInput, {positions_.at(), {1, length}}},
                           {kSourceInput, {state.at(), encoded.shape()}}};
    add_caches(inputs, sequence++, 1);
    memory_.value().run_in_place(inputs, [&](const std::string&, const Shape&) { return receipts.at(); });
  }
}

void Stepper::add_caches(DeviceTensorMap& inputs, std::int64_t first, std::int64_t count) const {
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    const CacheInput& cache = caches_[i];
    inputs[cache.name] = {cache_memory_[i].at(first * sequence_bytes(cache)),
                          {count, cache.heads, cache.holds_source ? source_capacity_ : capacity_, cache.entry_bytes}};
  }
}

void Stepper::read(std::size_t sequence, std::span<const std::int64_t> tokens, std::int64_t position,
                   DeviceTensorMap inputs, const DeviceTensorMap& outputs) {
  tokens_.assign(*backend_, Tokens(tokens.begin(), tokens.end()));
  positions_.assign(*backend_, counting_from(position, std::ssize(tokens)));
  inputs[kTokensInput] = {tokens_.at(), {1, std::ssize(tokens)}};
  inputs[kPositionsInput] = {positions_.at(), {1, std::ssize(tokens)}};
  if (encoder_) {
    one_source_end_.assign(*backend_, std::vector{source_ends_[sequence]});
    inputs[kSourceEndsInput] = {one_source_end_.at(), {1, 1}};
  }
  add_caches(inputs, static_cast<std::int64_t>(sequence), 1);
  step_.value().run_in_place(inputs, [&](const std::string& name, const Shape&) { return outputs.at(name).data; });
}

void Stepper::step(DeviceTensorMap inputs, const DeviceTensorMap& outputs) {
  if (encoder_) inputs[kSourceEndsInput] = {all_source_ends_.at(), {sequences_, 1}};
  add_caches(inputs, 0, sequences_);
  if (is_native_) return step_.value().enqueue(inputs, outputs, nullptr);
  step_.value().run_in_place(inputs, [&](const std::string& name, const Shape&) { return outputs.at(name).data; });
}

Tensor Stepper::score(const Prompt& prompt) {
  begin(1, std::ssize(prompt.tokens), {&prompt.source, 1});
  Tensor logits(DataType::Float32, {std::ssize(prompt.tokens), vocabulary_});
  DeviceArray result;
  result.reserve(*backend_, static_cast<std::int64_t>(logits.byte_size()));
  read(0, prompt.tokens, 0, {}, {{session().model().graph.outputs[0].name, {result.at()}}});
  backend_->download(logits.data(), result.at(), logits.byte_size());
  return logits;
}

}  // namespace octile
