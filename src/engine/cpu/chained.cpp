// Convolution by the chains of chains.h. Each filter's words are sorted into them once, for any input.
//
// Each filter has chains of its own, so the lanes of a vector are pixels here, and not filters. A tile of pixels is
// transposed on the way in and its sums on the way out. The depth is cut into slices that fit the first-level cache.

#include <algorithm>
#include <cstring>
#include <span>

#include "core/error.h"
#include "engine/cpu/bands.h"
#include "engine/cpu/chains.h"
#include "engine/cpu/convolution.h"
#include "engine/cpu/epilogue.h"

namespace octile::cpu {
namespace {

constexpr int kLongestChain = 3;  ///< Weights are too large to fill longer ones.
constexpr std::int64_t kPrefetchBytes = 1024;
constexpr std::int64_t kChainSliceWords = 80;
constexpr std::int64_t kChainFilters = 32;
constexpr std::int64_t kChainBandBytes = 64 << 10;

/// Sorts the words of one slice of one filter into chains.
class ChainPacker {
 public:
  explicit ChainPacker(int length) : length_(length) {}

  /// Appends the count and the chains, as ChainedProduct describes them. Returns the count.
  std::int64_t pack(std::span<const std::int8_t> weights, std::vector<std::byte>& stream) {
    collect_links(weights);
    // The heaviest first, dealt out in turn over as few chains as could hold them all.
    std::ranges::sort(order_, std::greater{});
    chains_.assign(ceil_div(std::ssize(links_), length_), Chain{});
    std::size_t next = 0;
    for (const std::uint32_t key : order_) next = place(links_[key & 0xFFFF], next) + 1;

    append(stream, std::array{static_cast<std::uint16_t>(chains_.size())}, 1);
    for (const Chain& chain : chains_) {
      append(stream, chain.words, length_);
      append(stream, chain.offsets, length_);
    }
    return std::ssize(chains_);
  }

 private:
  struct Link {
    Word word;
    std::uint16_t offset;
    Load load;
  };
  struct Chain {
    std::array<Word, kMaxChainLength> words{};
    std::array<std::uint16_t, kMaxChainLength> offsets{};
    int links = 0;
    Load load = 0;
  };

  static void append(std::vector<std::byte>& stream, const auto& values, int count) {
    const auto bytes = std::as_bytes(std::span(values).first(count));
    stream.insert(stream.end(), bytes.begin(), bytes.end());
  }

  void collect_links(std::span<const std::int8_t> weights) {
    links_.clear();
    order_.clear();
    for (std::size_t index = 0; index < weights.size() / kWordBytes; ++index) {
      Word word;
      std::memcpy(&word, &weights[index * kWordBytes], kWordBytes);
      if (!is_safe(load_of(word))) add_link(split_off_half(word), index);
      add_link(word, index);
    }
  }

  void add_link(const Word& word, std::size_t index) {
    const Load load = load_of(word);
    if (load == 0) return;
    const std::size_t heaviest = std::max({field_of(load, 0), field_of(load, 1), field_of(load, 2), field_of(load, 3)});
    order_.push_back(static_cast<std::uint32_t>(heaviest << 16 | links_.size()));
    links_.push_back({word, static_cast<std::uint16_t>(index * kChainPixels * kWordBytes), load});
  }

  /// Adds `link` to the first chain from `start` on that has room for it, or to a new one. Returns which.
  std::size_t place(const Link& link, std::size_t start) {
    const auto has_room = [&](const Chain& chain) { return chain.links < length_ && is_safe(chain.load + link.load); };
    const auto middle = chains_.begin() + static_cast<std::ptrdiff_t>(start);
    auto chain = std::find_if(middle, chains_.end(), has_room);
    if (chain == chains_.end()) {
      chain = std::find_if(chains_.begin(), middle, has_room);
      if (chain == middle) chain = chains_.emplace(chains_.end());
    }
    chain->words[chain->links] = link.word;
    chain->offsets[chain->links++] = link.offset;
    chain->load += link.load;
    return chain - chains_.begin();
  }

