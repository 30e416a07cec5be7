#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "octile/engine.h"

namespace octile {

using Tokens = std::vector<std::int64_t>;

struct GeneratorOptions {
  EngineOptions engine;
  std::int64_t context = 0;  ///< The most tokens in a sequence. 0 takes the model's own number, within a limit.
  int cache_bits = 0;        ///< Of each cached value: 8, 16 or 32. 0 takes 16 for a quantized model, and else 32.
};

/// A list that is not given is the model's own, from its generation_config.json.
struct GenerationOptions {
  std::int64_t max_new_tokens = 256;
  float temperature = 0;                          ///< 0 always takes the most likely token.
  std::int64_t top_k = 0;                         ///< Draws among so many of the most likely tokens; 0 among all.
  float top_p = 1;                                ///< Of those, among the fewest that together have this probability.
  std::optional<std::uint64_t> seed;              ///< Without one, each generation draws differently.
  std::optional<Tokens> stop_tokens;              ///< Each ends its sequence, and is the last token given out.
  std::optional<Tokens> suppressed_tokens;        ///< Are never chosen,
  std::optional<Tokens> suppressed_first_tokens;  ///< or not as the first.
};

struct Prompt {
  Tokens tokens;  ///< What the decoder continues. A model with an encoder has a default.
  Tensor source;  ///< For the encoder, if there is one: its input for one sample, with or without the batch axis.
};

struct NewToken {
  std::size_t sequence = 0;  ///< The position of its prompt.
  std::int64_t token = 0;
};

class Decoding;

/// A language model or an encoder-decoder model that generates tokens. One thread may use it at a time. Failures throw
/// Error.
class Generator {
 public:
  /// Opens an export with a cache, float or quantized: its folder, or its decoder's ONNX file.
  explicit Generator(const std::filesystem::path& model, const GeneratorOptions& options = {});
  Generator(Generator&&) noexcept;
  Generator& operator=(Generator&&) noexcept;
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// "cpu" or "cuda:N".
  [[nodiscard]] std::string device() const;
  /// A sequence ends when it fills this, and a longer prompt is refused.
  [[nodiscard]] std::int64_t context() const;
  /// The input of its encoder; nothing if it has none.
  [[nodiscard]] std::optional<TensorSpec> source() const;

  /// Reads the prompts, which may differ in length. It ends any earlier generation.
  void start(const std::vector<Prompt>& prompts, const GenerationOptions& options = {});
  /// The sequences take turns. Nothing once all have ended.
  std::optional<NewToken> next();

  /// Both of those: the new tokens of each sequence.
  std::vector<Tokens> generate(const std::vector<Prompt>& prompts, const GenerationOptions& options = {});

 private:
  std::unique_ptr<Decoding> decoding_;
};

}  // namespace octile
