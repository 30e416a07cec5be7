#pragma once

// The argument of each kernel and the tile shapes that are compiled. Plain data: plan/ fills it in without CUDA.

#include <cstddef>
#include <cstdint>

#include "engine/program.h"

namespace octile::cuda {

constexpr int kRun = 8;  ///< Neighbouring elements that one thread handles, unless a kernel says otherwise.

/// Divides numbers below 2^31 with one multiplication: (high half of n * multiplier + n) >> shift.
struct Divisor {
  std::uint32_t value = 1;
  std::uint32_t multiplier = 1;
  std::uint32_t shift = 0;
};

enum class Storage : int { Byte = 1, Half = 2, Float = 4 };  // The size of an element.

/// How to read and write an operand's elements. Int8 is handled as UInt8 with the top bit flipped.
struct View {
  std::byte* data = nullptr;
  Storage storage = Storage::Float;
  float scale = 1;
  float inverse_scale = 1;
  float zero = 0;          ///< The zero point after the flip.
  std::uint32_t flip = 0;  ///< XOR for four bytes.
  bool float8 = false;     ///< The bytes are E4M3. Only Hopper writes those, and only wgmma reads them.
};

struct Function {
  Activation::Kind kind = Activation::Kind::None;
  float alpha = 0;
  float beta = 0;
};

/// An N x C x H x W operand, with strides in elements.
struct Image {
  View view;
  int channels = 0, height = 0, width = 0;
  int image_stride = 0, channel_stride = 0, row_stride = 0, column_stride = 0;
};

struct Extent {
  int y = 0;
  int x = 0;
};

struct Taps {
  Extent kernel, stride, dilation, pad;
};

/// Numbers positions image by image, then row by row.
struct Raster {
  Divisor height, width;
  int count = 0;
};

/// A CUtensorMap. A kernel's are the first members of its argument.
struct alignas(64) EncodedMap {
  std::byte bytes[128] = {};
};

// ---- Convolutions ----

enum class Multiplier : int { Int8, UInt8, Half, Float, Float8 };  // The input's type.

/// Evenly spaced pixels.
struct Pixels {
  View view;
  int pitch = 0;
};

/// Scale and bias of two neighbouring accumulator columns.
struct alignas(16) ColumnPair {
  float scales[2];
  float biases[2];
};

/// From sums to outputs.
struct Epilogue {
  enum class Residual : int { None, BeforeActivation, AfterActivation };
  /// Levels, Halves and Floats need aligned operands, and stage the residual in shared memory during the
  /// multiplication. They are numbered like their output's Storage.
  enum class Path : int {
    General = 0,
    /// One 8-bit output, and a Clip after the residual or a curve on either side of it. Whatever follows the curve is
    /// in the output's levels: a late residual's scale and, without a curve or gains, all scales, biases and bounds.
    Levels = 1,
    /// A Clip or a curve. outputs[0] has the path's type and outputs[1] is 8-bit; either may be null.
    Halves = 2,
    Floats = 4,
    /// For a Convolution's `gate`, at any alignment. Of every kGatedColumns, the first half gates the second.
    Gated = 8,
  };
  /// To whole steps between two bounds.
  struct InnerGrid {
    float scale = 0;  ///< 0 leaves the values as they are.
    float inverse_scale = 0;
    float lowest = 0, highest = 0;
  };