  int length_;
  std::vector<Link> links_;
  std::vector<std::uint32_t> order_;  ///< A link's heaviest field above its index.
  std::vector<Chain> chains_;
};

Geometry chain_geometry(const Layer& layer) { return {layer, Element::Byte, kChainLanes, 1}; }

std::int64_t slice_words(const Geometry& shape) { return piece_length(shape.words(), kChainSliceWords); }

std::span<const std::int8_t> slice_of(const std::vector<std::int8_t>& row, std::int64_t first, std::int64_t words) {
  return std::span(row).subspan(first * kWordBytes, std::min(words * kWordBytes, std::ssize(row) - first * kWordBytes));
}

struct Fit {
  int length = 0;
  double links = 0;   ///< Of one filter, the empty ones included.
  double cycles = 0;  ///< For one filter and one vector of pixels.
};

/// Longer chains save instructions, but large weights leave them partly empty. A few filters show which length is best.
Fit best_length(const Tensor& weights, const Geometry& shape) {
  const std::int64_t samples = std::min<std::int64_t>(weights.shape()[0], 16);
  std::vector<std::int8_t> row;
  std::vector<std::byte> unused;
  Fit best;
  for (int length = 2; length <= kLongestChain; ++length) {
    ChainPacker packer(length);
    std::int64_t count = 0;
    for (std::int64_t sample = 0; sample < samples; ++sample, unused.clear()) {
      shape.order_weights<std::int8_t>(weights, sample * weights.shape()[0] / samples, row);
      for (std::int64_t first = 0; first < shape.words(); first += slice_words(shape)) {
        count += packer.pack(slice_of(row, first, slice_words(shape)), unused);
      }
    }
    const double chains = static_cast<double>(count) / static_cast<double>(samples);
    const Fit fit{length, chains * length, chains * chain_cycles(length)};
    if (best.length == 0 || fit.cycles < best.cycles) best = fit;
  }
  return best;
}

Fit fit_of(const Layer& layer, const Geometry& shape) {
  return *layer.cache.keep("fit", [&] { return best_length(layer.convolution.weights, shape); });
}

/// Where each block of filters starts, then the chains by group, block, slice and filter.
Tensor pack_chains(const Tensor& weights, const Geometry& shape, int length) {
  const std::int64_t blocks = ceil_div(shape.filters, kChainFilters);
  std::vector<std::byte> stream(shape.groups * blocks * sizeof(std::int64_t));
  stream.reserve(2 * weights.byte_size());
  ChainPacker packer(length);
  std::vector<std::vector<std::int8_t>> rows;
  for (std::int64_t block = 0; block < shape.groups * blocks; ++block) {
    const std::int64_t start = std::ssize(stream);
    std::memcpy(&stream[block * sizeof start], &start, sizeof start);
    const std::int64_t local = block % blocks * kChainFilters;
    rows.resize(std::min(kChainFilters, shape.filters - local));
    std::int64_t filter = block / blocks * shape.filters + local;
    for (std::vector<std::int8_t>& row : rows) shape.order_weights<std::int8_t>(weights, filter++, row);
    for (std::int64_t first = 0; first < shape.words(); first += slice_words(shape)) {
      for (const std::vector<std::int8_t>& row : rows) packer.pack(slice_of(row, first, slice_words(shape)), stream);
    }
  }
  Tensor packed = allocate_bytes(std::ssize(stream));
  std::memcpy(packed.data(), stream.data(), stream.size());
  return packed;
}

/// A band is one tile, unless it is worth sharing staged rows or whole rows would leave tiles half empty.
std::int64_t chain_bands(const Geometry& shape, int threads) {
  const std::int64_t pixels = shape.height * shape.width;
  const std::int64_t limit =
      shape.height == 1 && shape.window.kernel[0] == 1
          ? kChainPixels
          : std::clamp<std::int64_t>(kChainBandBytes / shape.window_bytes(), 4 * kChainPixels, 1024);
  const std::int64_t bands = ceil_div(pixels, limit);
  return bands >= threads && shape.groups * shape.input.images < threads ? round_up(bands, threads) : bands;
}

class ChainedConvolution {
 public:
  explicit ChainedConvolution(const Layer& layer)
      : kernels_(layer.machine.set.chains),
        shape_(chain_geometry(layer)),
        bands_(layer, shape_, chain_bands(shape_, useful_threads(layer)), kChainLanes),
        length_(fit_of(layer, shape_).length),
        slice_words_(slice_words(shape_)),
        weights_(layer.cache.get(layer.convolution, formatted("chains {}", shape_.runs),
                                 [&] { return pack_chains(layer.convolution.weights, shape_, length_); })),
        epilogue_(layer, false),
        tiles_per_band_(ceil_div(bands_.at(0).windows, kChainPixels)),
        task_filters_(
            filters_per_task(shape_.filters, kChainFilters, bands_.count() * tiles_per_band_, useful_threads(layer))),
        tasks_per_tile_(ceil_div(shape_.filters, task_filters_)) {}

  Kernel kernel() && {
    return {formatted("chains of {}", length_), bands_.count() * tiles_per_band_ * tasks_per_tile_,
            2 * kSumsBytes + tile_bytes() + bands_.staged_bytes(), weights_,
            [self = std::move(*this)](std::int64_t task, Workspace& workspace) { self.run(task, workspace); }};
  }

