#pragma once

// What the compiler hands to a back end: fused steps over strided views of buffers.
//
// Every step has the same meaning on every back end. It reads its inputs as real numbers (8-bit ones through their
// grid), computes, and writes the result to each output in that output's type (8-bit ones rounded to their grid, ties
// to even, saturating). So QuantizeLinear and DequantizeLinear are properties of operands, and layouts, transposes,
// slices, concatenation and broadcasting are strides; none of them needs a kernel of its own.

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "octile/tensor.h"

namespace octile {

/// real = scale * (stored - zero_point). Float operands keep the default.
struct Grid {
  float scale = 1.0F;
  int zero_point = 0;

  bool operator==(const Grid&) const = default;
};

/// A step's view of a tensor. Unless it `owns_gaps`, a step writes only the elements of an output's view, because the
/// gaps may belong to another tensor. It may read the gaps, and kBufferSlack bytes past a buffer's end, but finds
/// arbitrary bits there.
template <typename Length>
struct BasicOperand {
  std::string tensor;
  /// Float32, Float16, Int8 or UInt8; Int32 or Int64 where a step says so. Truth values are UInt8. Float8E4M3, whose
  /// zero point is 0, only on a back end that multiplies it, and only a Convolution reads it.
  DataType type = DataType::Float32;
  std::vector<Length> shape;  ///< No dimension is 0, and the rank is at most kMaxRank.
  Grid grid;

  // Where it lies, in elements. Not yet set when a back end is asked whether it supports a step.
  int buffer = -1;
  Length offset = 0;
  std::vector<Length> strides;  ///< Never negative; 0 along a broadcast axis. Arbitrary along an axis of length 1.
  bool owns_gaps = false;       ///< It is an output that has a buffer of the arena to itself.
};
/// A back end sees numbers. The compiler has the same structures with expressions for lengths.
using Operand = BasicOperand<std::int64_t>;

constexpr int kMaxRank = 8;
constexpr int kMaxInputs = 6;
constexpr std::int64_t kBufferSlack = 64;

/// A function of one element, applied to a step's result.
struct Activation {
  enum class Kind : std::uint8_t {
    None,
    Clip,       ///< min(max(x, alpha), beta); Relu is Clip(0, inf).
    LeakyRelu,  ///< x < 0 ? alpha * x : x
    PRelu,      ///< x < 0 ? slopes[output channel] * x : x. In a Convolution only.
    Sigmoid,
    Silu,         ///< x * sigmoid(alpha * x + beta * x^3), which also covers GELU's approximations.
    HardSigmoid,  ///< clamp(alpha * x + beta, 0, 1)
    HardSwish,    ///< x * clamp(alpha * x + beta, 0, 1)
    Tanh,
    Gelu,  ///< The exact form, with erf.
    Erf,
    Exp,
    Log,
    Sqrt,
    Abs,
    Round,          ///< To the nearest whole number, ties to even.
    RoundToFloat8,  ///< As `round_to_float8` does.
  };
  Kind kind = Kind::None;
  float alpha = 0.0F;
  float beta = 0.0F;
  std::vector<float> slopes;
};

/// A sliding window, as {height, width}. The output's shape implies the padding at the far edges.
struct Window {
  std::array<int, 2> kernel{1, 1};
  std::array<int, 2> stride{1, 1};
  std::array<int, 2> dilation{1, 1};
  std::array<int, 2> pad{0, 0};  ///< Above and to the left. Padding is real zero, that is, the input's zero point.

