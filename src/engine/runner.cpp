#include "engine/runner.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/arena.h"
#include "engine/layers.h"

namespace octile {
namespace {

constexpr int kFallbackTimings = 3;
/// A shape's constants are worth keeping, above all on a GPU, and most are a few bytes.
constexpr std::size_t kMostInstances = 512;
constexpr std::int64_t kInstancesBytes = 8 << 20;

void require_indices_in_range(const Stage& stage, const TensorMap& tensors, const std::string& source) {
  for (const Step* step : stage.indexing_steps) {
    const auto [indices, lowest, highest] = index_range(*step).value();
    const std::string& tensor = stage.inputs[indices->buffer].name;
    const auto found = tensors.find(tensor);
    // Where only a part of the input holds indices, the device checks them.
    if (found == tensors.end() || distinct_elements(*indices) != found->second.size()) continue;
    for (const std::int64_t index : to_integers(found->second)) {
      if (index >= lowest && index <= highest) continue;
      fail_input(
          "Cannot run '{}': '{}' holds {}, which is out of range for the node '{}': that takes {} to {}. Check that "
          "the data was made for this model, such as with its tokenizer.",
          source, compiler::model_name({tensor}), index, step->name, lowest, highest);
    }
  }
}

}  // namespace

std::int64_t spec_bytes(const TensorSpec& spec) { return element_count(spec.shape) * element_size(spec.type); }

bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

Runner::Runner(StageList schedule, std::shared_ptr<Backend> backend)
    : backend_(std::move(backend)), schedule_(std::move(schedule)) {
  for (const Stage& stage : schedule_.stages) {
    for (const auto* ports : {&stage.inputs, &stage.outputs}) {
      for (const auto& [name, type, shape] : *ports) ports_[name] = {shape, {name, type, true, sample_shape(shape)}};
    }
  }
  const std::vector<std::int64_t> sample = schedule_.sizes ? schedule_.sizes->sample() : std::vector<std::int64_t>();
  instances_.push_front({0, sample, schedule_.varying.at(sample).value()});
}

bool Runner::resize(const InputShapes& shapes) {
  if (!schedule_.sizes) return true;
  const std::optional<std::vector<std::int64_t>> variables = schedule_.sizes->bind(shapes);
  if (!variables) return false;
  const auto known = std::ranges::find(instances_, *variables, &Instance::variables);
  if (known != instances_.end() && known->key == present_key_) return true;
  present_key_.reset();
  for (const Stage& stage : schedule_.stages) {
    if (stage.program) stage.program->resize(*variables);
  }
  if (known != instances_.end()) {
    instances_.splice(instances_.begin(), instances_, known);
  } else if (!add_instance(*variables)) {
    return false;
  }
  for (auto& [name, port] : ports_) port.spec.shape = shape_at(port.shape, *variables);
  for (const Stage& stage : schedule_.stages) {
    if (stage.program && stage.program->program().varies) stage.executable->resize(instances_.front().key);
  }
  present_key_ = instances_.front().key;
  return true;
}

bool Runner::add_instance(const std::vector<std::int64_t>& variables) {
  const auto is_refused = [&](const Step& step) { return backend_->refusal(step).has_value(); };
  for (const Stage& stage : schedule_.stages) {
    if (stage.program && std::ranges::any_of(stage.program->program().steps, is_refused)) return false;
  }
  std::optional<TensorMap> constants = schedule_.varying.at(variables);
  if (!constants) return false;
  Instance& instance = instances_.emplace_front(++last_key_, variables, *std::move(constants));
  for (const auto& [name, value] : instance.constants) instance.bytes += static_cast<std::int64_t>(value.byte_size());
  forget_old_instances();
  return true;
}

void Runner::forget_old_instances() {
  std::size_t count = 0;
  std::int64_t bytes = 0;
  instances_.remove_if([&](const Instance& instance) {
    bytes += instance.bytes;
    ++count;
    return count > 2 && !instance.captured && (count > kMostInstances || bytes > kInstancesBytes);
  });
}

void Runner::tune() {
  for (const Stage& stage : schedule_.stages) {
    if (stage.executable) schedule_.tune(*stage.executable, nullptr);
  }
}

void Runner::add_constants(Values& values) {
  for (const auto& [name, value] : schedule_.constant_outputs) values.host[name] = value.clone();
  Instance& instance = instances_.front();
  for (auto& [name, value] : instance.constants) {
    if (!ports_.contains(name)) {
      values.host[name] = value.clone();  // The caller may get it.
    } else if (backend_->uses_host_memory()) {
      if (!is_aligned(value.data())) value = value.clone();
      values.device[name] = (values.host[name] = value).data();
    } else {
      if (!instance.uploaded.contains(name)) {
        const std::shared_ptr<void> memory = backend_->allocate(value.byte_size());
        backend_->upload(memory.get(), value.data(), value.byte_size());
        instance.uploaded[name] = memory;
      }
      values.host[name] = value;
      values.device[name] = instance.uploaded[name].get();
    }
  }
}

void Runner::run(Values& values, void* stream) {
  add_constants(values);
  for (const Stage& stage : schedule_.stages) {
    if (!stage.executable) {
      run_fallback(stage, values);
      continue;
    }
    require_indices_in_range(stage, values.host, schedule_.source);
    if (stage.executable->wants_tuning()) schedule_.tune(*stage.executable, stream);
    stage.executable->run(bind(stage, values), stream);
    instances_.front().captured |= stage.executable->was_captured();
    if (backend_->uses_host_memory()) report_bad_index(true);
  }
}

void Runner::report_bad_index(bool of_this_call) {
  for (const Stage& stage : schedule_.stages) {
    const std::optional<std::int64_t> index = stage.executable ? stage.executable->take_bad_index() : std::nullopt;
    if (!index) continue;
    if (of_this_call) {
      fail_input(
          "Cannot run '{}': it has computed the index {}, which is out of range. Check that the data was made for this "
          "model, and is no longer than the model allows.",
          schedule_.source, *index);
    }
    fail_input(
        "Cannot run '{}': an earlier call on the GPU's memory gave the index {}, which is out of range, so that call's "
        "results are wrong. Check that the data was made for this model, such as with its tokenizer.",
        schedule_.source, *index);
  }
}

std::vector<LayerReport> Runner::profile(Values& values) {
  tune();
  run(values);
  std::vector<LayerReport> layers;
  for (const Stage& stage : schedule_.stages) {
    if (stage.late) {
      std::ranges::move(stage.late->inspect(values.host), std::back_inserter(layers));
      continue;
    }
    if (stage.fallback) {
      double ms = std::numeric_limits<double>::infinity();
      for (int i = 0; i < kFallbackTimings; ++i)
        ms = std::min(ms, backend_->time([&] { run_fallback(stage, values); }));
      std::ranges::move(
          describe_fallback(stage.model, values.host, schedule_.fallbacks, schedule_.fallback_options, ms),
          std::back_inserter(layers));
      continue;
    }
    const std::vector<void*> io = bind(stage, values);
    const std::vector<double> times = stage.executable->profile(io);
    for (std::size_t i = 0; LayerReport& layer : describe_kernels(*stage.program, *stage.executable))
      layers.emplace_back(std::move(layer)).ms = times.at(i++);
    stage.executable->run(io, nullptr);  // Timing kernels one by one need not leave the right results.
  }
  return layers;
}

const Tensor& Runner::on_host(Values& values, const std::string& tensor) {
  if (const auto found = values.host.find(tensor); found != values.host.end()) return found->second;
  const TensorSpec& spec = ports_.at(tensor).spec;
  Tensor& copy = values.host[tensor] = Tensor(spec.type, spec.shape);
  backend_->download(copy.data(), values.device.at(tensor), copy.byte_size());
  report_bad_index(true);
  return copy;
}

void* Runner::on_device(Values& values, const std::string& tensor) {
  if (const auto found = values.device.find(tensor); found != values.device.end()) return found->second;
  Port& port = ports_.at(tensor);
  Tensor& value = values.host.at(tensor);
  if (value.type() != port.spec.type || value.shape() != port.spec.shape) {
    fail_input(
        "Cannot run '{}': its tensor '{}' came out as {} {}, where ONNX's rules give {} {}. Export it again with "
        "explicit shapes and padding.",
        schedule_.source, tensor, type_name(value.type()), shape_text(value.shape()), type_name(port.spec.type),
        shape_text(port.spec.shape));
  }
  if (backend_->uses_host_memory()) {
    if (!is_aligned(value.data())) value = value.clone();
    return values.device[tensor] = value.data();
  }
  backend_->upload(device_memory(port), value.data(), value.byte_size());
  return values.device[tensor] = device_memory(port);
}

const TensorSpec* Runner::device_spec(const std::string& tensor) const {
  const auto found = ports_.find(tensor);
  return found == ports_.end() ? nullptr : &found->second.spec;
}

std::int64_t Runner::memory_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [name, port] : ports_) bytes += spec_bytes(port.spec);
  for (const Stage& stage : schedule_.stages) {
    if (stage.executable) bytes += stage.executable->memory_bytes();
    for (const auto& [name, value] : stage.model.graph.constants) bytes += static_cast<std::int64_t>(value.byte_size());
  }
  return bytes;
}

