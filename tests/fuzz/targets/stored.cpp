// The targets for what the quantizer stores, and for TensorRT's files.

#include <algorithm>

#include "analysis/trtexec.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "fuzz/targets/inputs.h"
#include "fuzz/targets/targets.h"
#include "graph/onnx_io.h"
#include "quant/plan/qdq_writer.h"
#include "quant/planner/rules.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"
#include "targets/calibration_cache.h"
#include "targets/targets.h"

namespace octile::fuzz {
namespace {

using testing::random_tensor;

/// Has a layer of each kind that a Plan can describe.
const Model& planned_model() {
  static const Model kModel = [] {
    Model model = testing::model_from_text(R"((float[1,2,4,4] x, float[2,2,3,3] w1, float[2] wb, float[2,1,1,1] w2,
        float[2,2] w3, float[2,2] w4, float[2] wc, float[1,8,2] w5, float[1,8,2] w6) => (float y) <int64[1] axes = {0}> {
      [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w1, wb)  [relu] b = Relu(a)  [up] c = ConvTranspose<group = 2>(b, w2)
      [pool] d = MaxPool<kernel_shape = [4, 4]>(c)  [flat] e = Flatten(d)  [gemm] f = Gemm(e, w3)
      [product] g = MatMul(f, w4)  [bias] h = Add(g, wc)  [step] i = Unsqueeze(h, axes)
      [lstm] y = LSTM<hidden_size = 2>(i, w5, w6) })");
    infer_shapes(model);
    return model;
  }();
  return kModel;
}

const Target& default_target() {
  static const Target kTarget = find_target("octile");
  return kTarget;
}

Histogram histogram_of(const std::vector<float>& values) {
  Histogram histogram;
  add_to_histogram(histogram, Tensor::from({std::ssize(values)}, values), 0);
  return histogram;
}

std::string plan_text(const Plan& plan, const Folder& folder) {
  save_plan(plan, folder / "seed.plan.json");
  return file_content(folder / "seed.plan.json");
}

}  // namespace

/// A Plan, then the entries of its .npz file; or the rules of a configuration. Either is applied to a model.
void read_plan(std::string_view input, const Folder& folder) {
  const Model& model = planned_model();
  if (!input.starts_with('{')) {
    Choices choices;
    apply_rules(read_rules(put_file(folder / "rules.txt", input)), model.graph, model.graph, default_target(), choices);
    return;
  }
  const std::vector<std::string_view> parts = parts_of(input);
  const std::filesystem::path path = put_file(folder / "q.plan.json", parts[0]);
  put_archive(learned_file(path), std::span(parts).subspan(1));
  apply_plan(model, load_plan(path), default_target().weights);
}

Seeds plan_seeds(const Folder& folder) {
  const Graph& graph = planned_model().graph;
  Statistics statistics;
  for (const TensorSpec* spec : graph.specs.values()) statistics.tensors[spec->name] = histogram_of({-1, 2});
  Plan plan = make_plan(graph, default_target(), statistics, {.int8_nodes = {"lstm"}, .balanced_rounding = true});
  Seeds seeds{plan_text(plan, folder), "# Rules\nconv..pool=float\nop:Gemm=range:0:6\n",
              "p*t=percentile:99.9\r\nu?=per-tensor\r\nlstm=int8"};

  plan = make_plan(graph, default_target(), statistics,
                   {.float_nodes = {{"lstm", ""}}, .weight_bits = 4, .activation_bits = 4});
  plan.equalizations = {{"f", {0.5F, 4}}};
  std::ranges::find(plan.layers, "product", &LayerPlan::name)->bias_correction = {0.25F, -1};
  plan.learned["conv"] = {{1, random_tensor(DataType::Int8, {2, 2, 3, 3}, 1, -7, 7)},
                          {2, random_tensor(DataType::Float32, {2}, 1)}};
  plan.learned["gemm"] = {{1, random_tensor(DataType::Float32, {2, 2}, 1)}};
  std::vector<std::string> parts{plan_text(plan, folder)};
  for (const auto& [node, inputs] : plan.learned) {
    for (const auto& [input, value] : inputs)
      parts.push_back(npz_entry(formatted("{:016x}", hash_tensor(value)), value));
  }
  seeds.push_back(from_parts(parts));
  return seeds;
}

/// The file without its checksum. Every calibrator then chooses a range.
void read_statistics(std::string_view input, const Folder& /*folder*/) {
  const std::uint64_t checksum = hash_text(input);
  const std::string bytes = std::string(input).append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
  Histogram total;
  for (const auto& [name, histogram] : parse_statistics(bytes, "fuzz.stats").tensors)
    merge_histograms(total, histogram);
  if (!has_range(total)) return;
  const ActivationFormat format{.bits = 4};
  for (const char* name : {"auto", "minmax", "percentile", "entropy", "octav"}) {
    clipped_share(total, grid_for(calibrate(total, *parse_calibrator(name), format), format));
  }
}

Seeds statistics_seeds(const Folder& /*folder*/) {
  Seeds seeds{statistics_bytes({.key = {1, 2, 3}, .tensors = {{"x", histogram_of({0, 1, 1.5F, NAN})}}}),
              statistics_bytes({.tensors = {{"dead", histogram_of({0})}, {"y", histogram_of({-3, 1e-40F})}}})};
  for (std::string& seed : seeds) seed.resize(seed.size() - sizeof(std::uint64_t));
  return seeds;
}

/// A calibration cache and the record of its origin, or one or two of trtexec's files.
void read_tensorrt(std::string_view input, const Folder& folder) {
  const std::vector<std::string_view> parts = parts_of(input, 2);
  std::vector files{put_file(folder / "first", parts[0])};
  const std::filesystem::path second = origin_file(files[0]);
  std::filesystem::remove(second);
  if (!parts[1].empty()) files.push_back(put_file(second, parts[1]));
  read_with_any({[&] { read_trtexec(files); },
                 [&] {
                   cache_text(load_cache(files[0]));
                   load_origin(files[0]);
                 }});
}

Seeds tensorrt_seeds(const Folder& folder) {
  const std::string cache = cache_text({"TRT-8601-EntropyCalibration2", {{"input:0", 0.5F}, {"y", 0}}});
  save_origin({1, {2, 3}}, folder / "seed");
  const std::filesystem::path fixtures = testing::source_folder() / "tests/analysis/trtexec";
  const std::string profile = file_content(fixtures / "profile.json");
  return {from_parts({cache, file_content(origin_file(folder / "seed"))}),
          "\xEF\xBB\xBFTRT-100300-MinMaxCalibration\r\nx: 0\r\ny: 7f800000 \r\n",
          from_parts({file_content(fixtures / "layers.json"), profile}), profile, R"({"Layers": ["a + b", "c"]})"};
}

}  // namespace octile::fuzz
