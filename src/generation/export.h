#pragma once

// The files of a model that generates, as Optimum, ONNX Runtime GenAI and Octile's quantizer write them.

#include <cstdint>
#include <filesystem>
#include <optional>

#include "graph/graph.h"
#include "octile/generator.h"

namespace octile {

/// In a default prompt, the place of the language that the model finds most likely.
constexpr std::int64_t kAnyLanguage = -1;

/// What an export's JSON files say, or a quantized model's metadata.
struct ExportSettings {
  std::int64_t context = 0;  ///< 0 if it is not known.
  Tokens stop;
  Tokens suppressed;
  Tokens suppressed_first;
  Tokens start;  ///< The decoder's default prompt.
  Tokens languages;
};

struct Export {
  Model decoder;
  std::optional<Model> encoder;
  ExportSettings settings;
};

/// `model` itself, or the decoder in that folder.
std::filesystem::path find_decoder_file(const std::filesystem::path& model);
/// Where the quantizer puts the encoder of the model `decoder`.
std::filesystem::path own_encoder_file(const std::filesystem::path& decoder);

/// Adds what lies beside the file that `decoder` was read from.
Export complete_export(Model decoder);
/// What a sample has, for the quantizer: the tokens or the encoder's input, and the tokens' mask if that is `offered`.
std::vector<TensorSpec> sample_inputs(const Export& model, const std::set<std::string>& offered);
/// So that the file needs no JSON files beside it.
void record_settings(Model& decoder, const ExportSettings& settings);

}  // namespace octile
