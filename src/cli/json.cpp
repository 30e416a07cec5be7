// The results as JSON. Scripts rely on these keys: add, but never rename or remove.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "analysis/speed.h"
#include "cli/results.h"
#include "cli/training_results.h"

namespace octile::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Names from a model or a file system need not be UTF-8.
std::string dumped(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

/// JSON has no infinity, and a script that compares numbers should get one.
double finite_db(double decibels) { return std::clamp(decibels, -999.0, 999.0); }

template <typename Output>
Json distances(const std::vector<Output>& outputs) {
  Json json = Json::object();
  for (const Output& output : outputs)
    json[output.name] = {{"cosine", output.cosine}, {"sqnr_db", finite_db(output.sqnr_db)}};
  return json;
}

template <typename Value, typename Field>
Json field_or_null(const std::optional<Value>& value, Field field) {
  return value ? Json((*value).*field) : Json();
}

Json evaluation_json(const Evaluation& evaluation) {
  const std::optional<Estimate>& difference = evaluation.top1_difference;
  return {{"samples", evaluation.samples},
          {"top1", field_or_null(evaluation.accuracy, &ClassAccuracy::top1)},
          {"top5", field_or_null(evaluation.accuracy, &ClassAccuracy::top5)},
          {"reference_top1", field_or_null(evaluation.reference_accuracy, &ClassAccuracy::top1)},
          {"reference_top5", field_or_null(evaluation.reference_accuracy, &ClassAccuracy::top5)},
          {"top1_difference", field_or_null(difference, &Estimate::value)},
          {"top1_difference_interval", difference ? Json::array({difference->low, difference->high}) : Json()},
          {"agreement", evaluation.agreement ? Json(*evaluation.agreement) : Json()},
          {"outputs", distances(evaluation.outputs)}};
}

Json findings_json(const std::vector<Finding>& findings) {
  Json json = Json::array();
  for (const Finding& finding : findings) {
    json.push_back({{"rule", finding.rule},
                    {"severity", severity_name(finding.severity)},
                    {"node", finding.node},
                    {"message", finding.message}});
  }
  return json;
}

Json budget_json(const BudgetResult& budget) {
  return {{"met", budget.met},           {"metric", budget.metric},
          {"max_drop", budget.max_drop}, {"drop", std::isinf(budget.drop) ? finite_db(budget.drop) : budget.drop},
          {"samples", budget.samples},   {"evaluations", budget.evaluations},
          {"summary", budget.summary}};
}

Json tuning_json(const TuningResult& tuning) {
  return {{"device", tuning.device},   {"float_engine", tuning.float_engine}, {"float_ms", tuning.float_ms},
          {"int8_ms", tuning.int8_ms}, {"chosen_ms", tuning.chosen_ms},       {"flags", tuning.flags},
          {"summary", tuning.summary}};
}

Json layer_json(const InspectReport& report, std::size_t position) {
  const LayerReport& layer = report.layers[position];
  const std::optional<RooflinePlace> place = place_under(report.roofline, layer);
  return {{"name", layer.name},
          {"nodes", layer.nodes},
          {"kernel", layer.kernel},
          {"input_precision", layer.input_precision},
          {"precision", layer.precision},
          {"output_precision", layer.output_precision},
          {"layout", layer.layout},
          {"ms", report.timed && is_timed_alone(report.layers, position) ? Json(layer.ms) : Json()},
          {"multiply_adds", layer.multiply_adds},
          {"bytes", layer.bytes},
          {"roofline_share", field_or_null(place, &RooflinePlace::share)},
          {"bound", place ? Json(place->compute_bound ? "compute" : "memory") : Json()},
          {"conversion", layer.converts},
          {"fallback", layer.fallback},
          {"reason", layer.reason}};
}

}  // namespace