  const ColumnPair* columns = nullptr;  ///< In the order of the packed weights.
  const float* slopes = nullptr;        ///< By filter.
  const float* gains = nullptr;         ///< By filter, or null. In Path::Levels they turn real values into levels.
  /// Unless their pitch is 0, a sum first becomes sum * row[0] + weight_sums[column] * row[1]. Never in Path::Levels.
  const float* row_grids = nullptr;
  const float* weight_sums = nullptr;
  int row_grids_pitch = 0;
  int filters = 0;
  bool integer_sums = false;
  Path path = Path::General;
  /// Path::Levels computes Silu as x * (1 + tanh(x + beta * x^3)), with x and beta in such units that this holds.
  Function activation;
  Residual residual_kind = Residual::None;
  Pixels residual;
  int output_count = 0;
  Pixels outputs[2];
  InnerGrid gate[2];
};

constexpr int kGatedColumns = 2 * 4 * kRun;

/// Neighbouring filters whose results one thread finishes and stores at once, in a tile of `columns`. Weights are
/// packed in the order that puts them in that thread's accumulators, so results need no trip through shared memory.
constexpr int run_length(Epilogue::Path path, int columns) {
  if (path == Epilogue::Path::Floats) return 4;
  return path == Epilogue::Path::Levels && columns % 64 == 0 ? 16 : kRun;
}

/// The activations of Path::Levels that are not a Clip.
constexpr bool is_curve(Activation::Kind kind) {
  return kind == Activation::Kind::Gelu || kind == Activation::Kind::Silu || kind == Activation::Kind::HardSwish ||
         kind == Activation::Kind::LeakyRelu;
}

/// Whether Path::Levels computes real values first.
constexpr bool bends(const Epilogue& epilogue) {
  return is_curve(epilogue.activation.kind) || epilogue.gains != nullptr;
}

/// Whether a path needs its longer code: that is for more than a Clip after a residual of the path's own type.
constexpr bool is_rich(const Epilogue& epilogue) {
  if (bends(epilogue) || epilogue.row_grids_pitch > 0) return true;
  return epilogue.residual_kind == Epilogue::Residual::AfterActivation ||
         (epilogue.residual_kind == Epilogue::Residual::BeforeActivation &&
          static_cast<int>(epilogue.residual.view.storage) != static_cast<int>(epilogue.path));
}

/// The commonest epilogue, for which most kernels have instances that hold no other.
constexpr bool is_plain(const Epilogue& epilogue) {
  return epilogue.path == Epilogue::Path::Levels && !bends(epilogue);
}

/// A filter tile of a grouped convolution reads only the channels of its own groups.
struct Groups {
  Divisor filters;    ///< In one group.
  int depth = 0;      ///< Channels in one group.
  int alignment = 1;  ///< Channels in 16 bytes; a tile's first channel is rounded down to it.
};

/// Accumulators of one warpgroup: `stack` blocks of 64 pixels by `columns` filters.
struct WarpgroupTile {
  int stack;
  int columns;
  int max_warpgroups;       ///< As many as the register file holds.
  int loader_threads = 64;  ///< A whole warpgroup where the loaders must give their registers to the others.
};
constexpr WarpgroupTile kWarpgroupTiles[] = {{1, 32, 4},  {2, 32, 4},  {1, 64, 4},       {2, 64, 3},      {1, 96, 3},
                                             {1, 128, 3}, {1, 160, 2}, {2, 128, 2, 128}, {1, 192, 3, 128}};
constexpr int kMaxHaloTaps = 49;
constexpr int kMaxStages = 16;
constexpr int kBarrierBytes = 4 * kMaxStages * 8;

struct WarpgroupConvolution {
  EncodedMap input_map;
  Epilogue epilogue;
  const std::byte* weights = nullptr;  ///< Slice, tap, filter, bytes of the slice; swizzled.
  int weight_block_pitch = 0;          ///< Bytes from one tap to the next.
  Multiplier multiplier = Multiplier::Int8;
  Groups groups;
  Taps taps;
  Raster positions;  ///< Output pixels; with a halo, pixels of the padded input.
  Extent output;
  bool matrix = false;    ///< The input map has two dimensions and no window.
  bool halo = false;      ///< One load serves every tap.
  bool resident = false;  ///< The block's weights are loaded once.
  bool turns = false;     ///< Each warpgroup has tiles of its own, and they multiply one after the other.
  bool backwards = false;
  /// For an input map of five dimensions: the planes of an output volume, and the window along them.
  Divisor output_planes;
  int plane_taps = 0, plane_stride = 1, plane_dilation = 1, plane_pad = 0;
  int slices = 0, slice_bytes = 0, slice_channels = 0;
  int row_tiles = 0, loads_per_tile = 0, taps_per_load = 0;
  int tap_offsets[kMaxHaloTaps + 1] = {};  ///< Into a load, in units of 16 bytes.
  int input_stages = 0, input_stage_bytes = 0, input_load_bytes = 0;
  int weight_stages = 0;
  int weights_at = 0, residual_at = 0, columns_at = 0, barriers_at = 0;  ///< In shared memory, after the input.
};

/// All the filters of a pair's second layer.
struct PairTile {
  int columns;
  int max_warpgroups;  ///< As many as the register file holds.
};
constexpr PairTile kPairTiles[] = {{64, 4}, {96, 3}, {128, 3}, {192, 2}};
constexpr int kPairChunk = 64;  ///< Filters of the first layer that are finished at a time.
constexpr int kPairSliceBytes = 128;
constexpr int kPairStages = 2;  ///< Of each warpgroup's input.

struct PairLayer {
  Epilogue epilogue;
  const std::byte* weights = nullptr;  ///< Slice, filter, bytes of the slice; swizzled.
  int weight_bytes = 0;
  int weights_at = 0, columns_at = 0, gains_at = 0;  ///< In shared memory.
};

struct WarpgroupPair {
  EncodedMap input_map;
  PairLayer layers[2];                       ///< The first's output is null unless it is kept.
  Multiplier multiplier = Multiplier::Int8;  ///< The first's. The second takes unsigned levels.
  int rows = 0, row_tiles = 0;
  int slices = 0, step_pairs = 0;  ///< Of the input's channels. Two steps take 64.
  int middle = 0;                  ///< The first layer's filters, in whole chunks.
  bool backwards = false;
  int residual_at = 0, barriers_at = 0;  ///< Only the second's residual is staged.
};

/// Four warps, each with `stack` blocks of 16 pixels by `columns` filters, `across` of them side by side.
struct WarpTile {
  int stack;
  int columns;
  int across;
};
constexpr WarpTile kWarpTiles[] = {{1, 32, 1}, {2, 32, 1}, {2, 32, 2}, {2, 64, 1}, {4, 64, 2}};
constexpr int kWarpFloatStack = 2;  ///< The tallest that is compiled for FP32.
constexpr int kWarpTileThreads = 128;
constexpr int kWarpSliceBytes = 128;
constexpr int kWarpStages = 3;  ///< Two for Turing, whose loads do not run ahead.
constexpr int kWarpDeepStages = 5;
constexpr int kPaddingBytes = 8192;  ///< Enough for the blocks not to queue for one line of L2.

struct WarpConvolution {
  Epilogue epilogue;
  Image input;
  const std::byte* weights = nullptr;          ///< Filter, tap, channel.
  const std::int32_t* initial_sums = nullptr;  ///< By column: takes the input's zero point out. Null if that is 0.
  const std::byte* padding = nullptr;          ///< kPaddingBytes of real zero.
  Multiplier multiplier = Multiplier::Int8;
  bool turing = false, splits_floats = false;
  Groups groups;
  Taps taps;
  Divisor kernel_width, pieces_per_tap, filter_tiles;  ///< A piece is 16 bytes.
  Raster positions;
  int steps = 0;  ///< Of 32 bytes.
  int slices = 0;
  int stages = 0;
};

/// A warp's `stack` blocks of 16 pixels by `columns` filters.
struct BandTile {
  int stack;
  int columns;
  int most_warps;  ///< As many as the register file holds.
};
constexpr BandTile kBandTiles[] = {{4, 64, 8}, {2, 64, 12}, {2, 32, 16}};
constexpr int kBandSliceSteps = 4;  ///< For each tap, of 32 bytes. A warp has as many steps of weights under way.
constexpr int kBandMostTaps = 32;   ///< The last is never in the image.
constexpr int kBandDeepStages = 3;

struct BandConvolution {
  Epilogue epilogue;
  const std::byte* input = nullptr;
  std::int64_t pixel_bytes = 0;
  int element_bytes = 1, channel_bytes = 0;
  std::uint32_t padding = 0;
  const std::byte* weights = nullptr;  ///< A warp's filters, split, step, 16 filters, lane, four words.
  Multiplier multiplier = Multiplier::Int8;
  Groups groups;
  Taps taps;
  Divisor dilation_y, dilation_x;
  std::uint32_t first_taps = 0;  ///< A bit for that of each kernel row.
  Raster positions;
  bool stages_residual = false;
  int down_bits = 0, across_bits = 0, split_bits = 0;  ///< Warps along the pixels, the filters and the channels.
  int tile_rows = 0, row_tiles = 0;
  int band_pixels = 0, lead = 0;   ///< The band starts `lead` pixels before its tile.
  int steps = 0, slice_steps = 0;  ///< Of one warp.
  int slices = 0, slice_bytes = 0;
  int piece_bits = 0;  ///< 2^piece_bits threads load a pixel's slice.
  int row_bytes = 0, stage_bytes = 0, stages = 0;
  int padding_at = 0, residual_at = 0, columns_at = 0;  ///< In shared memory, after the bands.
  /// For each step of a slice, and one more: its offset into the band * kBandMostTaps + its tap.
  std::uint32_t places[kBandSliceSteps * kBandMostTaps + 1] = {};
};

constexpr int kStemMaxStrips = 8;
constexpr int kStemStripWidth = 16;
constexpr int kStemPooledStripWidth = 7;

struct StemConvolution {
  Epilogue epilogue;
  Image source;
  View patch;                          ///< The type and grid that the source is converted to.
  bool planar_floats = false;          ///< The source's rows can be read four floats at a time.
  const std::byte* weights = nullptr;  ///< Filter tile, step, 16 filters, lane, four words.
  const std::int32_t* initial_sums = nullptr;
  Multiplier multiplier = Multiplier::Int8;
  bool turing = false;
  Taps taps;
  int steps = 0;    ///< Of eight words each.
  Extent features;  ///< The convolution's output, and
  Extent output;    ///< what is left of it after pooling.
  int block_rows = 0;
  Divisor kernel_width, filter_tiles;
  Raster blocks;
  Divisor patch_quads;  ///< Groups of four pixels in a row of the patch.
  int patch_rows = 0;
  int weights_at = 0, offsets_at = 0, columns_at = 0;  ///< In shared memory, after the patch.
};

constexpr int kStemWarpgroups = 3;  ///< To a multiprocessor.
constexpr int kStemWarpgroupWidth = 8 * kStemPooledStripWidth;
constexpr int kStemWindowPixels = 8;  ///< Of a kernel row, with zeros around it.
constexpr int kStemRingRows = 16;
constexpr int kStemRowBytes = 1024 + 16;  ///< Of one copy of a row of the patch.

struct WarpgroupStem {
  Epilogue epilogue;
  Image source;
  View patch;
  const std::byte* weights = nullptr;  ///< Filter tile, kernel row, filter, pixel, channel; swizzled.
  Multiplier multiplier = Multiplier::Int8;
  int kernel_height = 0;
  Extent pad;  ///< Even, across the image.
  Extent features, output;
  int block_rows = 0;
  Divisor filter_tiles;
  Raster blocks;
  int patch_at = 0, columns_at = 0;  ///< In shared memory, after the weights.
};

/// Output rows of one thread,
constexpr int kDepthwiseRows[] = {2, 4, 7};
/// and which of them is compiled with the general epilogue.
constexpr int general_depthwise_rows(int side) { return side == 3 ? 0 : 1; }

/// Output columns of one thread, whose input columns must fit two words. The sides are 3, 5 and 7.
constexpr int depthwise_columns(int side, int stride) { return side + stride <= (side == 3 ? 4 : 8) ? 2 : 1; }

struct DepthwiseConvolution {
  Epilogue epilogue;
  Image input;
  const std::uint32_t* weights = nullptr;  ///< Kernel row, four taps of it, channel.
  int side = 3;                            ///< Of the kernel, filled up with zeros.
  const std::int32_t* initial_sums = nullptr;
  std::uint32_t padding = 0;
  bool backwards = false;
  Extent pad, output;
  Divisor channel_words;
  Raster patches;
};

/// Windows slide along x; if that is `turned`, x and y are swapped in everything here. A kernel row's taps are dealt to
/// its lines in turn. From one tap of a line to the next, and from one of a thread's outputs to the next, are `spacing`
/// input pixels.
struct SlidingDepthwise {
  Epilogue epilogue;
  Image input;
  const std::uint32_t* weights = nullptr;  ///< Line, four taps of it, channel.
  const std::int32_t* initial_sums = nullptr;
  std::uint32_t padding = 0;
  bool turned = false;
  Taps taps;
  Extent output;
  int lines = 0, line_words = 0, spacing = 0;
  Divisor row_lines, output_spacing, channel_words;
  Raster patches;
};

constexpr int kHalfDepthwiseRows = 4;  ///< Of one thread.

struct HalfDepthwise {
  Epilogue epilogue;
  Image input;
  const float* weights = nullptr;  ///< Tap, channel.
  Taps taps;
  Extent output;
  Divisor quads;  ///< Of channels.
  Raster stacks;
};

/// Of one thread, in the kernel for FP32 images of few channels.
constexpr int kDirectPixels = 8;

struct DirectConvolution {
  Epilogue epilogue;
  Image input;
  const float* weights = nullptr;  ///< Tap, channel of the group, filter.
  Groups groups;
  Taps taps;
  Divisor runs;  ///< Of kRun filters.
  Raster positions;
};

// ---- Other steps ----

constexpr int kBlockThreads = 128;

/// Numbers the work of a step, fastest axis first, and locates it in each operand.
struct Walk {
  int rank = 0;
  int count = 0;
  Divisor lengths[kMaxRank + 1];
  int strides[1 + kMaxInputs][kMaxRank + 1] = {};
};

constexpr int kByteRun = 16;  ///< In place of kRun, in the kernels for aligned 8-bit inputs.

constexpr int kChainRows = 4;  ///< Runs to a thread, in the larger of the kernels for chains.

/// The kernel for chains whose operands lie in two orders takes a square of this side to a block.
constexpr int kChainTile = 32;

struct ChainLink {
  Elementwise::Op op = Elementwise::Op::Copy;
  bool product = false;
  Function activation;
};

struct ElementwiseArguments {
  View operands[1 + kMaxInputs];  ///< The output, then the inputs.
  Walk walk;                      ///< Over runs.
  int run_axis = 0;               ///< The axis of `walk` that counts runs,
  int run_axis_length = 0;        ///< and its length in elements.
  int run_strides[1 + kMaxInputs] = {};
  int integer_bytes = 0;        ///< 4 or 8 if the first input is Int32 or Int64.
  ChainLink links[kMaxInputs];  ///< The first is the step's own operation.

