#include "engine/session.h"

#include <unistd.h>

#include <algorithm>
#include <list>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "core/machine.h"
#include "core/parallel.h"
#include "core/tensors.h"
#include "core/text.h"
#include "engine/builder.h"
#include "engine/devices.h"
#include "engine/ort/containers.h"
#include "engine/timing.h"

namespace octile {
namespace {

/// Each family of shapes holds working memory of its own, so only the most recent stay compiled: a few in any case, and
/// more while they are small.
constexpr std::size_t kFewestRunners = 16;
constexpr std::int64_t kRunnersBytes = 512 << 20;
constexpr std::int64_t kLeastRunnerBytes = 4 << 20;  // For its tables and its threads' scratch.

template <typename Map>
const typename Map::mapped_type& find_tensor(const Map& tensors, const TensorSpec& spec, const Model& model) {
  const auto found = tensors.find(spec.name);
  if (found != tensors.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) names.push_back(formatted("'{}'", name));
  fail_input("Cannot run '{}': it needs a tensor for '{}', but was given {}. Use the model's own names.", model.source,
             spec.name, names.empty() ? "none" : joined(names));
}

void require_input_shape(const Shape& shape, const TensorSpec& input, const Model& model) {
  const auto fits = [](std::int64_t declared, std::int64_t given) { return declared < 0 || declared == given; };
  const bool negative = std::ranges::any_of(shape, [](std::int64_t size) { return size < 0; });
  if (negative || (input.has_rank && !std::ranges::equal(input.shape, shape, fits))) {
    fail_input("Cannot run '{}': its input '{}' has the shape {}, not {}. Give data of that shape.", model.source,
               input.name, shape_text(input.shape), shape_text(shape));
  }
}

void* checked_address(const DeviceTensor& tensor, const std::string& name, const Model& model) {
  if (element_count(tensor.shape) > 0 && (!tensor.data || !is_aligned(tensor.data))) {
    fail_input("Cannot run '{}': the address of '{}' is null or not a multiple of 16. Align it.", model.source, name);
  }
  return tensor.data;
}

/// Only the model's inputs, so that a stray entry cannot pass for an inner tensor.
TensorMap checked_feed(const TensorMap& feed, const Model& model) {
  TensorMap inputs;
  for (const TensorSpec& input : model.graph.inputs) {
    if (is_container(input)) {
      for (const std::string& entry : entries_of(feed, input.name)) inputs[entry] = feed.at(entry);
      continue;
    }
    const Tensor& tensor = inputs[input.name] = find_tensor(feed, input, model);
    if (tensor.type() != input.type) {
      fail_input("Cannot run '{}': its input '{}' is {}, not {}. Convert the data.", model.source, input.name,
                 type_name(input.type), type_name(tensor.type()));
    }
    require_input_shape(tensor.shape(), input, model);
  }
  return inputs;
}

bool is_computed_on_device(const std::string& output, const Runner& runner, const Model& model) {
  return runner.device_spec(output) && std::ranges::count(model.graph.inputs, output, &TensorSpec::name) == 0;
}

void require_device_only(const Runner& runner, const Model& model) {
  if (!runner.schedule().fallbacks.empty()) {
    const auto& [node, reason] = *runner.schedule().fallbacks.begin();
    fail_input("Cannot enqueue '{}': its node '{}' runs on the host, because {}. Call run instead.", model.source, node,
               reason);
  }
  for (const TensorSpec& output : model.graph.outputs) {
    if (is_computed_on_device(output.name, runner, model)) continue;
    fail_input("Cannot enqueue '{}': its output '{}' is a constant or an input. Call run instead.", model.source,
               output.name);
  }
}

void require_output_shape(const Shape& given, const Shape& actual, const std::string& name, const Model& model) {
  if (given == actual) return;
  fail_input("Cannot run '{}': its output '{}' has the shape {}, not {}. Give memory of that shape.", model.source,
             name, shape_text(actual), shape_text(given));
}

struct Observation {
  Histogram* histogram = nullptr;
  Tensor tensor;
  int channel_axis = -1;
};

}  // namespace

const Tensor& Relay::on_host(const std::string& tensor) {
  if (const auto found = host.find(tensor); found != host.end()) return found->second;
  const Remote& source = remote.at(tensor);
  Tensor& copy = host[tensor] = Tensor(source.spec.type, source.spec.shape);
  source.backend->download(copy.data(), source.address, copy.byte_size());
  return copy;
}

void Relay::erase(const std::string& tensor) {
  host.erase(tensor);
  remote.erase(tensor);
}

struct Session::State {
  std::shared_ptr<Builder> builder;
  std::list<Runner> runners;  ///< The most recent first.
  std::map<std::string, Histogram> histograms;
  std::map<std::string, std::unique_ptr<DeviceHistogram>> device_histograms;
  int process = ::getpid();