std::string as_json(const QuantizeResult& result) {
  Json outputs = distances(result.outputs);
  for (const OutputQuality& output : result.outputs) {
    Json& entry = outputs[output.name];
    entry["worst_slice"] = output.worst_slice;
    entry["worst_slice_sqnr_db"] = output.worst_slice.empty() ? Json() : Json(finite_db(output.worst_slice_sqnr_db));
    entry["collapsed"] = output.collapsed;
    entry["sqnr_interval"] = {finite_db(output.lowest_sqnr_db), finite_db(output.highest_sqnr_db)};
  }
  Json tasks = Json::array();
  for (const TaskResult& task : result.tasks) {
    tasks.push_back({{"kind", task.kind},
                     {"output", task.output},
                     {"count", task.count},
                     {"agreement", task.agreement},
                     {"clear_changes", task.clear_changes},
                     {"score_drift", task.score_drift},
                     {"kl_divergence", task.kl_divergence},
                     {"perplexity", task.perplexity},
                     {"float_perplexity", task.float_perplexity},
                     {"summary", task.summary}});
  }
  const auto with_reasons = [](const std::vector<FloatLayer>& layers) {
    Json list = Json::array();
    for (const FloatLayer& layer : layers) list.push_back({{"name", layer.name}, {"reason", layer.reason}});
    return list;
  };
  return dumped({{"passed", result.passed},
                 {"samples", result.samples},
                 {"int8_mac_share", result.int8_mac_share},
                 {"outputs", outputs},
                 {"tasks", tasks},
                 {"check_samples", result.check_samples},
                 {"checked_on", result.checked_on},
                 {"evaluation", result.evaluation ? evaluation_json(*result.evaluation) : Json()},
                 {"budget", result.budget ? budget_json(*result.budget) : Json()},
                 {"tuning", result.tuning ? tuning_json(*result.tuning) : Json()},
                 {"int8_layers", result.int8_layers},
                 {"weights_only", result.weights_only},
                 {"float8", result.float8},
                 {"wide_layers", with_reasons(result.wide_layers)},
                 {"float_layers", with_reasons(result.float_layers)},
                 {"float_bytes", result.float_bytes},
                 {"quantized_bytes", result.quantized_bytes},
                 {"files", std::vector<std::string>(result.files.begin(), result.files.end())},
                 {"notes", result.notes},
                 {"next_steps", result.next_steps},
                 {"warnings", result.warnings}});
}

std::string as_json(const TrainReport& report) {
  const TrainResult& result = report.result;
  Json epochs = Json::array();
  for (const EpochResult& epoch : result.epochs) {
    epochs.push_back({{"training_loss", epoch.training_loss ? Json(*epoch.training_loss) : Json()},
                      {"validation_loss", epoch.validation_loss},
                      {"validation_top1", epoch.validation_top1 ? Json(*epoch.validation_top1) : Json()}});
  }
  return dumped({{"file", report.file.string()},
                 {"device", result.device},
                 {"samples", result.samples},
                 {"validation_samples", result.validation_samples},
                 {"epochs", epochs},
                 {"best_epoch", result.best_epoch},
                 {"resumed_steps", result.resumed_steps},
                 {"quantized", result.quantized ? Json::parse(as_json(*result.quantized)) : Json()}});
}

std::string as_json(const CompareResult& result) {
  Json models = Json::array();
  for (const ComparedModel& model : result.models) {
    models.push_back({{"method", model.method},
                      {"folds_batch_norm", model.folds_batch_norm ? Json(*model.folds_batch_norm) : Json()},
                      {"file", model.file.string()},
                      {"evaluation", evaluation_json(model.evaluation)},
                      {"batch", model.batch},
                      {"median_ms", model.timing.median_ms},
                      {"samples_per_s", model.samples_per_second()},
                      {"memory_mb", model.timing.memory_mb}});
  }
  return dumped({{"device", result.device}, {"models", models}, {"notes", result.notes}});
}

std::string as_json(const BuildReport& report) {
  return dumped({{"file", report.file.string()},
                 {"device", report.device},
                 {"precision", report.precision},
                 {"tuned_for", report.tuned_for}});
}

std::string as_json(const RunReport& report) {
  return dumped({{"file", report.file.string()}, {"samples", report.result.samples}, {"arrays", report.result.arrays}});
}

std::string as_json(const Evaluation& evaluation) { return dumped(evaluation_json(evaluation)); }

std::string as_json(const BenchReport& report) {
  return dumped({{"median_ms", report.timing.median_ms},
                 {"p99_ms", report.timing.p99_ms},
                 {"samples_per_s", report.samples_per_second()},
                 {"memory_mb", report.timing.memory_mb},
                 {"transfer_ms", report.timing.transfer_ms},
                 {"runs", report.timing.runs},
                 {"batch", report.batch},
                 {"device", report.device},
                 {"inputs", report.inputs}});
}

