#include "quant/plan.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/json_limits.h"
#include "core/log.h"
#include "core/text.h"
#include "core/text_files.h"
#include "data/numpy.h"
#include "quant/plan/weights.h"

namespace octile {
namespace {

/// Numbers are floats, so that a scale is written with the fewest digits that restore it.
using Json =
    nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, std::int64_t, std::uint64_t, float>;

constexpr int kPlanVersion = 1;
constexpr const char* kTextArray = "json";
constexpr std::string_view kFormat = "octile-plan";

Json json_of(const Equalization& equalization) {
  Json json{{"tensor", equalization.tensor}, {"factors", equalization.factors}};
  if (equalization.in_encoder) json["encoder"] = true;
  return json;
}

Json json_of(const TensorPlan& tensor) {
  Json json{{"name", tensor.name},
            {"type", tensor.grid.format.storage().name},
            {"scale", tensor.grid.scale},
            {"zero_point", tensor.grid.zero_point},
            {"for_all_readers", tensor.for_all_readers},
            {"clipped_share", static_cast<float>(tensor.clipped_share)},
            {"reason", tensor.reason}};
  if (tensor.grid.format.is_narrowed()) json["bits"] = tensor.grid.format.bits;
  return json;
}

Json json_of(const WeightPlan& weights) {
  Json json{{"input", weights.input}, {"axis", weights.axis},         {"type", weights.format.storage().name},
            {"limit", weights.limit}, {"balanced", weights.balanced}, {"scales", weights.scales}};
  if (weights.format.is_narrowed()) json["bits"] = weights.format.bits;
  if (!weights.zero_points.empty()) json["zero_points"] = weights.zero_points;
  return json;
}

Json json_of(const LayerPlan& layer) {
  Json json{
      {"name", layer.name}, {"op", layer.op}, {"precision", layer.int8 ? "int8" : "float"}, {"reason", layer.reason}};
  if (layer.int8) json["quantized_inputs"] = layer.quantized_inputs;
  if (layer.wide) json["activation_bits"] = kWideBits;
  if (layer.input_scale > 0) json["input_scale"] = layer.input_scale;
  if (layer.per_token) json["per_token"] = true;
  if (layer.weights) json["weights"] = json_of(*layer.weights);
  if (layer.recurrence) {
    json["recurrent_weights"] = json_of(layer.recurrence->weights);
    json["hidden_scale"] = layer.recurrence->hidden_scale;
  }
  if (!layer.bias_correction.empty()) json["bias_correction"] = layer.bias_correction;
  if (layer.widened_scales > 0) json["widened_scales"] = layer.widened_scales;
  if (layer.fp16) json["fp16"] = *layer.fp16;
  return json;
}

/// An array is named by its hash, so the file of another Plan cannot pass for this one's.
std::string array_name(const Tensor& tensor) { return formatted("{:016x}", hash_tensor(tensor)); }

struct LearnedEntry {
  std::string node;
  int input = 0;
  std::string array;
};

Json json_of(const LearnedEntry& entry) {
  return {{"node", entry.node}, {"input", entry.input}, {"array", entry.array}};
}

Json json_of(const PackedPlan& packed) {
  Json json{{"name", packed.name}, {"bits", packed.bits}, {"axis", packed.axis}, {"block", packed.block}};
  if (packed.is_table) json["table"] = true;
  if (!packed.tied_to.empty()) json["tied_to"] = packed.tied_to;
  if (packed.in_encoder) json["encoder"] = true;
  if (packed.is_learned) json.update({{"levels", array_name(packed.levels)}, {"scales", array_name(packed.scales)}});
  return json;
}

Json json_of(const std::string& name) { return name; }

Json json_of(const std::pair<const std::string, std::string>& record) {
  return {{"key", record.first}, {"value", record.second}};
}

Json json_of(const std::pair<const std::string, float>& magnitude) {
  return {{"tensor", magnitude.first}, {"largest", magnitude.second}};
}

std::vector<LearnedEntry> add_learned(const LearnedInputs& learned, TensorMap& arrays) {
  std::vector<LearnedEntry> entries;
  for (const auto& [node, inputs] : learned) {
    for (const auto& [input, value] : inputs) {
      entries.push_back({node, input, array_name(value)});
      arrays[entries.back().array] = value;
    }
  }
  return entries;
}

/// One entry on each line, which suits grep and diff.
template <typename Entries>
std::string list_text(const Entries& entries) {
  std::string text;
  for (const auto& entry : entries) {
    text += (text.empty() ? "\n    " : ",\n    ") + json_of(entry).dump(-1, ' ', false, Json::error_handler_t::replace);
  }
  return "[" + text + (text.empty() ? "]" : "\n  ]");
}

/// Nothing for no entries.
template <typename Entries>
std::string optional_list_text(std::string_view key, const Entries& entries) {
  return entries.empty() ? "" : formatted("  \"{}\": {},\n", key, list_text(entries));
}

class PlanReader {
 public:
  /// Without `arrays`, the learned values are in the file beside `file`.
  explicit PlanReader(std::string file, std::optional<TensorMap> arrays = {})
      : file_(std::move(file)), arrays_(std::move(arrays)) {}