  bool operator==(const Window&) const = default;
};

constexpr bool suits_float8(const Window& window) {
  const auto is_small = [&](int i) {
    return window.kernel[i] * window.dilation[i] + window.pad[i] <= 64 && window.stride[i] <= 8;
  };
  return is_small(0) && is_small(1);
}

/// A window along the depth of volumes, whose planes are the images of a convolution's operands. The planes under it
/// count as the channels of one image, the first plane's first.
struct Planes {
  int kernel = 1;
  int stride = 1;
  int dilation = 1;
  int pad = 0;
  std::int64_t inputs = 1;   ///< In each volume of the input,
  std::int64_t outputs = 1;  ///< and of the output.
};

/// A rounding to 8 bits between two parts of a step. Any other type stands for none.
struct InnerFormat {
  DataType type = DataType::Float32;
  Grid grid;
};

/// activation(conv(inputs[0]) + bias + inputs[1]), to one or two outputs. The residual inputs[1] is optional. Matrix
/// products with constant weights arrive as 1x1 convolutions, and transposed convolutions as ordinary ones.
///
/// With Int8 weights the input is 8-bit, and the sum of (input - zero point) * weight must be exact in INT32.
/// With Float32 weights the input is Float32 or Float16, and its type is the precision to multiply in.
/// With Float8E4M3 weights the input has that type too. There is then one group, the input is not narrow, and the
/// window `suits_float8`.
///
/// Operands are N x C x H x W with a channel stride of 1. The input's offset and other strides are multiples of 16
/// bytes, except that a narrow input (see `is_narrow`) may have any strides. In outputs and the residual the N * H * W
/// pixels are evenly spaced (see `pixel_pitch`), at any alignment.
struct Convolution {
  Window window;
  int groups = 1;
  Tensor weights;                    ///< Int8 or Float32, O x (C / groups) x kernel height x kernel width.
  std::uint64_t weights_hash = 0;    ///< Equal for equal weights, so that packed copies can be shared.
  std::vector<float> weight_scales;  ///< Per output channel; all 1 for float weights.
  std::vector<float> bias;           ///< Per output channel.
  Activation activation;
  bool residual_after_activation = false;  ///< If set: activation(conv + bias) + residual.
  std::optional<Planes> planes;            ///< Only with one group.
  /// Unless 0, the weights are Int8 although the input is Float32. It is rounded to Int16 in steps of this size first,
  /// and sums have FP32's precision.
  float input_step = 0;
  /// Each pixel has a grid of its own. The input is then UInt8 with the default grid, the window is 1x1, there is one
  /// group, and the input is not narrow. A last input, after any residual, is N x 2 x H x W in Float32: a level stands
  /// for level * the first value + the second.
  bool row_grids = false;
  /// If set, there are two filters to each output channel. The first half of them is activated, each half is rounded,
  /// and the result is their product. There is then one output and one group, no residual, PRelu, FP8 or planes, and
  /// the input is not narrow.
  std::optional<std::array<InnerFormat, 2>> gate;
};

/// Maximum or mean over a window. Operands are N x C x H x W with a channel stride of 1. Padding never wins a maximum.
struct Pooling {
  enum class Kind : std::uint8_t { Max, Average };
  Kind kind = Kind::Max;
  Window window;
  bool count_padding = false;  ///< Whether a mean divides by the whole window or only by its part inside the input.
};

/// activation(inputs[0] op inputs[1]); Copy has one input. All operands have the output's shape and any strides.
///
/// Copy converts an Int32 or Int64 input to the nearest float. Equal and Less give 1 or 0. Keep gives inputs[0] where
/// inputs[1] is not 0, and 0 elsewhere, even if inputs[0] is infinite there.
struct Elementwise {
  enum class Op : std::uint8_t { Copy, Add, Sub, Mul, Div, Max, Min, Pow, Equal, Less, Keep };
  /// Goes on from the result so far: activation(result op the next input). Never a Copy.
  struct Link {
    Op op = Op::Add;
    Activation activation;
    bool product = false;  ///< The product of the next two inputs takes the place of one.
  };

  Op op = Op::Copy;
  Activation activation;
  std::vector<Link> chain;  ///< Only the compiler's last pass adds links. There are at most kMaxInputs inputs.
};

/// Reduces one axis, which has length 1 in the output. A Sum or a Mean may have two inputs of one shape, and is then
/// that of their products. Any strides.
struct Reduction {
  enum class Op : std::uint8_t { Sum, Mean, Max, Min, SumOfSquares };
  Op op = Op::Sum;
  int axis = 0;
};

/// Softmax along one axis. Any strides.
struct Softmax {
  int axis = 0;
};

/// Nearest or bilinear resizing. Operands are N x C x H x W with a channel stride of 1.
struct Resample {
  /// One output row or column: (1 - weight) * input[first] + weight * input[second].
  struct Tap {
    std::int32_t first = 0;
    std::int32_t second = 0;
    float weight = 0.0F;
  };
  std::vector<Tap> rows;
  std::vector<Tap> columns;
  bool nearest = false;  ///< If set, every weight is 0 at any size.
};

/// ONNX's GridSample, nearest or bilinear. inputs[0] and the output are N x C x H x W with a channel stride of 1.
/// inputs[1] has any strides, and an x and a y between -1 and 1 for each output pixel: N x H x W x 2.
struct GridSample {
  enum class Padding : std::uint8_t { Zeros, Border, Reflection };
  /// Two pixels of a row or a column, which always exist. One with a weight of 0 does not count.
  struct Neighbours {
    int places[2];
    float weights[2];
  };

