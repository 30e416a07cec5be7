#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "analysis/budget_search.h"
#include "core/metrics.h"
#include "core/tensors.h"
#include "engine/ort/ort_session.h"
#include "graph/onnx_io.h"
#include "networks.h"

namespace octile::testing {
namespace {

/// The loss is the harm that is left, times `pessimism` on the confirming samples.
BudgetChoice search(const std::vector<double>& harms, double allowed, double pessimism = 1) {
  std::set<std::pair<Spared, BudgetPhase>> asked;
  const auto loss = [&](const Spared& spared, BudgetPhase phase) {
    EXPECT_TRUE(asked.emplace(spared, phase).second);
    double left = std::reduce(harms.begin(), harms.end());
    for (const int node : spared) left -= harms.at(node);
    return std::max(left, 1e-9) * (phase == BudgetPhase::Confirm ? pessimism : 1);
  };
  const BudgetChoice choice = search_budget({allowed, 0.85 * allowed, [&] { return harms; }, loss});
  EXPECT_EQ(choice.evaluations, std::ssize(asked));
  return choice;
}

TEST(BudgetSearch, SparesOnlyWhatIsNeeded) {
  EXPECT_EQ(search({1, 1}, 5).spared, Spared{});
  EXPECT_EQ(search({1, 1}, 5).evaluations, 2);
  EXPECT_EQ(search({90, 2, 1, 1}, 10).spared, Spared{0});
  EXPECT_EQ(search({1, 1, 1, 1, 1, 90, 1, 1}, 10).spared, Spared{5}) << "the cheap nodes before it are dropped";
  EXPECT_EQ(search({}, 0).confirmations, 1);
}

TEST(BudgetSearch, MeetsEveryFeasibleBudgetInBoundedEvaluations) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<double> harms(trial == 0 ? 2000 : 1 + random() % 100);
    for (double& harm : harms) harm = std::exp(std::normal_distribution(0.0, 2.0)(random));
    std::ranges::sort(harms, std::greater{});
    const double allowed = std::reduce(harms.begin(), harms.end()) * std::pow(0.5, random() % 10);
    const BudgetChoice choice = search(harms, allowed, std::pow(2.0, random() % 6));
    EXPECT_LE(choice.loss, allowed);
    EXPECT_LE(choice.evaluations, kMostSearchEvaluations + kMostConfirmations);
  }
}

class Budgets : public QuantizeJob {
 protected:
  Budgets() {
    options.effort = Effort::Fast;
    options.report = false;
  }

  /// The labels are the float model's classes, `shift` further on.
  static Sampler labelled(const Model& model, std::uint32_t first_seed, std::int64_t shift = 0) {
    return [=, session = std::make_shared<OrtSession>(model, OrtOptions{.threads = 1})](std::uint32_t seed) {
      TensorMap feed = uniform(kSampleShape)(first_seed + seed);
      const std::int64_t label = (top_class(to_floats(session->run(feed).begin()->second)) + shift) % 10;
      feed["labels"] = Tensor::from<std::int64_t>({1}, {label});
      return feed;
    };
  }

  [[nodiscard]] bool is_float(const std::string& name) const {
    return std::ranges::count(result.float_layers, name, &FloatLayer::name) > 0;
  }

  DeepClassifier small = deep_classifier(3);
};

TEST_F(Budgets, OneSensitiveLayerOfFiftyTakesAtMostThreeInFloat) {
  const auto [model, sensitive] = deep_classifier(24);
  options.eval_data.path = folder / "evaluation";
  write_samples("evaluation", labelled(model, 2000), 200);
  quantize_model(model, labelled(model, 0), 200);
  ASSERT_LT(result.evaluation->top1_difference->value, -0.1) << "without a budget";

  options.budget = {.max_drop = 7};
  run();
  EXPECT_TRUE(result.passed && result.budget->met) << result.budget->summary;
  RecordProperty("budget", result.budget->summary);
  EXPECT_EQ(result.budget->metric, "top1");
  EXPECT_TRUE(is_float(sensitive));
  EXPECT_LE(result.float_layers.size(), 3U) << said();
  EXPECT_NEAR(result.budget->drop, -100 * result.evaluation->top1_difference->value, 1e-9);
  EXPECT_LE(result.budget->drop, 7);
}

TEST_F(Budgets, EachMetricFindsTheSensitiveLayer) {
  for (const Budget& budget : {Budget{25, "sqnr"}, Budget{0.002, "cosine"}, Budget{7, ""}}) {
    options.budget = budget;
    quantize_model(small.model, uniform(kSampleShape), 128);
    EXPECT_TRUE(result.budget->met && is_float(small.sensitive)) << result.budget->summary;
    EXPECT_EQ(result.budget->metric, budget.metric.empty() ? "agreement" : budget.metric);
    EXPECT_EQ(result.budget->samples, 64) << "half of them";
    EXPECT_LE(result.float_layers.size(), 3U);
    EXPECT_GT(sqnr(small.model.graph.outputs[0].name), 24);
  }
}

