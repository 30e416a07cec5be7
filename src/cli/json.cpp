// The results as JSON. Scripts rely on these keys: add, but never rename or remove.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/results.h"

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

}  // namespace

std::string as_json(const QuantizeReport& report) {
  const QuantizeResult& result = report.result;
  Json outputs = distances(result.outputs);
  for (const OutputQuality& output : result.outputs) {
    Json& entry = outputs[output.name];
    entry["worst_slice"] = output.worst_slice;
    entry["worst_slice_sqnr_db"] = output.worst_slice.empty() ? Json() : Json(finite_db(output.worst_slice_sqnr_db));
    entry["collapsed"] = output.collapsed;
  }
  Json float_layers = Json::array();
  for (const FloatLayer& layer : result.float_layers)
    float_layers.push_back({{"name", layer.name}, {"reason", layer.reason}});
  return dumped({{"passed", result.passed},
                 {"samples", result.samples},
                 {"int8_mac_share", result.int8_mac_share},
                 {"outputs", outputs},
                 {"check_samples", result.check_samples},
                 {"checked_on", result.checked_on},
                 {"evaluation", report.evaluation ? evaluation_json(*report.evaluation) : Json()},
                 {"int8_layers", result.int8_layers},
                 {"float_layers", float_layers},
                 {"float_bytes", result.float_bytes},
                 {"quantized_bytes", result.quantized_bytes},
                 {"files", std::vector<std::string>(result.files.begin(), result.files.end())},
                 {"notes", result.notes},
                 {"warnings", result.warnings}});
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

std::string as_json(const InspectReport& report) {
  Json layers = Json::array();
  for (const LayerReport& layer : report.layers) {
    layers.push_back({{"name", layer.name},
                      {"nodes", layer.nodes},
                      {"kernel", layer.kernel},
                      {"precision", layer.precision},
                      {"ms", layer.ms},
                      {"multiply_adds", layer.multiply_adds},
                      {"bytes", layer.bytes},
                      {"fallback", layer.fallback},
                      {"reason", layer.reason}});
  }
  return dumped({{"int8_mac_share", int8_mac_share(report.layers)},
                 {"device", report.device},
                 {"inputs", report.inputs},
                 {"layers", layers}});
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
