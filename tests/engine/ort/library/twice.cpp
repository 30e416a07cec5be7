// An ONNX Runtime operator library with one operator: private::Twice doubles a float tensor.

#include <onnxruntime_lite_custom_op.h>

#include <cstdint>
#include <memory>

namespace {

void twice(const Ort::Custom::Tensor<float>& input, Ort::Custom::Tensor<float>& output) {
  float* result = output.Allocate(input.Shape());
  for (std::int64_t i = 0; i < input.NumberOfElement(); ++i) result[i] = 2 * input.Data()[i];
}

Ort::CustomOpDomain make_domain() {
  static const std::unique_ptr<Ort::Custom::OrtLiteCustomOp> kTwice(
      Ort::Custom::CreateLiteCustomOp("Twice", "CPUExecutionProvider", twice));
  Ort::CustomOpDomain domain("private");
  domain.Add(kTwice.get());
  return domain;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): ONNX Runtime looks for this name.
extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* /*api*/) {
  static const Ort::CustomOpDomain kDomain = make_domain();
  return Ort::GetApi().AddCustomOpDomain(options, kDomain);
}
