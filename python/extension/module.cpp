// What the Python package needs of the engine. It is private: python/octile/_engine.py is its public face, and keeps
// two threads from using one session at once.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <exception>

#include "arrays.h"
#include "core/error.h"
#include "core/tensors.h"
#include "data/inputs.h"
#include "engine/engine_file.h"
#include "engine/runner.h"
#include "generation/decoder.h"
#include "generation/export.h"
#include "octile/generator.h"

namespace octile::python {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;
using Arrays = std::map<std::string, Array>;

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const bool bad_input = error.kind() == Error::Kind::BadInput;
    const nb::object type = nb::module_::import_("octile._errors").attr(bad_input ? "InputError" : "MachineError");
    // Names from a model or a file system need not be UTF-8.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

EngineOptions engine_options(const std::string& device, int threads, const std::string& kernels,
                             FloatPrecision float_precision, bool strict, const std::vector<Path>& operator_libraries) {
  return {device, threads, float_precision, kernels, !strict, operator_libraries};
}

Generator open_generator(const Path& model, const EngineOptions& engine, std::int64_t context, int cache_bits) {
  return Generator(model, {engine, context, cache_bits});
}

void start(Generator& generator, const std::vector<Tokens>& tokens, const std::vector<Array>& sources,
           const GenerationOptions& options) {
  std::vector<Prompt> prompts;
  prompts.reserve(tokens.size());
  for (const Tokens& own : tokens)
    prompts.push_back({own, sources.empty() ? Tensor() : borrow(sources.at(prompts.size()), "the encoder's input")});
  const nb::gil_scoped_release unlocked;
  generator.start(prompts, options);
}

/// Samples with too few `arrays` for a decoder's inputs are its tokens, or what its encoder takes.
std::vector<Input> model_inputs(const Path& file, const std::vector<std::string>& fed,
                                std::optional<std::size_t> arrays) {
  const std::set<std::string> names(fed.begin(), fed.end());
  Model model = read_model_file(find_decoder_file(file), names).model;
  const auto is_fed = [&](const TensorSpec& input) { return is_float(input.type) && names.contains(input.name); };
  if (!arrays || *arrays >= model.graph.inputs.size() || !is_decoder(model.graph) ||
      std::ranges::any_of(model.graph.inputs, is_fed))
    return describe_inputs(model.graph.inputs);
  return describe_inputs(sample_inputs(complete_export(std::move(model)), names));
}

std::map<std::string, NumpyArray> run(Session& session, const Arrays& inputs) {
  TensorMap feed;
  for (const auto& [name, array] : inputs) feed[name] = borrow(array, name);
  TensorMap results;
  {
    const nb::gil_scoped_release unlocked;
    results = session.run(feed);
  }
  std::map<std::string, NumpyArray> outputs;
  for (const auto& [name, tensor] : results) outputs[name] = to_numpy(tensor, name);
  return outputs;
}

/// An address says nothing of the type or the strides, so the session cannot check those.
DeviceTensorMap in_place(const Session& session, const Arrays& arrays, const std::vector<TensorSpec>& specs) {
  DeviceTensorMap tensors;
  for (const auto& [name, array] : arrays) {
    tensors[name] = {const_cast<void*>(array.data()), shape_of(array)};
    const auto spec = std::ranges::find(specs, name, &TensorSpec::name);
    if (spec == specs.end()) continue;
    if (type_of(array) != spec->type) {
      fail_input("Cannot run '{}': its '{}' is {}, not {}. Convert the tensor.", session.model().source, name,
                 type_name(spec->type), type_name(type_of(array)));
    }
    if (device_of(array) != session.device()) {
      fail_input("Cannot run '{}': it is on {}, but '{}' is on {}. Move the tensor, or open the engine on its device.",
                 session.model().source, session.device(), name, device_of(array));
    }
    if (!is_dense(array))
      fail_input("Cannot run '{}': '{}' is not contiguous. Copy it first.", session.model().source, name);
  }
  return tensors;
}

void enqueue(Session& session, const Arrays& inputs, const std::map<std::string, nb::ndarray<>>& writable,
             std::uintptr_t stream) {
  Arrays outputs;
  for (const auto& [name, array] : writable) outputs[name] = Array(array);
  const DeviceTensorMap from = in_place(session, inputs, session.model().graph.inputs);
  const DeviceTensorMap to = in_place(session, outputs, session.model().graph.outputs);
  const nb::gil_scoped_release unlocked;
  session.enqueue(from, to, reinterpret_cast<void*>(stream));  // NOLINT(performance-no-int-to-ptr)
}

int gpu_of(const Session& session) { return std::stoi(session.device().substr(std::string_view("cuda:").size())); }

ExportedArray allocate(const Session& session, const TensorSpec& spec, const Shape& shape) {
  const std::int64_t bytes = element_count(shape) * element_size(spec.type);
  return export_from_gpu(session.backend()->allocate(bytes), spec.type, shape, gpu_of(session));
}

ExportedArray upload(const Session& session, const Array& array) {
  const Tensor tensor = borrow(array, "an array");
  const std::shared_ptr<void> memory = session.backend()->allocate(tensor.byte_size());
  session.backend()->upload(memory.get(), tensor.data(), tensor.byte_size());
  return export_from_gpu(memory, tensor.type(), tensor.shape(), gpu_of(session));
}

NumpyArray download(const Session& session, const std::string& name, const Array& array) {
  in_place(session, {{name, array}}, {{.name = name, .type = type_of(array)}});
  Tensor copy(type_of(array), shape_of(array));
  session.backend()->download(copy.data(), array.data(), copy.byte_size());
  return to_numpy(copy, name);
}

}  // namespace
}  // namespace octile::python

