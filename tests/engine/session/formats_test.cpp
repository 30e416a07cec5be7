// Layers with 16-bit inputs and FP8 layers.

#include <algorithm>
#include <cmath>

#include "core/tensors.h"
#include "engine/session/suite.h"
#include "graph/fp16_verdicts.h"

namespace octile::testing {
namespace {

constexpr DataType kFloat8 = DataType::Float8E4M3;

/// Layers whose inputs are rounded to one type.
struct Layers {
  explicit Layers(DataType levels) : type(levels) {}

  /// UInt8 stands for a grid for each token, as graph/token_rounding.h spells it.
  std::string rounded(const std::string& x) {
    if (type == DataType::UInt8) return rounded_by_token(x);
    return type == kFloat8 ? builder.quantize_dequantize(x, 0.0213F, type)
                           : builder.quantize_dequantize(x, 2e-4F, type, type == DataType::UInt16 ? 30000 : 0);
  }
  std::string rounded_by_token(const std::string& x) {
    ModelBuilder& b = builder;
    const auto scalar = [&](float value) { return b.constant(Tensor::from<float>({}, {value})); };
    const std::string low = b.add("Min", {b.add("ReduceMin", {x, b.integers({-1})}), scalar(0)});
    const std::string high = b.add("Max", {b.add("ReduceMax", {x, b.integers({-1})}), scalar(1e-12F)});
    const std::string step = b.add("Div", {b.add("Sub", {high, low}), scalar(255)});
    const std::string first = b.add("Round", {b.add("Div", {low, step})});
    const std::string levels = b.quantize_dequantize(b.add("Sub", {b.add("Div", {x, step}), first}), 1, type);
    return b.add("Mul", {b.add("Add", {levels, first}), step});
  }
  std::string weights(const Shape& shape, std::int64_t axis) {
    if (type != kFloat8) return builder.quantized_weights(shape, axis);
    const float step = 0.004F / std::sqrt(static_cast<float>(element_count(shape)) / static_cast<float>(shape[axis]));
    return builder.add("DequantizeLinear",
                       {builder.constant(cast(random_tensor(DataType::Float32, shape, ++seed, -400, 400), type)),
                        builder.random_constant({shape[axis]}, 0.7F * step, step)},
                       {{"axis", axis}});
  }
  std::string dense(const std::string& x, std::int64_t from, std::int64_t to) {
    return builder.add("Add",
                       {builder.add("MatMul", {rounded(x), weights({from, to}, 1)}), builder.random_constant({to})});
  }
  std::string conv(const std::string& x, const Shape& shape, const Attributes& attributes = {}) {
    return builder.add("Conv", {rounded(x), weights(shape, 0), builder.random_constant({shape[0]})}, attributes);
  }

