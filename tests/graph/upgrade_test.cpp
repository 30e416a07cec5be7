// An upgraded model must pass ONNX's checker and compute what ONNX Runtime computes from the old file.

#include <gtest/gtest.h>

#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

struct OldForm {
  const char* name;
  std::int64_t opset;
  const char* body;  ///< From x, of shape N x 4 x 6 x 6, to y, of rank 4.
};

const std::vector<OldForm> kOldForms{
    {"BatchNormSpatial", 7, "<float[4] k = {1, 2, 3, 4}> { y = BatchNormalization<spatial = 1>(x, k, k, k, k) }"},
    {"UpsampleWithAttribute", 7, "{ y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x) }"},
    {"UpsampleLinear", 9, "<float[4] s = {1, 1, 2, 2}> { y = Upsample<mode = \"linear\">(x, s) }"},
    {"UpsampleNearestByAFraction", 9, "<float[4] s = {1, 1, 1.5, 2.5}> { y = Upsample(x, s) }"},
    {"ResizeShrinks", 10, "<float[4] s = {1, 1, 0.7, 0.4}> { y = Resize(x, s) }"},
    {"ResizeShrinksAndEnlarges", 10, "<float[4] s = {1, 1, 0.7, 1.7}> { y = Resize(x, s) }"},
    {"ResizeLinear", 10, "<float[4] s = {1, 1, 0.7, 1.7}> { y = Resize<mode = \"linear\">(x, s) }"},
    {"ResizeWithEmptyInputs", 11, "<float[0] e = {}, int64[4] s = {2, 4, 9, 3}> { y = Resize(x, e, e, s) }"},
    {"Slice", 9, "{ y = Slice<starts = [1, -4], ends = [3, 100], axes = [1, 3]>(x) }"},
    {"TopK", 9, "{ y, i = TopK<k = 2, axis = 2>(x) }"},
    {"ImageScaler", 8, "{ y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]>(x) }"},
    {"Affine", 8, "{ y = Affine<alpha = 2.0, beta = 3.0>(x) }"},
    {"Clip", 10, "{ a = Clip<min = -0.5, max = 0.5>(x)  y = Clip<max = 0.25>(a) }"},
    {"ClipInHalf", 10,
     "{ a = Cast<to = 10>(x)  b = Clip<min = -0.5, max = 0.5>(a)  c = Floor(b)  y = Cast<to = 1>(c) }"},
    {"Pad", 10,
     "{ a = Pad<pads = [0,0,1,2,0,0,3,0], value = 7.0>(x)  y = Pad<pads = [0,0,1,1,0,0,1,1], mode = \"reflect\">(a) }"},
    {"Scatter", 10, "<int64[1,1,1,2] i = {4, 0}, float[1,1,1,2] u = {8, 9}> { y = Scatter<axis = 3>(x, i, u) }"},
    {"Dropout", 7, "{ y, mask = Dropout<ratio = 0.3>(x) }"},
    {"SoftmaxOverSeveralAxes", 11, "{ a = Softmax(x)  b = LogSoftmax<axis = 2>(a)  y = Hardmax<axis = -2>(b) }"},
    {"SoftmaxOverOneAxis", 9, "{ a = Softmax<axis = 3>(x)  b = GlobalMaxPool(a)  y = Softmax(b) }"},
    {"Axes", 11, "{ a = ReduceSum<axes = [2]>(x)  b = Squeeze<axes = [2]>(a)  y = Unsqueeze<axes = [1]>(b) }"},
    {"Split", 11, "{ a, b = Split<axis = 1, split = [1, 3]>(x)  c, y, d = Split<axis = 2>(b) }"},
    {"Reductions", 17,
     "{ a = ReduceMean<axes = [2]>(x)  b = ReduceL2<axes = [-1]>(a)  c = ReduceMax(x)  y = Add(b, c) }"},
    {"RoiAlign", 13,
     "<float[1,4] r = {1, 1, 4, 5}, int64[1] b = {0}> { y = RoiAlign<output_height = 2, output_width = 2>(x, r, b) }"},
    {"GridSample", 16, "{ a, b, grid = Split<axis = 3>(x)  y = GridSample<mode = \"bicubic\">(x, grid) }"},
    {"Dft", 17, "{ a = ReduceMax<axes = [3]>(x)  y = DFT(a) }"},
    {"InsideABranch", 9, R"(<bool c = {1}> { y = If(c) <
        then_branch = a () => (float[N,4,6,6] t) { u = Softmax<axis = 2>(x)  t = Clip<max = 0.03>(u) },
        else_branch = b () => (float[N,4,6,6] t) { t = Relu(x) }> })"},
};

class Upgrade : public ::testing::TestWithParam<OldForm> {};

TEST_P(Upgrade, KeepsTheResults) {
  const ScratchFolder folder;
  const std::string old =
      onnx_from_text(std::string("(float[N,4,6,6] x) => (float[?,?,?,?] y) ") + GetParam().body, GetParam().opset);
  Model model = model_from_bytes(old);
  const TensorMap feed = random_feed(model.graph);
  const TensorMap expected = run_in_stock_runtime(old, feed);
  for (const std::int64_t opset : {std::max(kMinimumOpset, GetParam().opset), std::int64_t{21}}) {
    upgrade_opset(model, opset);
    EXPECT_EQ(model.opsets.at(""), opset);
    save_model(model, folder / "new.onnx");
    EXPECT_EQ(checker_complaint(folder / "new.onnx"), "");
    EXPECT_TRUE(outputs_match(expected, OrtSession(model, {.threads = 1, .optimize = false}).run(feed))) << opset;
  }
}

INSTANTIATE_TEST_SUITE_P(OldForms, Upgrade, ::testing::ValuesIn(kOldForms),
                         [](const auto& test) { return test.param.name; });

TEST(UpgradeOpset, AddsNothingAroundASoftmaxOverTheLastAxis) {
  EXPECT_EQ(operators_of(model_from_text("(float[N,4] x) => (float[N,4] y) { y = Softmax(x) }", 9)), "Softmax");
}

TEST(UpgradeOpset, RefusesFormsOlderThanOpset7ThatHaveChanged) {
  EXPECT_EQ(operators_of(model_from_text("(float[2] x) => (float[2] y) { y = Relu(x) }", 6)), "Relu");
  EXPECT_PRED_FORMAT2(
      ::testing::IsSubstring, "node 'sum' (Add) has an obsolete form of opset 6", error_of([] {
        model_from_text("(float[2,3] x, float[2] w) => (float[2,3] y) { [sum] y = Add<broadcast = 1, axis = 0>(x, w) }",
                        6);
      }));
}

}  // namespace
}  // namespace octile::testing
