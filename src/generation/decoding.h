#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "generation/stepper.h"

namespace octile {

/// The generation of tokens as the rest of the library sees it; `Generator` is its public face.
class Decoding {
 public:
  Decoding(Export model, const GeneratorOptions& options);

  [[nodiscard]] const Stepper& stepper() const { return stepper_; }

  void start(const std::vector<Prompt>& prompts, const GenerationOptions& options);
  std::optional<NewToken> next();
  /// The tokens that a sequence began with, defaults included.
  [[nodiscard]] const Tokens& prompt_of(std::size_t sequence) const { return sequences_.at(sequence).prompt; }

 private:
  struct Sequence {
    Tokens prompt;
    std::int64_t length = 0;     ///< With the tokens so far.
    std::int64_t remaining = 0;  ///< That it may still get.
  };

  [[nodiscard]] Tensor checked_source(const Tensor& source) const;
  void require_known(const Tokens& tokens, const char* role) const;
  [[nodiscard]] std::vector<std::uint8_t> mask_of(const Tokens& tokens, std::vector<std::uint8_t> mask,
                                                  int value) const;
  [[nodiscard]] DeviceTensorMap sampling_inputs(std::int64_t first, std::int64_t count) const;
  std::int64_t read_prompt(std::size_t sequence, std::span<const std::int64_t> tokens,
                           const std::vector<std::uint8_t>& suppressed);
  void accept(std::size_t sequence, std::int64_t token);
  void run_steps();

  ExportSettings settings_;
  Stepper stepper_;
  Backend& backend_;
  Tokens stop_;
  std::vector<Sequence> sequences_;
  std::deque<NewToken> ready_;
  DeviceArray tokens_, positions_, suppressed_, draws_, recent_;
};

}  // namespace octile
