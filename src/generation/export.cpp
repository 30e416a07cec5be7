#include "generation/export.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files.h"
#include "core/json_limits.h"
#include "core/tensors.h"
#include "core/text_files.h"
#include "generation/decoder.h"
#include "graph/onnx_io.h"

namespace octile {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kSettingsKey = "octile.generation";
constexpr std::string_view kSettingsVersion = "v1 ";

bool is_there(const fs::path& file) {
  std::error_code absent;
  return fs::exists(file, absent);
}

Json parse_object(std::string_view text, const std::string& where) {
  const Json json = json_excess(text).empty() ? Json::parse(text, nullptr, false) : Json();
  if (!json.is_object()) fail_input("Cannot read {}: it is not a JSON object. Export the model again.", where);
  return json;
}

/// A number or a list of them.
Tokens tokens_at(const Json& json, const char* key) {
  Tokens tokens;
  for (const Json& value : json.value(key, Json())) {
    if (value.is_number_integer()) tokens.push_back(value);
  }
  return tokens;
}

/// Whisper's prompt names the language and the task. BART's has a second token.
Tokens default_prompt(const Json& config, bool has_languages) {
  Tokens prompt = tokens_at(config, "decoder_start_token_id");
  if (has_languages) prompt.push_back(kAnyLanguage);
  for (const Tokens& more :
       {has_languages ? tokens_at(config.value("task_to_id", Json::object()), "transcribe") : Tokens(),
        tokens_at(config, "no_timestamps_token_id"), tokens_at(config, "forced_bos_token_id")})
    prompt.insert(prompt.end(), more.begin(), more.end());
  return prompt;
}

/// Hugging Face keeps ONNX files in a folder below the JSON ones.
ExportSettings read_configuration(const fs::path& decoder) {
  fs::path folder = fs::absolute(decoder).parent_path();
  if (folder.filename() == "onnx" && !is_there(folder / "config.json")) folder = folder.parent_path();
  Json config = Json::object();
  for (const char* name : {"config.json", "genai_config.json", "generation_config.json"}) {
    if (!is_there(folder / name)) continue;
    const Json file =
        parse_object(load_text(folder / name, "configuration"), formatted("'{}'", (folder / name).string()));
    config.merge_patch(file.contains("model") && file["model"].is_object() ? file["model"] : file);
  }
  ExportSettings settings{.stop = tokens_at(config, "eos_token_id"),
                          .suppressed = tokens_at(config, "suppress_tokens"),
                          .suppressed_first = tokens_at(config, "begin_suppress_tokens"),
                          .languages = tokens_at(config, "lang_to_id")};
  if (!config.value("task_to_id", Json::object()).is_object()) config.erase("task_to_id");
  settings.start = default_prompt(config, !settings.languages.empty());
  for (const char* key : {"seq_length", "max_seq_len", "n_positions", "max_position_embeddings", "max_target_positions",
                          "context_length"}) {
    for (const std::int64_t length : tokens_at(config, key)) settings.context = std::max<std::int64_t>(length, 0);
  }
  return settings;
}

ExportSettings read_settings(const Model& decoder) {
  const auto record = decoder.metadata.find(kSettingsKey);
  if (record == decoder.metadata.end()) return read_configuration(decoder.source);
  const std::string where = formatted("the entry '{}' in the metadata of '{}'", kSettingsKey, decoder.source);
  if (!record->second.starts_with(kSettingsVersion))
    fail_input("Cannot read {}. Update Octile, or quantize again.", where);
  const Json json = parse_object(std::string_view(record->second).substr(kSettingsVersion.size()), where);
  const Tokens context = tokens_at(json, "context");
  return {context.empty() ? 0 : std::max<std::int64_t>(context[0], 0),
          tokens_at(json, "stop"),
          tokens_at(json, "suppressed"),
          tokens_at(json, "suppressed_first"),
          tokens_at(json, "start"),
          tokens_at(json, "languages")};
}

fs::path find_encoder_file(const Model& decoder) {
  const fs::path file = decoder.source;
  std::string name = file.filename();
  for (const std::string_view stem : {"decoder_model_merged", "decoder_model"}) {
    if (name.starts_with(stem)) name.replace(0, stem.size(), "encoder_model");
  }
  const bool is_own = decoder.metadata.contains(kSettingsKey) || name == file.filename();
  fs::path encoder = is_own ? own_encoder_file(file) : file.parent_path() / name;
  if (!is_there(encoder))
    fail_input("Cannot use '{}': it reads an encoder's result, and '{}' is missing. Put the encoder there.",
               decoder.source, encoder.string());
  return encoder;
}

}  // namespace

fs::path find_decoder_file(const fs::path& model) {
  if (std::error_code absent; !fs::is_directory(model, absent)) return model;
  for (const fs::path& folder : {model, model / "onnx"}) {
    for (const char* name : {"model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"}) {
      if (is_there(folder / name)) return folder / name;
    }
  }
  fail_input("Cannot read the model '{}': it is a folder without model.onnx or decoder_model.onnx. Give an ONNX file.",
             model.string());
}

fs::path own_encoder_file(const fs::path& decoder) { return beside(decoder, ".encoder.onnx"); }

Export complete_export(Model decoder) {
  Export model{.settings = read_settings(decoder)};
  if (read_decoder_inputs(decoder).source) model.encoder = load_model(find_encoder_file(decoder));
  model.decoder = std::move(decoder);
  return model;
}

std::vector<TensorSpec> sample_inputs(const Export& model, const std::set<std::string>& offered) {
  std::vector<TensorSpec> inputs{model.encoder ? plain_encoder(*model.encoder).graph.inputs[0]
                                               : read_decoder_inputs(model.decoder).tokens};
  if (is_wide_integer(inputs[0].type) && offered.contains("attention_mask"))
    inputs.push_back({"attention_mask", DataType::Int64, true, {-1, -1}});
  return inputs;
}

void record_settings(Model& decoder, const ExportSettings& settings) {
  const Json json{{"context", settings.context},       {"stop", settings.stop},
                  {"suppressed", settings.suppressed}, {"suppressed_first", settings.suppressed_first},
                  {"start", settings.start},           {"languages", settings.languages}};
  decoder.metadata[kSettingsKey] = std::string(kSettingsVersion) + json.dump();
}

}  // namespace octile
