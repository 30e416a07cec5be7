#include "engine/cpu/cpu_backend.h"

#include "core/error.h"

namespace octile::cpu {
namespace {

class CpuBackend : public Backend {
 public:
  [[nodiscard]] std::string description() const override { return "cpu"; }
  [[nodiscard]] std::optional<std::string> refusal(const Step& /*step*/) const override {
    return "the CPU has no kernels yet";
  }
  std::unique_ptr<Executable> compile(const Program& /*program*/, KernelChoices& /*choices*/) override {
    fail_machine("The CPU has no kernels yet.");
  }
};

}  // namespace

std::vector<std::string> available_kernel_sets() { return {"portable"}; }

std::unique_ptr<Backend> make_backend(const std::string& /*kernels*/, int /*threads*/) {
  return std::make_unique<CpuBackend>();
}

}  // namespace octile::cpu
