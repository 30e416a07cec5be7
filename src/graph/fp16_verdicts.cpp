#include "graph/fp16_verdicts.h"

namespace octile {
namespace {

/// Entries of another version are overlooked, which only costs speed.
constexpr const char* kPrefix = "octile.fp16.v1:";
constexpr const char* kTensorPrefix = "octile.fp16_tensor.v1:";

std::optional<bool> find_verdict(const Model& model, const std::string& key) {
  const auto found = model.metadata.find(key);
  return found == model.metadata.end() ? std::nullopt : std::optional(found->second == "safe");
}

bool has_entry_with(const Model& model, const char* prefix) {
  const auto first = model.metadata.lower_bound(prefix);
  return first != model.metadata.end() && first->first.starts_with(prefix);
}

}  // namespace

void set_fp16_verdict(Model& model, const std::string& node, bool safe) {
  model.metadata[kPrefix + node] = safe ? "safe" : "unsafe";
}

std::optional<bool> find_fp16_verdict(const Model& model, const std::string& node) {
  return find_verdict(model, kPrefix + node);
}

bool has_fp16_verdicts(const Model& model) { return has_entry_with(model, kPrefix); }

void allow_fp16_storage(Model& model, const std::string& tensor) { model.metadata[kTensorPrefix + tensor] = "safe"; }

bool allows_fp16_storage(const Model& model, const std::string& tensor) {
  return find_verdict(model, kTensorPrefix + tensor).value_or(false);
}

bool has_fp16_tensors(const Model& model) { return has_entry_with(model, kTensorPrefix); }

void forget_fp16_verdicts(Model& model) {
  std::erase_if(model.metadata, [](const auto& entry) {
    return entry.first.starts_with(kPrefix) || entry.first.starts_with(kTensorPrefix);
  });
}

}  // namespace octile