 private:
  static constexpr std::int64_t kSumsBytes = kChainFilters * kChainPixels * kWordBytes;

  [[nodiscard]] std::int64_t tile_bytes() const { return round_up(shape_.words() + 3, 2) * kChainPixels * kWordBytes; }

  void run(std::int64_t task, Workspace& workspace) const {
    const std::int64_t tile = task / tasks_per_tile_;
    const Band band = bands_.at(tile / tiles_per_band_);
    const auto boundary = [&](std::int64_t index) {
      return std::min(band.windows, ceil_div(band.windows, kChainLanes) * index / tiles_per_band_ * kChainLanes);
    };
    const std::int64_t first = boundary(tile % tiles_per_band_);
    const std::int64_t pixels = boundary(tile % tiles_per_band_ + 1) - first;
    if (pixels == 0) return;

    std::byte* const transposed = workspace.scratch + 2 * kSumsBytes;
    if (const std::int64_t last = std::exchange(workspace.staged, tile); last != tile) {
      std::byte* const staged = transposed + tile_bytes();
      if (last < 0 || last / tiles_per_band_ != tile / tiles_per_band_) bands_.stage(band, workspace, staged);
      kernels_->transpose_rows(bands_.rows(bands_.source(band, workspace, staged), first, pixels), transposed);
    }
    const std::int64_t begin = task % tasks_per_tile_ * task_filters_;
    const std::int64_t end = std::min(shape_.filters, begin + task_filters_);
    for (std::int64_t filter = begin; filter < end; filter += kChainFilters) {
      const auto filters = static_cast<int>(std::min(kChainFilters, end - filter));
      const std::int32_t* sums = multiply(band.group, filter, filters, static_cast<int>(pixels), workspace);
      epilogue_.finish(
          {sums, kChainFilters, band.first_pixel + first, pixels, band.group * shape_.filters + filter, filters},
          workspace);
    }
  }

  /// The sums of the transposed tile and one block of filters, by pixel.
  const std::int32_t* multiply(std::int64_t group, std::int64_t filter, int filters, int pixels,
                               const Workspace& workspace) const {
    const std::int64_t block = group * ceil_div(shape_.filters, kChainFilters) + filter / kChainFilters;
    auto* const by_pixel = reinterpret_cast<std::int32_t*>(workspace.scratch + kSumsBytes);
    ChainedProduct product{.tile = workspace.scratch + 2 * kSumsBytes,
                           .pixels = pixels,
                           .chains = static_cast<const std::byte*>(weights_->data()) +
                                     static_cast<const std::int64_t*>(weights_->data())[block],
                           .length = length_,
                           .filters = filters,
                           .initial = bands_.initial_sums() + group * shape_.filters + filter,
                           .sums = reinterpret_cast<std::int32_t*>(workspace.scratch),
                           .prefetch_step = length_ * kLinkBytes};
    for (std::int64_t word = 0; word < shape_.words(); word += slice_words_) {
      product.prefetch = product.chains + kPrefetchBytes;
      product.chains = kernels_->multiply(product);
      product.tile += slice_words_ * kChainPixels * kWordBytes;
      product.initial = nullptr;
    }
    kernels_->transpose_sums(product, by_pixel, kChainFilters);
    return by_pixel;
  }

  const ChainKernels* kernels_;
  Geometry shape_;
  Bands bands_;
  int length_;
  std::int64_t slice_words_;
  std::shared_ptr<const Tensor> weights_;
  Epilogue epilogue_;
  std::int64_t tiles_per_band_;
  std::int64_t task_filters_;
  std::int64_t tasks_per_tile_;
};

}  // namespace

std::optional<double> chained_cycles(const Layer& layer) {
  if (layer.machine.set.chains == nullptr || layer.convolution.weights.type() != DataType::Int8) return std::nullopt;
  constexpr double kTransposeCycles = 2;
  const Geometry shape = chain_geometry(layer);
  const Fit fit = fit_of(layer, shape);
  const auto vectors = static_cast<double>(shape.input.images * ceil_div(shape.height * shape.width, kChainLanes));
  const auto filters = static_cast<double>(shape.groups * shape.filters);
  const auto slices = static_cast<double>(ceil_div(shape.words(), kChainSliceWords));
  // Fetching a link costs as much as using it on one more vector.
  const double passes = std::max(vectors, 0.8 * vectors + 1);
  return overlapped_cycles(passes * filters * (fit.cycles + slices), filters * fit.links * kLinkBytes) +
         kTransposeCycles * vectors * (filters + static_cast<double>(shape.groups * shape.words()));
}

Kernel chained_kernel(const Layer& layer) { return ChainedConvolution(layer).kernel(); }

}  // namespace octile::cpu
