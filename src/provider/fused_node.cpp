#include "provider/fused_node.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <set>
#include <thread>

#include "core/machine.h"
#include "engine/devices.h"
#include "graph/onnx_io.h"
#include "provider/gpu_memory.h"
#include "provider/graph_import.h"

namespace octile::provider {
namespace {

/// ONNX Runtime does not tell a provider how many threads the session has. So each of them is given a task that waits
/// until no more have come for a while.
int count_pool_threads(const Ort::KernelContext& context) {
  struct Census {
    std::size_t most = resolve_threads(0);
    std::mutex mutex;
    std::condition_variable arrival;
    std::set<std::thread::id> threads;
    bool is_over = false;
  } census;
  const auto attend = [](void* data, std::size_t /*task*/) {
    constexpr std::chrono::milliseconds kPatience{20};
    auto& [most, mutex, arrival, threads, is_over] = *static_cast<Census*>(data);
    std::unique_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
    arrival.notify_all();
    while (!is_over && threads.size() < most) is_over = arrival.wait_for(lock, kPatience) == std::cv_status::timeout;
    is_over = true;
    arrival.notify_all();
  };
  context.ParallelFor(attend, census.most, 0, &census);
  return static_cast<int>(census.threads.size());
}

template <typename Values>
std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const Ort::ConstValueInfo& value : values) names.push_back(value ? value.GetName() : "");
  return names;
}

}  // namespace

std::optional<std::uint32_t> Device::gpu() const {
  const std::size_t colon = options_.device.find(':');
  if (colon == std::string::npos) return std::nullopt;
  return static_cast<std::uint32_t>(std::stoul(options_.device.substr(colon + 1)));
}

std::pair<EngineOptions, std::shared_ptr<Backend>> Device::for_planning() {
  const std::scoped_lock lock(mutex_);
  if (backend_) return {options_, backend_};
  std::shared_ptr<Backend> backend = open_backend(options_);
  if (has_threads_ || !backend->uses_host_memory()) backend_ = backend;
  return {options_, backend};
}

std::pair<EngineOptions, std::shared_ptr<Backend>> Device::for_running(const Ort::KernelContext& context) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(has_threads_, true)) options_.threads = count_pool_threads(context);
  if (!backend_) backend_ = open_backend(options_);
  return {options_, backend_};
}

FusedNode::FusedNode(Ort::ConstGraph graph, Ort::ConstNode node, const std::vector<std::string>& fed, Device& device)
    : OrtNodeComputeInfo{.ort_version_supported = ORT_API_VERSION},
      model_(import_graph(graph).model),
      inputs_(names_of(node.GetInputs())),
      outputs_(names_of(node.GetOutputs())),
      device_(device) {
  Graph& own = model_.graph;
  for (auto& [name, constant] : own.constants) constant = constant.clone();
  // Exporters often declare wrong shapes for inner tensors.
  for (TensorSpec& input : own.inputs) {
    if (std::ranges::count(fed, input.name) == 0) input = {input.name, input.type};
  }
  own.outputs.clear();
  for (const std::string& output : outputs_) own.outputs.push_back({output, own.spec(output)->type});
  own.specs.clear();
  settle_model(model_);

  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = self;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void* /*state*/, OrtKernelContext* context) {
    return status_of([&] { static_cast<FusedNode*>(self)->compute(Ort::KernelContext(context)); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

/// As a list of one, so that giving it back cannot fail.
std::list<Session> FusedNode::take_session(const Ort::KernelContext& context) {
  const std::scoped_lock lock(mutex_);
  if (!origin_) {
    auto [options, backend] = device_.for_running(context);
    origin_.emplace(model_, options, std::move(backend), KernelChoices{});
  }
  if (idle_.empty()) idle_.push_back(origin_->new_context());
  std::list<Session> taken;
  taken.splice(taken.begin(), idle_, idle_.begin());
  return taken;
}

void FusedNode::compute(const Ort::KernelContext& context) {
  DeviceTensorMap inputs;
  std::vector<std::shared_ptr<void>> uploads;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Ort::ConstValue value = context.GetInput(i);
    if (!value) continue;
    void* data = const_cast<void*>(value.GetTensorRawData());
    if (const auto gpu = device_.gpu()) data = uploads.emplace_back(on_gpu(value, *gpu, context)).get();
    inputs[inputs_[i]] = {data, value.GetTensorTypeAndShapeInfo().GetShape()};
  }
  std::list<Session> session = take_session(context);
  session.front().run_in_place(inputs, [&](const std::string& output, const Shape& shape) {
    const auto position = static_cast<std::size_t>(std::ranges::find(outputs_, output) - outputs_.begin());
    return context.GetOutput(position, shape).GetTensorMutableRawData();
  });
  const std::scoped_lock lock(mutex_);
  idle_.splice(idle_.begin(), session);
}

}  // namespace octile::provider
