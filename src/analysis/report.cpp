#include "analysis/report.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "analysis/overview.h"
#include "analysis/report/page.h"
#include "core/metrics.h"
#include "quant/plan/grids.h"

namespace octile {
namespace {

using Json = nlohmann::json;

constexpr int kCells = 72;

/// Four significant digits keep the page small. JSON has no infinity, so an SQNR without error is 999.
double brief(double value) {
  if (value == 0 || !std::isfinite(value)) return std::isnan(value) ? 0 : std::clamp(value, -999.0, 999.0);
  const double unit = std::pow(10.0, 3 - std::floor(std::log10(std::abs(value))));
  return std::round(value * unit) / unit;
}

/// A tensor's grid, its values in equal cells, and the SQNR that the one gives the other.
Json tensor_json(const TensorPlan& tensor, const Statistics& statistics) {
  const Range range = range_of(tensor.grid);
  Json json{{"name", tensor.name},
            {"type", tensor.grid.format.name()},
            {"scale", brief(tensor.grid.scale)},
            {"range", {brief(range.low), brief(range.high)}},
            {"clipped", brief(tensor.clipped_share)},
            {"reason", tensor.reason}};
  const auto found = statistics.tensors.find(tensor.name);
  if (found == statistics.tensors.end() || found->second.pages.empty()) return json;
  const Histogram& histogram = found->second;
  const double low = std::min(histogram.min, range.low);
  const double high = std::max(histogram.max, range.high);
  std::vector<std::uint64_t> counts(kCells);
  Similarity rounding;
  for (const auto& [key, page] : histogram.pages) {
    for (std::uint32_t bin = 0; bin < page.size(); ++bin) {
      if (page[bin] == 0) continue;
      const std::uint32_t first = (static_cast<std::uint32_t>(key) * Histogram::kBinsPerPage + bin)
                                  << Histogram::kBinShift;
      const auto centre = std::bit_cast<float>(first | 1U << (Histogram::kBinShift - 1));
      const double error = centre - snap(centre, tensor.grid);
      counts[std::clamp(static_cast<int>((centre - low) / (high - low) * kCells), 0, kCells - 1)] += page[bin];
      const auto times = static_cast<double>(page[bin]);
      rounding.merge({.count = times, .mean = centre, .noise = times * error * error});
    }
  }
  json.update({{"span", {brief(low), brief(high)}}, {"counts", counts}, {"sqnr", brief(rounding.sqnr_db())}});
  return json;
}

/// A key of KINDS in report.js.
std::string kind_of(const LayerReport& kernel) {
  if (kernel.fallback) return "fallback";
  return kernel.precision == "fp16" || kernel.precision == "fp32" ? "float" : kernel.precision;
}

/// One row for each kernel, with what the Plan and the analysis say of its nodes.
class Rows {
 public:
  explicit Rows(const ReportContents& contents) : contents_(contents), index_(contents.graph) {
    for (const Node& node : contents.graph.nodes) nodes_[node.name] = &node;
    for (const LayerPlan& layer : contents.plan.layers) plans_[layer.name] = &layer;
    for (int number = 0; const TensorPlan& tensor : contents.plan.tensors) tensors_[tensor.name] = number++;
    if (contents.analysis) {
      for (const LayerAnalysis& layer : contents.analysis->layers) errors_[layer.name] = &layer;
    }
    find_sources();
  }

  [[nodiscard]] Json row(int number) const {
    const LayerReport& kernel = contents_.kernels[number];
    std::vector<std::string> names;
    std::vector<std::string> ops;
    std::vector<int> tensors;
    std::string reason = kernel.reason;
    for (const std::string& name : kernel.nodes) {
      if (!nodes_.contains(name)) continue;
      const Node& node = *nodes_.at(name);
      names.push_back(name);
      ops.push_back(node.op);
      if (!plans_.contains(name)) continue;
      const LayerPlan& plan = *plans_.at(name);
      // The quantizer knows why it left a layer in float; the engine only sees that it did.
      if (!plan.is_on_grids()) reason = plan.reason;
      for (const int input : plan.quantized_inputs) {
        if (plan.int8 && tensors_.contains(node.inputs[input])) tensors.push_back(tensors_.at(node.inputs[input]));
      }
    }
    // One without any node of the float model is there only for quantizing, like the Clip to fewer bits.
    const bool converts = kernel.converts || (names.empty() && kernel.multiply_adds == 0);
    Json json{{"name", kernel.name},
              {"ops", ops},
              {"nodes", names},
              {"kernel", kernel.kernel},
              {"kind", converts ? "conversion" : kind_of(kernel)},
              {"types", {kernel.input_precision, kernel.precision, kernel.output_precision}},
              {"reason", reason},
              {"sources", sources_[number]},
              {"tensors", tensors}};
    if (!contents_.device.empty() && is_timed_alone(contents_.kernels, number)) json["ms"] = brief(kernel.ms);
    add_errors(names, json);
    return json;
  }