  void forget_old_runners() {
    std::size_t count = 0;
    std::int64_t bytes = 0;
    runners.remove_if([&](const Runner& runner) {
      bytes += std::max(runner.own_bytes(), kLeastRunnerBytes);
      return ++count > kFewestRunners && bytes > kRunnersBytes && !runner.is_captured();
    });
  }

  Runner& runner_for(const InputShapes& shapes) {
    for (Runner& runner : runners) runner.report_bad_index();
    const auto found = std::ranges::find_if(runners, [&](Runner& runner) { return runner.resize(shapes); });
    if (found != runners.end()) {
      runners.splice(runners.begin(), runners, found);
    } else {
      runners.emplace_front(builder->build(shapes), builder->backend());
      forget_old_runners();
    }
    return runners.front();
  }

  Runner& runner_for(const TensorMap& inputs) {
    InputShapes shapes;
    for (const auto& [name, tensor] : inputs) shapes[name] = tensor.shape();
    return runner_for(shapes);
  }

  /// Null unless the tensor can be summarized without leaving the device.
  DeviceHistogram* device_histogram(const Runner& runner, const Values& values, const std::string& tensor) {
    if (values.host.contains(tensor) || runner.device_spec(tensor)->type != DataType::Float32) return nullptr;
    std::unique_ptr<DeviceHistogram>& histogram = device_histograms[tensor];
    if (!histogram) histogram = builder->backend()->make_histogram();
    return histogram.get();
  }
};

Session::Session(Model model, const EngineOptions& options, KernelChoices choices)
    : Session(std::move(model), options, open_backend(options), std::move(choices)) {}
Session::Session(Model model, const EngineOptions& options, std::shared_ptr<Backend> backend, KernelChoices choices,
                 int nesting)
    : Session(std::make_unique<State>(
          std::make_shared<Builder>(std::move(model), options, std::move(backend), std::move(choices), nesting))) {}
Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;

Session& Session::operator=(Session&& other) noexcept {
  const Session earlier(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Session::~Session() {
  // A fork copies neither threads nor a GPU's context, so taking them down would hang or crash.
  if (state_ && state_->process != ::getpid()) [[maybe_unused]]
    const State* const abandoned = state_.release();
}

Session Session::new_context() const { return Session(std::make_unique<State>(state_->builder)); }

const Model& Session::model() const { return state_->builder->model(); }
const EngineOptions& Session::options() const { return state_->builder->options(); }
KernelChoices Session::kernel_choices() const { return state_->builder->kernel_choices(); }
std::string Session::device_description() const { return state_->builder->backend()->description(); }
bool Session::on_gpu() const { return !state_->builder->backend()->uses_host_memory(); }
std::shared_ptr<Backend> Session::backend() const { return state_->builder->backend(); }

std::string Session::device() const {
  const std::string description = device_description();
  return description.substr(0, description.find(' '));
}

TensorMap Session::run(const TensorMap& feed) { return observe(feed, {}); }

void Session::relay(Relay& tensors) {
  InputShapes shapes;
  for (const TensorSpec& input : model().graph.inputs) {
    const auto remote = tensors.remote.find(input.name);
    shapes[input.name] =
        remote != tensors.remote.end() ? remote->second.spec.shape : tensors.host.at(input.name).shape();
  }
  Runner& runner = state_->runner_for(shapes);
  Values values;
  for (const TensorSpec& input : model().graph.inputs) {
    if (tensors.remote.contains(input.name) && runner.device_spec(input.name)) {
      values.device[input.name] = tensors.remote.at(input.name).address;
    } else {
      values.host[input.name] = tensors.on_host(input.name);
    }
  }
  runner.run(values);
  for (const TensorSpec& output : model().graph.outputs) {
    tensors.erase(output.name);
    if (values.host.contains(output.name)) {
      tensors.host[output.name] = values.host.at(output.name);
    } else {
      tensors.remote[output.name] = {*runner.device_spec(output.name), values.device.at(output.name), backend().get()};
    }
  }
}

std::optional<ShapeMap> Session::output_shapes(const ShapeMap& input_shapes) {
  const Graph& graph = model().graph;
  if (std::ranges::any_of(graph.inputs, is_container)) return std::nullopt;
  InputShapes inputs;
  for (const TensorSpec& input : graph.inputs) {
    const Shape& shape = inputs[input.name] = find_tensor(input_shapes, input, model());
    require_input_shape(shape, input, model());
  }
  const Runner& runner = state_->runner_for(inputs);
  if (std::ranges::any_of(runner.schedule().stages, [](const Stage& stage) { return !stage.executable; }))
    return std::nullopt;
  ShapeMap outputs;
  for (const TensorSpec& output : graph.outputs) {
    if (!is_computed_on_device(output.name, runner, model())) return std::nullopt;
    outputs[output.name] = runner.device_spec(output.name)->shape;
  }
  return outputs;
}

void Session::enqueue(const DeviceTensorMap& inputs, const DeviceTensorMap& outputs, void* stream) {
  for (const TensorSpec& output : model().graph.outputs) {
    if (!model().graph.other_types.contains(output.name)) continue;
    fail_input("Cannot enqueue '{}': its output '{}' is not a tensor. Call run instead.", model().source, output.name);
  }
  Values values;
  InputShapes shapes;
  for (const TensorSpec& input : model().graph.inputs) {
    const DeviceTensor& tensor = find_tensor(inputs, input, model());
    require_input_shape(tensor.shape, input, model());
    shapes[input.name] = tensor.shape;
    values.device[input.name] = checked_address(tensor, input.name, model());
    if (!on_gpu()) values.host[input.name] = Tensor(input.type, tensor.shape, {std::shared_ptr<void>(), tensor.data});
  }
  Runner& runner = state_->runner_for(shapes);
  if (on_gpu()) require_device_only(runner, model());
  for (const TensorSpec& output : model().graph.outputs) {
    const DeviceTensor& tensor = find_tensor(outputs, output, model());
    values.destinations[output.name] = checked_address(tensor, output.name, model());
    if (const TensorSpec* spec = runner.device_spec(output.name))
      require_output_shape(tensor.shape, spec->shape, output.name, model());
  }
  runner.run(values, stream);

  // What is left was made by ONNX Runtime, so the device is the CPU.
  for (const auto& [name, address] : values.destinations) {
    if (const auto written = values.device.find(name); written != values.device.end() && written->second == address)
      continue;
    const Tensor& result = values.host.at(name);
    require_output_shape(outputs.at(name).shape, result.shape(), name, model());
    if (result.type() == DataType::String)
      fail_input("Cannot enqueue '{}': '{}' is text. Call run instead.", model().source, name);
    if (result.size() > 0) state_->builder->backend()->upload(address, result.data(), result.byte_size());
  }
}

void Session::run_in_place(const DeviceTensorMap& inputs,
                           const std::function<void*(const std::string&, const Shape&)>& memory_for) {
  const Graph& graph = model().graph;
  Backend& device = *state_->builder->backend();
  InputShapes shapes;
  for (const TensorSpec& input : graph.inputs)
    require_input_shape(shapes[input.name] = find_tensor(inputs, input, model()).shape, input, model());
  Runner& runner = state_->runner_for(shapes);
  Values values;
  for (const TensorSpec& input : graph.inputs) {
    const auto& [data, shape] = inputs.at(input.name);
    if (element_count(shape) == 0) {
      values.host[input.name] = Tensor(input.type, shape);
    } else if (device.uses_host_memory()) {
      values.host[input.name] = Tensor(input.type, shape, {std::shared_ptr<void>(), data});
    } else if (runner.device_spec(input.name) && is_aligned(data)) {
      values.device[input.name] = data;
    } else {
      Tensor& copy = values.host[input.name] = Tensor(input.type, shape);
      device.download(copy.data(), data, copy.byte_size());
    }
  }
  for (const TensorSpec& output : graph.outputs) {
    if (!is_computed_on_device(output.name, runner, model())) continue;
    void* const address = memory_for(output.name, runner.device_spec(output.name)->shape);
    if (address && is_aligned(address)) values.destinations[output.name] = address;
  }
  runner.run(values);
  for (const TensorSpec& output : graph.outputs) {
    const auto wanted = values.destinations.find(output.name);
    const auto written = values.device.find(output.name);
    if (wanted != values.destinations.end() && written != values.device.end() && written->second == wanted->second)
      continue;
    const Tensor& result = runner.on_host(values, output.name);
    void* const address = memory_for(output.name, result.shape());
    if (result.size() > 0) device.upload(address, result.data(), result.byte_size());
  }
  device.wait();
  runner.report_bad_index(true);
}

TensorMap Session::observe(const TensorMap& feed, const std::vector<Observer>& observers) {
  std::map<std::string, int> channel_axes;
  for (const Observer& observer : observers) channel_axes[observer.tensor] = observer.channel_axis;
  Values values{.host = checked_feed(feed, model())};
  Runner& runner = state_->runner_for(values.host);
  runner.run(values);

  TensorMap outputs;
  std::vector<Observation> observations;
  for (const TensorSpec& output : model().graph.outputs) {
    const std::string& name = output.name;
    const auto observed = channel_axes.extract(name);
    if (!observed && model().graph.other_types.contains(name)) {
      for (const std::string& entry : entries_of(values.host, name)) outputs[entry] = values.host.at(entry).clone();
    } else if (!observed) {
      const Tensor& result = runner.on_host(values, name);
      const auto given = feed.find(name);
      outputs[name] = given != feed.end() && given->second.data() == result.data() ? result.clone() : result;
    } else if (DeviceHistogram* histogram = state_->device_histogram(runner, values, name)) {
      histogram->add(values.device.at(name), runner.device_spec(name)->shape, observed.mapped());
    } else {
      observations.push_back({&state_->histograms[name], runner.on_host(values, name), observed.mapped()});
    }
  }
  if (!channel_axes.empty()) {
    fail_input("Cannot observe '{}' in '{}': it is not an output. Make it one.", channel_axes.begin()->first,
               model().source);
  }
  if (observations.empty()) return outputs;
  for_each_in_parallel(
      std::ssize(observations), resolve_threads(options().threads), [&](std::int64_t i, int /*worker*/) {
        add_to_histogram(*observations[i].histogram, observations[i].tensor, observations[i].channel_axis);
      });
  return outputs;
}

std::map<std::string, Histogram> Session::take_histograms() {
  for (const auto& [tensor, histogram] : std::exchange(state_->device_histograms, {})) {
    if (histogram) merge_histograms(state_->histograms[tensor], histogram->result());
  }
  return std::exchange(state_->histograms, {});
}

void Session::tune(const TensorMap& feed) { state_->runner_for(checked_feed(feed, model())).tune(); }

std::vector<LayerReport> Session::inspect(const TensorMap& feed) {
  Values values{.host = checked_feed(feed, model())};
  return state_->runner_for(values.host).profile(values);
}

Timing Session::bench(const TensorMap& feed, double seconds) {
  const TensorMap inputs = checked_feed(feed, model());
  Runner& runner = state_->runner_for(inputs);
  runner.tune();
  return time_runs(runner, *state_->builder->backend(), inputs, model().graph.outputs, seconds);
}

Replay Session::replay(const std::vector<TensorMap>& feeds, double seconds) {
  Replay replay = time_passes(*this, feeds, seconds);
  std::int64_t bytes = state_->runners.front().memory_bytes();
  for (const Runner& runner : state_->runners | std::views::drop(1)) bytes += runner.own_bytes();
  replay.later.memory_mb = static_cast<double>(bytes) / 1e6;
  return replay;
}

}  // namespace octile
