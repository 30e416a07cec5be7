#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "octile/error.h"
#include "octile/tensor.h"

namespace octile {

/// The type in which layers that are not INT8 compute and store their results.
enum class FloatPrecision : std::uint8_t {
  Auto,  ///< What the engine file was built with; else the model's own types, but for a quantized transformer on a GPU.
  Fp32,
  Fp16,  ///< CUDA only. Sums are still accumulated in FP32, and inputs and outputs keep their types.
};

struct EngineOptions {
  std::string device = "auto";  ///< "cpu", "cuda", "cuda:N", or "auto": the GPU if one works.
  int threads = 0;              ///< CPU threads; 0 takes all that the process may use.
  FloatPrecision float_precision = FloatPrecision::Auto;
  std::string kernels = "auto";  ///< Forces an instruction set, such as "avx2" or "sm80"; see docs/commands.md.
  bool allow_fallback = true;    ///< If false, a node without a kernel is an error and does not go to ONNX Runtime.
  std::vector<std::filesystem::path> operator_libraries;  ///< ONNX Runtime custom operator libraries.
};

/// A dense row-major tensor in the memory of the engine's device, in the type that the model declares.
struct DeviceTensor {
  void* data = nullptr;  ///< Aligned to 16 bytes.
  Shape shape;
};
using DeviceTensorMap = std::map<std::string, DeviceTensor>;
using ShapeMap = std::map<std::string, Shape>;

class Session;

/// A model that is ready to run. It compiles itself on the first run, for other input shapes too.
/// One thread may use an Engine at a time; `new_context` gives another thread its own. Failures throw Error.
class Engine {
 public:
  /// Opens an ONNX model (float, or quantized by any tool) or an engine file.
  explicit Engine(const std::filesystem::path& file, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const std::vector<TensorSpec>& inputs() const;
  [[nodiscard]] const std::vector<TensorSpec>& outputs() const;
  /// "cpu" or "cuda:N".
  [[nodiscard]] std::string device() const;

  /// Compiles for these input shapes, and returns the shapes of the outputs that `enqueue` needs. Returns nothing if
  /// part of the model runs in ONNX Runtime, or an output is a constant or an input.
  std::optional<ShapeMap> output_shapes(const ShapeMap& input_shapes);

  /// Runs on host tensors and returns every output.
  TensorMap run(const TensorMap& inputs);

  /// Runs on tensors that are already on the device. On CUDA the work is queued on `stream` (a cudaStream_t) and the
  /// call returns at once. Throws if part of the model would have to leave the device.
  void enqueue(const DeviceTensorMap& inputs, const DeviceTensorMap& outputs, void* stream = nullptr);

  /// Another engine over the same packed weights and kernel choices, with working memory of its own.
  [[nodiscard]] Engine new_context() const;

  /// Writes an engine file: the model, the float precision and the kernel choices made so far.
  void save(const std::filesystem::path& file) const;

 private:
  explicit Engine(std::unique_ptr<Session> session);

  std::unique_ptr<Session> session_;
};

}  // namespace octile
