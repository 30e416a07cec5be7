#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace octile {

/// The one exception type of the library. Its message names the file or node, the cause and the remedy.
class Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    BadInput,  ///< A wrong argument, model or data file. The command line exits with 2.
    Machine,   ///< Memory, disk or device failed. The command line exits with 3.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace octile
