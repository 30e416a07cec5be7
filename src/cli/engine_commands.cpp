// The commands that need only the shapes of a model's inputs.

#include <algorithm>
#include <filesystem>
#include <set>

#include "analysis/trtexec.h"
#include "cli/commands.h"
#include "cli/common_flags.h"
#include "cli/results.h"
#include "core/files.h"
#include "core/log.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "core/text.h"
#include "data/batches.h"
#include "data/inputs.h"
#include "engine/engine_file.h"
#include "graph/model_files.h"
#include "graph/quantized.h"
#include "pipeline/outputs.h"
#include "pipeline/publication.h"
#include "pipeline/samples.h"

namespace octile::cli {
namespace {

/// What `build`, `bench` and `inspect` have in common.
struct EngineRequest {
  std::filesystem::path model;
  DataChoice data;
  EngineOptions engine;
  std::int64_t batch = 0;
  bool json = false;

  [[nodiscard]] bool parse(const Invocation& invocation, std::vector<Flag> own) {
    own.insert(own.begin(), model_flag(model));
    own.push_back(batch_flag(batch));
    return parse_flags(invocation, {{"Options", own},
                                    data_flags(data, DataUse::RandomByDefault),
                                    preprocessing_flags(data.options),
                                    engine_flags(engine),
                                    message_flags(json)});
  }

  void check_output(const std::filesystem::path& output, const std::filesystem::path& other_input = {}) const {
    check_outputs({output}, {model, engine, {data.options}, {other_input}});
  }

  [[nodiscard]] Session open() const {
    Session session = open_session(model, engine);
    if (engine.float_precision == FloatPrecision::Fp16 && !session.on_gpu()) {
      warn("FP16 takes effect only on a GPU. On the CPU, float layers compute in FP32.");
    }
    return session;
  }

  /// Real samples have their own sizes; random ones take the top of each range.
  [[nodiscard]] TensorMap feed(const Session& session) const {
    return example_feed(data.options.path.empty() ? data.at_highest() : data.options, session.model(), batch);
  }
};

Shapes shapes_of(const TensorMap& feed) {
  Shapes shapes;
  for (const auto& [name, tensor] : feed) shapes[name] = tensor.shape();
  return shapes;
}

/// The precision of the engine, which must be the one that was `asked` for, if any.
std::string confirm_precision(const Session& session, const std::string& asked) {
  const Model& model = session.model();
  const bool quantized = is_quantized(model.graph);
  if (asked == "int8" && !quantized) {
    fail_input("Cannot build '{}' in INT8: it is a float model. Run 'octile quantize' on it first.", model.source);
  }
  if (quantized && asked.starts_with("fp")) {
    fail_input(
        "Cannot build '{0}' in {1}: it is quantized. Build the float model, or give --float {1} for the layers "
        "that are not INT8.",
        model.source, asked);
  }
  return quantized ? "int8" : session.options().float_precision == FloatPrecision::Fp16 ? "fp16" : "fp32";
}

/// Runs the shapes that were asked for. A range is covered by doubling from its low end.
std::vector<Shapes> tune(Session& session, const EngineRequest& request) {
  const DataChoice& data = request.data;
  const DataOptions last = data.options.path.empty() ? data.at_highest() : data.options;
  std::vector<DataOptions> steps;
  for (int doublings = 0; data.options.path.empty(); ++doublings) {
    DataOptions step = data.at_step(doublings);
    if (step.shapes == last.shapes && step.dims == last.dims) break;
    steps.push_back(std::move(step));
  }
  steps.push_back(last);

  std::vector<Shapes> tuned;
  Progress progress("Tuning", std::ssize(steps));
  for (const DataOptions& step : steps) {
    const TensorMap feed = example_feed(step, session.model(), request.batch);
    session.tune(feed);
    session.run(feed);
    tuned.push_back(shapes_of(feed));
    progress.advance();
  }
  return tuned;
}

/// Sizes that nobody gave are guesses, which the model need not accept. Its engine then tunes when it first runs.
std::vector<Shapes> tune_if_possible(Session& session, const EngineRequest& request) {
  const std::vector<Input> inputs = describe_inputs(session.model().graph.inputs, request.data.at_highest());
  const bool sizes_are_open = std::ranges::any_of(inputs, [](Input input) {
    if (input.spec.has_rank && input.batch_axis >= 0) input.spec.shape[input.batch_axis] = 1;
    return !is_static(input.spec);
  });
  try {
    return tune(session, request);
  } catch (const Error& error) {
    const bool guessed = sizes_are_open && request.data.options.path.empty();
    if (!guessed || error.kind() != Error::Kind::BadInput || !request.engine.allow_fallback) throw;
    warn("The engine is not tuned. {}", error.what());
    return {};
  }
}

ReplayReport replay_data(const EngineRequest& request, double seconds) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 31;  // They are all read first, so that reading is not timed.
  if (request.data.options.path.empty()) fail_input("--replay needs samples to replay. Give them with --data.");
  Session session = request.open();
  const Graph& graph = session.model().graph;
  const Dataset dataset = open_samples(request.data.options, session.model(), request.engine);
  ReplayReport report{session.device_description()};
  std::vector<TensorMap> feeds;
  std::set<Shapes> shapes;
  std::size_t bytes = 0;
  for_each_batch(dataset, graph.inputs, std::max<std::int64_t>(request.batch, 1), request.engine.threads,
                 [&](const Batch& batch) {
                   for (const auto& [name, tensor] : feeds.emplace_back(batch.feed)) bytes += tensor.byte_size();
                   if (bytes > kMostBytes)
                     fail_input("Cannot replay more than 2 GiB of inputs. Take fewer with --samples.");
                   shapes.insert(shapes_of(batch.feed));
                   report.samples += samples_in(batch.feed, graph);
                 });
  report.shapes = std::ssize(shapes);
  report.replay = session.replay(feeds, seconds);
  return report;
}

InspectReport inspect_model(const EngineRequest& request) {
  Session session = request.open();
  const TensorMap feed = request.feed(session);
  InspectReport report{session.device_description(), shapes_of(feed), session.inspect(feed)};
  report.roofline = measure_roofline(session, report.layers);
  return report;
}

InspectReport inspect_tensorrt(const std::filesystem::path& layers, const std::filesystem::path& profile) {
  TrtexecEngine engine = read_trtexec(profile.empty() ? std::vector{layers} : std::vector{layers, profile});
  if (!engine.detailed) {
    warn(
        "Only the layers' names are known. Build the engine with --profilingVerbosity=detailed, and give the file "
        "of --exportLayerInfo.");
  }
  return {.device = "TensorRT", .layers = std::move(engine.layers), .timed = engine.timed};
}

}  // namespace

