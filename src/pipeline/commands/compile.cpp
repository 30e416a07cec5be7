// `compile`: the batches go to a temporary folder, the quantize job turns them into a calibration cache, and a second
// job turns the cache into the model. So an engine is the same whether its cache is fresh or reused.

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/child.h"
#include "core/error.h"
#include "core/files.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "core/text.h"
#include "data/inputs.h"
#include "data/numpy.h"
#include "engine/session.h"
#include "graph/onnx_io.h"
#include "graph/quantized.h"
#include "octile/calibrator.h"
#include "octile/quantize.h"
#include "pipeline/outputs.h"
#include "pipeline/samples.h"
#include "targets/calibration_cache.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = (fs::temp_directory_path() / "octile-XXXXXX").string();
    if (!::mkdtemp(name.data())) fail_machine("Cannot make the folder '{}'. Set TMPDIR to a writable one.", name);
    path_ = name;
    guard_.emplace(R"(rm -rf -- "$1")", std::vector{name});
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path operator/(const char* name) const { return path_ / name; }

 private:
  fs::path path_;
  std::optional<DeathGuard> guard_;
};

class FunctionCalibrator final : public Int8Calibrator {
 public:
  FunctionCalibrator(std::function<void(const BatchConsumer&)> feed, CalibratorOptions options)
      : feed_(std::move(feed)), options_(std::move(options)) {}

  void feed(const std::vector<TensorSpec>& /*inputs*/, const BatchConsumer& consume) override { feed_(consume); }
  CalibrationAlgorithm algorithm() override { return options_.algorithm; }
  std::string read_cache() override {
    return options_.use_cache && fs::exists(options_.cache) ? cache_text(load_cache(options_.cache)) : "";
  }
  void write_cache(const std::string& text) override {
    if (!options_.cache.empty()) write_file(options_.cache, text);
  }
  fs::path cache_file() override { return options_.cache; }

 private:
  std::function<void(const BatchConsumer&)> feed_;
  CalibratorOptions options_;
};

DataOptions shapes_for(const Model& model, const CompileSettings& settings) {
  const std::vector<TensorSpec>& inputs = model.graph.inputs;
  DataOptions options;
  if (!settings.input_shapes.empty() && settings.input_shapes.size() != inputs.size()) {
    fail_input("The settings have {} for the inputs {}. Give one for each.",
               counted(std::ssize(settings.input_shapes), "shape"), specs_text(inputs));
  }
  for (std::size_t i = 0; i < settings.input_shapes.size(); ++i)
    options.shapes[inputs[i].name] = settings.input_shapes[i];
  return options;
}

std::vector<TensorSpec> static_inputs(const Model& model, const DataOptions& shapes) {
  std::vector<TensorSpec> specs;
  for (const Input& input : describe_inputs(model.graph.inputs, shapes)) {
    if (!is_static(input.spec)) {
      fail_input("The input {} has no fixed shape. Give it in CompileSettings::input_shapes.",
                 specs_text({input.spec}));
    }
    specs.push_back(input.spec);
  }
  return specs;
}

Tensor row_of(const Tensor& batch, std::int64_t row) {
  Shape shape = batch.shape();
  const std::size_t size = batch.byte_size() / std::exchange(shape[0], 1);
  return Tensor::copy_of(batch.type(), shape, {static_cast<const std::byte*>(batch.data()) + row * size, size});
}

/// How many samples a batch holds, if it can be cut along the first axis of each input that has a batch axis; else 1.
std::int64_t rows_of(const std::vector<Tensor>& batch, const std::vector<Input>& inputs) {
  std::int64_t rows = 0;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (inputs[i].batch_axis < 0) continue;
    const Shape& shape = batch[i].shape();
    if (inputs[i].batch_axis > 0 || shape.size() != inputs[i].spec.shape.size()) return 1;
    if (rows > 0 && shape[0] != rows) return 1;
    rows = shape[0];
  }
  return std::max<std::int64_t>(rows, 1);
}