  Plan read(std::string_view text) {
    if (const std::string excess = json_excess(text); !excess.empty()) fail(excess);
    try {
      return plan(Json::parse(text, nullptr, true, /*ignore_comments=*/true));
    } catch (const Json::exception& failure) {
      const std::string_view message = failure.what();
      fail(message.substr(message.find("] ") + 2));
    }
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const {
    fail_input("Cannot read the Plan '{}': {}{}. Correct it, or quantize without --plan.", file_,
               entry_.empty() ? "" : formatted("in the entry '{}', ", entry_), fault);
  }

  Plan plan(const Json& json) {
    if (!json.is_object() || json.value("format", "") != kFormat) fail("it is another kind of file");
    if (json.at("version") != kPlanVersion) {
      fail_input(
          "Cannot read the Plan '{}': its version is {} and this release reads {}. Upgrade Octile, or quantize without "
          "--plan.",
          file_, json.at("version").dump(), kPlanVersion);
    }
    note_unknown(json, {"format", "version", "target", "model_hash", "outputs", "fed_defaults", "metadata", "tensors",
                        "layers", "tables", "packed", "magnitudes", "fp16_tensors", "equalizations", "learned"});
    Plan read{.target = json.at("target")};
    read.outputs = json.value("outputs", std::vector<std::string>{});
    read.tables = json.value("tables", std::vector<std::string>{});
    read.fp16_tensors = json.value("fp16_tensors", std::vector<std::string>{});
    read.fed_defaults = json.value("fed_defaults", std::vector<std::string>{});
    for (const Json& entry : json.value("metadata", Json::array())) read.metadata[entry.at("key")] = entry.at("value");
    for (const Json& entry : json.value("magnitudes", Json::array()))
      read.magnitudes[entry.at("tensor")] = entry.at("largest");
    const std::string hash = json.at("model_hash");
    std::from_chars(hash.data(), hash.data() + hash.size(), read.model_hash, 16);
    for (const Json& entry : json.value("equalizations", Json::array())) {
      entry_ = entry.at("tensor");
      read.equalizations.push_back({entry_, positive(entry.at("factors")), entry.value("encoder", false)});
    }
    for (const Json& entry : json.at("tensors")) read.tensors.push_back(tensor(entry));
    for (const Json& entry : json.at("layers")) read.layers.push_back(layer(entry));
    require_distinct(read.tensors);
    require_distinct(read.layers);
    for (const Json& entry : json.value("packed", Json::array())) read.packed.push_back(packed(entry));
    if (!read.packed.empty() && (!read.tensors.empty() || std::ranges::any_of(read.layers, &LayerPlan::int8)))
      fail("it has packed weights, so no layer or tensor can be int8");
    for (const Json& entry : json.value("learned", Json::array())) {
      entry_ = entry.at("node");
      read.learned[entry_][position(entry.at("input"))] = learned(entry.at("array"));
    }
    return read;
  }

  /// A misspelled key would otherwise be an edit that does nothing.
  void note_unknown(const Json& object, std::initializer_list<std::string_view> known) const {
    if (!object.is_object()) return;
    for (const auto& item : object.items()) {
      if (std::ranges::count(known, item.key()) > 0) continue;
      warn("Ignoring the unknown key '{}' in the Plan '{}'{}. Check its spelling.", item.key(), file_,
           entry_.empty() ? "" : formatted(", in the entry '{}'", entry_));
    }
  }

  template <typename Entry>
  void require_distinct(const std::vector<Entry>& entries) {
    std::set<std::string> names;
    for (const Entry& entry : entries) {
      entry_ = entry.name;
      if (!names.insert(entry.name).second) fail("the name is that of an earlier entry");
    }
  }

  Tensor learned(const std::string& array) {
    const std::filesystem::path path = learned_file(file_);
    if (std::error_code ignored; !arrays_ && !std::filesystem::exists(path, ignored)) {
      entry_.clear();
      fail(formatted("its learned values should be beside it, in '{}'", path.string()));
    }
    if (!arrays_) arrays_ = load_npz(path);
    const auto found = arrays_->find(array);
    if (found == arrays_->end()) fail(formatted("the array is not in '{}', which is another Plan's", path.string()));
    if (!are_usable_weights(found->second)) fail("a learned value is missing or not finite");
    return found->second;
  }

  PackedPlan packed(const Json& json) {
    entry_ = json.at("name");
    note_unknown(json, {"name", "bits", "axis", "block", "table", "tied_to", "encoder", "levels", "scales"});
    PackedPlan read{.name = entry_,
                    .bits = is_first_of(json.at("bits"), 4, 8) ? 4 : 8,
                    .axis = integer(json.at("axis"), 0, 1),
                    .block = integer(json.at("block"), 0, 256),
                    .is_table = json.value("table", false),
                    .tied_to = json.value("tied_to", ""),
                    .in_encoder = json.value("encoder", false),
                    .is_learned = json.contains("levels")};
    if (!read.is_learned) return read;
    read.levels = learned(json.at("levels"));
    read.scales = learned(json.at("scales"));
    return read;
  }

  [[nodiscard]] int position(const Json& value) const { return integer(value, 0, 1 << 20); }

  [[nodiscard]] bool is_first_of(const Json& value, const Json& first, const Json& second) const {
    if (value != first && value != second)
      fail(formatted("{} is not {} or {}", value.dump(), first.dump(), second.dump()));
    return value == first;
  }

  [[nodiscard]] Format format_of(const Json& json) const {
    std::vector<std::string> names;
    for (const Storage& storage : kStorages) {
      if (json.at("type") == std::string(storage.name))
        return {storage.type, integer(json.value("bits", Json(storage.bits)), Format{storage.type}.is_float8() ? 8 : 2,
                                      storage.bits)};
      names.push_back(formatted("\"{}\"", storage.name));
    }
    fail(formatted("{} is not {}", json.at("type").dump(), joined(names, " or ")));
  }

  [[nodiscard]] std::vector<float> positive(const Json& list) const {
    auto values = list.get<std::vector<float>>();
    if (!std::ranges::all_of(values, [](float value) { return value > 0 && std::isfinite(value); })) {
      fail("a scale is not positive and finite");
    }
    return values;
  }

  [[nodiscard]] int integer(const Json& value, int lowest, int highest) const {
    if (!value.is_number_integer() || value < lowest || value > highest) {
      fail(formatted("{} is not a whole number from {} to {}", value.dump(), lowest, highest));
    }
    return value;
  }

  [[nodiscard]] int zero_point(const Json& value, Format format) const {
    return format.is_float8() ? integer(value, 0, 0) : integer(value, format.lowest(), format.highest());
  }

  TensorPlan tensor(const Json& json) {
    entry_ = json.at("name");
    note_unknown(json, {"name", "type", "scale", "zero_point", "bits", "for_all_readers", "clipped_share", "reason"});
    QuantGrid grid{format_of(json), positive(Json::array({json.at("scale")}))[0]};
    grid.zero_point = zero_point(json.at("zero_point"), grid.format);
    return {entry_, grid, json.value("for_all_readers", false), json.value("clipped_share", 0.0F),
            json.value("reason", "")};
  }

  [[nodiscard]] WeightPlan weights(const Json& json) const {
    note_unknown(json, {"input", "axis", "type", "limit", "balanced", "scales", "bits", "zero_points"});
    WeightPlan read{.input = integer(json.at("input"), 0, 2),
                    .axis = integer(json.at("axis"), -1, 1),
                    .format = format_of(json),
                    .limit = integer(json.at("limit"), 1, 127),
                    .balanced = json.value("balanced", false),
                    .scales = positive(json.at("scales"))};
    if (read.format.is_wide()) fail("weights have at most 8 bits");
    for (const Json& value : json.value("zero_points", Json::array()))
      read.zero_points.push_back(zero_point(value, read.format));
    return read;
  }

  LayerPlan layer(const Json& json) {
    entry_ = json.at("name");
    note_unknown(
        json, {"name", "op", "precision", "reason", "quantized_inputs", "weights", "recurrent_weights", "hidden_scale",
               "bias_correction", "fp16", "widened_scales", "activation_bits", "input_scale", "per_token"});
    LayerPlan read{.name = entry_,
                   .op = json.value("op", ""),
                   .int8 = is_first_of(json.at("precision"), "int8", "float"),
                   .reason = json.value("reason", "")};
    if (json.contains("fp16")) read.fp16 = json.at("fp16").get<bool>();
    if (!read.int8) {
      if (json.contains("quantized_inputs")) read.reason = "the Plan says so";
      return read;
    }
    for (const Json& input : json.value("quantized_inputs", Json::array()))
      read.quantized_inputs.push_back(position(input));
    if (json.contains("weights")) read.weights = weights(json.at("weights"));
    if (json.contains("recurrent_weights")) {
      read.recurrence = {weights(json.at("recurrent_weights")), positive(Json::array({json.at("hidden_scale")}))[0]};
    }
    read.wide = is_first_of(json.value("activation_bits", Json(8)), kWideBits, 8);
    if (json.contains("input_scale")) read.input_scale = positive(Json::array({json.at("input_scale")}))[0];
    read.per_token = json.value("per_token", false);
    read.widened_scales = json.value("widened_scales", 0);
    read.bias_correction = json.value("bias_correction", std::vector<float>{});
    return read;
  }

  std::string file_;
  std::optional<TensorMap> arrays_;
  std::string entry_;
};

/// Adds the arrays that the text names to `arrays`.
std::string plan_text(const Plan& plan, TensorMap& arrays) {
  const std::string making = optional_list_text("outputs", plan.outputs) +
                             optional_list_text("fed_defaults", plan.fed_defaults) +
                             optional_list_text("metadata", plan.metadata);
  for (const PackedPlan& packed : plan.packed) {
    if (packed.is_learned)
      arrays.insert({{array_name(packed.levels), packed.levels}, {array_name(packed.scales), packed.scales}});
  }
  return formatted(R"({{
  "format": "{}",
  "version": {},
  "target": {},
  "model_hash": "{:016x}",
{}  "tensors": {},
  "layers": {},
{}  "equalizations": {},
  "learned": {}
}}
)",
                   kFormat, kPlanVersion, Json(plan.target).dump(), plan.model_hash, making, list_text(plan.tensors),
                   list_text(plan.layers),
                   optional_list_text("tables", plan.tables) + optional_list_text("packed", plan.packed) +
                       optional_list_text("magnitudes", plan.magnitudes) +
                       optional_list_text("fp16_tensors", plan.fp16_tensors),
                   list_text(plan.equalizations), list_text(add_learned(plan.learned, arrays)));
}

}  // namespace

