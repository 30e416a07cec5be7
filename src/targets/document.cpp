#include "targets/document.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"

namespace octile {

std::string number_text(float number) {
  std::string text = formatted("{}", number + 0.0F);
  // YAML 1.1 reads 1e-05 as a string, and a typed reader would take 3 for an integer.
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string quoted_text(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Document::Document(float number) : kind_(Kind::Scalar), scalar_(number_text(number)) {}
Document::Document(int number) : kind_(Kind::Scalar), scalar_(std::to_string(number)) {}
Document::Document(bool truth) : kind_(Kind::Scalar), scalar_(truth ? "true" : "false") {}
Document::Document(const char* text) : kind_(Kind::Scalar), scalar_(quoted_text(text)) {}

Document Document::list(std::vector<Document> items) {
  Document document;
  document.kind_ = Kind::List;
  document.items_ = std::move(items);
  return document;
}

Document Document::object(std::initializer_list<std::pair<std::string, Document>> members) {
  Document document;
  for (const auto& [key, value] : members) document.add(key, value);
  return document;
}

Document number_list(const std::vector<float>& numbers) {
  return Document::list(std::vector<Document>(numbers.begin(), numbers.end()));
}

void Document::add(std::string key, Document value) {
  keys_.push_back(std::move(key));
  items_.push_back(std::move(value));
}

std::string Document::json() const { return json_at("") + '\n'; }

std::string Document::json_at(const std::string& indent) const {
  if (kind_ == Kind::Scalar) return scalar_;
  const std::string inner = indent + "    ";
  std::string text = kind_ == Kind::List ? "[" : "{";
  std::set<std::string> seen;
  for (std::size_t i = 0; i < items_.size(); ++i) {
    text += formatted("{}\n{}", i > 0 ? "," : "", inner);
    if (kind_ == Kind::Object) {
      if (!seen.insert(keys_[i]).second) {
        fail_input("Cannot write the target's files: two entries would be named '{}'. Rename that tensor.", keys_[i]);
      }
      text += quoted_text(keys_[i]) + ": ";
    }
    text += items_[i].json_at(inner);
  }
  if (!items_.empty()) text += '\n' + indent;
  return text + (kind_ == Kind::List ? ']' : '}');
}

std::string Document::yaml() const { return yaml_at("").substr(1) + '\n'; }

/// What follows a key's colon or an item's dash.
std::string Document::yaml_at(const std::string& indent) const {
  if (items_.empty()) return ' ' + json_at("");
  const std::string inner = indent + "  ";
  std::string text;
  if (kind_ == Kind::List) {
    for (const Document& item : items_) text += formatted("\n{}-{}", indent, item.yaml_at(inner));
    return text;
  }
  std::map<std::string, const Document*> sorted;
  for (std::size_t i = 0; i < items_.size(); ++i) sorted[keys_[i]] = &items_[i];
  for (const auto& [key, item] : sorted) text += formatted("\n{}{}:{}", indent, quoted_text(key), item->yaml_at(inner));
  return text;
}

}  // namespace octile