  bool nearest = false;
  Padding padding = Padding::Zeros;
  bool align_corners = false;

  [[nodiscard]] constexpr Neighbours around(float coordinate, int length) const {
    const auto clamped = [](auto x, auto low, auto high) { return x > low ? (x < high ? x : high) : low; };
    const auto floor = [&](float x) {
      const auto whole = static_cast<int>(clamped(x, -0x1p30F, 0x1p30F));
      return static_cast<float>(whole) > x ? whole - 1 : whole;
    };
    const auto last = static_cast<float>(length - 1);
    const float span = align_corners ? last : last + 1;
    const float edge = align_corners ? 0 : -0.5F;
    float x = (coordinate + 1) * span / 2 + edge;
    if (nearest) {
      const int up = floor(x + 0.5F);
      x = static_cast<float>(static_cast<float>(up) - x == 0.5F ? up & ~1 : up);
    }
    if (padding == Padding::Reflection && span > 0) {
      const float turned = x - edge - 2 * span * static_cast<float>(floor((x - edge) / (2 * span)));
      x = edge + (turned > span ? 2 * span - turned : turned);
    }
    x = padding == Padding::Zeros ? clamped(x, -1.0F, last + 1) : clamped(x, 0.0F, last);
    const int first = floor(x);
    const float weight = x - static_cast<float>(first);
    return {{clamped(first, 0, length - 1), clamped(first + 1, 0, length - 1)},
            {first >= 0 && first < length ? 1 - weight : 0, first + 1 < length ? weight : 0}};
  }
};

/// output[a, i, b] = inputs[0][a, inputs[1][i], b], for operands of rank 3, 1 and 3 with any strides. A negative index
/// counts from the end. One out of range yields arbitrary values; see `Executable::take_bad_index`.
struct Gather {};

/// (x - mean) / sqrt(variance + epsilon) * scales + biases along each row, in FP32, to one or two outputs. Without
/// `center` the mean counts as 0, which is RMSNorm. Operands are rows x length with a last stride of 1, and any row
/// stride and alignment.
struct Normalization {
  bool center = true;
  float epsilon = 0;
  std::vector<float> scales;  ///< One for each element of a row.
  std::vector<float> biases;  ///< Likewise.
  bool normalizes = true;     ///< If not, it only rounds its rows, and has no scales or biases.
  /// outputs[0] is UInt8, on a grid for each row as graph/token_rounding.h defines it. A last output, after the one or
  /// two, is rows x 2 in Float32: each row's step, and what its level 0 stands for.
  bool rounds_rows = false;
};

/// The mean and the variance of each channel over each span of neighbouring pixels. The input is N x C x H x W with a
/// channel stride of 1 and evenly spaced pixels. The output is N x C x spans x 2, Float32, with a last stride of 1.
struct Moments {
  std::int64_t span = 1;  ///< Pixels in each but the last, which may have fewer.
};

/// Merges Moments over the spans and over each group of neighbouring channels, into the factor and the addend that make
/// x * factor + addend equal (x - mean) / sqrt(variance + epsilon) * scales + biases. The output is 2 x N x C, Float32,
/// with a last stride of 1: the factors, then the addends.
struct GroupFactors {
  std::int64_t groups = 1;
  std::int64_t pixels = 1;  ///< In an image.
  std::int64_t span = 1;
  float epsilon = 0;
  std::vector<float> scales;  ///< One for each channel.
  std::vector<float> biases;  ///< Likewise.
};

/// output[a, b, m, n] = the sum over k of inputs[0][a, b, m, k] * inputs[1][a, b, k, n], in FP32. Any strides and
/// types: this is the general way to multiply two computed tensors.
struct MatrixProduct {};

/// softmax(scale * Q K^T + mask) V. The inputs are Q (B x H x Lq x D), K (B x G x Lk x D), V (B x G x Lk x E) and an
/// optional float mask (M x H x Lq x Lk) with any strides. The output is B x H x Lq x E, of any type. A row whose
/// scores are all minus infinity yields zeros. G divides H, and neighbouring heads of Q share one of K and V. M divides
/// B, and the samples take the masks in turn.
///
/// Q, K, V and the output have a last stride of 1. The offsets and other strides of Q, K and V are multiples of
/// `row_alignment` bytes.
struct Attention {
  float scale = 1;              ///< Positive.
  std::optional<int> diagonal;  ///< If set, query i sees only the keys up to i + diagonal. Not negative.
};

/// One direction of an LSTM or GRU with Int8 recurrent weights, after a Convolution has projected its whole input.
///
/// The inputs are those projections with their biases (T x B x gates * H, float), the first hidden state and the first
/// cell state (B x H; a GRU ignores it), and each sample's length (B, Int32). The output is (T + 2) x B x H: the hidden
/// state at each position, 0 past a sample's length, then the last hidden state and the last cell state. Any strides.
///
/// The state stays in FP32. Only the copy of it that meets the weights is rounded, to Int8 in steps of `hidden_scale`.
struct Recurrence {
  Tensor weights;  ///< gates * H x H. As in ONNX: four gates (i, o, f, c) make an LSTM, and three (z, r, h) a GRU.
  std::uint64_t weights_hash = 0;
  std::vector<float> weight_scales;   ///< One for each row.
  std::vector<float> candidate_bias;  ///< A GRU's, added before the reset gate (linear_before_reset); else empty.
  float hidden_scale = 1.0F / 127;
  bool reverse = false;
};

/// Exact arithmetic, which wraps around. All operands have the output's shape and any strides. They are Int32, Int64 or
/// 8-bit with the default grid, but the output is not Int8. A Copy may also read Float32, as `truncated` does.
struct Integers {
  /// Div rounds towards zero, and Mod is never negative; both need a positive divisor. Choose is a != 0 ? b : c.
  enum class Op : std::uint8_t { Copy, Add, Sub, Mul, Div, Mod, Max, Min, Equal, Less, Choose };
  Op op = Op::Copy;