/// One file for each sample, so that the calibrator's batch size need not be the model's. Returns a hash that depends
/// on neither their order nor their batches; nothing if there are none.
std::optional<std::uint64_t> save_samples(Int8Calibrator& calibrator, const Model& model, const DataOptions& shapes,
                                          const fs::path& folder) {
  const std::vector<Input> inputs = describe_inputs(model.graph.inputs);
  fs::create_directory(folder);
  std::int64_t count = 0;
  std::uint64_t hash = 0;
  calibrator.feed(static_inputs(model, shapes), [&](const std::vector<Tensor>& batch) {
    if (batch.size() != inputs.size()) {
      fail_input("The calibrator gave {} for the inputs {}. Give one for each.", counted(std::ssize(batch), "tensor"),
                 specs_text(model.graph.inputs));
    }
    const std::int64_t rows = rows_of(batch, inputs);
    for (std::int64_t row = 0; row < rows; ++row, ++count) {
      TensorMap feed;
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const Tensor part = rows > 1 && inputs[i].batch_axis == 0 ? row_of(batch[i], row) : batch[i];
        feed[inputs[i].spec.name] = fit_to_input(part, inputs[i], formatted("the calibrator's sample {}", count));
      }
      hash += hash_tensors(feed);
      save_npz(feed, folder / formatted("{}.npz", count));
    }
  });
  return count > 0 ? std::optional(hash) : std::nullopt;
}

void choose_algorithm(CalibrationAlgorithm algorithm, QuantizeOptions& options) {
  constexpr std::array<std::pair<const char*, const char*>, 5> kChoices{{{"trt:legacy", "percentile"},
                                                                         {"trt:entropy", "entropy"},
                                                                         {"trt:entropy2", "entropy"},
                                                                         {"trt:minmax", "minmax"},
                                                                         {"trt:entropy2", "auto"}}};
  const auto number = static_cast<std::size_t>(algorithm);
  if (number >= kChoices.size()) fail_input("There is no calibration algorithm {}. Choose from 0 to 4.", number);
  options.target = formatted("{},all", kChoices[number].first);  // As TensorRT's own caches have.
  options.calibrator = kChoices[number].second;
}

void quantize_or_fail(const fs::path& model, const fs::path& output, const QuantizeOptions& options) {
  const QuantizeResult result = quantize(model, output, options);
  if (!result.passed) fail_input("Cannot compile the model in INT8. {}", joined(result.warnings, " "));
}

/// Returns the cache's file.
fs::path calibrate(const fs::path& model, QuantizeOptions options, Int8Calibrator& calibrator, std::uint64_t samples,
                   const TemporaryFolder& folder) {
  choose_algorithm(calibrator.algorithm(), options);
  quantize_or_fail(model, folder / "trt.onnx", options);
  fs::path cache = folder / "trt.calibration.cache";
  FileSet files;
  calibrator.write_cache(cache_text(load_cache(cache)));
  CacheOrigin origin = load_origin(cache).value();
  origin.samples = samples;
  if (!calibrator.cache_file().empty()) save_origin(origin, calibrator.cache_file());
  files.publish();
  return cache;
}

fs::path quantized_file(const fs::path& file, const Model& model, const CompileSettings& settings,
                        const TemporaryFolder& folder) {
  Int8Calibrator& calibrator = *settings.calibrator;
  QuantizeOptions options{.engine = settings.engine, .effort = Effort::Fast, .keep_float = settings.keep_float};
  options.report = false;
  fs::path cache = calibrator.cache_file();
  const std::string text = calibrator.read_cache();
  const std::optional<CacheOrigin> origin = text.empty() || cache.empty() ? std::nullopt : load_origin(cache);
  const bool knows_samples = origin && origin->samples;
  std::optional<std::uint64_t> samples;
  if (text.empty() && !cache.empty()) check_outputs({cache, origin_file(cache)}, {file, settings.engine});
  if (text.empty() || knows_samples)
    samples = save_samples(calibrator, model, shapes_for(model, settings), folder / "samples");
  if (text.empty() && !samples)
    fail_input("The calibrator gave neither a batch nor a cache. Give it a few hundred samples.");
  if (samples && (!knows_samples || samples != origin->samples)) {
    options.data.path = folder / "samples";
    cache = calibrate(file, options, calibrator, *samples, folder);
  } else {
    options.data = shapes_for(model, settings);
    if (cache.empty()) write_file(cache = folder / "read_cache()", text);
  }
  options.from_cache = cache;
  quantize_or_fail(file, folder / "int8.onnx", options);
  return folder / "int8.onnx";
}

