#pragma once

// The inner loops, as tables of functions. simd/ compiles one source into a table per instruction set; the rest of
// the back end is compiled once, and only decides what to call them on.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/program.h"

namespace octile::cpu {

/// The widest vector of any instruction set. Inner loops may read and write this far past the end of working memory.
constexpr int kMaxVectorBytes = 64;
constexpr int kMaxLanes = kMaxVectorBytes / 4;

/// A rectangle of an operand. Its strides are in elements. Nothing before its first or after its last element is read.
struct Block {
  std::byte* data = nullptr;
  DataType type = DataType::Float32;
  Grid grid;
  std::int64_t rows = 1;
  std::int64_t row_stride = 0;
  std::int64_t columns = 1;
  std::int64_t column_stride = 1;
};

/// The form in which a multiplier takes its operands. A word of four bytes holds four, two or one of them.
enum class Element : std::uint8_t {
  Byte = 1,   ///< Unsigned inputs (signed ones are moved up by 128) and signed weights.
  Short = 2,  ///< Inputs less their zero point.
  Float = 4,
  BrainFloat = 6,
};
constexpr int kWordBytes = 4;

/// The rows of a matrix of inputs. Each is the same few runs of words.
struct Rows {
  const std::byte* data = nullptr;
  const std::int32_t* offsets = nullptr;  ///< In bytes from `data`. At least two, even for one row.
  int count = 0;
  const std::int32_t* run_offsets = nullptr;  ///< In bytes from the start of a row.
  int runs = 0;
  int run_words = 0;
  std::int64_t pitch = 0;  ///< Unless 0, the rows are this many bytes apart, and one run each.
};

/// sums[row][filter] = initial[filter] + the dot product of the row and the filter. Integer sums wrap around.
struct Product {
  Rows rows;
  const std::byte* weights = nullptr;     ///< One panel: runs x run_words x panel words. The next one is prefetched.
  int filters = 0;                        ///< How many of the panel's filters are wanted.
  const std::int32_t* initial = nullptr;  ///< Zeros, except for bytes.
  std::int32_t* sums = nullptr;           ///< Floats, for float elements.
  std::int64_t sums_pitch = 0;
};

/// Some pixels of some rows of an image, each row with the same channels.
struct RowStack {
  const std::byte* rows[kWordBytes] = {};  ///< As many as a word holds elements.
  std::int64_t steps[kWordBytes] = {};     ///< Bytes from one pixel to the next.
  DataType type = DataType::Float32;
  int zero_point = 0;
  int pixels = 0;
  int channels = 0;
};

/// One output row of a depthwise convolution. A line has a vector of channels for each pixel, and each word in it holds
/// the elements of neighbouring rows of the window.
struct DepthwiseRow {
  const std::byte* const* lines = nullptr;  ///< From the top of the window down, for the first vector of channels.
  int line_count = 0;
  std::int64_t line_pitch = 0;  ///< Bytes to the line of the next vector of channels.
  Window window;
  const std::byte* weights = nullptr;  ///< By vector of channels, line and column of the window.
  const std::int32_t* initial = nullptr;
  int vectors = 0;
  int pixels = 0;                ///< Lines and sums have room for a multiple of kDepthwisePixels.
  std::int32_t* sums = nullptr;  ///< By pixel, then vector.
};
constexpr int kDepthwisePixels = 7;

struct Requantization;

struct Multiplier {
  Element element = Element::Float;
  int panel = 0;  ///< Filters in a panel of weights: two vectors of sums.
  int tile_rows = 0;
  /// For a matrix unit: `run_words` is a multiple of this, rows are evenly spaced, and whole multiples of this many
  /// rows are read and written.
  int granule = 1;
  int multiply_adds_per_cycle = 0;  ///< Roughly, for choosing between algorithms.
  void (*multiply)(const Product&) = nullptr;
  // The rest may be null.
  /// `multiply` by as many panels as there are channels, and `requantize`. The product's sums are working memory for
  /// one panel. An output of floats may only be clipped and has no row grids, and a product of floats has no other.
  void (*multiply_and_finish)(const Product&, const Requantization&) = nullptr;
  /// Writes the lines of a DepthwiseRow, for whole pairs of vectors of channels.
  void (*stack_rows)(const RowStack&, std::byte* lines, std::int64_t line_pitch) = nullptr;
  void (*depthwise)(const DepthwiseRow&) = nullptr;
};

/// Rows of memory that the work after a product will touch. The product prefetches one beside each row of its own.
struct Upcoming {
  const std::byte* first = nullptr;
  std::int64_t pitch = 0;
  std::int64_t bytes = 0;  ///< Of each.
};

constexpr int kChainLanes = 8;
constexpr int kChainPixels = 7 * kChainLanes;
constexpr int kMaxChainPixels = 8 * kChainLanes;
constexpr int kMaxChainLength = 4;

/// sums[filter][pixel] += the filter's chains, applied to a tile; chains.h explains them. In input_chains.cpp filters
/// and pixels swap roles.
struct ChainedProduct {
  const std::byte* tile = nullptr;  ///< A row for each word of the depth.
  int pixels = 0;
  /// For each filter a 16-bit count of chains. Each has `length` words of weights, then the 16-bit offsets of their
  /// rows in the tile, in bytes.
  const std::byte* chains = nullptr;
  int length = 0;
  int filters = 0;
  const std::int32_t* initial = nullptr;  ///< Unless null, what each filter's sums start from.
  std::int32_t* sums = nullptr;
  std::int64_t sums_pitch = kChainPixels;
  const std::byte* prefetch = nullptr;  ///< Each chain prefetches the next `prefetch_step` bytes.
  std::int64_t prefetch_step = 0;
  Upcoming upcoming;
};

struct ChainKernels {
  /// May write three more rows of the tile.
  void (*transpose_rows)(const Rows&, std::byte* tile) = nullptr;
  /// Returns the end of the chains.
  const std::byte* (*multiply)(const ChainedProduct&) = nullptr;
  void (*transpose_sums)(const ChainedProduct&, std::int32_t* by_pixel, std::int64_t pitch) = nullptr;
};

/// One position of some units of an LSTM or a GRU. Sums, scales and gates have a row for each gate.
struct CellUpdate {
  const std::int32_t* sums = nullptr;
  const float* scales = nullptr;
  float* gates = nullptr;                 ///< The projections of the input, which are overwritten.
  std::int64_t pitch = 0;                 ///< The units, a multiple of the vector's lanes.
  const float* candidate_bias = nullptr;  ///< Null for an LSTM.
  float* hidden = nullptr;
  float* cell = nullptr;
};

/// An Activation. PRelu's slopes repeat after `period` values, which is a multiple of the vector's lanes.
struct Function {
  Activation::Kind kind = Activation::Kind::None;
  float alpha = 0;
  float beta = 0;
  const float* slopes = nullptr;
  std::int64_t period = 0;
};

/// Silu or Gelu as max(x, 0) plus a polynomial in |x|, from one of as many pieces as the widest vector has lanes. Each
/// four pieces are twice as long as the four before, so that a piece's number is some bits of a float.
struct CurvePieces {
  static constexpr int kTerms = 5;
  float reach = 0;    ///< |x| counts as at most this.
  float stretch = 0;  ///< 2 + |x| * stretch is that float.
  float terms[kTerms][kMaxLanes] = {};
};

/// The usual end of an INT8 convolution: clamp(round(sums * scales + biases + residual * residual_scale)), or with
/// gains, clamp(round(curve(sums * scales + biases) * gains)). Or, for floats, curve(sums * scales + biases + addends).
struct Requantization {
  const void* sums = nullptr;
  DataType sums_type = DataType::Int32;  ///< Float32 comes without a residual, and 8-bit levels without gains.
  std::int64_t sums_pitch = 0;
  std::int64_t pixels = 0;
  int channels = 0;
  const float* scales = nullptr;
  const float* biases = nullptr;
  /// Only for floats. Unless null, a sum first becomes sum * row[0] + weight_sums[channel] * row[1].
  const float* row_grids = nullptr;
  std::int64_t row_grids_pitch = 0;
  const float* weight_sums = nullptr;
  Function curve;                       ///< Clip, LeakyRelu, Silu, HardSwish or Gelu.
  const CurvePieces* pieces = nullptr;  ///< With gains, Silu and Gelu need them.
  const float* gains = nullptr;
  const std::uint8_t* residual = nullptr;  ///< May be null.
  bool signed_residual = false;
  std::int64_t residual_pitch = 0;
  float residual_scale = 0;
  std::uint8_t* output = nullptr;
  bool signed_output = false;
  std::int64_t output_pitch = 0;
  int zero_point = 0;  ///< This and the bounds are levels of the output, moved up by 128 if it is signed.
  int lowest = 0;
  int highest = 0;
  const float* ceilings = nullptr;  ///< Unless null, `highest` for each channel, less the zero point.
  const float* addends = nullptr;   ///< May be null. They have the residual's pitch.
  float* floats = nullptr;          ///< Unless null, the output, with its pitch.
};

/// The transforms of Winograd's F(m x m, 3 x 3), which works on tiles of (m + 2) x (m + 2) positions.
struct WinogradTransforms {
  /// From a pixel for each position to shorts at `output + position * position_pitch`. Reads channels in multiples of
  /// 16, and writes them in whole vectors.
  void (*input)(const std::uint8_t* const* pixels, int channels, bool is_signed, int zero_point, std::int16_t* output,
                std::int64_t position_pitch) = nullptr;
  /// From one panel's sums for `tiles` neighbouring tiles to m rows of `tiles * m` pixels of exact sums.
  void (*output)(const std::int32_t* sums, std::int64_t position_pitch, int tiles, std::int32_t* output,
                 std::int64_t row_pitch) = nullptr;
  int cycles = 0;  ///< Roughly, to store, transform and load one vector of one position.
};

/// A panel of packed weights is two vectors of filters. Each block of it has a vector of scales, one of zero points if
/// there are any, and then a word of levels for each filter in turn. Scales and zero points take half a word: the low
/// one for the first vector of filters. A word holds four levels, or four in the low halves of its bytes and the next
/// four in the high ones.
struct PackedPanel {
  const std::byte* data = nullptr;
  int bits = 8;
  int block = 0;
  int blocks = 0;
  bool has_zero_points = false;

