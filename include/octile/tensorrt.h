#pragma once

// Uses a calibrator that was written for TensorRT. Header-only; it needs none of TensorRT's headers.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "octile/calibrator.h"

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#endif

namespace octile {

/// Copies bytes from where a calibrator's bindings point to host memory.
using CopyToHost = std::function<void(void* host, const void* binding, std::size_t bytes)>;

/// `Original` has the five members of nvinfer1::IInt8Calibrator, and must outlive the adapter. Each binding holds one
/// input in the shape of the compile settings, `getBatchSize()` times over if that shape's batch is 1.
template <typename Original>
class TensorRtCalibrator final : public Int8Calibrator {
 public:
  TensorRtCalibrator(Original& original, CopyToHost copy) : original_(original), copy_(std::move(copy)) {}

#if __has_include(<cuda_runtime_api.h>)
  /// For bindings in GPU memory, as TensorRT requires.
  explicit TensorRtCalibrator(Original& original)
      : TensorRtCalibrator(original, [](void* host, const void* binding, std::size_t bytes) {
          const cudaError_t status = cudaMemcpy(host, binding, bytes, cudaMemcpyDefault);
          if (status == cudaSuccess) return;
          throw Error(Error::Kind::Machine,
                      std::string("Cannot copy a calibration batch: ") + cudaGetErrorString(status));
        }) {}
#endif

  void feed(const std::vector<TensorSpec>& inputs, const BatchConsumer& consume) override {
    std::vector<const char*> names;
    std::vector<Tensor> batch;
    for (const TensorSpec& input : inputs) {
      Shape shape = input.shape;
      if (!shape.empty() && shape[0] == 1 && original_.getBatchSize() > 1) shape[0] = original_.getBatchSize();
      names.push_back(input.name.c_str());
      batch.emplace_back(input.type, shape);
    }
    std::vector<void*> bindings(inputs.size());
    while (original_.getBatch(bindings.data(), names.data(), static_cast<std::int32_t>(names.size()))) {
      for (std::size_t i = 0; i < batch.size(); ++i) {
        if (!bindings[i]) throw Error(Error::Kind::BadInput, "getBatch gave no data for '" + inputs[i].name + "'.");
        copy_(batch[i].data(), bindings[i], batch[i].byte_size());
      }
      consume(batch);
    }
  }

  CalibrationAlgorithm algorithm() override { return static_cast<CalibrationAlgorithm>(original_.getAlgorithm()); }

  std::string read_cache() override {
    std::size_t length = 0;
    const void* text = original_.readCalibrationCache(length);
    return text ? std::string(static_cast<const char*>(text), length) : "";
  }

  void write_cache(const std::string& text) override { original_.writeCalibrationCache(text.data(), text.size()); }

 private:
  Original& original_;
  CopyToHost copy_;
};

}  // namespace octile