TEST_F(Budgets, AGenerousOneKeepsNothingInFloatAndAnImpossibleOneKeepsTheBestModel) {
  options.effort = Effort::Default;
  options.budget = {1, "sqnr"};
  quantize_model(small.model, uniform(kSampleShape));
  EXPECT_TRUE(result.passed && result.float_layers.empty()) << said();

  options.budget = {90, "sqnr"};
  write_samples("unseen", [](std::uint32_t seed) { return uniform(kSampleShape)(500 + seed); }, 6);
  options.eval_data.path = folder / "unseen";
  std::filesystem::remove(folder / "q.onnx");
  run();
  EXPECT_FALSE(result.passed || result.budget->met);
  EXPECT_TRUE(contains(said(), "warning: The accuracy budget was missed")) << said();
  EXPECT_EQ(result.int8_layers, 1);
  EXPECT_NEAR(sqnr(small.model.graph.outputs[0].name), result.budget->drop, 3);
}

TEST_F(Budgets, LayersThatStayInInt8KeepTheirRefinedWeights) {
  options.refinement.rounding = Rounding::Gptq;
  options.budget = {25, "sqnr"};
  quantize_model(small.model, uniform(kSampleShape), 64);
  EXPECT_TRUE(result.budget->met && is_float(small.sensitive)) << result.budget->summary;
  EXPECT_TRUE(plan().learned.contains("Conv0"));
  EXPECT_FALSE(plan().learned.contains(small.sensitive));
  EXPECT_GT(sqnr(small.model.graph.outputs[0].name), 24);
}

TEST_F(Budgets, ACallbackScoresFilesInBothPhases) {
  std::vector<BudgetPhase> phases;
  std::filesystem::path scored;
  const auto score = [&](const std::filesystem::path& model, BudgetPhase phase) {
    phases.push_back(phase);
    scored = model;
    const TensorMap feed = uniform(kSampleShape)(phase == BudgetPhase::Search ? 700 : 701);
    const double sqnr_db =
        sqnr_between(outputs_of(folder / "float.onnx", feed).begin()->second, outputs_of(model, feed).begin()->second);
    return std::min(sqnr_db, 30.0);
  };
  options.budget = {.max_drop = 5, .score = score};
  quantize_model(small.model, uniform(kSampleShape));
  EXPECT_TRUE(result.budget->met && is_float(small.sensitive)) << result.budget->summary;
  EXPECT_EQ(phases.front(), BudgetPhase::Search);
  EXPECT_EQ(phases.back(), BudgetPhase::Confirm);
  EXPECT_EQ(std::ssize(phases), result.budget->evaluations + 2) << "the float model once in each";
  EXPECT_FALSE(std::filesystem::exists(scored));
}

TEST_F(Budgets, OneThatCannotBeMeasuredIsRefusedBeforeCalibrating) {
  save_model(small.model, folder / "float.onnx");
  write_samples("samples", uniform(kSampleShape), 64);
  const auto refusal = [&](const Budget& budget) {
    options.budget = budget;
    return error();
  };
  EXPECT_TRUE(contains(refusal({1, "map"}), "no metric 'map'"));
  EXPECT_TRUE(contains(refusal({1, "boxes:2"}), "threshold"));
  EXPECT_TRUE(contains(refusal({-1}), "not negative"));
  EXPECT_TRUE(contains(refusal({1, "top1"}), "has no labels"));
  EXPECT_TRUE(contains(refusal({1, "boxes"}), "Cannot read boxes"));
  options.data.max_samples = 4;
  EXPECT_TRUE(contains(refusal({1}), "only 4 samples"));
  EXPECT_FALSE(std::filesystem::exists(folder / "q.stats"));

  options.data.max_samples = 0;
  write_samples("samples", labelled(small.model, 0, 1), 64);
  EXPECT_TRUE(contains(refusal({1}), "gets only 0.0% of the labels right"));
}

// Which side wins depends on the machine, so these are the facts that must hold for either.
TEST_F(Budgets, TuningWritesWhatItFoundFastestAndSaysWhy) {
  options.tune_for = "cpu";
  options.budget = {20, "sqnr"};
  quantize_model(deep_classifier(1).model, uniform(kSampleShape));
  const TuningResult& tuning = result.tuning.value();
  EXPECT_TRUE(result.passed && result.budget->met);
  EXPECT_LE(tuning.chosen_ms, tuning.float_ms);
  EXPECT_TRUE(tuning.summary.starts_with(result.int8_layers > 0 ? "INT8 pays on cpu" : "INT8 does not pay on cpu"));
  EXPECT_EQ(contains(bytes_of("q.onnx"), "QuantizeLinear"), result.int8_layers > 0);

  options.target = "tensorrt";
  EXPECT_TRUE(contains(error(), "only Octile's own engine can be timed"));
}

}  // namespace
}  // namespace octile::testing