  // Only for the kernels for chains. A thread's runs lie along the axis after `run_axis`, of which `walk` has one part.
  int link_count = 0;
  int row_axis_length = 1;
  int row_step = 1;  ///< From one of those runs to the next.
  int row_strides[1 + kMaxInputs] = {};
};

constexpr int kStreamPiece = 16;  ///< The bytes of a run of the widest stream, at most.

/// second(first(inputs * factors + addends) op others * gains) * last_factor. The inputs and the others stream by in
/// aligned runs, and the rest are the same in all of a thread's rows.
struct StreamArguments {
  static constexpr int kOutput = 0, kInputs = 1, kOthers = 2, kGains = 3, kFirstTerm = 4, kMostTerms = 4;
  static constexpr int kOperands = kFirstTerm + kMostTerms;

  View operands[kOperands];  ///< The others and the gains may be null.
  int rank = 0, count = 0;   ///< As in a Walk over each thread's first run.
  Divisor lengths[kMaxRank];
  int strides[kMaxRank][kOperands] = {};
  int run_strides[kOperands] = {};  ///< 0 or 1.
  int row_axis = 0, row_axis_length = 0;
  int row_strides[kGains] = {};
  int terms = 0;
  bool multiplies[kMostTerms] = {};  ///< Else the term is added.
  Function first, second;
  View last_factor;                            ///< One number, or null.
  View levels;                                 ///< Null, or the output again in 8 bits, at the same offsets.
  Elementwise::Op op = Elementwise::Op::Copy;  ///< Or Add, Sub or Mul.
  bool copies = false;                         ///< It does no arithmetic, and so rounds exactly.
  bool raw = false;                            ///< Nor does it convert.
};

/// Streams that do not depend on each other, in one launch.
struct StreamBundle {
  static constexpr int kMost = 4;

