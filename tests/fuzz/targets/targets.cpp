#include "fuzz/targets/targets.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace octile::fuzz {
namespace {

constexpr std::array kTargets{
    FuzzTarget{"numpy", read_numpy, numpy_seeds},
    FuzzTarget{"labels", read_labels, label_seeds},
    FuzzTarget{"records", read_records, record_seeds},
    FuzzTarget{"image", read_image, image_seeds},
    FuzzTarget{"plan", read_plan, plan_seeds},
    FuzzTarget{"statistics", read_statistics, statistics_seeds},
    FuzzTarget{"tensorrt", read_tensorrt, tensorrt_seeds},
    FuzzTarget{"engine", read_engine, engine_seeds, mutate_engine},
    FuzzTarget{"model", read_model, model_seeds, mutate_model},
};

}  // namespace

std::span<const FuzzTarget> fuzz_targets() { return kTargets; }

const FuzzTarget& fuzz_target(std::string_view name) {
  const auto* const found = std::ranges::find(kTargets, name, &FuzzTarget::name);
  if (found == kTargets.end()) fail_input("There is no fuzz target '{}'. docs/architecture.md lists them.", name);
  return *found;
}

std::optional<std::string> refusal(const FuzzTarget& target, std::string_view input, const Folder& folder) {
  try {
    target.read(input, folder);
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::BadInput) throw;
    return error.what();
  }
  return std::nullopt;
}

}  // namespace octile::fuzz