  constexpr std::int64_t operator()(std::int64_t a, std::int64_t b, std::int64_t c) const {
    const auto bits = static_cast<std::uint64_t>(a);
    switch (op) {
      case Op::Add: return static_cast<std::int64_t>(bits + b);
      case Op::Sub: return static_cast<std::int64_t>(bits - b);
      case Op::Mul: return static_cast<std::int64_t>(bits * b);
      case Op::Div: return a / b;
      case Op::Mod: return a % b < 0 ? a % b + b : a % b;
      case Op::Max: return a > b ? a : b;
      case Op::Min: return a < b ? a : b;
      case Op::Equal: return a == b ? 1 : 0;
      case Op::Less: return a < b ? 1 : 0;
      case Op::Choose: return a != 0 ? b : c;
      default: return a;
    }
  }
};

/// Rounds towards zero. Whatever has no such integer gives the lowest one.
constexpr std::int64_t truncated(float x) {
  return x >= -0x1p63F && x < 0x1p63F ? static_cast<std::int64_t>(x) : INT64_MIN;
}

/// Running sums along one axis: as in Integers if the output is Int32 or Int64, and else in FP32. Any strides.
struct Scan {
  int axis = 0;
};

/// The indices, as Int64, of the largest or smallest values along one axis, in that order; the output's length there
/// says how many. Of equal values the earlier comes first, and NaN is the largest. For one index the input may be Int32
/// or Int64. Any strides.
struct Ranking {
  int axis = 0;
  bool largest = true;

  /// An integer of the same order.
  static constexpr std::int32_t order_of(float x) {
    const auto magnitude = std::bit_cast<std::int32_t>(x) & INT32_MAX;
    return magnitude > 0x7F800000 ? INT32_MAX : x < 0 ? -magnitude : magnitude;
  }
  /// The lower comes first.
  [[nodiscard]] constexpr std::int64_t key(std::int64_t order) const { return largest ? ~order : order; }
};

/// Each output is the element of inputs[1] at the same place, but along `axis` at the index that inputs[0] has there.
/// Indices are as in a Gather. inputs[1] and the output may both be Int32 or Int64. Any strides.
struct Pick {
  int axis = 0;
};

/// Weights that stay in 4 or 8 bits: real = scale * (level - zero point), with a scale for each block of a row.
struct PackedMatrix {
  Tensor levels;       ///< UInt8, rows x blocks x bytes. The earlier of two levels has the low half of a byte.
  Tensor scales;       ///< Float32, rows x blocks.
  Tensor zero_points;  ///< UInt8, rows x blocks. Without any, they are the middle level.
  std::uint64_t hash = 0;
};

/// activation(normalization(inputs[0]) * weights * factors + bias) + inputs[1], where the residual inputs[1] is
/// optional. Operands are rows x length with a last stride of 1, and any row stride and alignment.
///
/// The normalized input and the weights are multiplied with at least FP16's precision, in any range.
struct PackedProduct {
  int bits = 8;
  int block = 32;                   ///< A power of two from 16. A row's last block may reach past the input's length.
  std::vector<PackedMatrix> parts;  ///< Their rows, in turn, make the columns of the product.
  bool coarse = false;  ///< Eight bits will do: BF16, or levels with a scale for each 32 values of the input.
  std::optional<Normalization> normalization;
  std::vector<float> factors;  ///< One for each column.
  std::vector<float> bias;     ///< Likewise.
  Activation activation;       ///< Not PRelu.
  bool gated = false;          ///< The first of two equal parts is activated, and then multiplied by the second.
};

/// The keys and values of one attention outlive a run in a cache, which is the one input that a step writes. It is
/// UInt8, dense, and B x G x capacity x `entry_bytes`. Each back end orders the bytes of a head in its own way, and
/// none reads a position that has not been written.
struct CacheForm {
  int bits = 32;  ///< Floats, or else 8-bit or 16-bit levels with a scale for each key and each value.
  /// Rotary positions, if any, as Float32: for each position the cosines of some angles, then their sines. Angle j
  /// turns channel j with channel j + angles or, if `interleaved`, channel 2j with 2j + 1.
  Tensor rotation;
  bool interleaved = false;