  /// Inputs that share a scale.
  [[nodiscard]] int span() const { return block < 32 ? block : 32; }
};

/// A scale of a panel is a half whose exponent counts from 2^-31, and which has no subnormal numbers. As a float, it
/// has these bits too.
constexpr std::int32_t kPanelScaleBits = 96 << 23;

/// What a span of a staged row has beside its levels.
struct SpanHeader {
  float scale = 0;
  std::int32_t start = 0;  ///< Minus the sum of the levels; times the middle weight if the panel has no zero points.
};

/// Rows of inputs as levels: first a header for each span, then the levels. The four Shorts of a word of weights are in
/// the order 0, 2, 1, 3.
struct PackedRows {
  const std::byte* data = nullptr;
  std::int64_t pitch = 0;
  int count = 0;
  float* sums = nullptr;
  std::int64_t sums_pitch = 0;
};

struct PackedMultiplier {
  using Multiply = void (*)(const PackedPanel&, const PackedRows&);
  // By the weights' bits, 4 and 8. Bytes are signed here, and null where no instruction sums their products exactly.
  Multiply shorts[2] = {};
  Multiply bytes[2] = {};
};

/// sums = rows of floats times a panel of a cache: `depth` lines of two vectors of `bits` each.
struct CachedProduct {
  const float* rows = nullptr;
  std::int64_t pitch = 0;
  int count = 0;
  const std::byte* panel = nullptr;
  int bits = 32;
  std::int64_t depth = 0;
  float* sums = nullptr;
  std::int64_t sums_pitch = 0;
};

/// Turns each row into exp(x - the largest x), where x = value * scale + mask.
struct Scores {
  float* values = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t pitch = 0;  ///< A multiple of the vector's lanes.
  float scale = 1;
  const float* mask = nullptr;  ///< May be null.
  std::int64_t mask_pitch = 0;
  std::int64_t first_seen = 0;  ///< The first row has only so many columns, and the next one more. The rest become 0.
  float* shares = nullptr;      ///< For each row, 1 / its sum, or 0 if it was all minus infinity.
};

constexpr int kMostNormalizedRows = 16;

/// The taps of a window that fall inside the input along one axis.
struct Reach {
  std::int64_t first = 0;  ///< In the input.
  std::int64_t taps = 0;
};

/// The windows of some neighbouring outputs. Strides are in elements.
struct PoolingRow {
  Block lines;  ///< The first pixel of each input row under them.
  std::int64_t pixel_stride = 0;
  std::int64_t tap_stride = 0;
  std::span<const Reach> windows;
  std::int64_t divisor = 0;  ///< Of a mean; 0 for the number of taps.
};

enum class Fold : std::uint8_t { Sum, Max, Min };

/// Whether a block is Float32 with rows of whole vectors, so that it can be used where it lies.
inline bool has_whole_vectors(const Block& block, int lanes) {
  return block.type == DataType::Float32 && block.column_stride == 1 && block.columns % lanes == 0;
}

inline bool can_shuffle(DataType type, std::int64_t columns) {
  return (type == DataType::Int8 || type == DataType::UInt8 || type == DataType::Float32) && columns > 8;
}

/// Everything but integer multiplication. Pointers to floats are to working memory.
struct VectorKernels {
  int lanes = 0;  ///< Floats in a vector.

