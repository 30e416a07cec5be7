#pragma once

// Methods that work through a network from front to back need each layer's inputs on all samples, as the layers before
// it now compute them. A Walk keeps those and runs every node once.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <variant>
#include <vector>

#include "data/array.h"
#include "quant/measuring/testbed.h"
#include "quant/plan.h"

namespace octile {

/// The bytes that cached activations may still take in memory.
using CacheBudget = std::atomic<std::int64_t>;

/// One tensor's value in each sample. What the budget has no room for goes to a temporary file.
class Activations {
 public:
  explicit Activations(std::shared_ptr<CacheBudget> budget) : budget_(std::move(budget)) {}
  Activations(const Activations&) = delete;
  Activations& operator=(const Activations&) = delete;
  ~Activations() { *budget_ += held_bytes_; }

  /// Thread-safe.
  void set(std::int64_t sample, const Tensor& value);
  /// Thread-safe once all are set.
  [[nodiscard]] Tensor at(std::int64_t sample) const;
  [[nodiscard]] Shape shape(std::int64_t sample) const;
  [[nodiscard]] std::int64_t size() const { return std::ssize(values_); }

 private:
  std::shared_ptr<CacheBudget> budget_;
  std::int64_t held_bytes_ = 0;
  std::vector<std::variant<Tensor, Array>> values_;
  Spool spool_;
  std::mutex mutex_;
};

using CachedTensors = std::map<std::string, std::shared_ptr<const Activations>>;

/// A place between two nodes, with all that later nodes read. A copy shares those values and goes on by itself.
class Walk {
 public:
  /// Starts before the first node of an equalized float model. `model` and `testbed` must outlive it.
  Walk(const Model& model, const Dataset& samples, const Testbed& testbed, std::int64_t cache_bytes);

  /// Runs the nodes up to before `position` as `plan` quantizes them; an empty Plan leaves them in float. Its bias
  /// corrections must have been absorbed.
  void advance(int position, const Plan& plan);

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const Testbed& testbed() const { return *testbed_; }
  /// The tensors that are read from here on, and the padding mask.
  [[nodiscard]] const CachedTensors& tensors() const { return tensors_; }
  /// One of them in one sample, without the rows that are padding.
  [[nodiscard]] Tensor unpadded(const std::string& tensor, std::int64_t sample) const;
  /// The number of samples, or of batches for a model that fixes their size.
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  const Model* model_;
  const Testbed* testbed_;
  std::shared_ptr<CacheBudget> budget_;
  CachedTensors tensors_;
  std::int64_t size_ = 0;
  int position_ = 0;
};

/// The entries of `plan` that concern the nodes and tensors of `part`, without equalizations.
Plan plan_of_part(const Plan& plan, const Graph& part);

}  // namespace octile