Model model_of(const std::vector<ChainedLayer>& layers, const CompileSettings& settings) {
  if (layers.empty() || settings.input_shapes.size() != 1 || settings.input_shapes[0].empty()) {
    fail_input("Cannot compile a chain of layers without a layer and one input shape. Set input_shapes.");
  }
  Model model{.graph = {.name = "chain"}, .opsets = {{"", 17}}, .ir_version = 8};
  Graph& graph = model.graph;
  TensorSpec& input = graph.inputs.emplace_back(TensorSpec{"input", DataType::Float32, true, settings.input_shapes[0]});
  input.shape[0] = -1;
  input.dim_names.resize(input.shape.size());
  input.dim_names[0] = "batch";
  std::string tensor = input.name;
  for (const ChainedLayer& layer : layers) {
    Node node{.name = formatted("{}_{}", layer.op, graph.nodes.size()), .op = layer.op, .inputs = {tensor}};
    for (const Tensor& constant : layer.constants) {
      graph.constants[node.inputs.emplace_back(formatted("{}_input{}", node.name, node.inputs.size()))] = constant;
    }
    for (const auto& [key, value] : layer.attributes) {
      node.attributes[key] = std::visit([](const auto& held) { return Attribute(held); }, value);
    }
    tensor = node.outputs.emplace_back(&layer == &layers.back() ? "output" : node.name + "_output");
    graph.nodes.push_back(std::move(node));
  }
  graph.outputs = {{tensor, DataType::Float32}};
  infer_shapes(model);
  if (const TensorSpec* inferred = graph.spec(tensor)) graph.outputs = {*inferred};
  return model;
}

}  // namespace

std::unique_ptr<Int8Calibrator> make_int8_calibrator(std::function<void(const BatchConsumer&)> feed,
                                                     const CalibratorOptions& options) {
  return std::make_unique<FunctionCalibrator>(std::move(feed), options);
}

std::unique_ptr<Int8Calibrator> make_int8_cache_calibrator(const fs::path& cache) {
  load_cache(cache);
  return make_int8_calibrator([](const BatchConsumer&) {}, {.cache = cache, .use_cache = true});
}

Engine compile(const fs::path& model, const CompileSettings& settings) {
  const Model original = load_model(model);
  const DataOptions shapes = shapes_for(original, settings);
  static_inputs(original, shapes);
  const bool quantizes = settings.precision == Precision::Int8 && !is_quantized(original.graph);
  if (quantizes && !settings.calibrator) {
    fail_input("Cannot compile '{}' in INT8: it is a float model. Set CompileSettings::calibrator.", model.string());
  }
  const TemporaryFolder folder;
  const fs::path file = quantizes ? quantized_file(model, original, settings, folder) : model;

  EngineOptions options = settings.engine;
  if (settings.precision != Precision::Int8) {
    options.float_precision = settings.precision == Precision::Fp16 ? FloatPrecision::Fp16 : FloatPrecision::Fp32;
  }
  const TensorMap feed = example_feed(shapes, original, 0);
  if (settings.workspace_limit > 0) {
    const double needed_mb = Session(load_model(file), options).bench(feed, 0).memory_mb;
    if (const double limit_mb = static_cast<double>(settings.workspace_limit) / 1e6; needed_mb > limit_mb) {
      fail_input("The engine needs {:.3g} MB, over the workspace limit of {:.3g} MB. Raise it, or use a smaller batch.",
                 needed_mb, limit_mb);
    }
  }
  Engine engine(file, options);
  engine.run(feed);
  return engine;
}

Engine compile(const std::vector<ChainedLayer>& layers, const CompileSettings& settings) {
  const TemporaryFolder folder;
  save_model(model_of(layers, settings), folder / "network.onnx");
  return compile(folder / "network.onnx", settings);
}

}  // namespace octile
