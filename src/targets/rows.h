#pragma once

// One function, in a file of its own, for each row of the table in targets.cpp. `variant` is the text after the colon.

#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "quant/target.h"
#include "targets/finding.h"

namespace octile {

Target octile_target(const std::string& variant);
Target openvino_target(const std::string& variant);
Target ort_target(const std::string& variant);
Target qnn_target(const std::string& variant);
Target rknn_target(const std::string& variant);
Target tensorrt_target(const std::string& variant);
std::vector<Finding> check_for_tensorrt(const Model& model, const std::string& variant);

// In vendors/.
Target atlas_target(const std::string& variant);
Target imx_target(const std::string& variant);
Target magicmind_target(const std::string& variant);
Target rv_target(const std::string& variant);
Target snpe_target(const std::string& variant);
Target stpu_target(const std::string& variant);
Target ti_target(const std::string& variant);
Target trt_target(const std::string& variant);

// What the rows share.

/// The comma-separated words of a variant. Throws if one is not `allowed`.
std::set<std::string> variant_words(const std::string& target, const std::string& variant,
                                    const std::set<std::string>& allowed);

void list_operators(Target& target, OperatorRule rule, std::initializer_list<const char*> operators);

/// With what NPUs have in common: each kernel reads and writes integers, and only a Relu or a Clip joins the one
/// before.
Target accelerator(Target target);
/// What Rockchip's do differently.
void list_rockchip_operators(Target& target);

/// The usual activations, and the arithmetic that exporters spell them with.
std::set<std::string, std::less<>> pointwise_functions();

/// Without VNNI, x86 runtimes add pairs of uint8 x int8 products in a saturating int16: 2 * 255 * 64 just fits.
constexpr int kSaturationSafeLimit = 64;

/// Sets the weight limit of an x86 runtime, and the sentence that tells the user what it means.
void limit_weights_for_x86(Target& target, const std::string& row, bool vnni);

}  // namespace octile
