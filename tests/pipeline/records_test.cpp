// What a model and its Plan remember, and what `run` and `evaluate` make of labels, text and gaps.

#include <algorithm>
#include <cmath>

#include "../data/helpers.h"
#include "core/hash.h"
#include "core/log.h"
#include "data/array.h"
#include "data/recipe.h"
#include "graph/onnx_io.h"
#include "job.h"

namespace octile::testing {
namespace {

class Records : public QuantizeJob {
 protected:
  Records() {
    options.effort = Effort::Fast;
    options.report = false;
  }

  std::string linear(const std::string& x, std::int64_t from, std::int64_t to) {
    return b.add("MatMul", {x, b.random_constant({from, to})});
  }

  /// Three convolutions, the last two called "second" and "third", over 3x4x4 images.
  Model image_model() {
    const auto statistic = [&] { return b.random_constant({16}, 0.5F, 1.5F); };
    const auto first = b.conv(b.input("x", {-1, 3, 4, 4}), {16, 3, 1, 1});
    const auto normal = b.add("BatchNormalization", {first, statistic(), statistic(), statistic(), statistic()});
    inner = b.add("Sigmoid", {b.conv(b.add("Relu", {normal}), {16, 16, 1, 1})});
    Model model = b.finish({y = b.conv(inner, {16, 16, 1, 1})});
    for (std::size_t i = 0; const char* name : {"first", "norm", "relu", "second", "sigmoid", "third"})
      model.graph.nodes[i++].name = name;
    return model;
  }

  QuantizeResult follow(const std::string& data = "") {
    QuantizeOptions plain{.engine = options.engine, .plan = folder / "q.plan.json", .report = false};
    if (!data.empty()) plain.data.path = folder / data;
    return quantize(folder / "float.onnx", folder / "again.onnx", plain);
  }

  Evaluation evaluated(const std::string& model, const std::string& data, const std::string& reference = "") {
    return evaluate(folder / model,
                    {{{.path = folder / data}, options.engine}, reference.empty() ? "" : folder / reference});
  }

  TensorMap ran(const std::string& model, const std::string& data) {
    run_model(folder / model, folder / "out.npz", {{.path = folder / data}, options.engine, 2});
    return load_npz(folder / "out.npz");
  }

  static std::string warnings_of(const std::function<void()>& action) {
    set_verbosity(Verbosity::Warnings);
    ::testing::internal::CaptureStderr();
    const std::string error = error_of(action);
    std::string text = ::testing::internal::GetCapturedStderr();
    set_verbosity(Verbosity::Silent);
    EXPECT_EQ(error, "(no error)");
    return text;
  }

