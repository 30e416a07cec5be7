// Files that once crashed a reader, or made it take time or memory out of all proportion.

#include <gtest/gtest.h>

#include <cmath>

#include "core/error.h"
#include "core/tensors.h"
#include "data/helpers.h"
#include "data/labels.h"
#include "data/recipe.h"
#include "fuzz/targets/inputs.h"
#include "fuzz/targets/targets.h"
#include "quant/statistics/statistics.h"
#include "support/reference/reference.h"
#include "train/checkpoint.h"

namespace octile::fuzz {
namespace {

using namespace std::string_literals;
using testing::error_of;
using ::testing::IsSubstring;

std::string replaced(std::string text, const std::string& old_part, const std::string& new_part) {
  return text.replace(text.find(old_part), old_part.size(), new_part);
}

std::string repeated(const std::string& text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

class Findings : public ::testing::Test {
 protected:
  /// "" if the target takes the input.
  std::string refusal_by(std::string_view target, const std::string& input) {
    return refusal(fuzz_target(target), input, folder.path()).value_or("");
  }

  /// An .npz file whose directory gives every entry this size.
  std::filesystem::path archive_claiming(const std::vector<std::string_view>& entries, std::uint32_t size) {
    std::string bytes = file_content(put_archive(folder / "claim.npz", entries));
    constexpr std::size_t kSizeField = 24;
    for (std::size_t at = 0; (at = bytes.find("PK\1\2", at + 1)) != std::string::npos;) {
      bytes.replace(at + kSizeField, sizeof size, reinterpret_cast<const char*>(&size), sizeof size);
    }
    return put_file(folder / "claim.npz", bytes);
  }

  testing::ScratchFolder folder;
};

TEST_F(Findings, AnyByteButZeroIsTrue) {
  const auto path = put_file(folder / "x.npy", npy_header(DataType::Bool, {3}) + "\0\2\xff"s);
  EXPECT_EQ(to_floats(read_whole(open_npy(open_bytes(path)))), (std::vector<float>{0, 1, 1}));
}

TEST_F(Findings, EndlessEmptySamplesAreRefused) {
  EXPECT_PRED_FORMAT2(IsSubstring, "samples are empty",
                      refusal_by("numpy", npy_header(DataType::Float32, {10'000'000'000'000, 0, 1})));
}

TEST_F(Findings, DrawingFromBillionsOfClaimedSamplesEnds) {
  // A gzip member with one stored block: an IDX header of 2^32 - 1 samples of 1x1 bytes.
  const std::string gzip = "\x1f\x8b\x08\0\0\0\0\0\0\x03\0\x10\0\xef\xff\0\0\x08\x03\xff\xff\xff\xff\0\0\0\1\0\0\0\1"s;
  const Dataset dataset = open_dataset({.path = put_file(folder / "x.gz", gzip), .max_samples = 100, .seed = 1},
                                       {testing::spec("x", {-1, 1, 1})}, {});
  EXPECT_EQ(dataset.size, 100);
  EXPECT_PRED_FORMAT2(IsSubstring, "x.gz", error_of([&] { dataset.read(0); }));
}

TEST_F(Findings, ArchivesThatWouldFillTheMemoryAreRefusedUnread) {
  const std::string entry = ".npy\n" + npy_header(DataType::UInt8, {1 << 30}) + std::string(1 << 18, '\0');
  const std::vector<std::string> entries{"+a" + entry, "+b" + entry, "+c" + entry};
  const std::filesystem::path path =
      archive_claiming({entries.begin(), entries.end()}, entry.size() - 5 - (1 << 18) + (1 << 30));
  EXPECT_PRED_FORMAT2(IsSubstring, "limit of 2 GiB", error_of([&] { load_npz(path); }));
  EXPECT_PRED_FORMAT2(IsSubstring, "over the limit", error_of([&] { labels_in(open_npy(open_npz(path).at("a"))); }));
}

TEST_F(Findings, DamageInALargeUncompressedArrayIsNoticed) {
  const Tensor values(DataType::UInt8, {Spool::kMemoryBytes + 1});
  save_npz({{"x", values}}, folder / "x.npz");
  EXPECT_EQ(load_npz(folder / "x.npz").at("x").shape(), values.shape());
  std::string bytes = file_content(folder / "x.npz");
  bytes[bytes.size() / 2] = 1;
  EXPECT_PRED_FORMAT2(IsSubstring, "damaged", error_of([&] { load_npz(put_file(folder / "x.npz", bytes)); }));
}

TEST_F(Findings, ACheckpointWithoutItsCountsStartsAfresh) {
  train::Checkpoint saved(folder / "c.npz", 1);
  for (const Tensor& count : {Tensor(DataType::Int64, {0}), Tensor(DataType::Float32, {})}) {
    saved.sections["progress"]["steps"] = count;
    saved.save();
    EXPECT_TRUE(train::Checkpoint(folder / "c.npz", 1).sections.empty());
  }
}

TEST_F(Findings, LabelsLeaveRoomForAnOffset) {
  EXPECT_EQ(parse_label("-123456789012"), -123456789012);
  EXPECT_EQ(parse_label("9223372036854775807"), std::nullopt);
}

TEST_F(Findings, ALongLineOfSeparatorsIsRefused) {
  EXPECT_PRED_FORMAT2(IsSubstring, "line 2", refusal_by("labels", "a.jpg 1\nx" + std::string(200'000, ',') + "x\n"));
}

TEST_F(Findings, ATinyFileCannotClaimAHugeImage) {
  std::string jpeg = file_content(testing::fixture("images/plain.jpg"));
  jpeg.replace(jpeg.find("\xff\xc0") + 5, 4, "\x3f\xff\x3f\xff");
  EXPECT_PRED_FORMAT2(IsSubstring, "it is truncated", refusal_by("image", from_parts({"", jpeg})));
}

TEST_F(Findings, AJpegWithEndlessScansIsRefused) {
  const std::string jpeg = file_content(testing::fixture("images/progressive.JPG"));
  const std::size_t first = jpeg.find("\xff\xda");
  const std::string scan = jpeg.substr(first, jpeg.find("\xff\xc4", first) - first);
  EXPECT_PRED_FORMAT2(IsSubstring, "500 scans",
                      refusal_by("image", from_parts({"", replaced(jpeg, scan, repeated(scan, 600))})));
}

TEST_F(Findings, AThinImageIsNotEnlargedPastTheLimits) {
  const Recipe recipe = resolve_recipe(parse_recipe("resize=256"), testing::spec("x", {1, 3, -1, -1}));
  EXPECT_PRED_FORMAT2(IsSubstring, "256x15360000",
                      error_of([&] { preprocess(make_image(1, 60'000, 3, 60'000, "'thin'"), recipe); }));
}

TEST_F(Findings, JsonPastTheLimitsIsRefused) {
  const std::string deep =
      R"({"Layers": [{"Name": "[", "Inputs": )" + repeated("[", 100'000) + repeated("]", 100'000) + "}]}";
  std::string wide = "{";
  for (int key = 0; key < 2000; ++key) wide += formatted(R"("{}": 0, )", key);
  for (const char* target : {"plan", "tensorrt"}) {
    EXPECT_PRED_FORMAT2(IsSubstring, "nested too deeply", refusal_by(target, deep));
    EXPECT_PRED_FORMAT2(IsSubstring, "1000 keys", refusal_by(target, wide));
  }
  EXPECT_EQ(refusal_by("tensorrt", R"({"Layers": ["\")" + repeated("[:", 2000) + "\"]}"), "");
}

TEST_F(Findings, HugeFractionsInJsonDoNotBecomeIntegers) {
  const std::string plan = plan_seeds(folder.path())[0];
  EXPECT_PRED_FORMAT2(IsSubstring, "not a whole number",
                      refusal_by("plan", replaced(plan, R"("quantized_inputs":[0])", R"("quantized_inputs":[1e30])")));
  EXPECT_EQ(refusal_by("tensorrt", R"({"Layers": [{"Name": "a", "Inputs": [{"Dimensions": [1e300]}]}]})"), "");
}

TEST_F(Findings, LearnedValuesMustBeFinite) {
  const std::string plan = from_parts({replaced(plan_seeds(folder.path())[0], R"("learned": [])",
                                                R"("learned": [{"node":"gemm","input":1,"array":"a"}])"),
                                       npz_entry("a", Tensor::from<float>({2, 2}, {1, 2, 3, NAN}))});
  EXPECT_PRED_FORMAT2(IsSubstring, "not finite", refusal_by("plan", plan));
}

TEST_F(Findings, AnIndexPastTheEndOfAShapeIsLeftToTheRuntime) {
  for (const char* index : {"2", "-3", "-9223372036854775808"}) {
    const std::string model = testing::onnx_from_text(
        formatted("(float[N,3] x) => (float[N,3] y) <int64 i = {{{}}}> "
                  "{{ s = Shape<end = 2>(x)  n = Gather(s, i)  f = Cast<to = 1>(n)  y = Add(x, f) }}",
                  index));
    EXPECT_NO_THROW(refusal_by("model", model)) << index;
  }
}

TEST_F(Findings, StatisticsMustLieWithinTheirExtremes) {
  Statistics statistics;
  add_to_histogram(statistics.tensors["x"], Tensor::from<float>({2}, {1e-20F, 1e20F}), -1);
  statistics.tensors["x"].max = 1;
  EXPECT_PRED_FORMAT2(IsSubstring, "damaged", error_of([&] { parse_statistics(statistics_bytes(statistics), "s"); }));
}

}  // namespace
}  // namespace octile::fuzz
