#pragma once

// Runs a Stepping on memory that stays on the device.

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/session.h"
#include "generation/stepping.h"

namespace octile {

/// It only grows, so that its address stays, and what a GPU has recorded for that.
class DeviceArray {
 public:
  /// What it held is lost if it must grow.
  void reserve(Backend& backend, std::int64_t bytes);
  template <typename T>
  void assign(Backend& backend, const std::vector<T>& values) {
    reserve(backend, std::ssize(values) * std::int64_t{sizeof(T)});
    backend.upload(memory_.get(), values.data(), values.size() * sizeof(T));
  }
  [[nodiscard]] std::byte* at(std::int64_t offset = 0) const { return static_cast<std::byte*>(memory_.get()) + offset; }

 private:
  std::shared_ptr<void> memory_;
  std::int64_t bytes_ = 0;
};

class Stepper {
 public:
  Stepper(Export model, const GeneratorOptions& options, Ending ending);

  [[nodiscard]] const Session& session() const { return *step_; }
  [[nodiscard]] std::int64_t context() const { return context_; }
  [[nodiscard]] std::int64_t vocabulary() const { return vocabulary_; }
  /// Null without an encoder.
  [[nodiscard]] const TensorSpec* source_spec() const {
    return encoder_ ? encoder_->model().graph.inputs.data() : nullptr;
  }

  /// Makes room for so many sequences of so many tokens, and encodes their sources. Returns the last position.
  std::int64_t begin(std::size_t sequences, std::int64_t length, std::span<const Tensor> sources);
  /// Runs these tokens of one sequence, from `position` on. `inputs` are those that the Ending adds.
  void read(std::size_t sequence, std::span<const std::int64_t> tokens, std::int64_t position, DeviceTensorMap inputs,
            const DeviceTensorMap& outputs);
  /// Runs, or on a GPU queues, one token of every sequence. `inputs` also has the tokens and their positions.
  void step(DeviceTensorMap inputs, const DeviceTensorMap& outputs);

  /// For Ending::AllLogits: those that follow each token of a prompt, tokens x vocabulary.
  Tensor score(const Prompt& prompt);

 private:
  void encode(std::span<const Tensor> sources);
  void add_caches(DeviceTensorMap& inputs, std::int64_t first, std::int64_t count) const;
  [[nodiscard]] std::int64_t sequence_bytes(const CacheInput& cache) const;

  std::shared_ptr<Backend> backend_;
  std::optional<Session> step_;
  std::optional<Session> encoder_;
  std::optional<Session> memory_;
  std::vector<CacheInput> caches_;
  std::int64_t context_ = 0;
  std::int64_t vocabulary_ = 0;
  bool is_native_ = false;  ///< No part of a step runs in ONNX Runtime.

  std::int64_t sequences_ = 0;
  std::int64_t capacity_ = 0;
  std::int64_t source_capacity_ = 0;
  std::vector<std::int32_t> source_ends_;
  std::vector<DeviceArray> cache_memory_;
  DeviceArray tokens_, positions_, one_source_end_, all_source_ends_;
};

}  // namespace octile
