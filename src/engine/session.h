#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/histogram.h"
#include "engine/backend.h"
#include "graph/graph.h"
#include "octile/engine.h"

namespace octile {

/// One kernel, or one node that runs in ONNX Runtime.
struct LayerReport {
  std::string name;
  std::vector<std::string> nodes;
  std::string kernel;
  std::string precision;  ///< As `precision_name` has it.
  double ms = 0;          ///< Nodes that fall back together share their sub-graph's time by their sizes.
  std::int64_t multiply_adds = 0;
  std::int64_t bytes = 0;  ///< The least it must read and write.
  bool fallback = false;
  std::string reason;            ///< Why it fell back, computes in float, or only converts or copies; else empty.
  std::string input_precision;   ///< Of the activations that it reads: "uint8", or "int8+fp32" if they differ.
  std::string output_precision;  ///< Likewise.
  std::string layout;            ///< The order of the axes in memory: "NHWC", or "NCHW>NHWC" if it changes.
  bool converts = false;         ///< It only changes a tensor's type, grid or layout.
};

/// Whether one of a LayerReport's precisions is "int8", "uint8" or "fp8".
inline bool has_8_bits(const std::string& precision) { return precision.ends_with('8'); }

/// The share of all multiply-adds that INT8 kernels do; 0 if there are none.
double int8_mac_share(const std::vector<LayerReport>& layers);

struct Timing {
  double median_ms = 0;  ///< With inputs and outputs on the device.
  double p99_ms = 0;
  double transfer_ms = 0;  ///< Copying inputs to the device and outputs back; 0 on the CPU.
  double memory_mb = 0;    ///< Weights, working memory, inputs and outputs.
  int runs = 0;
};

/// Runs of changing shapes, each from the host's memory and back.
struct Replay {
  Timing first_pass;
  double first_pass_ms = 0;  ///< All its runs together.
  Timing later;
  double later_pass_ms = 0;  ///< The median pass.
};

/// Tensors on their way from one session to the next. Each is on the host, where a GPU has left it, or both.
struct Relay {
  struct Remote {
    TensorSpec spec;
    void* address = nullptr;  ///< Holds until the session that wrote there runs again.
    Backend* backend = nullptr;
  };
  TensorMap host;
  std::map<std::string, Remote> remote;

  const Tensor& on_host(const std::string& tensor);
  void erase(const std::string& tensor);
};

/// The engine as the rest of the library sees it; `Engine` is its public face. One thread uses a Session at a time.
class Session {
 public:
  Session(Model model, const EngineOptions& options, KernelChoices choices = {});
  /// On a given back end, whatever device the options name. `nesting` counts the sessions that it is a part of.
  Session(Model model, const EngineOptions& options, std::shared_ptr<Backend> backend, KernelChoices choices,
          int nesting = 0);
  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// A session for another thread, over the same packed weights and kernel choices.
  [[nodiscard]] Session new_context() const;

  /// As it was given.
  [[nodiscard]] const Model& model() const;
  [[nodiscard]] const EngineOptions& options() const;
  [[nodiscard]] KernelChoices kernel_choices() const;
  [[nodiscard]] std::string device_description() const;
  /// "cpu" or "cuda:N".
  [[nodiscard]] std::string device() const;
  [[nodiscard]] bool on_gpu() const;
  [[nodiscard]] std::shared_ptr<Backend> backend() const;

  /// Checks the feed against the model's inputs, compiles unless a program serves its shapes, and returns every output.
  TensorMap run(const TensorMap& feed);
  /// Takes the inputs from `tensors` and adds the outputs, with no more copies to and from a GPU than it must.
  void relay(Relay& tensors);
  std::optional<ShapeMap> output_shapes(const ShapeMap& input_shapes);
  void enqueue(const DeviceTensorMap& inputs, const DeviceTensorMap& outputs, void* stream);
  /// Reads inputs that are in the device's memory, and writes each output where `memory_for` says once its shape is
  /// known. Unlike `enqueue` it takes any model and any address, and returns when all is done.
  void run_in_place(const DeviceTensorMap& inputs,
                    const std::function<void*(const std::string&, const Shape&)>& memory_for);

  /// Runs like `run`, but adds the observed outputs to running histograms on the device and returns only the others.
  /// To watch an inner tensor, make it an output of the model.
  TensorMap observe(const TensorMap& feed, const std::vector<Observer>& observers);
  /// Returns what `observe` has gathered, by tensor, and starts afresh.
  std::map<std::string, Histogram> take_histograms();

  /// Has a GPU time its kernels for a feed of these shapes now, and not only once they have come often.
  void tune(const TensorMap& feed);
  /// What runs for a feed of these shapes, in order, timed.
  std::vector<LayerReport> inspect(const TensorMap& feed);
  /// Warms up, then runs for about `seconds`.
  Timing bench(const TensorMap& feed, double seconds);
  /// Warms up on the first feed alone, runs all in order, and goes through them again for about `seconds`.
  Replay replay(const std::vector<TensorMap>& feeds, double seconds);

 private:
  struct State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace octile