  std::string inner;
  std::string y;
};

TensorMap pixels(std::uint32_t seed) { return {{"x", random_tensor(DataType::UInt8, {4, 4, 3}, seed, 0, 255)}}; }

TEST_F(Records, APlanAloneGivesTheSameFileWhateverShapedIt) {
  options.data.preprocess = "color=bgr mean=0.5 std=0.25";
  quantize_model(image_model(), pixels);
  write_samples("other", uniform({1, 3, 4, 4}, -9000, 9000), 4);
  options.outputs = {inner};
  options.fold_batch_norm = false;
  for (const char* target : {"octile", "ort", "openvino", "tensorrt:8.6", "tensorrt"}) {
    options.target = target;
    run();
    for (const char* data : {"", "other"}) {
      follow(data);
      EXPECT_TRUE(bytes_of("again.onnx") == bytes_of("q.onnx")) << target << " with '" << data << "'";
      EXPECT_EQ(bytes_of("again.plan.json"), bytes_of("q.plan.json"));
    }
  }
  const Model again = load_model(folder / "again.onnx");
  EXPECT_TRUE(contains(again.metadata.at(kRecipeKey), "color=bgr"));
  EXPECT_EQ(again.graph.outputs.at(0).name, inner);
  EXPECT_FALSE(load_plan(folder / "again.plan.json").magnitudes.empty());
}

TEST_F(Records, AFloatLayerBecomesInt8ByItsPrecisionAlone) {
  options.overrides = {"*=int8"};
  quantize_model(image_model(), uniform({1, 3, 4, 4}));
  const std::string all_int8 = bytes_of("q.onnx");
  options.overrides.emplace_back("third=float");
  run();
  std::string text = bytes_of("q.plan.json");
  put(folder / "q.plan.json", text.replace(text.find("\"float\"", text.find("\"third\"")), 7, "\"int8\" /* Mine. */"));
  EXPECT_TRUE(contains(error_of([&] { follow(); }), "'third' int8"));
  EXPECT_EQ(follow("samples").int8_layers, 3);
  EXPECT_TRUE(bytes_of("again.onnx") == all_int8);
}

TEST_F(Records, TheMaskIsRemembered) {
  const auto weights = b.add("Unsqueeze", {b.input("mask", {1, 6}), b.integers({2})});
  y = b.add("Add", {linear(b.input("x", {1, 6, 16}), 16, 16), weights});
  options.pad_mask = "mask";
  quantize_model(b.finish({y}), [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 6, 16})(seed);
    std::ranges::fill(feed["x"].values<float>().subspan(4 * 16), 500);
    feed["mask"] = Tensor::from<float>({1, 6}, {1, 1, 1, 1, 0, 0});
    return feed;
  });
  EXPECT_GT(follow("samples").outputs.at(0).sqnr_db, 30);
  EXPECT_GT(evaluated("again.onnx", "samples", "float.onnx").outputs.at(0).sqnr_db, 30);
  EXPECT_EQ(warnings_of([&] { ran("again.onnx", "samples"); }), "");
}

TEST_F(Records, RunWarnsOfOtherDataEvenIfTheFirstLayerIsInFloat) {
  options.keep_float = {"first"};
  quantize_model(image_model(), uniform({1, 3, 4, 4}, 0, 1));
  write_samples("like", uniform({1, 3, 4, 4}, 0, 1.05F), 2);
  write_samples("large", uniform({1, 3, 4, 4}, -2, 2.6F), 2);
  write_samples("small", uniform({1, 3, 4, 4}, 0, 1.0F / 255), 2);
  EXPECT_EQ(warnings_of([&] { ran("q.onnx", "like"); }), "");
  EXPECT_TRUE(contains(warnings_of([&] { ran("q.onnx", "large"); }), "are clipped"));
  EXPECT_TRUE(contains(warnings_of([&] { ran("q.onnx", "small"); }), "of the range"));
}

TEST_F(Records, TheModelSaysHowNumberedFoldersCount) {
  save_model(b.finish({b.add("Relu", {b.input("x", {-1, 13})})}), folder / "float.onnx");
  const auto write = [&](const std::string& data, const std::vector<int>& names) {
    for (std::size_t label = 0; label < names.size(); ++label) {
      Tensor hot(DataType::Float32, {13});
      hot.values<float>()[label] = 1;
      std::filesystem::create_directories(folder / data / std::to_string(names[label]));
      save_npz({{"x", hot}}, folder / data / std::to_string(names[label]) / "0.npz");
    }
  };
  write("by_number", {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12});
  write("as_text", {0, 1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 9});
  write("from_one", {1, 10, 11, 12, 13, 2, 3, 4, 5, 6, 7, 8, 9});
  for (const char* data : {"by_number", "as_text", "from_one"})
    EXPECT_EQ(evaluated("float.onnx", data).accuracy.value().top1, 1) << data;
  write("shifted", {1, 2, 3, 4});
  EXPECT_TRUE(contains(warnings_of([&] { evaluated("float.onnx", "shifted"); }), "before the label in 4 of 4"));
}

