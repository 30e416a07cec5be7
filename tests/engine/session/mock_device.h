#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/backend.h"

namespace octile::testing {

/// A stand-in for a GPU. Its addresses hold no data, so only `upload` and `download` reach its memory. It fails the
/// test if a program breaks the contract of program.h, and computes with the oracle on scratch full of garbage.
class MockDevice : public Backend {
 public:
  std::function<bool(const Step&)> refuses;
  std::vector<DataType> levels{DataType::Float8E4M3};  ///< That it `multiplies`.
  bool computes = true;                                ///< Off for models that are too large for the oracle.

  std::vector<Program> programs;
  int uploads = 0;
  int downloads = 0;
  int tunings = 0;  ///< Programs for which it was given no kernel choice.
  void* last_stream = nullptr;

  [[nodiscard]] std::string description() const override { return "mock"; }
  [[nodiscard]] std::optional<std::string> refusal(const Step& step) const override;
  [[nodiscard]] bool multiplies(DataType type) const override { return std::ranges::count(levels, type) > 0; }
  std::unique_ptr<Executable> compile(const Program& program, KernelChoices& choices) override;
  [[nodiscard]] bool uses_host_memory() const override { return false; }
  std::shared_ptr<void> allocate(std::size_t bytes) override;
  void upload(void* device, const void* host, std::size_t bytes) override;
  void download(void* host, const void* device, std::size_t bytes) override;
  std::unique_ptr<DeviceHistogram> make_histogram() override;

  std::vector<std::uint8_t>& memory(const void* device) { return memory_.at(device); }

 private:
  std::map<const void*, std::vector<std::uint8_t>> memory_;
};

}  // namespace octile::testing