  /// Between a block and rows of real numbers, `pitch` apart.
  void (*load)(const Block&, float* values, std::int64_t pitch) = nullptr;
  void (*store)(const float* values, std::int64_t pitch, const Block&) = nullptr;
  /// Like `store` for three 8-bit rows that interleave as the channels of four-byte pixels. It writes each fourth byte
  /// back as it found it, and reads nothing past the values.
  void (*store_colours)(const float* values, std::int64_t pitch, const Block&) = nullptr;
  /// Channel shuffles, for blocks that `can_shuffle`: from a column stride of 2 to one of 1, and the other way, where
  /// the columns between come from `partner` elements further on.
  void (*copy_every_other)(const Block& from, const Block& to) = nullptr;
  void (*interleave)(const Block& from, std::int64_t partner, const Block& to) = nullptr;
  /// Like `load`, but to a multiplier's elements, without the grid's scale. Floats become Shorts in steps of it.
  void (*stage)(const Block&, Element, std::byte* staged, std::int64_t pitch) = nullptr;

  /// left = left op right.
  void (*combine)(Elementwise::Op, float* left, const float* right, std::int64_t count) = nullptr;
  /// The same, but for Pow, on blocks that have whole vectors. `right` may instead repeat one Float32 along each row.
  void (*combine_in_place)(Elementwise::Op, const Block& left, const Block& right, const Block& result) = nullptr;
  void (*activate)(const Function&, float* values, std::int64_t count) = nullptr;
  /// Multiplies each row by `gains`, in whole vectors.
  void (*scale_columns)(float* values, std::int64_t rows, std::int64_t pitch, const float* gains) = nullptr;
  /// Folds each column of a block whose columns are contiguous, or each row of `values`, into its running sum or
  /// extreme.
  void (*fold_columns)(Fold, const Block&, float* results) = nullptr;
  void (*fold_rows)(Fold, const float* values, std::int64_t rows, std::int64_t columns, float* results) = nullptr;
  /// In place, along rows or down columns. `pitch` is a multiple of the lanes.
  void (*softmax_rows)(float* values, std::int64_t rows, std::int64_t columns, std::int64_t pitch) = nullptr;
  void (*softmax_columns)(float* values, std::int64_t rows, std::int64_t pitch) = nullptr;
  void (*weigh_scores)(const Scores&) = nullptr;
  /// At most kMostNormalizedRows rows of Float32. They, the scales and the biases are readable in whole vectors. `to`
  /// may be where they are.
  void (*normalize)(const Normalization&, const Block&, float* to, std::int64_t pitch) = nullptr;
  /// For a block that has whole vectors: the product of each row with a vector, and the weighted sum of the rows.
  void (*dot_rows)(const Block&, const float* vector, float* results) = nullptr;
  void (*weigh_rows)(const Block&, const float* weights, float* results) = nullptr;
  /// first += weight * (second - first).
  void (*blend)(float* first, const float* second, float weight, std::int64_t count) = nullptr;
  /// From a row of pixels, `pitch` apart, to one for each tap.
  void (*resample)(const float* pixels, std::int64_t pitch, std::span<const Resample::Tap>, float* values) = nullptr;
  /// The maxima or the means of a row's windows, `pitch` apart.
  void (*pool)(const PoolingRow&, Fold, float* values, std::int64_t pitch) = nullptr;
  /// Maxima as they are stored. The channels are 8-bit or Float32, and fill at least 16 bytes. `pitch` is in bytes.
  void (*max_as_stored)(const PoolingRow&, std::byte* output, std::int64_t pitch) = nullptr;
  /// Of each column of a block whose columns are contiguous, in whole vectors.
  void (*find_moments)(const Block&, float* means, float* variances) = nullptr;