 private:
  /// Those of the worst of the nodes, but the share of them all.
  void add_errors(const std::vector<std::string>& nodes, Json& json) const {
    const LayerAnalysis* worst = nullptr;
    double share = 0;
    for (const std::string& node : nodes) {
      if (!errors_.contains(node)) continue;
      const LayerAnalysis* layer = errors_.at(node);
      if (!worst || layer < worst) worst = layer;  // The analysis lists the worst first.
      share += layer->effect ? layer->effect->share : 0;
    }
    if (!worst) return;
    json.update({{"own", brief(worst->own_sqnr_db)},
                 {"total", brief(worst->total_sqnr_db)},
                 {"cause", worst->cause},
                 {"remedy", contents_.suggestions.takes_rules ? worst->remedy : ""},
                 {"outliers", worst->outlier_channels}});
    if (worst->effect) json["share"] = brief(share);
  }

  /// Follows the float graph's edges, through the nodes that the engine folded away.
  void find_sources() {
    std::unordered_map<std::string, int> rows;
    for (int number = 0; const LayerReport& kernel : contents_.kernels) {
      for (const std::string& node : kernel.nodes) rows[node] = number;
      ++number;
    }
    sources_.resize(contents_.kernels.size());
    std::vector<std::set<int>> writers;  // By node: the rows that its results come from.
    for (const Node& node : contents_.graph.nodes) {
      std::set<int> read;
      for (const std::string& tensor : tensors_read(node)) {
        if (const int producer = index_.producer(tensor); producer >= 0)
          read.insert(writers[producer].begin(), writers[producer].end());
      }
      const auto row = rows.find(node.name);
      if (row != rows.end()) {
        sources_[row->second].insert(read.begin(), read.lower_bound(row->second));
        read = {row->second};
      }
      writers.push_back(node.is("Shape") && row == rows.end() ? std::set<int>() : read);
    }
  }

  const ReportContents& contents_;
  GraphIndex index_;
  std::unordered_map<std::string, const Node*> nodes_;
  std::unordered_map<std::string, const LayerPlan*> plans_;
  std::unordered_map<std::string, const LayerAnalysis*> errors_;
  std::unordered_map<std::string, int> tensors_;
  std::vector<std::set<int>> sources_;
};

Json data_json(const ReportContents& contents) {
  const QuantizeResult& result = contents.result;
  const Overview overview = overview_of(contents);
  std::vector<std::string> goals;
  if (result.budget) goals.push_back("Accuracy budget. " + result.budget->summary);
  if (result.tuning) goals.push_back(result.tuning->summary);
  Json json{{"model", contents.output.filename().string()},
            {"source", contents.source.filename().string()},
            {"target", contents.plan.target},
            {"device", contents.device},
            {"ms", contents.device.empty() ? 0 : brief(total_ms(contents.kernels))},
            {"grade", overview.grade},
            {"headline", overview.headline},
            {"goals", goals},
            {"warnings", result.warnings},
            {"notes", result.notes},
            {"samples", result.samples},
            {"errorSamples", contents.analysis ? contents.analysis->samples : 0}};
  for (const char* list : {"figures", "steps", "tensors", "rows"}) json[list] = Json::array();
  for (const Overview::Figure& figure : overview.figures)
    json["figures"].push_back({{"title", figure.title}, {"value", figure.value}, {"detail", figure.detail}});
  for (const Overview::Step& step : overview.steps)
    json["steps"].push_back({{"text", step.text}, {"command", step.command}});
  for (const TensorPlan& tensor : contents.plan.tensors)
    json["tensors"].push_back(tensor_json(tensor, contents.statistics));
  const Rows rows(contents);
  for (int number = 0; number < std::ssize(contents.kernels); ++number) json["rows"].push_back(rows.row(number));
  return json;
}

/// JSON with no "<", so that no name can end the script element that holds it.
std::string embeddable(const Json& json) {
  std::string text;
  for (const char c : json.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (c == '<') {
      text += R"(\u003c)";
    } else {
      text += c;
    }
  }
  return text;
}

}  // namespace

std::string render_report(const ReportContents& contents) {
  std::string page(kReportPage.html);
  const auto fill = [&](std::string_view mark, std::string_view text) {
    page.replace(page.find(mark), mark.size(), text);
  };
  fill("/* report.css */", kReportPage.css);
  fill("/* report.js */", kReportPage.js);
  fill("/* data */", embeddable(data_json(contents)));  // Last, because a name may look like a mark.
  return page;
}

}  // namespace octile
