#include "engine/cuda/runtime/device_histogram.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/tensors.h"
#include "engine/cuda/runtime/launcher.h"

namespace octile::cuda {
namespace {

constexpr std::size_t kBins = std::size_t{1} << (32 - Histogram::kBinShift);
constexpr int kExponentMask = 0xFF;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The kernel's map between a float's bits and an integer of the same order.
std::int32_t ordered(std::int32_t bits) { return bits < 0 ? bits ^ std::numeric_limits<std::int32_t>::max() : bits; }

class CudaHistogram final : public DeviceHistogram {
 public:
  explicit CudaHistogram(std::shared_ptr<Device> device)
      : device_(std::move(device)), bins_(allocate_on_device((kBins + 1) * sizeof(std::uint64_t))) {
    check(cudaMemset(bins_.get(), 0, (kBins + 1) * sizeof(std::uint64_t)), "clearing a histogram");
  }

  void add(const void* data, const Shape& shape, int channel_axis) override {
    const std::int64_t size = element_count(shape);
    if (size == 0) return;
    const DeviceScope scope(device_->ordinal);
    const bool by_channel = channel_axis >= 0 && channel_axis < std::ssize(shape);
    const int channels = by_channel ? static_cast<int>(shape[channel_axis]) : 0;
    const std::int64_t length = by_channel ? dense_strides(shape)[channel_axis] : size;
    const Launch launch{.arguments = HistogramArguments{.values = static_cast<const float*>(data),
                                                        .lines = size / length,
                                                        .length = length,
                                                        .channels = std::max(channels, 1),
                                                        .bins = static_cast<unsigned long long*>(bins_.get()),
                                                        .extremes = extremes_for(channels)},
                        .blocks = {1, 16 * device_->machine.multiprocessors}};
    enqueue({&launch, 1}, device_->machine, nullptr);
  }

  [[nodiscard]] Histogram result() const override {
    const DeviceScope scope(device_->ordinal);
    Histogram histogram;
    read_counts(histogram);
    for (const auto& [channels, memory] : extremes_) {
      std::vector<std::int32_t> extremes(2 * std::max(channels, 1));
      copy_to_host(extremes.data(), memory.get(), extremes.size() * sizeof(std::int32_t));
      for (std::size_t i = 0; i < extremes.size(); i += 2) {
        // Adding zero turns -0 into +0.
        const float low = -std::bit_cast<float>(ordered(extremes[i])) + 0.0F;
        const float high = std::bit_cast<float>(ordered(extremes[i + 1])) + 0.0F;
        histogram.min = std::min(histogram.min, low);
        histogram.max = std::max(histogram.max, high);
        if (channels == 0 || extremes_.size() > 1) continue;
        histogram.channel_min.push_back(low);
        histogram.channel_max.push_back(high);
      }
    }
    return histogram;
  }

 private:
  std::int32_t* extremes_for(int channels) {
    std::shared_ptr<void>& memory = extremes_[channels];
    if (!memory) {
      const std::vector lowest(2 * std::max(channels, 1), ordered(std::bit_cast<std::int32_t>(-kInfinity)));
      memory = allocate_on_device(lowest.size() * sizeof(std::int32_t));
      copy_to_device(memory.get(), lowest.data(), lowest.size() * sizeof(std::int32_t));
    }
    return static_cast<std::int32_t*>(memory.get());
  }

  void read_counts(Histogram& histogram) const {
    std::vector<std::uint64_t> bins(kBins + 1);
    copy_to_host(bins.data(), bins_.get(), bins.size() * sizeof(std::uint64_t));
    histogram.zeros = bins.back();
    for (int page = 0; page < static_cast<int>(kBins) / Histogram::kBinsPerPage; ++page) {
      const auto counts = std::span(bins).subspan(page * Histogram::kBinsPerPage, Histogram::kBinsPerPage);
      const std::uint64_t total = std::accumulate(counts.begin(), counts.end(), std::uint64_t{0});
      if ((page & kExponentMask) == kExponentMask) {
        histogram.non_finite += total;
      } else if (total > 0) {
        std::ranges::copy(counts, histogram.pages[page].begin());
      }
    }
  }

  std::shared_ptr<Device> device_;
  std::shared_ptr<void> bins_;
  std::map<int, std::shared_ptr<void>> extremes_;  ///< By number of channels; 0 without a channel axis.
};

}  // namespace

std::unique_ptr<DeviceHistogram> make_device_histogram(std::shared_ptr<Device> device) {
  const DeviceScope scope(device->ordinal);
  return std::make_unique<CudaHistogram>(std::move(device));
}

}  // namespace octile::cuda
