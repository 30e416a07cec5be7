#include "engine/kernels/suite.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <limits>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/cpu/cpu_backend.h"
#include "engine/cpu/kernel.h"
#include "engine/devices.h"

namespace octile::cpu {
extern const VectorKernels kModelledAvx512Vectors;
extern const Multiplier kModelledAmxTiles, kModelledAvx512Shorts, kModelledAvx512Bytes, kModelledAvxVnniShorts,
    kModelledAvxVnniBytes, kModelledAmxBrainFloats;
extern const PackedMultiplier kModelledAvx512Packed, kModelledAvxVnniPacked;
}  // namespace octile::cpu

namespace octile::testing {
namespace {

/// Every CPU kernel set, algorithm and CUDA architecture, and the variants that OCTILE_TEST_CUDA_KERNELS lists with
/// commas.
std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const std::string& kernels : cpu::available_kernel_sets()) targets.push_back({"cpu", kernels, 3});
  targets.push_back({"cpu", "algorithms"});
#ifdef __x86_64__
  targets.push_back({"cpu", "modelled", 2});
#endif
  const char* variants = std::getenv("OCTILE_TEST_CUDA_KERNELS");
  std::istringstream names(std::string("sm90,sm80,sm75,") + (variants ? variants : ""));
  for (std::string kernels; std::getline(names, kernels, ',');) targets.push_back({"cuda", kernels});
  return targets;
}

