#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "engine/compiler/placement.h"
#include "engine/program.h"

namespace octile {

/// A Program, and the expression of each number in it that varies. It stays in place, because its executable reads it.
class SizedProgram {
 public:
  /// Takes the steps, buffers and notes, at the sample's sizes.
  explicit SizedProgram(compiler::PlacedProgram& placed);
  SizedProgram(const SizedProgram&) = delete;
  SizedProgram& operator=(const SizedProgram&) = delete;

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const std::vector<compiler::StepNote>& notes() const { return notes_; }

  void resize(Variables variables);
  /// Keeps only their shapes, for an executable that has packed them and will never be resized.
  void drop_weights();

 private:
  Program program_;
  std::vector<compiler::StepNote> notes_;
  std::vector<compiler::Refit> refits_;
  Sizes sizes_;                                                ///< Each once.
  std::vector<std::pair<std::int64_t*, std::size_t>> places_;  ///< In `program_`, and in `sizes_`.
};

}  // namespace octile
