#include <algorithm>

#include "../data/helpers.h"
#include "analysis/roofline.h"
#include "analysis/speed.h"
#include "analysis/trtexec.h"
#include "support/model_builder.h"

namespace octile::testing {
namespace {

using Strings = std::vector<std::string>;

TEST(Inspect, GivesEachKernelsTypesAndLayoutAndAReasonForWhatIsNotInt8) {
  ModelBuilder b;
  const std::string x = b.quantize_dequantize(b.input("x", {1, 16, 8, 8}), 0.01F);
  const std::string inner = b.add("Conv", {x, b.quantized_weights({16, 16, 3, 3})});
  Session session(b.finish({b.conv(inner, {16, 16, 1, 1})}), {.device = "cpu", .threads = 1});
  const std::vector<LayerReport> layers = session.inspect({{"x", Tensor(DataType::Float32, {1, 16, 8, 8})}});

  Strings rows;
  for (const LayerReport& layer : layers) {
    rows.push_back(layer.input_precision + " " + (layer.converts ? "-" : layer.precision) + " " +
                   layer.output_precision + " " + layer.layout);
    EXPECT_EQ(layer.reason.empty(), layer.precision == "int8" && !layer.converts) << layer.name;
  }
  EXPECT_EQ(rows,
            (Strings{"fp32 - int8 NCHW>NHWC", "int8 int8 fp32 NHWC", "fp32 fp32 fp32 NHWC", "fp32 - fp32 NHWC>NCHW"}));
  const Roofline roofline = measure_roofline(session, layers);
  EXPECT_GT(std::min({roofline.bytes, roofline.multiply_adds.at("int8"), roofline.multiply_adds.at("fp32")}), 0);
}

TEST(Roofline, TheSlowerOfArithmeticAndMemoryIsTheBound) {
  const Roofline roofline{.bytes = 10, .multiply_adds = {{"int8", 100}}};
  const auto place = [&](std::int64_t multiply_adds, std::int64_t bytes) {
    const RooflinePlace found =
        place_under(roofline, {.precision = "int8", .ms = 4, .multiply_adds = multiply_adds, .bytes = bytes}).value();
    return std::pair(found.share, found.compute_bound);
  };
  EXPECT_EQ(place(200, 10), std::pair(0.5, true));
  EXPECT_EQ(place(200, 30), std::pair(0.75, false));
  EXPECT_EQ(place(0, 500), std::pair(1.0, false));
  EXPECT_FALSE(place_under(roofline, {.ms = 1, .bytes = 1, .fallback = true}));
}

TEST(Speed, ALayerAnswersForTheConversionsOnBothSides) {
  const auto conversion = [](double ms, const char* to) {
    return LayerReport{.ms = ms, .output_precision = to, .converts = true};
  };
  const std::vector<LayerReport> kernels{conversion(1, "int8"),   {.nodes = {"a", "relu"}, .ms = 2},
                                         conversion(4, "fp32"),   {.nodes = {"softmax"}, .ms = 8},
                                         conversion(16, "uint8"), {.nodes = {"b", "c"}, .ms = 32}};
  EXPECT_EQ(time_by_layer(kernels, {"a", "b", "c"}), (std::map<std::string, double>{{"a", 15}, {"b", 24}, {"c", 24}}));
  EXPECT_EQ(conversion_ms(kernels), 21);
}

class Trtexec : public ::testing::Test {
 protected:
  [[nodiscard]] std::string refusal(const std::string& content) const {
    put(folder / "bad.json", content);
    return error_of([&] { read_trtexec({layers, folder / "bad.json"}); });
  }

  ScratchFolder folder;
  // Written for these tests, with the keys and phrases of TensorRT 8 to 11.
  std::filesystem::path layers = source_folder() / "tests/analysis/trtexec/layers.json";
  std::filesystem::path profile = source_folder() / "tests/analysis/trtexec/profile.json";
};

TEST_F(Trtexec, JoinsFormatsAndTimes) {
  const TrtexecEngine engine = read_trtexec({profile, layers});
  ASSERT_EQ(engine.layers.size(), 4U);
  EXPECT_TRUE(engine.timed && engine.detailed);
  EXPECT_TRUE(engine.layers[0].converts);
  EXPECT_EQ(engine.layers[0].layout, "row-major>NC/32HW32");
  EXPECT_EQ(engine.layers[0].reason, "converts 'x' from fp32 to int8, for a Q/DQ pair that joined no layer");

  const LayerReport& conv = engine.layers[1];
  EXPECT_EQ(conv.nodes, (Strings{"w", "conv", "add"}));
  EXPECT_EQ((Strings{conv.input_precision, conv.precision, conv.output_precision}),
            (Strings{"int8+fp16", "int8", "fp16"}));
  EXPECT_EQ(conv.reason, "its input 'skip' is not in INT8");
  EXPECT_EQ(conv.ms, 0.25);
  EXPECT_EQ(conv.multiply_adds, 2 * 8 * 8 * 64 * 32 * 3 * 3);

  EXPECT_EQ(engine.layers[2].ms, 0) << "a layer that does nothing is not in the profile";
  EXPECT_EQ(engine.layers[3].nodes, (Strings{"/fc/MatMul[0]", "/fc/Add"}));
  EXPECT_EQ(engine.layers[3].precision, "fp16");
  EXPECT_EQ(engine.layers[3].multiply_adds, 2 * 4096 * 10);
}

TEST_F(Trtexec, EitherFileAloneGivesWhatItHas) {
  EXPECT_FALSE(read_trtexec({layers}).timed);
  EXPECT_FALSE(read_trtexec({profile}).detailed);
  put(folder / "names.json",
      "\xEF\xBB\xBF"
      R"({"Layers": ["conv + relu"], "Bindings": ["x"]})");
  EXPECT_EQ(read_trtexec({folder / "names.json"}).layers.at(0).nodes, (Strings{"conv", "relu"}));
}

TEST_F(Trtexec, OtherFilesAreRefusedByName) {
  for (const char* content : {"", "[{", "[]", "3", "[3]", R"([{"name": "a"}])", R"([{"computeMs": 1}])", "{}"})
    EXPECT_TRUE(contains(refusal(content), "bad.json': ")) << content;
  EXPECT_TRUE(contains(refusal(R"([{"name": "stranger", "averageMs": 1}])"), "different engines"));
}

}  // namespace
}  // namespace octile::testing