  void (*requantize)(const Requantization&) = nullptr;
  /// totals += sums, in whole vectors.
  void (*add_sums)(const std::int32_t* sums, float* totals, std::int64_t count) = nullptr;
  void (*update_cells)(const CellUpdate&) = nullptr;
  /// A row of `PackedRows` for panels like this one, from as many values as they have weights.
  void (*stage_levels)(const float* values, const PackedPanel&, Element, std::byte* row) = nullptr;
  /// Rounds in whole pairs of vectors. The two that share a word are a vector apart.
  void (*to_brain_floats)(const float* values, std::int64_t count, std::byte* row) = nullptr;
  /// To a multiplier's panel for such rows. The blocks must fill whole pairs of vectors.
  void (*unpack_brain_floats)(const PackedPanel&, std::byte* weights) = nullptr;
  void (*multiply_cached)(const CachedProduct&) = nullptr;
  WinogradTransforms winograd2;
  WinogradTransforms winograd4;
  Multiplier floats;
};

struct KernelSet {
  std::string_view name;
  bool (*available)() = nullptr;
  const VectorKernels* vectors = nullptr;
  const Multiplier* shorts = nullptr;
  const PackedMultiplier* packed = nullptr;
  const Multiplier* bytes = nullptr;  ///< Null without an instruction that sums byte products exactly.
  const Multiplier* tiles = nullptr;  ///< Null without a matrix unit.
  const ChainKernels* chains = nullptr;
  const Multiplier* brain_floats = nullptr;  ///< Null without a matrix unit.
};

/// Those of this build, fastest first, whether or not this machine can run them.
std::vector<KernelSet> kernel_sets();

extern const VectorKernels kPortableVectors, kAvx2Vectors, kAvx512Vectors;
extern const Multiplier kPortableShorts, kAvx2Shorts, kAvxVnniShorts, kAvxVnniBytes, kAvx512Shorts, kAvx512Bytes,
    kAmxTiles, kAmxBrainFloats;
extern const PackedMultiplier kPortablePacked, kAvx2Packed, kAvxVnniPacked, kAvx512Packed;
extern const ChainKernels kAvx2Chains;

}  // namespace octile::cpu
