#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octile {

struct OrtOptions {
  int threads = 0;       ///< 0: all that the process may use.
  bool optimize = true;  ///< With the few rewrites that rewrites.h trusts.
  std::vector<std::filesystem::path> operator_libraries;
  bool containers = false;  ///< Whether sequences and optionals may be outputs; see containers.h.
  bool stock = false;       ///< As a user would run the model's file: unchanged, with ONNX Runtime's default rewrites.
  bool arena = true;  ///< Keeps its working memory from run to run, which does not pay for one of many small sessions.
};

/// A model running in ONNX Runtime on the CPU: the engine's fallback and, with `optimize` off, the tests' oracle.
class OrtSession {
 public:
  explicit OrtSession(const Model& model, const OrtOptions& options = {});
  OrtSession(const OrtSession&) = delete;
  OrtSession& operator=(const OrtSession&) = delete;
  ~OrtSession();

  /// Returns every output. Entries of `feed` that are not inputs are ignored. Several threads may call it at once.
  [[nodiscard]] TensorMap run(const TensorMap& feed) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The names of the nodes, sub-graphs' included, whose operators neither ONNX Runtime nor the operator libraries
/// define.
std::vector<std::string> unknown_operators(const Model& model, const OrtOptions& options = {});

/// The Evaluator that `simplify` and `specialize` need.
TensorMap evaluate_constants(const Model& model);

}  // namespace octile
