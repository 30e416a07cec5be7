#pragma once

// A tree of values that prints as JSON or YAML. Vendors' files are built from it, so that only one source compiles the
// JSON library.

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace octile {

class Document {
 public:
  /// An object without members.
  Document() = default;
  /// Printed with the fewest digits that read back as the same float, and always with a point.
  Document(float number);
  Document(int number);
  Document(bool truth);
  Document(const char* text);

  static Document list(std::vector<Document> items);
  static Document object(std::initializer_list<std::pair<std::string, Document>> members);
  /// Appends a member to an object.
  void add(std::string key, Document value);

  /// Indented by four spaces. Throws if an object has a key twice.
  [[nodiscard]] std::string json() const;
  /// In block style, with sorted keys.
  [[nodiscard]] std::string yaml() const;

 private:
  enum class Kind : std::uint8_t { Scalar, List, Object };

  [[nodiscard]] std::string json_at(const std::string& indent) const;
  [[nodiscard]] std::string yaml_at(const std::string& indent) const;

  Kind kind_ = Kind::Object;
  std::string scalar_;
  std::vector<std::string> keys_;  ///< Of an object: one for each item.
  std::vector<Document> items_;
};

Document number_list(const std::vector<float>& numbers);
/// A finite number as a Document prints it.
std::string number_text(float number);
/// In double quotes, with JSON's escapes.
std::string quoted_text(const std::string& text);

}  // namespace octile
