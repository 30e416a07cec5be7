#include "analysis/report.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "networks.h"

namespace octile::testing {
namespace {

using Json = nlohmann::json;

const std::string kMarkup = "</script><img src=x onerror=\"document.title='ran'\"><!-- /* report.js */";
const std::string kFormula = "=1+1,\"quoted\"";

std::string between(const std::string& text, const std::string& start, const std::string& end) {
  const std::size_t first = text.rfind(start) + start.size();
  return text.substr(first, text.find(end, first) - first);
}

class Report : public QuantizeJob {
 protected:
  [[nodiscard]] Json data() const {
    return Json::parse(between(bytes_of("q.report.html"), R"(type="application/json">)", "</script>"));
  }

  /// Opens `page` in headless Chromium, off the network, and gives the value of `expression`. Null without Chromium.
  [[nodiscard]] Json in_browser(const std::string& page, const std::string& expression) const {
    write_file(folder / "page.html", page + "<script>document.body.dataset.found = encodeURIComponent(JSON.stringify(" +
                                         expression + "))</script>");
    const std::string command = "cd '" + folder.path().string() +
                                "' && HOME=$PWD chromium --headless --no-sandbox --disable-gpu "
                                "--disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND' "
                                "--user-data-dir=profile --dump-dom \"file://$PWD/page.html\" >dom.html 2>log";
    if (std::system(command.c_str()) != 0) return {};  // NOLINT(bugprone-command-processor)
    const std::string encoded = between(bytes_of("dom.html"), "data-found=\"", "\"");
    std::string text;
    for (std::size_t i = 0; i < encoded.size(); i += encoded[i] == '%' ? 3 : 1)
      text += encoded[i] == '%' ? static_cast<char>(std::stoi(encoded.substr(i + 1, 2), nullptr, 16)) : encoded[i];
    return Json::parse(text);
  }
};

TEST_F(Report, LeadsWithTheVerdictAndPointsAtTheWorstLayer) {
  const auto [model, sensitive] = deep_classifier(3);
  options.overrides = {"*=int8"};
  quantize_model(model, uniform(kSampleShape));
  EXPECT_EQ(result.files.back(), folder / "q.report.html");
  const Json page = data();
  EXPECT_NE(page["grade"], "good");
  EXPECT_EQ(page["figures"].size(), 4U);
  EXPECT_TRUE(contains(page["steps"].dump(), "--keep-float " + sensitive)) << page["steps"];
  int joins = 0;
  for (const Json& row : page["rows"]) {
    EXPECT_EQ(row.value("share", 0.0) > 0.5, row["name"] == sensitive) << row;
    joins += row["sources"].size() == 2 ? 1 : 0;
  }
  EXPECT_EQ(joins, 3) << "the residual additions";
}

TEST_F(Report, AFastJobShowsErrorsFromItsStatisticsAndReasonsFromThePlan) {
  options.effort = Effort::Fast;
  options.keep_float = {"Conv1"};
  quantize_model(b.finish({b.conv(b.conv(b.input("x", kSampleShape), {16, 16, 1, 1}), {16, 16, 1, 1})}),
                 uniform(kSampleShape));
  const Json page = data();
  EXPECT_EQ(page["errorSamples"], 0);
  EXPECT_NEAR(page["tensors"].at(0)["sqnr"], 48.1, 0.5) << "6.02 dB a bit for uniform values";
  EXPECT_TRUE(contains(page["rows"].dump(), "the rule 'Conv1' keeps it in float"));

  std::filesystem::remove(folder / "q.report.html");
  options.report = false;
  run();
  EXPECT_FALSE(std::filesystem::exists(folder / "q.report.html"));
}

TEST_F(Report, TwoThousandLayersWithHostileNamesDrawSortAndFilter) {
  std::vector<LayerReport> kernels(2000);
  for (int i = 0; i < 2000; ++i) kernels[i] = {.name = "layer" + std::to_string(i), .precision = "int8", .ms = 1};
  kernels[1500] = {.name = kMarkup, .precision = "fp32", .ms = 9, .reason = kMarkup};
  kernels[1].name = kFormula;
  kernels[2].name = "not UTF-8: \xff";
  result.warnings = result.notes = {kMarkup};
  const std::string page = render_report({kMarkup, kMarkup, result, {}, {}, {}, kernels, "cpu"});
  EXPECT_FALSE(contains(page, "<img"));
  EXPECT_LT(page.size(), 1'000'000U);

  const Json found = in_browser(page, R"js((() => {
    const lines = () => [...document.querySelectorAll("#rows tr:not([hidden])")];
    const seen = {rows: lines().length, nodes: document.querySelectorAll("#tracks circle").length, csv: csv()};
    [...document.querySelectorAll("th")].find((head) => head.textContent === "Time").click();
    seen.slowest = lines()[0].cells[1].textContent;
    lines()[0].click();
    seen.detail = document.querySelector("#facts h3").textContent;
    seen.scrolled = document.getElementById("tracks").scrollLeft > 0;
    const filter = document.getElementById("filter");
    filter.value = "LAYER1999";
    filter.dispatchEvent(new Event("input"));
    return {...seen, filtered: lines().length, images: document.images.length};
  })())js");
  if (found.is_null()) GTEST_SKIP() << "chromium is not on PATH, or does not start";
  EXPECT_EQ(found["rows"], 2000);
  EXPECT_EQ(found["nodes"], 2000);
  EXPECT_TRUE(contains(found["slowest"], "<!-- /* report.js */"));
  EXPECT_EQ(found["detail"], kMarkup);
  EXPECT_EQ(found["scrolled"], true);
  EXPECT_EQ(found["filtered"], 1);
  EXPECT_EQ(found["images"], 0);
  EXPECT_TRUE(contains(found["csv"], "\r\n\"'=1+1,\"\"quoted\"\"\","));
}

}  // namespace
}  // namespace octile::testing