bool has_learned_values(const Plan& plan) {
  return !plan.learned.empty() || std::ranges::any_of(plan.packed, &PackedPlan::is_learned);
}

std::filesystem::path learned_file(std::filesystem::path path) { return path.replace_extension(".npz"); }

void save_plan(const Plan& plan, const std::filesystem::path& path) {
  TensorMap arrays;
  const std::string text = plan_text(plan, arrays);
  if (!arrays.empty()) save_npz(arrays, learned_file(path));
  write_file(path, text);
}

Plan load_plan(const std::filesystem::path& path) { return PlanReader(path.string()).read(load_text(path, "Plan")); }

TensorMap plan_as_arrays(const Plan& plan) {
  TensorMap arrays;
  const std::string text = plan_text(plan, arrays);
  arrays[kTextArray] = Tensor::copy_of(DataType::UInt8, {std::ssize(text)}, std::as_bytes(std::span(text)));
  return arrays;
}

Plan plan_from_arrays(const TensorMap& arrays, const std::string& source) {
  const Tensor text = arrays.contains(kTextArray) ? arrays.at(kTextArray) : Tensor(DataType::UInt8, {0});
  return PlanReader(source, arrays).read({static_cast<const char*>(text.data()), text.byte_size()});
}

}  // namespace octile