std::string target_name(const Target& target) {
  std::string name = target.device + "_" + target.kernels;
  if (target.threads > 1) name += formatted("_{}threads", target.threads);
  std::ranges::replace_if(name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

/// The instruction sets that model/immintrin.h stands in for, forced on every layer that they can run.
std::vector<cpu::Machine> modelled_machines() {
#ifdef __x86_64__
  using namespace cpu;
  const KernelSet avx512{"modelled avx512vnni",   nullptr,
                         &kModelledAvx512Vectors, &kModelledAvx512Shorts,
                         &kModelledAvx512Packed,  &kModelledAvx512Bytes};
  static Multiplier tiles = kModelledAmxTiles;
  tiles.stack_rows = kModelledAvx512Bytes.stack_rows;
  tiles.depthwise = kModelledAvx512Bytes.depthwise;
  const KernelSet amx{"modelled amx", nullptr, avx512.vectors, avx512.shorts,           avx512.packed,
                      &tiles,         nullptr, nullptr,        &kModelledAmxBrainFloats};
  const KernelSet avx{"modelled avxvnni",    nullptr, &kAvx2Vectors, &kModelledAvxVnniShorts, &kModelledAvxVnniPacked,
                      &kModelledAvxVnniBytes};
  std::vector<Machine> machines{{avx512, Algorithm::Winograd4}, {amx, Algorithm::Direct}};
  if (__builtin_cpu_supports("avx2")) machines.push_back({avx, Algorithm::Winograd2});
  return machines;
#else
  return {};
#endif
}

BackendList open_target(const Target& target) {
  BackendList backends;
  if (target.kernels == "algorithms") {
    for (const std::string algorithm : {"chains", "inputs", "winograd2", "winograd4"}) {
      backends.push_back(cpu::make_backend("auto:" + algorithm, target.threads));
    }
  } else if (target.kernels == "modelled") {
    for (cpu::Machine machine : modelled_machines()) {
      machine.threads = target.threads;
      backends.push_back(cpu::make_backend(machine));
    }
  } else {
    backends.push_back(open_backend({.device = target.device, .threads = target.threads, .kernels = target.kernels}));
  }
  return backends;
}

/// Opens each target once, and closes them all while the CUDA runtime is still loaded.
class Backends : public ::testing::Environment {
 public:
  const BackendList& open(const Target& target) {
    BackendList& backends = backends_[target_name(target)];
    if (backends.empty()) backends = open_target(target);
    return backends;
  }
  void TearDown() override { backends_.clear(); }

 private:
  std::map<std::string, BackendList> backends_;
};

// GoogleTest takes ownership.
auto* const kBackends = static_cast<Backends*>(::testing::AddGlobalTestEnvironment(new Backends));

/// The refusals that docs/engine.md states.
bool may_be_refused(const Step& step, const Target& target) {
  const Operand& input = step.inputs[0];
  const auto* convolution = std::get_if<Convolution>(&step.operation);
  if (convolution && convolution->planes) return !target.kernels.starts_with("sm90");
  if (target.device == "cpu") {
    if (convolution) return input.type == DataType::Float16 || convolution->gate.has_value();
    return std::holds_alternative<Reduction>(step.operation) && step.inputs.size() > 1;
  }
  if (std::holds_alternative<Attention>(step.operation))
    return input.type != DataType::Float16 ||
           (std::max(input.shape[3], step.inputs[2].shape[3]) > 128 && target.kernels.starts_with("sm75"));
  if (std::holds_alternative<Normalization>(step.operation)) return input.shape[1] > 24'576;
  return std::holds_alternative<Recurrence>(step.operation) && !target.kernels.starts_with("sm90") &&
         step.outputs[0].shape[2] > 256;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Target& target) { return stream << target_name(target); }

void Kernels::SetUp() {
  try {
    backends_ = &kBackends->open(GetParam());
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

void Kernels::TearDown() {
  if (!refusals_.empty() && !HasFailure()) GTEST_SKIP() << "Refused:\n" << refusals_;
}

void Kernels::check(const std::string& name, const TestProgram& program) {
  for (const Step& step : program.steps()) {
    if (const std::optional<std::string> reason = backends_->front()->refusal(step)) {
      EXPECT_TRUE(may_be_refused(step, GetParam())) << name << " was refused: " << *reason;
      refusals_ += formatted("  {}: {}\n", name, *reason);
      return;
    }
  }
  try {
    // A target's further back ends differ from its first only in how they multiply integers.
    const bool has_integers = std::ranges::any_of(program.steps(), [](const Step& step) {
      return multiply_adds(step) > 0 && precision_name(step).starts_with("int");
    });
    const std::string faults = program.faults_on(std::span(*backends_).first(has_integers ? backends_->size() : 1));
    if (!faults.empty()) ADD_FAILURE() << name << "\n" << faults;
  } catch (const Error& error) {
    ADD_FAILURE() << name << " threw: " << error.what();
  }
}

std::string describe(const Form& form) {
  std::string text = type_name(form.type);
  if (form.zero_point != 0) text += formatted(" zero {}", form.zero_point);
  if (form.pitch != 0) text += formatted(" pitch {}", form.pitch);
  if (form.offset != 0) text += formatted(" offset {}", form.offset);
  return text;
}

Activation relu() { return {Activation::Kind::Clip, 0, std::numeric_limits<float>::infinity()}; }

std::vector<Activation> sample_activations() {
  using enum Activation::Kind;
  return {relu(),
          {Clip, -0.4F, 1.3F},
          {LeakyRelu, 0.1037F},
          {Sigmoid},
          {Silu, 1},
          {Silu, 1.6F, 0.07F},
          {HardSigmoid, 0.2F, 0.5F},
          {HardSwish, 1.0F / 6, 0.5F},
          {Tanh},
          {Gelu},
          {Erf},
          {Exp},
          {Abs},
          {Log},
          {Sqrt}};
}

std::int64_t window_outputs(const Window& window, int axis, std::int64_t length, int far_pad) {
  const int extent = (window.kernel[axis] - 1) * window.dilation[axis] + 1;
  return (length + window.pad[axis] + far_pad - extent) / window.stride[axis] + 1;
}

Window square(int kernel, int stride, int dilation) {
  const int pad = (kernel - 1) / 2 * dilation;
  return {{kernel, kernel}, {stride, stride}, {dilation, dilation}, {pad, pad}};
}

INSTANTIATE_TEST_SUITE_P(All, Kernels, ::testing::ValuesIn(all_targets()), ::testing::PrintToStringParamName());

}  // namespace octile::testing