  DataType type;
  ModelBuilder builder{21};
  std::uint32_t seed = 0;
};

Model transformer_block(DataType type) {
  Layers layers(type);
  ModelBuilder& b = layers.builder;
  const std::string x = b.input("x", {2, 9, 64});
  const std::string normalized = layers.rounded(b.add("LayerNormalization", {x, b.random_constant({64})}));
  const auto heads = [&](const Ints& order) {
    const std::string projected = b.add("MatMul", {normalized, layers.weights({64, 64}, 1)});
    return b.add("Transpose", {b.add("Reshape", {projected, b.integers({2, 9, 2, 32})})}, {{"perm", order}});
  };
  const std::string scores = b.add("Softmax", {b.add("MatMul", {heads({0, 2, 1, 3}), heads({0, 2, 3, 1})})});
  const std::string mixed =
      b.add("Transpose", {b.add("MatMul", {scores, heads({0, 2, 1, 3})})}, {{"perm", Ints{0, 2, 1, 3}}});
  const std::string sum = b.add("Add", {x, layers.dense(b.add("Reshape", {mixed, b.integers({2, 9, 64})}), 64, 64)});
  return b.finish({b.add("Add", {sum, layers.dense(b.add("Gelu", {layers.dense(sum, 64, 640)}), 640, 64)})});
}

Model convolutions(DataType type) {
  Layers layers(type);
  ModelBuilder& b = layers.builder;
  const Attributes padded{{"pads", Ints{1, 1, 1, 1}}};
  const std::string stem = b.add("Relu", {layers.conv(b.input("x", {2, 3, 12, 10}), {24, 3, 3, 3}, padded)});
  const std::string pooled = b.add("MaxPool", {stem}, {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  const std::string depthwise = layers.conv(pooled, {24, 1, 3, 3}, {{"group", 24}, {"pads", Ints{1, 1, 1, 1}}});
  const std::string joined = b.add("Concat", {layers.conv(pooled, {20, 24, 3, 3}, padded), depthwise}, {{"axis", 1}});
  const std::string turned = b.add("Transpose", {joined}, {{"perm", Ints{0, 1, 3, 2}}});
  return b.finish({b.add("Mul", {layers.conv(turned, {16, 44, 3, 1}), b.scalar(-2)}), layers.rounded(stem)});
}

std::vector<std::string> precisions_of_products(const std::vector<LayerReport>& layers) {
  std::vector<std::string> precisions;
  for (const LayerReport& layer : layers) {
    if (layer.multiply_adds > 0) precisions.push_back(layer.precision);
  }
  return precisions;
}

TEST_P(OnDevice, RunsLayersWith16BitInputs) {
  const bool is_half = GetParam().precision == FloatPrecision::Fp16;
  for (const DataType type : {DataType::Int16, DataType::UInt16}) {
    for (const Model& model : {transformer_block(type), convolutions(type)}) {
      const TensorMap feed = random_feed(model);
      expect_close(reference_outputs(model, feed), open(model).run(feed), is_half ? 48 : 60);
    }
  }
}

/// The normalized tensor is also a residual, and gains come before the roundings.
Model block_with_late_normalization() {
  Layers layers(DataType::UInt8);
  ModelBuilder& b = layers.builder;
  const std::string normalized = b.add("LayerNormalization", {b.input("x", {-1, 9, 40}), b.random_constant({40})});
  const std::string hidden =
      b.add("Gelu", {layers.dense(b.add("Mul", {normalized, b.random_constant({40}, 0.5F, 2)}), 40, 72)});
  const std::string branch = layers.dense(b.add("Mul", {b.random_constant({72}, 0.5F, 2), hidden}), 72, 40);
  return b.finish({b.add("Add", {branch, normalized})});
}

TEST_P(OnDevice, RunsLayersWithAGridForEachToken) {
  for (const Model& model : {transformer_block(DataType::UInt8), block_with_late_normalization()}) {
    Session session = open(model);
    for (const std::int64_t batch : {1, 3}) {
      const TensorMap feed = random_feed(model, batch);
      // A level that tips over moves by a step.
      expect_close(reference_outputs(model, feed), session.run(feed), 42);
    }
  }
}

TEST(Formats, ANormalizationAlsoFindsTheGridsOfItsTokens) {
  const std::vector<LayerReport> early = Mocked(transformer_block(DataType::UInt8)).layers();
  EXPECT_EQ(precisions_of_products(early), (std::vector<std::string>{"int8", "fp16", "int8", "int8", "int8"}));
  const std::vector<LayerReport> late = Mocked(block_with_late_normalization()).layers();
  EXPECT_EQ(precisions_of_products(late), (std::vector<std::string>{"int8", "int8"}));
  EXPECT_EQ(late.size(), 4) << listing(late);
}

TEST_P(OnDevice, RunsFloat8Layers) {
  for (const Model& model : {transformer_block(kFloat8), convolutions(kFloat8)}) {
    const TensorMap feed = random_feed(model);
    // A value that FP16 attention or a short sum tips over moves by a sixteenth.
    expect_close(reference_outputs(model, feed), open(model).run(feed), backend().uses_host_memory() ? 45 : 29);
  }
}

TEST(Formats, Float8NeedsNoKernelBetweenTheLayersOfATransformer) {
  Mocked mocked(transformer_block(kFloat8));
  const std::vector<LayerReport> layers = mocked.layers();
  EXPECT_EQ(precisions_of_products(layers), (std::vector<std::string>{"fp8", "fp16", "fp8", "fp8", "fp8"}));
  EXPECT_EQ(layers.size(), 6) << listing(layers);
}

TEST(Formats, HalvesAreReadThroughGapsOnlyWhereThoseHoldNumbers) {
  for (const bool are_numbers : {true, false}) {
    ModelBuilder b;
    const std::string x = b.input("x", {1, 16, 5, 6});
    const std::string whole = b.conv(x, {32, 16, 1, 1});
    const std::string part =
        are_numbers ? b.add("Slice", {whole, b.integers({1}), b.integers({32}), b.integers({1}), b.integers({2})})
                    : b.conv(x, {12, 16, 1, 1});
    const std::string y = b.conv(part, {4, are_numbers ? 16 : 12, 1, 1});
    const Model model = b.finish(
        {b.conv(b.add("Concat", {y, are_numbers ? y : part}, {{"axis", 1}}), {8, are_numbers ? 8 : 16, 1, 1})});
    Mocked mocked(model, {.float_precision = FloatPrecision::Fp16, .allow_fallback = false});
    const TensorMap feed = random_feed(model);
    expect_close(reference_outputs(model, feed), mocked.session.run(feed), 48);
    const auto reads_all = [](const Step& step) { return multiply_adds(step) > 0 && step.inputs[0].shape[1] == 32; };
    EXPECT_EQ(std::ranges::any_of(mocked.device->programs.at(0).steps, reads_all), are_numbers);
  }
}

TEST(Formats, TheCpuMultiplies16BitInputsAsIntegers) {
  const Model model = convolutions(DataType::Int16);
  const std::vector<LayerReport> layers = Session(model, {.device = "cpu"}).inspect(random_feed(model));
  EXPECT_EQ(precisions_of_products(layers), (std::vector<std::string>{"int16", "fp32", "int16", "int16"}));
}

TEST(Formats, AGpuSkipsA16BitRoundingOnlyWhereCalibrationAllowsHalves) {
  Layers layers(DataType::Int16);
  const std::string x = layers.builder.input("x", {6, 32});
  Model model = layers.builder.finish({layers.dense(x, 32, 32)});
  const auto rounds = [&](FloatPrecision precision) {
    Mocked mocked(model, {.float_precision = precision, .allow_fallback = false});
    const std::vector<LayerReport> kernels = mocked.layers();
    return std::ssize(kernels) > count_copies(kernels) + 1;
  };
  EXPECT_TRUE(rounds(FloatPrecision::Auto));
  allow_fp16_storage(model, x);
  EXPECT_FALSE(rounds(FloatPrecision::Auto));
  EXPECT_TRUE(rounds(FloatPrecision::Fp32));
}

}  // namespace
}  // namespace octile::testing
