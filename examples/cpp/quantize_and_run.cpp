// Quantizes a classifier, measures the result, and runs it once.

#include <octile/engine.h>
#include <octile/quantize.h>

#include <algorithm>
#include <iostream>

namespace {

/// Zeros, with 1 for each dimension that the model leaves open.
octile::TensorMap blank_inputs(const octile::Engine& engine) {
  octile::TensorMap inputs;
  for (octile::TensorSpec spec : engine.inputs()) {
    std::ranges::replace(spec.shape, -1, 1);
    inputs[spec.name] = octile::Tensor(spec.type, spec.shape);
  }
  return inputs;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "Usage: quantize-and-run MODEL.onnx CALIBRATION_DATA LABELLED_DATA\n";
    return 2;
  }
  octile::QuantizeOptions options;
  options.data.path = argv[2];
  const octile::QuantizeResult result = octile::quantize(argv[1], "int8.onnx", options);
  for (const std::string& warning : result.warnings) std::cerr << "warning: " << warning << '\n';

  octile::EvaluateOptions measuring;
  measuring.data.path = argv[3];
  measuring.reference = argv[1];
  const octile::Evaluation evaluation = octile::evaluate("int8.onnx", measuring);
  if (evaluation.accuracy && evaluation.reference_accuracy) {
    std::cout << "Top-1: " << evaluation.accuracy->top1 << " in INT8, " << evaluation.reference_accuracy->top1
              << " in float\n";
  }

  octile::Engine engine("int8.onnx");
  for (const auto& [name, output] : engine.run(blank_inputs(engine))) {
    std::cout << "On " << engine.device() << ", '" << name << "' has " << output.size() << " values\n";
  }
  return result.passed ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