  StreamArguments streams[kMost];
  int first_blocks[kMost] = {};
  int count = 0;
};

constexpr int kLineMostThreads = 512;

/// Reductions and Softmax.
struct LineArguments {
  View output, input, factors;  ///< The last may be null.
  Walk walk;                    ///< Over lines.
  int length = 0;
  int strides[3] = {};  ///< Along a line.
  int lane_bits = 0;    ///< 2^lane_bits threads share one.
  /// For the kernel in which a thread has a run of neighbouring lines, along the walk's first axis.
  int run_axis_length = 0, factor_run_stride = 0;
  bool softmax = false;
  Reduction::Op op = Reduction::Op::Sum;
};

struct GatherArguments {
  View output, input;
  const std::byte* indices = nullptr;
  std::int64_t* bad_index = nullptr;
  int index_bytes = 0;
  Raster runs;  ///< Outer axis, index, run of the inner axis.
  int inner = 0, table_length = 0, index_stride = 0;
  int output_strides[3] = {}, input_strides[3] = {};
};

enum class IndexingKernel : std::uint8_t { Integers, Pick, Scan, RankFirst, RankMany };
constexpr int kRankingThreads = 1024;
constexpr int kMostRanks = 4096;

struct IndexingArguments {
  View operands[4];                  ///< The output, then the inputs.
  bool wide[4] = {};                 ///< Whether each is Int32 or Int64.
  Walk walk;                         ///< Over elements, or for a scan or a ranking over lines.
  int length = 0, input_stride = 0;  ///< Of a line of the last input.
  int count = 0, output_stride = 0;  ///< Of a line of the output.
  int lanes = 1;                     ///< Threads that share a line for RankFirst: 1 or 32.
  Integers arithmetic;
  Ranking ranking;
  std::int64_t* bad_index = nullptr;
};

enum class PoolingKernel : std::uint8_t { Warps, Blocks, ByteMaximum, ByteMean };
constexpr int kByteMeanMostWindows = 128;  ///< Of a block in which threads share them.
constexpr int kByteMeanMostTaps = 257;     ///< Of one window in one warp, whose sums have 16 bits.
// For PoolingKernel::Blocks:
constexpr int kPoolingMaxThreads = 1024;
constexpr int kPoolingMaxWindows = 8;

struct PoolingArguments {
  Image output, input;
  Taps taps;
  Divisor kernel_width, runs;
  Raster positions;
  int lane_bits = 0;  ///< 2^lane_bits threads share a window.
  bool maximum = false;
  bool count_padding = false;
};

constexpr int kExcitationThreads = 512;
constexpr int kExcitationAhead = 4;  ///< Pixels that a thread has on their way to shared memory.

/// A product with a vector of levels or halves in shared memory.
struct SmallProduct {
  const std::byte* weights = nullptr;  ///< [piece of 16 bytes of channels][filter][channel]
  const std::int32_t* initial_sums = nullptr;
  const ColumnPair* columns = nullptr;
  Function activation;
  View input;  ///< Only its format.
  Divisor filters;
  int pieces = 0;
  int input_at = 0;
  int staged_at = 0;  ///< Of the weights in shared memory; 0 leaves them where they are.
};

struct ExcitationArguments {
  Pixels input, residual, output;  ///< The residual may be null.
  Pixels pooled;                   ///< The image to take the means of, unless it already `has_means`.
  bool has_means = false;
  SmallProduct layers[2];
  View gates;  ///< Only their format.
  Function activation;
  Divisor runs;
  int channels = 0, pixels = 0;
  int block_pixels = 0;
  bool clustered = false;  ///< The blocks of an image pool their own pixels, and exchange the sums.
  /// In shared memory, after the sums of each thread's pixels.
  int totals_at = 0, sums_at = 0, gates_at = 0, pixels_at = 0;
};

struct ResampleArguments {
  Image output, input;
  const Resample::Tap* rows = nullptr;
  const Resample::Tap* columns = nullptr;
  Divisor runs;
  Raster positions;
  Divisor pixels;  ///< All of those, for an output in planes.
  int stack = 1;   ///< Rows to a thread, which `positions` counts as one.
  bool blends = false;
};

constexpr int kNormalizationMaxThreads = 1024;
constexpr int kNormalizationMaxRuns = 3;
// For blocks of one warp:
constexpr int kNormalizationMaxWarpRuns = 4;
constexpr int kNormalizationWarps = 12;  ///< The least that fit a multiprocessor.

struct NormalizationArguments {
  Pixels input;  ///< A row counts as a pixel.
  const float* scales = nullptr;
  const float* biases = nullptr;
  const float* gains = nullptr;  ///< May be null.
  int length = 0;
  float inverse_length = 0;
  float epsilon = 0;
  bool center = false;
  bool whole_runs = false;  ///< The input's are all aligned and complete.
  int lanes = 0;            ///< That share a row in a block of one warp; 0 for a block to each row.
  int rows = 0;
  int output_count = 0;
  Pixels outputs[2];
  bool normalizes = true;
  float least_peak = 0;
  Pixels row_grids;  ///< Only for the kernels that round rows.
};

/// An operand of rank 4 or less.
struct Strided {
  View view;
  int strides[4] = {};
};

struct GridSampleArguments {
  Image output, input;
  Strided grid;
  GridSample sample;
  Divisor runs;
  Raster positions;
};

constexpr int kMomentsThreads = 256;

struct MomentsArguments {
  Strided output;
  Pixels input;
  int channels = 0, pixels = 0, span = 0;
  int run_bits = 0;  ///< A block takes 2^run_bits runs of channels, at most 32.
  Raster blocks;     ///< Image, span, tile of channels.
};

constexpr int kGroupFactorsMostThreads = 1024;

struct GroupFactorsArguments {
  Strided output, moments;
  const float* scales = nullptr;
  const float* biases = nullptr;
  Divisor groups, spans;
  int group_size = 0, pixels = 0, span = 0;
  float epsilon = 0;
};

constexpr int kProductTile = 32;
constexpr int kProductSlice = 16;  ///< Of the terms.
constexpr int kProductMostWarps = 8;

/// Lines are the columns of the right operand and the rows of the others. The output's terms are its columns.
struct ProductOperand {
  /// The four that are one aligned access.
  enum class Runs : int { None, OfTerms, OfLines };

