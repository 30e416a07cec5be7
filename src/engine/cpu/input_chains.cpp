#include "engine/cpu/input_chains.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "engine/cpu/chains.h"
#include "engine/cpu/kernel.h"

namespace octile::cpu {
namespace {

constexpr int kSliceWords = 64;  ///< Their weights fill half of the first-level cache.
constexpr std::int64_t kPanelRowBytes = InputChains::kPanel * kWordBytes;
constexpr std::int64_t kLoneRowLead = 2048;
constexpr int kWeightShift = 128;

/// What comes before the chains, which are ordered by slice and row.
struct Header {
  int rows = 0;
  int length = 0;
  std::int64_t chains = 0;
  std::array<std::int32_t, InputChains::kMostRows> initial{};  ///< Undoes the shift of the weights.
};

/// Puts each word of one slice of one row into the first unfinished chain that has room for it.
template <int kLength>
class ChainWriter {
 public:
  explicit ChainWriter(std::byte* start) : start_(start), end_(start + sizeof(std::uint16_t)) {}

  void add(Word word, int index) {
    Load load = load_of(word);
    total_ += load;
    if (!is_safe(load)) [[unlikely]] {
      const Word half = split_off_half(word);
      link(half, load_of(half), index);
      load = load_of(word);
    }
    if (load != 0) link(word, load, index);
  }

  /// Returns the end of the chains.
  std::byte* finish(Header& header, std::int64_t row) {
    const auto count = static_cast<std::uint16_t>((end_ - start_) / kChainBytes);
    std::memcpy(start_, &count, sizeof count);
    header.chains += count;
    header.initial[row] -=
        kWeightShift * (field_of(total_, 0) + field_of(total_, 1) - field_of(total_, 2) - field_of(total_, 3));
    return end_;
  }

 private:
  static constexpr int kChainBytes = kLength * kLinkBytes;

  struct Open {
    Load load;
    std::byte* chain;
    int links;
  };

  void link(Word word, Load load, int index) {
    Open* open = open_.data();
    while (open != open_end_ && !is_safe(open->load + load)) ++open;
    if (open == open_end_) {
      *open_end_++ = {0, end_, 0};
      std::memset(end_, 0, kChainBytes);
      end_ += kChainBytes;
    }
    const auto offset = static_cast<std::uint16_t>(index * kPanelRowBytes);
    std::memcpy(open->chain + open->links * kWordBytes, &word, kWordBytes);
    std::memcpy(open->chain + kLength * kWordBytes + open->links * sizeof offset, &offset, sizeof offset);
    open->load += load;
    if (++open->links == kLength && open != --open_end_) *open = *open_end_;
  }

  std::byte* start_;
  std::byte* end_;
  Load total_ = 0;
  std::array<Open, 2 * kSliceWords> open_;
  Open* open_end_ = open_.data();
};

template <int kLength>
void write_chains(const Block& inputs, std::int64_t slice_words, Header& header, std::byte* next) {
  for (std::int64_t first = 0; first < inputs.columns; first += slice_words * kWordBytes) {
    const auto bytes = static_cast<int>(std::min(slice_words * kWordBytes, inputs.columns - first));
    for (std::int64_t row = 0; row < inputs.rows; ++row) {
      const std::byte* values = inputs.data + row * inputs.row_stride + first;
      ChainWriter<kLength> writer(next);
      for (int index = 0; index < bytes / kWordBytes; ++index, values += kWordBytes) {
        Word word;
        std::memcpy(&word, values, kWordBytes);
        writer.add(word, index);
      }
      if (bytes % kWordBytes != 0) {
        Word rest{};
        std::memcpy(&rest, values, bytes % kWordBytes);
        writer.add(rest, bytes / kWordBytes);
      }
      next = writer.finish(header, row);
    }
  }
}

/// The length that is quickest for normally distributed inputs of this mean magnitude. A few of them tell that.
int length_for(const Block& inputs) {
  constexpr std::int64_t kSamples = 64;
  const auto* values = reinterpret_cast<const std::int8_t*>(inputs.data);
  int sum = 0;
  for (std::int64_t i = 0; i < kSamples; ++i) {
    sum += std::abs(values[i * inputs.rows / kSamples * inputs.row_stride + i * inputs.columns / kSamples]);
  }
  return sum < 22 * kSamples ? 4 : (sum < 31 * kSamples ? 3 : 2);
}

}  // namespace

InputChains::InputChains(const ChainKernels* kernels, std::int64_t depth)
    : kernels_(kernels), words_(ceil_div(depth, kWordBytes)), slice_words_(piece_length(words_, kSliceWords)) {}

Tensor InputChains::pack_weights(const Tensor& weights, std::int64_t panels,
                                 const std::function<std::int64_t(std::int64_t)>& place) const {
  Tensor packed = allocate_bytes(panels * words_ * kPanelRowBytes);
  const std::int64_t depth = weights.size() / weights.shape()[0];
  const std::int8_t* weight = weights.values<std::int8_t>().data();
  for (std::int64_t row = 0; row < weights.shape()[0]; ++row) {
    const std::int64_t filter = place(row);
    auto* const column = static_cast<std::uint8_t*>(packed.data()) + filter / kPanel * words_ * kPanelRowBytes +
                         filter % kPanel * kWordBytes;
    for (std::int64_t i = 0; i < depth; ++i) {
      column[i / kWordBytes * kPanelRowBytes + i % kWordBytes] = static_cast<std::uint8_t>(*weight++ + kWeightShift);
    }
  }
  return packed;
}

std::int64_t InputChains::bytes(std::int64_t rows) const {
  // At worst each half of each word has a chain of its own, and each word a slice.
  constexpr std::int64_t kWorstWordBytes = 2 * kMaxChainLength * kLinkBytes + sizeof(std::uint16_t);
  return static_cast<std::int64_t>(sizeof(Header)) + rows * words_ * kWorstWordBytes;
}

void InputChains::make(const Block& inputs, std::byte* chains) const {
  Header& header = *new (chains) Header{.rows = static_cast<int>(inputs.rows), .length = length_for(inputs)};
  const auto write = header.length == 4 ? write_chains<4> : (header.length == 3 ? write_chains<3> : write_chains<2>);
  write(inputs, slice_words_, header, chains + sizeof header);
}

void InputChains::multiply(const std::byte* chains, const Tensor& packed, std::int64_t panel, int filters,
                           std::int32_t* sums, std::int64_t pitch, const Upcoming& upcoming) const {
  const Header& header = *std::launder(reinterpret_cast<const Header*>(chains));
  const std::int64_t slice_bytes = slice_words_ * kPanelRowBytes;
  // The next slice of the weights arrives while this one is in use. A lone row reads each weight once, nearly in order.
  const std::int64_t lead = header.rows == 1 ? kLoneRowLead : slice_bytes;
  ChainedProduct product{.tile = static_cast<const std::byte*>(packed.data()) + panel * words_ * kPanelRowBytes,
                         .pixels = filters,
                         .chains = chains + sizeof header,
                         .length = header.length,
                         .filters = header.rows,
                         .initial = header.initial.data(),
                         .sums = sums,
                         .sums_pitch = pitch,
                         .prefetch_step = ceil_div(words_ * kPanelRowBytes, std::max<std::int64_t>(header.chains, 1))};
  for (std::int64_t word = 0; word < words_; word += slice_words_) {
    product.prefetch = product.tile + lead;
    if (word + slice_words_ >= words_) product.upcoming = upcoming;
    product.chains = kernels_->multiply(product);
    product.tile += slice_bytes;
    product.initial = nullptr;
  }
}

}  // namespace octile::cpu
