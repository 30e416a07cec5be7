#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "core/error.h"
#include "core/text.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::testing {
namespace {

/// An operand is a declaration such as "float[N,4] x". One that is named w is a constant.
std::string einsum_text(const std::string& equation, const std::string& left, const std::string& right) {
  return formatted(R"(({}, {}) => (float[] y) {{ [product] y = Einsum<equation = "{}">({}, {}) }})", left, right,
                   equation, left.back(), right.back());
}

/// The operators that remain, once their results have been compared with the Einsum's.
std::string simplified_operators(const std::string& text) {
  const std::string bytes = onnx_from_text(text);
  Model model = model_from_bytes(bytes);
  simplify(model, evaluate_constants);
  EXPECT_EQ(std::ranges::count(model.graph.nodes, "product", &Node::name), 1) << text;
  for (const std::int64_t length : {1, 3}) {
    const TensorMap feed = random_feed(model.graph, length);
    EXPECT_TRUE(outputs_match(run_in_stock_runtime(bytes, feed), run_in_stock_runtime(serialize_model(model), feed)))
        << text;
  }
  return operators_of(model);
}

TEST(Einsum, TheUsualFormsBecomeMatMuls) {
  const std::vector<std::vector<std::string>> forms{
      {"abc,cd->abd", "float[N,5,4] x", "float[4,6] w", "MatMul"},
      {"oi, ...i -> ...o", "float[6,4] w", "float[N,5,4] x", "MatMul"},
      {"bi,oi", "float[N,4] x", "float[6,4] w", "MatMul"},
      {"abc,cde->abde", "float[N,5,4] x", "float[4,2,3] w", "MatMul Reshape"},
      {"abcd,cde->abe", "float[N,5,2,3] x", "float[2,3,4] w", "Reshape MatMul"},
      {"...id,...jd->...ij", "float[N,2,5,4] x", "float[N,2,6,4] z", "Transpose MatMul"},
      {"...ij,...jk->...ik", "float[N,2,5,4] x", "float[1,1,4,3] z", "MatMul"},
      {"bhwc,hkc->bhwk", "float[N,2,5,4] x", "float[2,3,4] z", "Transpose MatMul"},
  };
  for (const auto& form : forms) EXPECT_EQ(simplified_operators(einsum_text(form[0], form[1], form[2])), form[3]);
}

TEST(Einsum, OtherFormsStay) {
  const std::vector<std::vector<std::string>> forms{
      {"bii,ij->bj", "float[N,4,4] x", "float[4,6] w"},    {"abc,cd->ad", "float[N,5,4] x", "float[4,6] w"},
      {"bi,j->bij", "float[N,4] x", "float[6] w"},         {"bi,bi->b", "float[N,4] x", "float[N,4] z"},
      {"bij,ijk->bk", "float[N,2,3] x", "float[2,3,4] z"}, {"bi,ij->bj", "float[N,1] x", "float[4,6] w"},
      {"bi,ij->bj", "int32[N,4] x", "int32[4,6] z"},
  };
  for (const auto& form : forms) {
    std::string text = einsum_text(form[0], form[1], form[2]);
    if (form[1].starts_with("int32")) text.replace(text.find("float"), 5, "int32");
    EXPECT_EQ(simplified_operators(text), "Einsum");
  }
}

TEST(Einsum, AnyOrderOfTheAxesKeepsTheResults) {
  std::mt19937 random(1);
  const auto some = [&](const std::string& labels, std::size_t fewest) {
    return labels.substr(0, fewest + random() % (labels.size() + 1 - fewest));
  };
  const auto shuffled = [&](std::string labels) {
    std::ranges::shuffle(labels, random);
    return labels;
  };
  // Few different lengths, so that swapped axes would still fit.
  const auto declared = [](const std::string& labels, const std::string& name) {
    std::vector<std::string> lengths;
    for (const char label : labels) lengths.emplace_back(label == 'r' ? "N" : label % 3 == 0 ? "2" : "3");
    return formatted("float[{}] {}", joined(lengths, ","), name);
  };
  for (int trial = 0; trial < 60; ++trial) {
    const bool has_weights = trial % 3 > 0;
    const std::string batch = some("ab", 0);
    const std::string rows = some("rs", 1);
    const std::string inner = some(has_weights ? "ij" : "i", 1);
    const std::string columns = some(has_weights ? "mn" : "m", 1);
    const std::string left = shuffled(formatted("{}{}{}", batch, rows, inner));
    const std::string right = shuffled(formatted("{}{}{}", batch, inner, columns));
    const std::string result = shuffled(formatted("{}{}{}", batch, rows, columns));
    const std::string text = einsum_text(formatted("{},{}->{}", left, right, result), declared(left, "x"),
                                         declared(right, has_weights ? "w" : "z"));
    EXPECT_FALSE(contains(simplified_operators(text), "Einsum")) << text;
  }
}

}  // namespace
}  // namespace octile::testing
