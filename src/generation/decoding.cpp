// Each prompt is read alone, in pieces. Then all sequences step together: a step reads the tokens and positions that
// the one before has left on the device, so the host only queues several and looks at their tokens afterwards.

#include "generation/decoding.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/tensors.h"
#include "generation/decoder.h"

namespace octile {
namespace {

/// They bound the working memory, and are enough for the products to run at full speed.
constexpr std::size_t kPromptPieceOnHost = 256;
constexpr std::size_t kPromptPieceOnGpu = 1024;
/// Few enough that little is computed after a stop token.
constexpr std::int64_t kQueuedSteps = kRecentTokens / 2;
constexpr std::int64_t kLongestContext = 1 << 20;

GeneratorOptions checked(const GeneratorOptions& options) {
  if (options.context < 0 || options.context > kLongestContext)
    fail_input("Cannot use a context of {} tokens. Give up to {}, or 0 for the model's own.", options.context,
               kLongestContext);
  if (const int bits = options.cache_bits; bits != 0 && bits != 8 && bits != 16 && bits != 32)
    fail_input("Cannot keep a cache in {} bits. Give 8, 16 or 32.", bits);
  return options;
}

void require_usable(const GenerationOptions& options) {
  if (options.max_new_tokens < 0 || options.top_k < 0 || !(options.temperature >= 0) ||
      std::isinf(options.temperature) || !(options.top_p > 0 && options.top_p <= 1)) {
    fail_input(
        "Cannot generate with these options. max_new_tokens, temperature and top_k may not be negative, and top_p is "
        "above 0 and at most 1.");
  }
  if (options.temperature == 0 && (options.top_k > 1 || options.top_p < 1))
    fail_input(
        "Cannot use top_k or top_p at a temperature of 0, which always takes the most likely token. Give a "
        "temperature, such as 1.");
}

}  // namespace

Decoding::Decoding(Export model, const GeneratorOptions& options)
    : settings_(model.settings),
      stepper_(std::move(model), checked(options), Ending::NextToken),
      backend_(*stepper_.session().backend()) {
  if (stepper_.source_spec()) return;
  // A GPU loads its kernels and records a step only when they first run.
  start({{.tokens = {0, 0}}}, {.max_new_tokens = 3, .stop_tokens = Tokens()});
  while (next()) continue;
}

Tensor Decoding::checked_source(const Tensor& source) const {
  const Model& model = stepper_.session().model();
  const TensorSpec* spec = stepper_.source_spec();
  if (!spec) {
    if (source.type() != DataType::Unknown) fail_generation(model, "it has no encoder. Give it tokens alone");
    return {};
  }
  Shape shape = source.shape();
  if (shape.size() + 1 == spec->shape.size()) shape.insert(shape.begin(), 1);
  if (source.size() == 0 || is_float(source.type()) != is_float(spec->type) || shape.size() != spec->shape.size() ||
      shape[0] != 1) {
    fail_generation(
        model,
        formatted(
            "its encoder takes one sample of '{}', which is {} {}, and was given {} {}. Give that for each prompt",
            spec->name, type_name(spec->type), shape_text(spec->shape), type_name(source.type()),
            shape_text(source.shape())));
  }
  return cast(source, spec->type).reshaped(shape);
}

void Decoding::require_known(const Tokens& tokens, const char* role) const {
  for (const std::int64_t token : tokens) {
    if (token >= 0 && token < stepper_.vocabulary()) continue;
    fail_generation(stepper_.session().model(),
                    formatted("{} holds {}, but its tokens are 0 to {}. Use the model's own tokenizer", role, token,
                              stepper_.vocabulary() - 1));
  }
}

std::vector<std::uint8_t> Decoding::mask_of(const Tokens& tokens, std::vector<std::uint8_t> mask, int value) const {
  for (const std::int64_t token : tokens) {
    if (token >= 0 && token < stepper_.vocabulary()) mask[token] = value;
  }
  return mask;
}

DeviceTensorMap Decoding::sampling_inputs(std::int64_t first, std::int64_t count) const {
  constexpr std::int64_t kDrawBytes = sizeof(Draw);
  return {
      {kSuppressedInput, {suppressed_.at(), {stepper_.vocabulary()}}},
      {kDrawsInput, {draws_.at(first * kDrawBytes), {count, kDrawBytes}}},
      {kRecentInput, {recent_.at(first * kRecentTokens * std::int64_t{sizeof(std::int32_t)}), {count, kRecentTokens}}}};
}

/// Returns the token that follows.
std::int64_t Decoding::read_prompt(std::size_t sequence, std::span<const std::int64_t> tokens,
                                   const std::vector<std::uint8_t>& suppressed) {
  const std::size_t most = backend_.uses_host_memory() ? kPromptPieceOnHost : kPromptPieceOnGpu;
  const DeviceTensorMap inputs = sampling_inputs(static_cast<std::int64_t>(sequence), 1);
  backend_.upload(suppressed_.at(), suppressed.data(), suppressed.size());
  for (std::size_t first = 0; first < tokens.size(); first += most) {
    stepper_.read(sequence, tokens.subspan(first, std::min(most, tokens.size() - first)),
                  static_cast<std::int64_t>(first), inputs,
                  {{kNextTokensOutput, {tokens_.at()}}, {kNextPositionsOutput, {positions_.at()}}});
  }
  std::int32_t token = 0;
  backend_.download(&token, static_cast<std::int32_t*>(inputs.at(kRecentInput).data) + tokens.size() % kRecentTokens,
                    sizeof token);
  return token;
}

void Decoding::accept(std::size_t sequence, std::int64_t token) {
  if (token < 0) {
    sequences_.clear();
    ready_.clear();
    fail_generation(stepper_.session().model(),
                    "every token is suppressed, or its logit is NaN. Check the suppressed tokens, the inputs and the "
                    "float precision");
  }
  Sequence& own = sequences_[sequence];
  ready_.push_back({sequence, token});
  ++own.length;
  own.remaining = std::ranges::count(stop_, token) > 0 ? 0 : own.remaining - 1;
}

void Decoding::start(const std::vector<Prompt>& prompts, const GenerationOptions& options) {
  const Model& model = stepper_.session().model();
  sequences_.clear();
  ready_.clear();
  require_usable(options);
  require_known(options.stop_tokens.value_or(Tokens()), "the list of stop tokens");
  for (const auto& list : {options.suppressed_tokens, options.suppressed_first_tokens})
    require_known(list.value_or(Tokens()), "a list of suppressed tokens");
  std::vector<Sequence> sequences;
  std::vector<Tensor> sources;
  std::int64_t longest = 1;
  for (const Prompt& prompt : prompts) {
    sources.push_back(checked_source(prompt.source));
    require_known(prompt.tokens, "a prompt");
    const Tokens& tokens = prompt.tokens.empty() && stepper_.source_spec() ? settings_.start : prompt.tokens;
    const std::int64_t length = std::ssize(tokens);
    if (length == 0 || tokens[0] == kAnyLanguage)
      fail_generation(model, "a prompt is empty, and the model has no token to start with. Give at least one");
    if (length > stepper_.context()) {
      fail_generation(model, formatted("a prompt has {} tokens, and its context is {}. Shorten the prompt, or open the "
                                       "model with a longer context if it has one",
                                       length, stepper_.context()));
    }
    sequences.push_back({tokens, length, std::min(options.max_new_tokens, stepper_.context() - length + 1)});
    longest = std::max(longest, length + sequences.back().remaining - 1);
  }
  if (prompts.empty() || options.max_new_tokens == 0) return;

  const auto last = static_cast<std::int32_t>(stepper_.begin(prompts.size(), longest, sources));
  std::mt19937_64 seeds(options.seed ? *options.seed : std::random_device()());
  std::vector<Draw> draws(prompts.size());
  for (Draw& draw : draws)
    draw = {options.temperature, options.top_p,
            static_cast<std::int32_t>(std::min(options.top_k, stepper_.vocabulary())), last, seeds()};
  draws_.assign(backend_, draws);
  recent_.assign(backend_, std::vector<std::int32_t>(prompts.size() * kRecentTokens));
  suppressed_.reserve(backend_, stepper_.vocabulary());
  for (DeviceArray* state : {&tokens_, &positions_})
    state->reserve(backend_, std::ssize(prompts) * std::int64_t{sizeof(std::int64_t)});
  const std::vector<std::uint8_t> suppressed = mask_of(options.suppressed_tokens.value_or(settings_.suppressed),
                                                       std::vector<std::uint8_t>(stepper_.vocabulary()), 1);
  const std::vector<std::uint8_t> at_first =
      mask_of(options.suppressed_first_tokens.value_or(settings_.suppressed_first), suppressed, 1);
  Tokens firsts;
  std::vector<std::int32_t> positions;
  for (Sequence& sequence : sequences) {
    Tokens& tokens = sequence.prompt;
    if (const auto open = std::ranges::find(tokens, kAnyLanguage); open != tokens.end()) {
      const Draw greedy;
      std::byte* const draw = draws_.at(std::ssize(firsts) * std::int64_t{sizeof(Draw)});
      backend_.upload(draw, &greedy, sizeof greedy);
      *open = read_prompt(firsts.size(), {tokens.begin(), open},
                          mask_of(settings_.languages, std::vector<std::uint8_t>(suppressed.size(), 1), 0));
      backend_.upload(draw, &draws[firsts.size()], sizeof greedy);
    }
    firsts.push_back(read_prompt(firsts.size(), tokens, at_first));
    positions.push_back(std::min(static_cast<std::int32_t>(tokens.size()), last));
  }
  suppressed_.assign(backend_, suppressed);
  tokens_.assign(backend_, firsts);
  positions_.assign(backend_, positions);
  stop_ = options.stop_tokens.value_or(settings_.stop);
  sequences_ = std::move(sequences);
  for (std::size_t sequence = 0; sequence < firsts.size(); ++sequence) accept(sequence, firsts[sequence]);
}

void Decoding::run_steps() {
  std::int64_t steps = backend_.uses_host_memory() ? 1 : kQueuedSteps;
  for (const Sequence& sequence : sequences_)
    steps = sequence.remaining > 0 ? std::min(steps, sequence.remaining) : steps;
  const std::int64_t count = std::ssize(sequences_);
  const DeviceTensor tokens{tokens_.at(), {count, 1}};
  const DeviceTensor positions{positions_.at(), {count, 1}};
  DeviceTensorMap inputs = sampling_inputs(0, count);
  inputs.insert({{kTokensInput, tokens}, {kPositionsInput, positions}});
  for (std::int64_t step = 0; step < steps; ++step)
    stepper_.step(inputs, {{kNextTokensOutput, tokens}, {kNextPositionsOutput, positions}});
  std::vector<std::int32_t> recent(count * kRecentTokens);
  backend_.download(recent.data(), recent_.at(), recent.size() * sizeof(std::int32_t));
  for (std::int64_t i = 0; i < steps * count; ++i) {
    const Sequence& sequence = sequences_[i % count];
    if (sequence.remaining > 0) accept(i % count, recent[i % count * kRecentTokens + sequence.length % kRecentTokens]);
  }
}

std::optional<NewToken> Decoding::next() {
  if (ready_.empty() &&
      std::ranges::any_of(sequences_, [](const Sequence& sequence) { return sequence.remaining > 0; }))
    run_steps();
  if (ready_.empty()) return std::nullopt;
  const NewToken token = ready_.front();
  ready_.pop_front();
  return token;
}

}  // namespace octile
