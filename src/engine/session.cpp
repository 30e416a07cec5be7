#include "engine/session.h"

#include <utility>

#include "core/error.h"
#include "engine/devices.h"
#include "engine/ort/ort_session.h"

namespace octile {

struct Session::State {
  Model model;
  EngineOptions options;
  std::shared_ptr<Backend> backend;
  std::shared_ptr<OrtSession> fallback;
  std::map<std::string, Histogram> histograms;
};

double int8_mac_share(const std::vector<LayerReport>& layers) {
  double all = 0;
  double int8 = 0;
  for (const LayerReport& layer : layers) {
    all += static_cast<double>(layer.multiply_adds);
    if (layer.precision == "int8") int8 += static_cast<double>(layer.multiply_adds);
  }
  return all > 0 ? int8 / all : 0;
}

Session::Session(Model model, const EngineOptions& options, KernelChoices /*choices*/)
    : state_(new State{std::move(model), options, open_backend(options)}) {
  state_->fallback = std::make_shared<OrtSession>(
      state_->model, OrtOptions{.threads = options.threads, .operator_libraries = options.operator_libraries});
}
Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::Session(Session&&) noexcept = default;
Session& Session::operator=(Session&&) noexcept = default;
Session::~Session() = default;

Session Session::new_context() const {
  return Session(std::make_unique<State>(State{state_->model, state_->options, state_->backend, state_->fallback}));
}

const Model& Session::model() const { return state_->model; }
const EngineOptions& Session::options() const { return state_->options; }
KernelChoices Session::kernel_choices() const { return {}; }
std::string Session::device_description() const { return state_->backend->description(); }
bool Session::on_gpu() const { return !state_->backend->uses_host_memory(); }

TensorMap Session::run(const TensorMap& feed) { return state_->fallback->run(feed); }

void Session::enqueue(const DeviceTensorMap& /*inputs*/, const DeviceTensorMap& /*outputs*/, void* /*stream*/) {
  fail_input("Cannot enqueue '{}': it runs in ONNX Runtime. Call run instead.", state_->model.source);
}

TensorMap Session::observe(const TensorMap& feed, const std::vector<Observer>& observers) {
  TensorMap outputs = run(feed);
  for (const Observer& observer : observers) {
    add_to_histogram(state_->histograms[observer.tensor], outputs.at(observer.tensor), observer.channel_axis);
    outputs.erase(observer.tensor);
  }
  return outputs;
}

std::map<std::string, Histogram> Session::take_histograms() { return std::exchange(state_->histograms, {}); }

std::vector<LayerReport> Session::inspect(const TensorMap& feed) {
  const double ms = state_->backend->time([&] { run(feed); });
  return {{.name = "model", .kernel = "onnxruntime", .precision = "fp32", .ms = ms, .fallback = true}};
}

Timing Session::bench(const TensorMap& feed, double /*seconds*/) {
  run(feed);
  const double ms = state_->backend->time([&] { run(feed); });
  return {.median_ms = ms, .p99_ms = ms, .runs = 1};
}

}  // namespace octile
