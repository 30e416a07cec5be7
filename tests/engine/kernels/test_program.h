#pragma once

// Programs built by hand, and their check against the oracle on any back end.

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/kernels/oracle.h"

namespace octile::testing {

/// How a tensor is stored.
struct Form {
  DataType type = DataType::UInt8;
  int zero_point = 0;
  float scale = 0;          ///< 0 takes one that spreads a few units over the 8-bit range and makes no ties.
  std::vector<int> order;   ///< The axes in memory, outermost first; empty for row-major.
  std::int64_t pitch = 0;   ///< Elements from one innermost run to the next; 0 for no gaps.
  std::int64_t offset = 0;  ///< Elements before the first, as in a slice of a wider tensor.
  bool owns_gaps = false;   ///< For an output with its channels last.
};

/// N x C x H x W stored as NHWC. Unless `form` has a pitch, each pixel is padded to 16 bytes.
Form channels_last(Form form, std::int64_t channels);

/// `operand` repeated along its axes of length 1.
Operand broadcast(Operand operand, const Shape& shape);

using BackendList = std::vector<std::unique_ptr<Backend>>;

class TestProgram {
 public:
  /// Random: 8-bit types take every level, and floats lie in [low, high]. Gaps are poisoned.
  Operand input(const Shape& shape, const Form& form, double low = -3, double high = 3);
  Operand constant(const Shape& shape, const Form& form);
  Operand output(const Shape& shape, const Form& form);
  Operand scratch(const Shape& shape, const Form& form);
  /// Replaces an input's stored values with `pattern`, repeated in row-major order.
  void fill(const Operand& operand, const std::vector<double>& pattern);
  void add(Operation operation, std::vector<Operand> inputs, std::vector<Operand> outputs);
  /// Gives the last step random gains.
  void add_gains();

  double uniform(double low, double high);
  /// Allows no difference from the oracle at all.
  void require_exact() { exact_ = true; }
  /// Allows errors of this fraction of an output's largest value, where the default suits sums in FP32.
  void allow_error(double fraction) { error_ = fraction; }

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }

  /// Runs twice on each. Says what is wrong with the outputs or with the memory around them; empty if nothing is.
  [[nodiscard]] std::string faults_on(std::span<const std::unique_ptr<Backend>> backends) const;

 private:
  [[nodiscard]] std::string faults_on(Backend& backend, const Memory& expected) const;
  Operand place(Buffer::Kind kind, const Shape& shape, const Form& form);
  void randomize(const Operand& operand, double low, double high);

  std::vector<Buffer> buffers_;
  std::vector<Step> steps_;
  std::vector<Operand> outputs_;
  Memory memory_;
  std::mt19937 random_{7};
  bool exact_ = false;
  double error_ = 1e-5;
};

}  // namespace octile::testing