  [[nodiscard]] constexpr std::int64_t row_bytes(std::int64_t depth) const { return (depth + 31) / 32 * 4 * bits; }
  [[nodiscard]] constexpr std::int64_t entry_bytes(std::int64_t depth) const { return 2 * row_bytes(depth) + 16; }
};
constexpr int kCacheGranule = 64;  ///< Divides a cache's capacity.
constexpr int kDeepestHead = 256;

/// Rotates keys, and stores them and the values at their positions. The inputs are the positions (B x L, Int32, any
/// strides), the cache, and the keys and values (B x G x L x D, with a last stride of 1). The output repeats the
/// positions, so that whoever reads it comes later. A position past the capacity or a table counts as their last.
struct CacheWrite {
  CacheForm form;
};

/// Attention of each query, rotated, to the cached keys up to its position. The inputs are the positions, the cache and
/// the queries (B x H x L x D), as in a CacheWrite; the output is like the queries. Heads are shared as in Attention.
struct CachedAttention {
  CacheForm form;
  float scale = 1;
  float cap = 0;            ///< Unless 0, a score becomes cap * tanh(score / cap).
  std::int64_t window = 0;  ///< Unless 0, a query sees only so many keys.
  Tensor biases;            ///< If any, Float32, H x distances: what is added to the score of a key so far back.
};

/// How one sequence chooses its tokens.
struct alignas(16) Draw {
  float temperature = 0;  ///< At 0 the first of the largest logits wins.
  float top_p = 1;
  std::int32_t top_k = 0;  ///< 0 keeps all. Ties with the last token that either rule keeps are kept too.
  std::int32_t last_position = 0;
  std::uint64_t seed = 0;

