#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace octile::compiler {

/// A constant as the model stores it: plain, or as integers behind a DequantizeLinear.
struct StoredConstant {
  Tensor stored;
  std::vector<float> scales;  ///< None for a plain constant, one for the whole tensor, or one for each index of `axis`.
  std::vector<std::int64_t> zero_points;  ///< As many as `scales`.
  int axis = 0;

  [[nodiscard]] bool is_quantized() const { return !scales.empty(); }
};

/// Nothing if `tensor` is computed, or is quantized in blocks or to fewer than 8 bits.
std::optional<StoredConstant> find_constant(const Graph& graph, const GraphIndex& index, const std::string& tensor);

/// The real numbers, as Float32.
Tensor dequantized(const StoredConstant& constant);

/// The levels of a quantized constant less their zero points, as Int8 or FP8, if they all fit.
std::optional<Tensor> centered(const StoredConstant& constant);

/// Each node's weights as its step needs them, so that compiling for another shape need not rearrange them again.
class WeightCache {
 public:
  /// The result of `prepare`, which is called only if `weights` or `int8` differ from the last call with `key`.
  Tensor get(const std::string& key, const StoredConstant& weights, bool int8, const std::function<Tensor()>& prepare);
  /// Likewise for what is made of such results: `make` is called only if `sources` are other tensors than last time.
  Tensor derive(const std::string& key, const std::vector<Tensor>& sources, const std::function<Tensor()>& make);

 private:
  struct Entry {
    StoredConstant source;
    bool int8 = false;
    Tensor prepared;
  };
  std::unordered_map<std::string, Entry> entries_;
  std::unordered_map<std::string, std::pair<std::vector<Tensor>, Tensor>> derived_;
};

}  // namespace octile::compiler