TEST_F(Records, OnlyClassScoresHaveAnAgreement) {
  const auto agrees = [&](const Shape& shape, const std::function<std::string(const std::string&)>& build) {
    b = ModelBuilder();
    save_model(b.finish({build(b.input("x", shape))}), folder / "float.onnx");
    write_samples("samples", uniform(shape), 2);
    return evaluated("float.onnx", "samples", "float.onnx").agreement.has_value();
  };
  const auto head = [&](const std::string& x) { return linear(b.add("Flatten", {x}), 12, 5); };
  EXPECT_TRUE(agrees({1, 3, 2, 2}, head));
  EXPECT_TRUE(agrees({1, 12}, [&](const std::string& x) { return b.add("Softmax", {head(x)}); }));
  EXPECT_FALSE(agrees({1, 4, 3}, head)) << "a regression";
  EXPECT_FALSE(agrees({1, 3, 2, 2}, [&](const std::string& x) { return b.add("LpNormalization", {head(x)}); }));
  EXPECT_FALSE(agrees({1, 2, 1, 50}, [&](const std::string& x) { return b.conv(x, {1, 2, 1, 3}); })) << "a waveform";
}

TEST_F(Records, AModelThatFillsGapsIsQuantizedOnSamplesWithThem) {
  const auto x = b.input("x", {-1, 16});
  y = linear(b.add("Where", {b.add("IsNaN", {x}), b.scalar(0.25F), x}), 16, 16);
  quantize_model(b.finish({y}), [](std::uint32_t seed) {
    TensorMap feed = uniform({1, 16})(seed);
    feed["x"].values<float>()[seed % 16] = NAN;
    return feed;
  });
  EXPECT_GT(sqnr(y), 35);
  b = ModelBuilder();
  save_model(b.finish({b.add("IsNaN", {linear(b.input("x", {-1, 16}), 16, 16)})}, DataType::Bool),
             folder / "late.onnx");
  EXPECT_TRUE(contains(error_of([&] { ran("late.onnx", "samples"); }), "is NaN"));
}

TEST_F(Records, TextGoesInAndOutAndOtherTextIsOtherData) {
  const auto words = [](const std::vector<std::string>& texts) {
    Tensor tensor(DataType::String, {std::ssize(texts)});
    std::ranges::copy(texts, strings_of(tensor).begin());
    return tensor;
  };
  y = b.add("Identity", {b.input("x", {-1}, DataType::String)});
  save_model(b.finish({y}, DataType::String), folder / "float.onnx");
  const std::vector<std::string> texts{"a", "", "größer"};
  save_npz({{"x", words(texts)}}, folder / "words.npz");
  const Tensor result_words = ran("float.onnx", "words.npz").at(y);
  EXPECT_TRUE(std::ranges::equal(strings_of(result_words), texts));
  EXPECT_EQ(evaluated("float.onnx", "words.npz", "float.onnx").agreement, 1);
  EXPECT_NE(hash_tensors({{"x", words({"a"})}}), hash_tensors({{"x", words({"b"})}}));
}

TEST_F(Records, DataReplacesTheDefaultOfAnInput) {
  const auto x = b.input("x", {-1, 16});
  y = linear(b.add("Add", {x, b.input("shift", {16})}), 16, 16);
  Model model = b.finish({y});
  const Sampler shifted = [](std::uint32_t seed) {
    return TensorMap{{"x", uniform({1, 16})(seed).at("x")}, {"shift", counting({16})}};
  };
  quantize_model(model, shifted);
  const Floats expected = to_floats(ran("float.onnx", "samples").at(y));
  const std::string without_default = bytes_of("q.onnx");

  model.graph.constants["shift"] = Tensor(DataType::Float32, {16});
  save_model(model, folder / "float.onnx");
  EXPECT_EQ(to_floats(ran("float.onnx", "samples").at(y)), expected);
  run();
  follow();
  EXPECT_TRUE(bytes_of("again.onnx") == without_default);
  EXPECT_GT(evaluated("q.onnx", "samples", "float.onnx").outputs.at(0).sqnr_db, 35);
  write_samples("plain", uniform({1, 16}), 1);
  EXPECT_LT(std::abs(to_floats(ran("float.onnx", "plain").at(y)).at(0)), 16);
}

TEST_F(Records, AConfigurationIsReadAsTyped) {
  put(options.config = folder / "rules.txt",
      "\uFEFF# Mine\r\n\"second\" = Float  # It decodes.\r\n*=INT8\rsecond=float");
  quantize_model(image_model(), uniform({1, 3, 4, 4}));
  EXPECT_EQ(result.int8_layers, 2);
}

}  // namespace
}  // namespace octile::testing
