#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/compiler/compiler.h"
#include "engine/ort/ort_session.h"

namespace octile {

/// Works out, for each shape, the constants that vary with the sizes.
class VaryingConstants {
 public:
  VaryingConstants() = default;
  explicit VaryingConstants(const compiler::CompiledModel& compiled);

  /// Those that a stage reads or the model returns. Nothing if their values break a premise of the compiler's.
  [[nodiscard]] std::optional<TensorMap> at(Variables variables) const;

 private:
  struct Listed {
    DataType type = DataType::Unknown;
    Shape shape;
    Sizes elements;
  };

  void open_preamble(const GeneralModel& general, std::set<std::string>& needed);

  std::map<std::string, Listed> listed_;
  std::shared_ptr<const OrtSession> preamble_;
  std::map<std::string, compiler::Recipe> recipes_;
  std::vector<compiler::Premise> premises_;
  std::set<std::string> wanted_;
};

}  // namespace octile
