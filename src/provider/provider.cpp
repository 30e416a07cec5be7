#include "provider/provider.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/files.h"
#include "core/text.h"
#include "graph/edit.h"
#include "provider/graph_import.h"

namespace octile::provider {
namespace {

constexpr std::int64_t kMostThreads = 4096;

EngineOptions engine_options(const std::string& device, const std::map<std::string, std::string>& settings) {
  const std::map<std::string, FloatPrecision> precisions{
      {"auto", FloatPrecision::Auto}, {"fp32", FloatPrecision::Fp32}, {"fp16", FloatPrecision::Fp16}};
  EngineOptions options{.device = device};
  for (const auto& [key, value] : settings) {
    const std::int64_t number = parse_integer(value).value_or(-1);
    if (key == "threads" && number >= 0 && number <= kMostThreads) {
      options.threads = static_cast<int>(number);
    } else if (key == "float" && precisions.contains(value)) {
      options.float_precision = precisions.at(value);
    } else if (key == "kernels") {
      options.kernels = value;
    } else if (key != "report") {
      fail_input(
          "Cannot use the option {}='{}'. Octile's provider takes threads (a number), float (auto, fp32 or fp16), "
          "kernels and report (a file).",
          key, value);
    }
  }
  return options;
}

}  // namespace

Provider::Provider(const char* name, const std::string& device, const std::map<std::string, std::string>& settings,
                   const OrtLogger* logger)
    : OrtEp{.ort_version_supported = ORT_API_VERSION},
      name_(name),
      logger_(logger),
      device_(engine_options(device, settings), settings.contains("threads")),
      report_file_(settings.contains("report") ? settings.at("report") : "") {
  GetName = [](const OrtEp* self) noexcept { return static_cast<const Provider*>(self)->name_; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return status_of([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, std::size_t count,
               OrtNodeComputeInfo** compiled, OrtNode** /*contexts*/) noexcept {
    return status_of([&] {
      auto& provider = *static_cast<Provider*>(self);
      std::vector<std::unique_ptr<FusedNode>> made(count);
      for (std::size_t i = 0; i < count; ++i) {
        made[i] = std::make_unique<FusedNode>(Ort::ConstGraph(graphs[i]), Ort::ConstNode(nodes[i]), provider.fed_,
                                              provider.device_);
      }
      for (std::size_t i = 0; i < count; ++i) compiled[i] = made[i].release();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, std::size_t count) noexcept {
    for (std::size_t i = 0; i < count; ++i) delete static_cast<FusedNode*>(compiled[i]);
  };
}

void Provider::claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) {
  if (!graph.GetParentNode()) {
    for (const Ort::ConstValueInfo& input : graph.GetInputs()) fed_.push_back(input.GetName());
  }
  const ImportedGraph imported = import_graph(graph);
  const auto [options, backend] = device_.for_planning();
  const Claims claims = find_claims(imported.model, imported.obstacles, *backend, options);
  const OrtNodeFusionOptions fusion{.ort_version_supported = ORT_API_VERSION, .drop_constant_initializers = true};
  for (const std::vector<std::string>& group : claims.groups) {
    std::vector<const OrtNode*> nodes(group.size());
    std::ranges::transform(group, nodes.begin(), [&](const std::string& name) { return imported.nodes.at(name); });
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &fusion));
  }
  report(imported.model, claims);
}

void Provider::report(const Model& model, const Claims& claims) {
  log(logger_, ORT_LOGGING_LEVEL_INFO,
      formatted("Octile takes {} of {}, in {}.", model.graph.nodes.size() - claims.left.size(),
                counted(std::ssize(model.graph.nodes), "node"), counted(std::ssize(claims.groups), "group")));
  for (const Node& node : model.graph.nodes) {
    if (node.domain == name_) continue;  // One of its own groups.
    const bool taken = !claims.left.contains(node.name);
    const compiler::Fallbacks& reasons = taken ? claims.enclosed : claims.left;
    const Verdict& verdict =
        verdicts_[node.name] = {node.op, taken, reasons.contains(node.name) ? reasons.at(node.name) : ""};
    // The host had offered the nodes of its branches on their own.
    for_each_body(node, [&](const Graph& branch) {
      for_each_node(branch, [&](const Node& inner) {
        if (taken) verdicts_[inner.name] = {inner.op, true, verdict.reason};
      });
    });
    if (!taken)
      log(logger_, ORT_LOGGING_LEVEL_INFO, formatted("Octile leaves {} '{}': {}.", node.op, node.name, verdict.reason));
  }
  if (report_file_.empty()) return;
  nlohmann::json nodes = nlohmann::json::array();
  for (const auto& [name, verdict] : verdicts_)
    nodes.push_back({{"name", name}, {"op", verdict.op}, {"taken", verdict.taken}, {"reason", verdict.reason}});
  write_file(report_file_, nodes.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

}  // namespace octile::provider