  /// In (0, 1), and another for each position and token. Of the kept tokens, the one with the largest
  /// logit / temperature - log(-log(1 - chance)) wins, which is a draw from their Softmax.
  [[nodiscard]] constexpr float chance(std::int32_t position, std::int32_t token) const {
    std::uint64_t bits = seed + 0x9E3779B97F4A7C15 * (static_cast<std::uint64_t>(position) << 32 | (token + 1U));
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return (static_cast<float>(bits >> 33) + 0.5F) * 0x1.fffffcp-32F;
  }
};
constexpr int kRecentTokens = 16;

/// Chooses each sequence's next token. The inputs are the position of its last token (B x 1, Int32, any
/// strides), the logits (B x V, Float32, any row stride), whether a token is suppressed (V, UInt8), a Draw for each
/// sequence (UInt8), and the recent tokens (B x kRecentTokens, Int32), in which it notes the token at its position,
/// round and round. The outputs are the token (Int64) and that position, up to the Draw's last (Int32), both B x 1.
/// NaN counts as suppressed, and if all are, the recent token is -1 and the output 0.
struct Sampling {};

using Operation = std::variant<Convolution, Pooling, Elementwise, Reduction, Softmax, Resample, Gather, Normalization,
                               MatrixProduct, Attention, Recurrence, Moments, GroupFactors, Integers, Scan, Ranking,
                               Pick, PackedProduct, CacheWrite, CachedAttention, Sampling, GridSample>;

template <typename Length>
struct BasicStep {
  std::string name;
  std::vector<std::string> nodes;  ///< The ONNX nodes whose work it does.
  Operation operation;
  std::vector<BasicOperand<Length>> inputs;
  std::vector<BasicOperand<Length>>
      outputs;  ///< One; a Convolution or a Normalization may have two, and a Sampling has.
  /// For those two steps: unless empty, each channel (axis 1) is multiplied by its positive gain on the way to
  /// outputs[0], which is then 8-bit. That is how narrow channels get a finer grid than wide ones.
  std::vector<float> gains;
};
using Step = BasicStep<std::int64_t>;

struct Buffer {
  enum class Kind : std::uint8_t {
    Input,     ///< The caller's memory, dense, aligned to 16 bytes and without slack.
    Output,    ///< Likewise. Later steps may read it.
    Constant,  ///< Holds `value`.
    Scratch,   ///< Lives in the arena.
  };
  Kind kind = Kind::Scratch;
  std::int64_t bytes = 0;
  Tensor value;
};

struct Program {
  std::vector<Buffer> buffers;  ///< The inputs, then the outputs, then the rest.
  std::vector<Step> steps;
  bool varies = false;  ///< Whether it may be resized.
};

/// Whether a convolution reads so few channels (an image) that it gets kernels of its own and any input strides.
template <typename Length>
bool is_narrow(const BasicStep<Length>& convolution) {
  return std::get<Convolution>(convolution.operation).groups == 1 && convolution.inputs[0].shape[1] <= 4;
}

/// Null if the convolution has none.
template <typename Length>
const BasicOperand<Length>* residual_of(const BasicStep<Length>& convolution) {
  const bool has_grids = std::get<Convolution>(convolution.operation).row_grids;
  return convolution.inputs.size() > (has_grids ? 2U : 1U) ? &convolution.inputs[1] : nullptr;
}

/// Elements from one pixel to the next in an N x C x H x W operand, or 0 if its pixels are not evenly spaced.
template <typename Length>
Length pixel_pitch(const BasicOperand<Length>& operand) {
  Length pitch = 0;
  Length pixels = 1;
  for (const int axis : {3, 2, 0}) {
    if (operand.shape[axis] == 1) continue;
    if (pixels == 1) pitch = operand.strides[axis];
    if (operand.strides[axis] != pitch * pixels) return 0;
    pixels *= operand.shape[axis];
  }
  // A lone pixel has no next one; answer with a pitch that every kernel's alignment accepts.
  return pixels == 1 ? (operand.shape[1] + 15) / 16 * 16 : pitch;
}

/// 16, or 8 where that lets rows of `row_bytes` follow each other without gaps.
constexpr std::int64_t row_alignment(std::int64_t row_bytes) { return row_bytes % 16 == 8 ? 8 : 16; }

/// Whether the same bits mean the same numbers in both.
template <typename Length>
bool same_format(const BasicOperand<Length>& a, const BasicOperand<Length>& b) {
  return a.type == b.type && a.grid == b.grid;
}

/// Whether the step only copies or converts.
bool is_plain_copy(const Step& step);

/// What one unit of a convolution's input stands for in its sums.
float input_scale(const Step& convolution);

/// The sum of each filter's Int8 weights.
std::vector<std::int64_t> weight_sums(const Convolution& convolution);

/// Counts a broadcast element once.
std::int64_t distinct_elements(const Operand& operand);

/// The values that a step's indices may take.
struct IndexRange {
  const Operand* indices = nullptr;
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
};

/// For the indices of a Gather or a Pick, and a Recurrence's lengths; nothing for other steps.
std::optional<IndexRange> index_range(const Step& step);

/// The last position that the cache and the tables of a CacheWrite or a CachedAttention have.
std::int64_t last_position(const Step& step);

/// An axis of a step whose operands have one rank.
struct StridedAxis {
  std::int64_t length = 1;  ///< In the first input.
  /// Of the output, then of the inputs. The last input's fills the rest.
  std::array<std::int64_t, 1 + kMaxInputs> strides{};
};

StridedAxis axis_of(const Step& step, std::size_t index);

/// The axes but `skipped` and those of length 1, innermost in the output first, and joined where they continue one
/// another in every operand.
std::vector<StridedAxis> merged_axes(const Step& step, int skipped = -1);

/// Of the products, Attention and Recurrence; 0 for other steps.
std::int64_t multiply_adds(const Step& step);

/// "int8" if the step reads or multiplies 8-bit values, "int4" for such weights, "int16" for such inputs, else "fp8",
/// "fp16" or "fp32".
std::string precision_name(const Step& step);

}  // namespace octile