  View view;
  int matrix_strides[2] = {};
  int joined_stride = 0;  ///< Between matrices that have the same right operand, whose rows count as those of one.
  int line_stride = 0, term_stride = 0;
  Runs runs = Runs::None;
};

struct ProductArguments {
  ProductOperand output, left, right;
  Extent size;
  int depth = 0;
  Divisor matrix_rows, column_tiles;
  Raster row_tiles;           ///< Batch, head, tile.
  bool shares_tiles = false;  ///< A block's warps take the slices of one tile in turn.
  bool turing = false;
};

constexpr int kAttentionKeys = 64;
constexpr int kAttentionMaxWarps = 8;
constexpr int kAttentionMaxStages = 4;

/// What a row of Q, K or V takes in the shared memory of the kernel for mma.sync.
constexpr int attention_row_bytes(int depth) { return 2 * depth + 16; }

/// An instance of the kernel for wgmma.
struct AttentionShape {
  int depth;
  int keys;  ///< Of a tile.
  bool masked;
  int warps;  ///< As many as the register file holds.
  /// Unless 0, a whole warpgroup loads, and gives its registers to the others so that they have this many.
  int registers = 0;

  [[nodiscard]] constexpr int loader_threads() const { return registers > 0 ? 128 : 32; }
};
constexpr AttentionShape kAttentionShapes[] = {{64, 64, false, 16},       {64, 64, false, 20, 112},
                                               {64, 128, false, 16, 160}, {64, 64, true, 16},
                                               {128, 64, false, 16, 160}, {128, 64, true, 16, 160}};
constexpr int kAttentionBarrierBytes = (2 + kAttentionMaxStages) * 16;

struct AttentionArguments {
  EncodedMap maps[3];  ///< Of the queries, keys and values, for wgmma.
  Strided output, queries, keys, values, mask;
  float scale = 1;
  int query_count = 0, key_count = 0, depth = 0, value_depth = 0;
  Raster blocks;          ///< Batch, head, tile of queries.
  Divisor sharing_heads;  ///< Heads of queries to one of keys and values.
  Divisor masks;          ///< That the samples take in turn.
  Divisor heads;          ///< Of all samples, if long tiles of queries must come first; else 1.
  int diagonal = 0;       ///< Query i sees the keys up to i + diagonal.
  int stages = 1;
  bool masks_keys = false;  ///< The mask is Float32, and the same for all queries.
  bool mask_pairs = false;  ///< Two neighbouring values of it are one aligned access.
  bool warpgroups = false;
};

constexpr int kRecurrenceStepBytes = 1024;           ///< Four gates of eight units, for 32 columns.
constexpr int kRecurrenceHeldSteps[] = {0, 16, 22};  ///< In registers, in blocks of at most
constexpr int kRecurrenceHoldingThreads = 256;

struct RecurrenceArguments {
  Strided output, projections, first_hidden, first_memory;
  const std::int32_t* lengths = nullptr;
  int lengths_stride = 0;
  std::int64_t* bad_index = nullptr;
  const std::byte* weights = nullptr;
  const float* scales = nullptr;
  float inverse_hidden_scale = 1;
  int length = 0, samples = 0, units = 0, gates = 0;
  bool reverse = false;
  int steps = 0;       ///< Of K; even.
  int near_steps = 0;  ///< Those in registers or shared memory.
};

// ---- Generation ----

constexpr int kPackedWarps = 8;
constexpr int kPackedTile = 16;     ///< Columns of a warp. A gated product's second half has the last eight.
constexpr int kPackedStep = 64;     ///< Of the depth.
constexpr int kPackedRowTiles = 4;  ///< Of eight rows each, in the kernel for many rows; that for few has one.
constexpr int kPackedStagedBytes = 32 << 10;
/// Steps whose weights a warp has under way.
constexpr int packed_steps_ahead(int row_tiles) { return row_tiles == 1 ? 4 : 2; }

/// The shared memory in which the kernel for one row keeps a step of its input.
constexpr int kPackedRowStepBytes = 160;

struct PackedArguments {
  Pixels input, residual, output;  ///< A row counts as a pixel.
  /// [tile][step][16 bytes of each lane], twice for 8 bits. A lane has 16 levels each of two columns that are 8 apart.
  const std::byte* levels = nullptr;
  const std::uint32_t* scales = nullptr;       ///< [tile][block][8]: a half for each of those two columns.
  const std::uint32_t* zero_points = nullptr;  ///< Likewise, plus 1024. Null for the middle level.
  const float* factors = nullptr;              ///< [tile][16].
  const float* biases = nullptr;
  const float* gains = nullptr;   ///< Null without a normalization.
  const float* shifts = nullptr;  ///< Null too if it neither centers nor shifts.
  float epsilon = 0;
  bool center = false, gated = false, turing = false;
  Function activation;
  int bits = 8, rows = 0, depth = 0, outputs = 0, tiles = 0, steps = 0, blocks = 0, block_shift = 0;
  int row_bits = 0;      ///< A block takes 2^row_bits rows,
  int split_bits = 0;    ///< and 2^split_bits of its warps share a tile, step by step in turn.
  int staged_steps = 0;  ///< Of the input, in shared memory at a time.
};

constexpr int kCacheMaxWarps = 16;
constexpr int kCacheQueries = 4;  ///< Of a block, in the kernel for many tokens.

struct CacheArguments {
  enum class Work : int { Write, Attend, AttendMany };

