#include "targets/targets.h"

#include <array>
#include <string_view>

#include "core/error.h"
#include "core/text.h"
#include "targets/rows.h"
#include "targets/vendors/vendor.h"

namespace octile {
namespace {

struct Row {
  std::string_view name;
  Target (*make)(const std::string& variant);
  /// Null if it accepts every valid ONNX model.
  std::vector<Finding> (*check)(const Model& model, const std::string& variant) = nullptr;
  std::string_view files;  ///< Those that it may write, other than models.
};

constexpr std::array kRows{
    Row{"octile", octile_target},
    Row{"tensorrt", tensorrt_target, check_for_tensorrt, "to_rtx.py"},
    Row{"ort", ort_target},
    Row{"openvino", openvino_target},
    Row{"qnn", qnn_target, nullptr, "to_htp.py"},
    Row{"rknn", rknn_target, nullptr, "to_rknn.py"},
    Row{"trt", trt_target, nullptr, "trt_clip_val.json calibration.cache calibration.cache.origin"},
    Row{"snpe", snpe_target, nullptr, "snpe_encodings.json to_aimet.py"},
    Row{"rv", rv_target, nullptr,
        "rv_quantized_param.json rv_quantized_param.yaml rk_quantized_param.json rk_quantized_param.yaml "
        "rk_samples.npz to_rknn.py"},
    Row{"atlas", atlas_target, nullptr, "atlas_quant_param.json atlas_record.txt"},
    Row{"ti", ti_target, nullptr, "ti_blob_range.txt ti_blob_range.json"},
    Row{"stpu", stpu_target, nullptr, "stpu_minmax.json"},
    Row{"magicmind", magicmind_target, nullptr, "magicmind_quant_param.json"},
    Row{"imx", imx_target, nullptr, "imx_scale.json"},
};

const Row& row_of(const std::string& name) {
  std::string known;
  for (const Row& row : kRows) {
    if (row.name == name.substr(0, name.find(':'))) return row;
    known += formatted("{}{}", known.empty() ? "" : ", ", row.name);
  }
  fail_input("There is no target '{}'. Choose one of: {}.", name, known);
}

std::string variant_of(const std::string& name) {
  const std::size_t colon = name.find(':');
  return colon == std::string::npos ? "" : name.substr(colon + 1);
}

}  // namespace

Target find_target(const std::string& name) { return row_of(name).make(variant_of(name)); }

std::vector<Finding> check_acceptance(const Model& model, const Target& target) {
  const Row& row = row_of(target.name);
  return row.check ? row.check(model, variant_of(target.name)) : std::vector<Finding>{};
}

std::vector<std::string> target_file_names(const std::string& name) {
  const std::string_view files = row_of(name).files;
  if (files.empty()) return {};
  return split(
      find_target(name).takes_ranges ? formatted("{0} {0}.data {1}", kFloatModelName, files) : std::string(files), ' ');
}

std::vector<std::string> all_target_file_names() {
  std::vector<std::string> names;
  for (const Row& row : kRows) {
    for (const std::string& name : target_file_names(std::string(row.name))) names.push_back(name);
  }
  return names;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const Row& row : kRows) {
    if (Target target = row.make(""); !target.is_simulated) targets.push_back(std::move(target));
  }
  return targets;
}

}  // namespace octile