ExitStatus build_command(const Invocation& invocation) {
  EngineRequest request;
  std::filesystem::path output;
  std::string precision;
  const auto set_precision = [&](const std::string& value) {
    choice_of(value, {"fp32", "fp16", "int8"});
    precision = lower_case(value);
  };
  if (!request.parse(invocation,
                     {output_flag(output, ".engine", "The engine file"),
                      {"--precision", "TYPE", "fp32, fp16, or int8 for a quantized model (default: the model's)",
                       set_precision}})) {
    return ExitStatus::Done;
  }
  if (precision.starts_with("fp")) {
    const FloatPrecision wanted = precision == "fp16" ? FloatPrecision::Fp16 : FloatPrecision::Fp32;
    if (request.engine.float_precision != FloatPrecision::Auto && request.engine.float_precision != wanted) {
      fail_input("--precision {} and --float disagree. Give only --precision for a float model.", precision);
    }
    request.engine.float_precision = wanted;
  }
  request.check_output(output);
  Session session = request.open();
  const BuildReport report{output, session.device_description(), confirm_precision(session, precision),
                           tune_if_possible(session, request)};
  FileSet files;
  save_engine(session, output);
  for (const std::string& warning : publish(files, {.output = output, .inputs = model_files(request.model)}))
    warn("{}", warning);
  print_report(report, request.json);
  return ExitStatus::Done;
}

ExitStatus bench_command(const Invocation& invocation) {
  EngineRequest request;
  double seconds = 2;
  const auto set_seconds = [&](const std::string& value) {
    seconds = parse_number(value).value_or(0);
    if (seconds <= 0) throw BadValue{"a number above 0"};
  };
  bool replay = false;
  if (!request.parse(invocation, {{"--seconds", "X", "How long to measure (default: 2)", set_seconds},
                                  {"--replay", "", "Run all of --data in order, at its own shapes",
                                   [&](const std::string&) { replay = true; }}})) {
    return ExitStatus::Done;
  }
  if (replay) {
    print_report(replay_data(request, seconds), request.json);
    return ExitStatus::Done;
  }
  Session session = request.open();
  const TensorMap feed = request.feed(session);
  const std::int64_t rows = samples_in(feed, session.model().graph);
  print_report(BenchReport{session.device_description(), shapes_of(feed), rows, session.bench(feed, seconds)},
               request.json);
  return ExitStatus::Done;
}

ExitStatus inspect_command(const Invocation& invocation) {
  EngineRequest request;
  std::filesystem::path trace;
  std::filesystem::path profile;
  if (!request.parse(invocation, {{"--trace", "FILE", "Also write the layers as a Chrome trace", store(trace)},
                                  {"--profile", "FILE", "If MODEL is the layer information from trtexec: its profile",
                                   store(profile)}})) {
    return ExitStatus::Done;
  }
  if (!trace.empty()) request.check_output(trace, profile);
  const bool is_tensorrt = lower_case(request.model.extension().string()) == ".json";
  if (!is_tensorrt && !profile.empty()) {
    fail_input("--profile goes with the .json file of trtexec's --exportLayerInfo, not with '{}'.",
               request.model.string());
  }
  const InspectReport report = is_tensorrt ? inspect_tensorrt(request.model, profile) : inspect_model(request);
  if (!trace.empty()) {
    if (!report.timed) fail_input("Cannot write a trace without times. Give trtexec's profile with --profile.");
    write_file(trace, as_trace(report));
  }
  print_report(report, request.json);
  return ExitStatus::Done;
}

}  // namespace octile::cli