std::int64_t Runner::own_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [name, port] : ports_) bytes += std::max(port.capacity, spec_bytes(port.spec));
  for (const Stage& stage : schedule_.stages) bytes += stage.executable ? stage.executable->working_bytes() : 0;
  return bytes;
}

/// The addresses of a native stage's inputs and outputs.
std::vector<void*> Runner::bind(const Stage& stage, Values& values) {
  std::vector<void*> io;
  io.reserve(stage.inputs.size() + stage.outputs.size());
  for (const SizedPort& input : stage.inputs) io.push_back(on_device(values, input.name));
  for (const SizedPort& output : stage.outputs) {
    void*& address = values.device[output.name];
    if (const auto wanted = values.destinations.find(output.name); wanted != values.destinations.end()) {
      address = wanted->second;
    } else if (backend_->uses_host_memory()) {
      address = (values.host[output.name] = host_output(ports_.at(output.name))).data();
    } else {
      address = device_memory(ports_.at(output.name));
    }
    io.push_back(address);
  }
  return io;
}

void* Runner::device_memory(Port& port) {
  if (const std::int64_t bytes = spec_bytes(port.spec); !port.memory || bytes > port.capacity) {
    const std::int64_t capacity = std::exchange(port.memory, nullptr) ? with_room_to_grow(bytes) : bytes;
    port.memory = backend_->allocate(capacity);
    port.capacity = capacity;
  }
  return port.memory.get();
}

/// Fresh pages cost more than writing them does, so the last run's memory serves again once the caller has let it go.
Tensor Runner::host_output(Port& port) {
  if (port.memory.use_count() > 1) port.memory.reset();
  std::atomic_thread_fence(std::memory_order_acquire);  // Another thread may have been its last reader.
  device_memory(port);
  return {port.spec.type, port.spec.shape, port.memory};
}

void Runner::run_fallback(const Stage& stage, Values& values) {
  for (const TensorSpec& input : stage.model.graph.inputs) {
    if (ports_.contains(input.name)) on_host(values, input.name);
  }
  for (auto& [name, value] : stage.late ? stage.late->run(values.host) : stage.fallback->run(values.host)) {
    values.host[name] = std::move(value);
    values.device.erase(name);
  }
}

}  // namespace octile