NB_MODULE(_engine, module) {
  using namespace octile;
  using namespace octile::python;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  // Engines and arrays that a script still holds when it ends are no leak worth a message.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);

  nb::enum_<FloatPrecision>(module, "FloatPrecision")
      .value("auto", FloatPrecision::Auto)
      .value("fp32", FloatPrecision::Fp32)
      .value("fp16", FloatPrecision::Fp16);

  nb::class_<TensorSpec>(module, "Spec")
      .def_ro("name", &TensorSpec::name)
      .def_prop_ro("type", [](const TensorSpec& spec) { return type_name(spec.type); })
      .def_ro("has_rank", &TensorSpec::has_rank)
      .def_ro("shape", &TensorSpec::shape)
      .def_ro("dim_names", &TensorSpec::dim_names);

  nb::class_<Input>(module, "Input").def_ro("spec", &Input::spec).def_ro("batch_axis", &Input::batch_axis);

  nb::class_<Session>(module, "Session")
      .def_prop_ro("inputs", [](const Session& session) { return session.model().graph.inputs; })
      .def_prop_ro("outputs", [](const Session& session) { return session.model().graph.outputs; })
      .def_prop_ro("device", &Session::device)
      .def("new_context", &Session::new_context, Unlocked())
      .def("save", save_engine, Unlocked())
      .def("output_shapes", &Session::output_shapes, Unlocked())
      .def("run", run)
      .def("enqueue", enqueue)
      .def("allocate", allocate)
      .def("upload", upload)
      .def("download", download)
      .def("wait", [](const Session& session) { session.backend()->time([] {}); }, Unlocked());

  nb::class_<GenerationOptions>(module, "GenerationOptions")
      .def(nb::init<std::int64_t, float, std::int64_t, float, std::optional<std::uint64_t>, std::optional<Tokens>,
                    std::optional<Tokens>, std::optional<Tokens>>());
  nb::class_<NewToken>(module, "NewToken").def_ro("sequence", &NewToken::sequence).def_ro("token", &NewToken::token);
  nb::class_<Generator>(module, "Generator")
      .def_prop_ro("device", &Generator::device)
      .def_prop_ro("context", &Generator::context)
      .def_prop_ro("source", &Generator::source)
      .def("start", start)
      .def("next", &Generator::next, Unlocked());

  const nb::class_<EngineOptions> options(module, "EngineOptions");
  module.def("engine_options", engine_options);
  module.def(
      "open", [](const Path& file, const EngineOptions& given) { return open_session(file, given); }, Unlocked());
  module.def("open_generator", open_generator, Unlocked());
  module.def("model_inputs", model_inputs, Unlocked());
  module.def("fits_in_place", [](const Array& array) { return is_dense(array) && is_aligned(array.data()); });
  module.def("shape_of", shape_of);
}