  Strided queries, keys, values, output;  ///< With keys, Work::Attend writes them first.
  Strided positions, receipts;
  std::byte* cache = nullptr;  ///< An entry is a key, a value and their scales.
  const float* rotation = nullptr;
  const float* biases = nullptr;
  int bits = 32, capacity = 0, row_bytes = 0, entry_bytes = 0, last_position = 0;
  int angles = 0, distances = 0, window = 0;
  bool interleaved = false;
  float scale = 1, cap = 0;
  int depth = 0, tokens = 0, cached_heads = 0;
  int lane_bits = 0;  ///< 2^lane_bits threads share a key.
  Divisor sharing_heads;
  Raster places;  ///< Sequence, head, and token or tile of them.
};

constexpr int kSamplingThreads = 1024;

struct SamplingArguments {
  Strided positions, logits, draws, recent, next_tokens, next_positions;
  const std::uint8_t* suppressed = nullptr;
  int tokens = 0;
};

/// A dense tensor seen as lines of `length` values, which belong to the channels in turn.
struct HistogramArguments {
  const float* values = nullptr;
  std::int64_t lines = 0, length = 0;
  int channels = 1;
  unsigned long long* bins = nullptr;  ///< By leading bits, then one for the zeros.
  std::int32_t* extremes = nullptr;    ///< Per channel: minus the minimum and the maximum, as ordered integers.
};

}  // namespace octile::cuda
