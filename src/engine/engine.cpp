#include "octile/engine.h"

#include "engine/engine_file.h"
#include "engine/session.h"

namespace octile {

Engine::Engine(const std::filesystem::path& file, const EngineOptions& options)
    : session_(std::make_unique<Session>(open_session(file, options))) {}
Engine::Engine(std::unique_ptr<Session> session) : session_(std::move(session)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const std::vector<TensorSpec>& Engine::inputs() const { return session_->model().graph.inputs; }

const std::vector<TensorSpec>& Engine::outputs() const { return session_->model().graph.outputs; }

std::string Engine::device() const { return session_->device(); }

std::optional<ShapeMap> Engine::output_shapes(const ShapeMap& input_shapes) {
  return session_->output_shapes(input_shapes);
}

TensorMap Engine::run(const TensorMap& inputs) { return session_->run(inputs); }

void Engine::enqueue(const DeviceTensorMap& inputs, const DeviceTensorMap& outputs, void* stream) {
  session_->enqueue(inputs, outputs, stream);
}

Engine Engine::new_context() const { return Engine(std::make_unique<Session>(session_->new_context())); }

void Engine::save(const std::filesystem::path& file) const { save_engine(*session_, file); }

}  // namespace octile
