#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/backend.h"
#include "engine/compiler/partition.h"
#include "engine/ort/ort_session.h"
#include "engine/session.h"
#include "engine/sized_program.h"
#include "engine/varying_constants.h"

namespace octile {

using InputShapes = std::map<std::string, Shape>;

/// A tensor that enters or leaves a native stage.
struct SizedPort {
  std::string name;
  DataType type = DataType::Unknown;
  Sizes shape;
};

/// A segment that is ready to run: on the device, with `fallback` set in ONNX Runtime, or with `late` set in a session
/// of its own, because its shapes depend on the data.
struct Stage {
  Model model;  ///< Empty for one on the device.
  std::shared_ptr<const OrtSession> fallback;
  std::unique_ptr<Session> late;
  std::shared_ptr<const Session> late_origin;  ///< Other schedules make their contexts from it too.

  std::vector<SizedPort> inputs;
  std::vector<SizedPort> outputs;
  std::unique_ptr<SizedProgram> program;
  std::unique_ptr<Executable> executable;
  std::vector<const Step*> indexing_steps;  ///< Those whose indices are among the inputs.
};

/// A model that is compiled for a family of input shapes.
struct StageList {
  std::string source;
  std::optional<InputSizes> sizes;  ///< Nothing if it serves all shapes.
  VaryingConstants varying;
  std::vector<Stage> stages;
  TensorMap constant_outputs;
  compiler::Fallbacks fallbacks;  ///< Empty for a float model that went to ONNX Runtime without being compiled.
  OrtOptions fallback_options;
  /// Calls `Executable::tune` with the engine's choices.
  std::function<void(Executable&, void* stream)> tune;
};

/// The tensors of one run, by name. Each is on the host, on the device or both, and is copied over on first need.
struct Values {
  TensorMap host;
  std::map<std::string, void*> device;
  std::map<std::string, void*> destinations;  ///< Device memory in which the caller wants certain results.
};

/// Runs a schedule and moves tensors between its stages.
class Runner {
 public:
  Runner(StageList schedule, std::shared_ptr<Backend> backend);

  /// Prepares for inputs of these shapes, or returns false if the schedule does not serve them.
  bool resize(const InputShapes& shapes);
  /// Has the device time its kernels for the present shapes, unless it has.
  void tune();
  /// Whether a graph of the caller's may repeat one of its runs at any time, so that it must stay.
  [[nodiscard]] bool is_captured() const { return std::ranges::any_of(instances_, &Instance::captured); }

  void run(Values& values, void* stream = nullptr);
  /// Throws if a finished run has met an index out of range on the device.
  void report_bad_index(bool of_this_call = false);
  /// Runs, and times every layer.
  std::vector<LayerReport> profile(Values& values);

  const Tensor& on_host(Values& values, const std::string& tensor);
  /// For a tensor that has a `device_spec`.
  void* on_device(Values& values, const std::string& tensor);
  /// Null unless a native stage reads or writes the tensor.
  [[nodiscard]] const TensorSpec* device_spec(const std::string& tensor) const;

  [[nodiscard]] const StageList& schedule() const { return schedule_; }
  /// Weights, working memory and the tensors that enter and leave native stages.
  [[nodiscard]] std::int64_t memory_bytes() const;
  /// About the part of that which other runners do not share.
  [[nodiscard]] std::int64_t own_bytes() const;

 private:
  struct Port {
    Sizes shape;
    TensorSpec spec;
    std::shared_ptr<void> memory;  ///< Kept, because a back end is fastest when addresses do not change.
    std::int64_t capacity = 0;
  };

  /// What is particular to one set of shapes.
  struct Instance {
    std::uint64_t key = 0;
    std::vector<std::int64_t> variables;
    TensorMap constants;
    std::map<std::string, std::shared_ptr<void>> uploaded;
    std::int64_t bytes = 0;
    bool captured = false;
  };

  bool add_instance(const std::vector<std::int64_t>& variables);
  void forget_old_instances();
  void add_constants(Values& values);
  std::vector<void*> bind(const Stage& stage, Values& values);
  void* device_memory(Port& port);
  Tensor host_output(Port& port);
  void run_fallback(const Stage& stage, Values& values);

  std::shared_ptr<Backend> backend_;  // First, so that it outlives what it made.
  StageList schedule_;
  std::map<std::string, Port> ports_;
  std::list<Instance> instances_;  ///< The most recent first.
  std::uint64_t last_key_ = 0;
  std::optional<std::uint64_t> present_key_ = 0;  ///< Of the sizes that the stages have, unless that is in doubt.
};

/// The size of a tensor with a static shape.
std::int64_t spec_bytes(const TensorSpec& spec);
/// Whether a back end can use the address for an input or an output.
bool is_aligned(const void* address);

}  // namespace octile
