#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/histogram.h"
#include "engine/program.h"

namespace octile {

/// Kernel choices made by timing, as stored in an engine file. A key describes a device and a problem. A back end
/// ignores keys it does not know, and chooses again where a value does not apply.
using KernelChoices = std::map<std::string, std::string>;

/// One launch. It does the work of one or more of the program's steps.
struct KernelInfo {
  std::string name;
  std::vector<int> steps;
};

/// A compiled Program with its working memory. One thread uses it at a time.
class Executable {
 public:
  virtual ~Executable() = default;

  /// `io` has the device addresses of the program's inputs, then its outputs. A GPU queues the work on `stream`.
  virtual void run(std::span<void* const> io, void* stream) = 0;
  /// Follows the program, whose lengths, strides, offsets and windows have changed. Equal keys stand for equal sizes,
  /// and 0 for those that it was compiled at. Working memory only grows.
  virtual void resize(std::uint64_t key) = 0;
  /// Whether it would now pay to time kernels for the present sizes, which borrow the choices made for others.
  [[nodiscard]] virtual bool wants_tuning() const { return false; }
  /// Waits for the work on `stream`, and times the kernels that have no choice for the present sizes.
  virtual void tune(KernelChoices& /*choices*/, void* /*stream*/) {}
  /// Whether the last run went into a graph of the caller's, which may then repeat it at any time.
  [[nodiscard]] virtual bool was_captured() const { return false; }
  /// The runner refuses indices out of range that the host can see. This returns, once, any other that a finished run
  /// has met.
  virtual std::optional<std::int64_t> take_bad_index() { return std::nullopt; }
  [[nodiscard]] virtual std::vector<KernelInfo> kernels() const = 0;
  /// Typical milliseconds of each kernel.
  virtual std::vector<double> profile(std::span<void* const> io) = 0;
  /// Packed weights and working memory.
  [[nodiscard]] virtual std::int64_t memory_bytes() const = 0;
  /// The part of that which other executables do not share.
  [[nodiscard]] virtual std::int64_t working_bytes() const { return memory_bytes(); }
};

/// Gathers one tensor's Histogram without moving the tensor off its device.
class DeviceHistogram {
 public:
  virtual ~DeviceHistogram() = default;

  /// Adds a dense Float32 tensor.
  virtual void add(const void* data, const Shape& shape, int channel_axis) = 0;
  [[nodiscard]] virtual Histogram result() const = 0;
};

/// A device and its kernels. The defaults suit a device that computes in host memory.
class Backend {
 public:
  virtual ~Backend() = default;

  /// For people: "cpu (avx2, 2 threads)".
  [[nodiscard]] virtual std::string description() const = 0;

  /// Why the device cannot run `step`, or nothing if it can. The compiler asks again before each fusion.
  [[nodiscard]] virtual std::optional<std::string> refusal(const Step& step) const = 0;

  /// Whether it has a Convolution for inputs in Int16, which `input_step` asks for, or in Float8E4M3.
  [[nodiscard]] virtual bool multiplies(DataType /*levels*/) const { return false; }

  /// Packs weights (shared with its other executables), picks kernels and plans memory. Calls are serialized, but
  /// different executables may run and resize at the same time. `program` must outlive the executable.
  virtual std::unique_ptr<Executable> compile(const Program& program, KernelChoices& choices) = 0;

  /// Has `compile` take the first kernel that runs, in place of timing them all.
  virtual void stop_tuning() {}

  [[nodiscard]] virtual bool uses_host_memory() const { return true; }
  virtual std::shared_ptr<void> allocate(std::size_t bytes);
  /// For the work on the null stream.
  virtual void wait() {}
  /// Both wait for that and for the copy itself. What is uploaded may be on a device too.
  virtual void upload(void* device, const void* host, std::size_t bytes);
  virtual void download(void* host, const void* device, std::size_t bytes);
  /// Milliseconds that the device takes for what `work` runs or queues on the null stream.
  virtual double time(const std::function<void()>& work);
  /// Null if histograms are best gathered on the host.
  virtual std::unique_ptr<DeviceHistogram> make_histogram() { return nullptr; }
};

}  // namespace octile