std::string as_json(const ReplayReport& report) {
  const auto pass = [&](const Timing& timing, double ms) {
    return Json{{"median_ms", timing.median_ms},
                {"p99_ms", timing.p99_ms},
                {"samples_per_s", report.samples_per_second(ms)},
                {"runs", timing.runs}};
  };
  const Replay& replay = report.replay;
  Json json = pass(replay.later, replay.later_pass_ms);
  json["first_pass"] = pass(replay.first_pass, replay.first_pass_ms);
  json["shapes"] = report.shapes;
  json["memory_mb"] = replay.later.memory_mb;
  json["device"] = report.device;
  return dumped(json);
}

std::string as_json(const InspectReport& report) {
  Json layers = Json::array();
  for (std::size_t i = 0; i < report.layers.size(); ++i) layers.push_back(layer_json(report, i));
  Json fallbacks = Json::array();
  for (const TimedSpan& span : timed_spans(report.layers)) {
    if (report.layers[span.first].fallback)
      fallbacks.push_back({{"first_layer", span.first}, {"layers", span.count}, {"ms", span.ms}});
  }
  const Roofline& roofline = report.roofline;
  const Json rates{{"bytes_per_ms", roofline.bytes}, {"multiply_adds_per_ms", roofline.multiply_adds}};
  return dumped({{"int8_mac_share", int8_mac_share(report.layers)},
                 {"device", report.device},
                 {"inputs", report.inputs},
                 {"roofline", roofline.bytes > 0 ? rates : Json()},
                 {"fallbacks", fallbacks},
                 {"layers", layers}});
}

std::string as_trace(const InspectReport& report) {
  Json events = Json::array();
  events.push_back({{"name", "process_name"}, {"ph", "M"}, {"pid", 1}, {"args", {{"name", report.device}}}});
  double microseconds = 0;
  for (const TimedSpan& span : timed_spans(report.layers)) {
    const LayerReport& layer = report.layers[span.first];
    const bool is_alone = span.count == 1;
    Json layers = Json::array();
    for (std::size_t i = 0; i < span.count; ++i) layers.push_back(layer_json(report, span.first + i));
    events.push_back({{"name", is_alone ? layer.name : std::to_string(span.count) + " nodes in ONNX Runtime"},
                      {"cat", !is_alone        ? "fallback"
                              : layer.converts ? "conversion"
                                               : layer.precision},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"ts", microseconds},
                      {"dur", 1000 * span.ms},
                      {"args", is_alone ? layers[0] : Json{{"layers", layers}}}});
    microseconds += 1000 * span.ms;
  }
  return dumped({{"traceEvents", events}});
}

std::string as_json(const Analysis& analysis) {
  Json layers = Json::array();
  for (const LayerAnalysis& layer : analysis.layers) {
    layers.push_back({{"name", layer.name},
                      {"op", layer.op},
                      {"own_sqnr_db", finite_db(layer.own_sqnr_db)},
                      {"total_sqnr_db", finite_db(layer.total_sqnr_db)},
                      {"weights_sqnr_db", finite_db(layer.weights_sqnr_db)},
                      {"own_cosine", layer.own_cosine},
                      {"total_cosine", layer.total_cosine},
                      {"output_sqnr_db", layer.effect ? Json(finite_db(layer.effect->output_sqnr_db)) : Json()},
                      {"error_share", field_or_null(layer.effect, &LayerEffect::share)},
                      {"clipped_share", layer.clipped_share},
                      {"outlier_channels", layer.outlier_channels},
                      {"cause", layer.cause},
                      {"remedy", layer.remedy}});
  }
  return dumped({{"samples", analysis.samples},
                 {"effect_samples", analysis.effect_samples},
                 {"layers", layers},
                 {"notes", analysis.notes}});
}

std::string as_json(const LintResult& result) {
  Json json{{"target", result.target}, {"findings", findings_json(result.findings)}};
  if (const auto& fix = result.fix) {
    json["fix"] = {{"file", fix->file.string()},
                   {"findings", findings_json(fix->findings)},
                   {"kept_grids", fix->grids.kept},
                   {"converted_grids", fix->grids.converted},
                   {"calibrated_grids", fix->grids.calibrated},
                   {"distance", fix->distance ? evaluation_json(*fix->distance) : Json()}};
  }
  return dumped(json);
}

}  // namespace octile::cli
