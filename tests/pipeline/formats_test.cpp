// Zero points for lopsided tensors, and 8-bit weights in float layers.

#include <algorithm>

#include "graph/onnx_io.h"
#include "job.h"
#include "targets/lint.h"
#include "targets/targets.h"

namespace octile::testing {
namespace {

class Formats : public QuantizeJob {
 protected:
  std::string weights(const Shape& shape, float limit) {
    return b.constant(random_tensor(DataType::Float32, shape, ++seed_, -limit, limit));
  }

  bool is_given_again_by_its_plan() {
    const std::string written = bytes_of("q.onnx");
    options.overrides.clear();
    options.plan = folder / "q.plan.json";
    run();
    return bytes_of("q.onnx") == written;
  }

 private:
  std::uint32_t seed_ = 7;
};

TEST_F(Formats, AZeroPointFollowsHardSwishUnlessADenseConvolutionPadsIt) {
  const Shape image{1, 16, 8, 8};
  const Ints pads{1, 1, 1, 1};
  std::string y = b.add("Conv", {b.input("x", image), weights({16, 16, 1, 1}, 1)});
  std::vector<std::string> pointwise;
  std::vector<std::string> depthwise;
  std::vector<std::string> dense;
  for (int block = 0; block < 3; ++block) {
    y = b.add("Conv", {pointwise.emplace_back(b.add("HardSwish", {y})), weights({16, 16, 1, 1}, 0.8F)});
    y = b.add("Conv", {depthwise.emplace_back(b.add("HardSwish", {y})), weights({16, 1, 3, 3}, 1)},
              {{"group", std::int64_t{16}}, {"pads", pads}});
    y = b.add("Conv", {dense.emplace_back(b.add("HardSwish", {y})), weights({16, 16, 3, 3}, 0.2F)}, {{"pads", pads}});
  }
  options.overrides = {"*=int8"};
  options.target = "tensorrt";
  quantize_model(b.finish({y}), uniform(image), 64);
  const double symmetric = sqnr(y);
  options.target = "octile";
  run();
  EXPECT_GT(sqnr(y), symmetric + 1) << said();
  EXPECT_GT(result.outputs.at(0).sqnr_db, sqnr(y) - 4) << "in the engine";
  const auto is_shifted = [&](const std::string& tensor) {
    const Plan written = plan();
    return std::ranges::any_of(written.tensors, [&](const TensorPlan& entry) {
      return entry.name.starts_with(tensor) && entry.grid.zero_point != 0;
    });
  };
  EXPECT_TRUE(std::ranges::all_of(pointwise, is_shifted));
  EXPECT_TRUE(std::ranges::all_of(depthwise, is_shifted));
  EXPECT_TRUE(std::ranges::none_of(dense, is_shifted));
  EXPECT_TRUE(is_given_again_by_its_plan());
}

TEST_F(Formats, ALayerThatGoesToFloatForItsInputStillStoresBytes) {
  // Some positions are a thousand times as large as the others, which the normalization then shows.
  const Shape shape{1, 128, 8};
  const std::string rows = b.constant(Tensor::from<float>({8}, {1000, 1, 1, 1, 1, 1, 1, 1}));
  const std::string planes = b.add("Conv", {b.add("Mul", {b.input("x", shape), rows}), weights({128, 128, 1}, 1)});
  const std::string first = b.add("Transpose", {planes}, {{"perm", Ints{0, 2, 1}}});
  const std::string normal =
      b.add("LayerNormalization", {first, b.constant(Tensor::from({128}, std::vector(128, 1.0F)))});
  const std::string y = b.add("MatMul", {normal, weights({128, 256}, 1)});
  quantize_model(b.finish({y}), uniform(shape), 64);
  ASSERT_EQ(result.wide_layers.size(), 1) << said();
  const std::string layer = result.wide_layers[0].name;
  EXPECT_EQ(plan().layers.at(0).input_scale, 0) << "16 bits are too few for those rows";
  EXPECT_GT(sqnr(y), 30);
  EXPECT_LT(result.quantized_bytes, result.float_bytes * 3 / 10) << said();
  EXPECT_TRUE(lint_model(load_model(folder / "q.onnx"), find_target("octile")).empty());
  EXPECT_TRUE(is_given_again_by_its_plan());

  options.plan.clear();
  options.keep_float = {layer};
  run();
  EXPECT_GT(result.quantized_bytes, result.float_bytes * 4 / 10) << "the user's float layer is left as it is";
}

}  // namespace
}  // namespace octile::testing
