#pragma once

// The quantize job with Dipoorlet's settings and output folder. docs/migrating.md lists the differences.

#include <filesystem>
#include <string>
#include <vector>

#include "octile/quantize.h"

namespace octile {

struct DipoorletOptions {
  std::filesystem::path model;
  std::filesystem::path folder;  ///< Is made if it is missing.
  QuantizeOptions quantize;
  bool corrects_biases = false;
  bool equalizes = false;
  bool writes_operator_form = false;  ///< qop_model.onnx.
  bool saves_float_outputs = false;
  bool is_transformer = false;  ///< Scripts for those expect optim_model.onnx.
  std::string arguments;        ///< For the log.
};

struct DipoorletResult {
  QuantizeResult quantized;
  std::vector<std::string> layer_lines;   ///< The cosine of each quantized node's output.
  std::vector<std::string> output_lines;  ///< The worst of those, and the cosines of the model's outputs.
};

/// Several processes must all call it. Only the first one writes.
DipoorletResult run_dipoorlet(const DipoorletOptions& options);

}  // namespace octile
