#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

#include "data/batches.h"
#include "data/random_feed.h"
#include "helpers.h"
#include "octile/error.h"

namespace octile::testing {
namespace {

const std::vector<TensorSpec> kMatrices{spec("x", {-1, 3, 4})};
const std::vector<TensorSpec> kText{spec("x", {-1, -1}, DataType::Int64, {"batch", "seq"}),
                                    spec("mask", {-1, -1}, DataType::Bool, {"batch", "seq"})};
const std::vector<TensorSpec> kStream{spec("x", {-1, 2}, DataType::Float32, {"batch", ""}),
                                      spec("state", {2, -1, 3}, DataType::Float32, {"", "batch", ""}),
                                      spec("rate", {}, DataType::Int64)};

class Arrays : public ::testing::Test {
 protected:
  std::filesystem::path npz(const TensorMap& arrays, const std::string& name = "data.npz") {
    std::filesystem::create_directories((folder / name).parent_path());
    save_npz(arrays, folder / name);
    return folder / name;
  }

  ScratchFolder folder;
};

TEST_F(Arrays, EveryKindOfNumPyAndIdxFileGivesTheSameSamples) {
  for (const char* name : {"float32.npy", "float64.npy", "float16.npy", "big_endian.npy", "int.npy", "fortran.npy",
                           "version2.npy", "unnamed.npz", "compressed.npz", "some-images-idx3-ubyte.gz"}) {
    const Dataset dataset = open_dataset({.path = fixture("arrays") / name}, kMatrices, {});
    EXPECT_EQ(dataset.size, 2) << name;
    EXPECT_EQ(dataset.read(1).feed.at("x").type(), DataType::Float32) << name;
    EXPECT_EQ(values_of(dataset), to_floats(counting({24}))) << name;
  }
  EXPECT_EQ(labels_of(open_dataset({.path = fixture("arrays/some-images-idx3-ubyte.gz")}, kMatrices, {})),
            (Numbers{7, 9}));
}

TEST_F(Arrays, WrittenFilesHaveNumPysHeaderAndReadBack) {
  const std::string header = npy_header(DataType::Float32, {2, 3, 4});
  EXPECT_EQ(header.substr(0, 68), content_of(fixture("arrays/float32.npy")).substr(0, 68));
  EXPECT_EQ(header.size(), 128U);
  const TensorMap arrays{{"a/b:0", counting({2, 3})},
                         {"scalar", counting({}, 5, DataType::Int64)},
                         {"empty", counting({0, 4})},
                         {"half", counting({3}, 1, DataType::Float16)}};
  const TensorMap loaded = load_npz(npz(arrays));
  for (const auto& [name, tensor] : arrays) {
    EXPECT_EQ(loaded.at(name).type(), tensor.type());
    EXPECT_EQ(loaded.at(name).shape(), tensor.shape());
    EXPECT_EQ(bytes_of(loaded.at(name)), bytes_of(tensor));
  }
}

TEST_F(Arrays, DamagedFilesAreRefusedByName) {
  expect_refusal({.path = fixture("arrays/objects.npy")}, kMatrices, {"objects.npy", "pickled"});
  expect_refusal({.path = fixture("arrays/strings.npy")}, kMatrices, {"strings.npy", "not plain numbers"});
  for (const char* name : {"float32.npy", "compressed.npz", "some-images-idx3-ubyte.gz"}) {
    const std::string whole = content_of(fixture("arrays") / name);
    for (std::size_t size = 0; size + 12 < whole.size(); size += 7) {
      put(folder / name, whole.substr(0, size));
      expect_refusal({.path = folder / name}, kMatrices, {name});
    }
  }
  std::string flipped = content_of(fixture("arrays/unnamed.npz"));
  flipped[flipped.find("PK\1\2") - 5] ^= 1;
  put(folder / "flipped.npz", flipped);
  expect_refusal({.path = folder / "flipped.npz"}, kMatrices, {"flipped.npz", "damaged"});
}

TEST_F(Arrays, SizesPastTheLimitsAreRefusedBeforeReading) {
  put(folder / "vast.npy", npy_header(DataType::Float32, {1LL << 40, 1LL << 40}));
  expect_refusal({.path = folder / "vast.npy"}, kMatrices, {"vast.npy", "impossible shape"});
  put(folder / "wide.npy", npy_header(DataType::Float32, {1, 1 << 30}));
  std::filesystem::resize_file(folder / "wide.npy", (4LL << 30) + 128);  // Sparse.
  expect_refusal({.path = folder / "wide.npy"}, {spec("x", {-1, -1})}, {"wide.npy", "limit of 2 GiB"});
  // A gzip member with one stored block: an IDX header of 2^16 x 2^16 x 2^16 bytes.
  const std::string gzip("\x1f\x8b\x08\0\0\0\0\0\0\x03\0\x10\0\xef\xff\0\0\x08\x03\0\1\0\0\0\1\0\0\0\1\0\0", 31);
  put(folder / "bomb.gz", gzip);
  expect_refusal({.path = folder / "bomb.gz"}, kMatrices, {"bomb.gz", "limit of 64 GiB"});
}

TEST_F(Arrays, LargeOnesAreReadInPartsAndInAnyOrder) {
  const Tensor rows = counting({3, Spool::kMemoryBytes / 8});
  const Dataset dataset = open_dataset({.path = npz({{"x", rows}})}, {spec("x", {-1, -1})}, {});
  for (const int row : {2, 0, 1})
    EXPECT_EQ(dataset.read(row).feed.at("x").values<float>()[5], row * rows.shape()[1] + 5);

  std::int64_t produced = 0;
  const Bytes stream = spooled("'stream'", 3 * Spool::kMemoryBytes, [&](std::span<std::byte> into) {
    std::ranges::fill(into, static_cast<std::byte>('a' + produced / Spool::kMemoryBytes));
    produced += std::ssize(into);
    return std::ssize(into);
  });
  EXPECT_EQ(read_text(stream, 0, 2), "aa");
  EXPECT_LT(produced, Spool::kMemoryBytes);
  EXPECT_EQ(read_text(stream, 2 * Spool::kMemoryBytes - 1, 2), "bc");
  EXPECT_EQ(read_text(stream, Spool::kMemoryBytes - 1, 2), "ab");
}

TEST_F(Arrays, RowsAreFoundWithOrWithoutDimensionsOfOne) {
  struct Case {
    Shape stored;
    Shape input;
    std::int64_t samples;
    Shape sample;
  };
  for (const Case& c : std::vector<Case>{{{5, 3, 4}, {1, 3, 4}, 5, {1, 3, 4}},
                                         {{5, 1, 3, 4}, {-1, 3, 4}, 5, {1, 3, 4}},
                                         {{3, 4}, {-1, 3, 4}, 1, {1, 3, 4}},
                                         {{5, 3, 4}, {-1, 1, 3, 4}, 5, {1, 1, 3, 4}},
                                         {{5, 3, 4}, {-1, 12}, 5, {1, 12}},
                                         {{5, 3, 4}, {8, 3, 4}, 5, {1, 3, 4}},
                                         {{5, 8, 3, 4}, {8, 3, 4}, 5, {8, 3, 4}},
                                         {{5}, {-1, 1}, 5, {1, 1}}}) {
    const Dataset dataset = open_dataset({.path = npz({{"x", counting(c.stored)}})}, {spec("x", c.input)}, {});
    EXPECT_EQ(dataset.size, c.samples) << shape_text(c.stored);
    EXPECT_EQ(dataset.read(0).feed.at("x").shape(), c.sample) << shape_text(c.stored);
  }
}

TEST_F(Arrays, WrongShapesAndValuesAreRefused) {
  expect_refusal({.path = npz({{"x", counting({2, 3, 5})}})}, kMatrices, {"data.npz", "2x3x5", "'x' takes ?x3x4"});
  expect_refusal({.path = npz({{"x", counting({2, 4, 3})}})}, kMatrices, {"another order"});
  expect_refusal({.path = npz({{"x", counting({0, 3, 4})}})}, kMatrices, {"no samples"});
  expect_refusal({.path = npz({{"x", counting({2, 3})}})}, kText, {"no array for the input 'mask'", "holds 'x'"});
  expect_refusal({.path = npz({{"x", counting({2, 3})}, {"mask", Tensor(DataType::Bool, {3, 3})}})}, kText,
                 {"3 samples", "but 2"});
  expect_refusal({.path = npz({{"x", counting({2, 3}, 0.5)}})}, {kText[0]}, {"int64", "0.5"});
  expect_refusal({.path = fixture("arrays/int.npy")}, kText, {"int.npy", "several inputs"});

  Tensor values = counting({100, 3, 4});
  values.values<float>()[0] = -INFINITY;  // As in an attention mask: allowed.
  values.values<float>()[57 * 12 + 2] = NAN;
  expect_refusal({.path = npz({{"x", values}})}, kMatrices, {"data.npz[57]", "element 2", "NaN"});
  expect_refusal({.path = npz({{"x", counting({1, 2}, 70000)}})}, {spec("x", {1, 2}, DataType::Float16)},
                 {"too large for float16"});
}

TEST_F(Arrays, LabelsComeFromAKeyOrAFile) {
  const Tensor x = counting({2, 3, 4});
  const auto labels = [&](const TensorMap& arrays, const std::string& key) {
    return labels_of(open_dataset({.path = npz(arrays), .labels = key}, kMatrices, {}));
  };
  EXPECT_EQ(labels({{"x", x}, {"labels", counting({2}, 4, DataType::UInt8)}}, ""), (Numbers{4, 5}));
  EXPECT_EQ(labels({{"x_test", x}, {"y_test", counting({2, 1}, 4)}}, "y_test"), (Numbers{4, 5}));
  EXPECT_EQ(labels({{"x", x}, {"y", Tensor::from<float>({2, 3}, {0, 0, 1, 1, 0, 0})}}, "y"), (Numbers{2, 0}));
  EXPECT_EQ(labels({{"x", x}, {"labels", counting({2, 3, 3})}}, ""), Numbers{});
  put(folder / "y.npy", npy_header(DataType::Int64, {2}) + bytes_of(counting({2}, 8, DataType::Int64)));
  EXPECT_EQ(labels({{"x", x}}, folder / "y.npy"), (Numbers{8, 9}));

  expect_refusal({.path = npz({{"x", x}}), .labels = "y"}, kMatrices, {"labels 'y'", "holds 'x'"});
  expect_refusal({.path = npz({{"x", x}, {"y", counting({3})}}), .labels = "y"}, kMatrices, {"2 samples", "3 labels"});
  expect_refusal({.path = npz({{"x", x}, {"y", counting({2}, 0.5)}}), .labels = "y"}, kMatrices, {"whole number"});
  expect_refusal({.path = fixture("arrays/int.npy"), .labels = "y.txt"}, kMatrices, {"y.txt", "no such file"});
}

TEST_F(Arrays, SamplesAreTheFirstOrASeededDraw) {
  const DataOptions all{.path = npz({{"x", counting({50, 1})}})};
  const auto taken = [&](std::int64_t count, std::optional<std::uint64_t> seed) {
    return values_of(open_dataset({.path = all.path, .max_samples = count, .seed = seed}, {spec("x", {-1, 1})}, {}));
  };
  EXPECT_EQ(taken(3, {}), (Floats{0, 1, 2}));
  EXPECT_EQ(taken(99, 1).size(), 50U);
  const Floats drawn = taken(10, 1);
  EXPECT_EQ(drawn.size(), 10U);
  EXPECT_EQ(std::ranges::adjacent_find(drawn, std::greater_equal()), drawn.end()) << "in order, and each once";
  EXPECT_EQ(drawn, taken(10, 1));
  EXPECT_NE(drawn, taken(10, 2));
}

TEST_F(Arrays, AFewSamplesAreDrawnFromAllOverALongArray) {
  const DataOptions options{.path = npz({{"x", counting({400'000, 1})}}), .max_samples = 20, .seed = 1};
  const Floats drawn = values_of(open_dataset(options, {spec("x", {-1, 1})}, {}));
  ASSERT_EQ(drawn.size(), 20U);
  EXPECT_EQ(std::ranges::adjacent_find(drawn, std::greater_equal()), drawn.end()) << "in order, and each once";
  EXPECT_LT(drawn.front(), 100'000);
  EXPECT_GT(drawn.back(), 300'000);
}

TEST_F(Arrays, AFolderOfFeedsKeepsEachShapeAndGoesByNumber) {
  const std::map<std::string, std::int64_t> lengths{{"step2", 17}, {"step9", 17}, {"step10", 64}, {"step11", 300}};
  for (const auto& [name, length] : lengths) {
    npz({{"x", counting({length})}, {"mask", Tensor(DataType::Int64, {1, length})}, {"label", counting({}, length)}},
        name + ".npz");
  }
  const Dataset dataset = open_dataset({.path = folder.path()}, kText, {});
  EXPECT_EQ(labels_of(dataset), (Numbers{17, 17, 64, 300}));
  std::vector<Shape> batches;
  for_each_batch(dataset, kText, 8, 2, [&](const Batch& batch) { batches.push_back(batch.feed.at("mask").shape()); });
  EXPECT_EQ(batches, (std::vector<Shape>{{2, 17}, {1, 64}, {1, 300}}));
  expect_refusal({.path = folder.path(), .dims = {{"seq", 17}}}, kText, {"step10.npz", "takes ?x17"});
}

TEST_F(Arrays, LabelsInFeedsOutrankTheirFolders) {
  for (const char* shard : {"a/0.npz", "b/0.npz"})
    npz({{"x", counting({2, 3, 4})}, {"labels", counting({2}, 5)}}, shard);
  EXPECT_EQ(labels_of(open_dataset({.path = folder.path()}, kMatrices, {})), (Numbers{5, 6, 5, 6}));
}

TEST_F(Arrays, StepsInTimeAreNotTakenForSamples) {
  const auto sample_shape = [&](const Shape& stored, const Shape& input, const std::vector<std::string>& names) {
    const std::vector<TensorSpec> inputs{spec("x", input, DataType::Float32, names)};
    return open_dataset({.path = npz({{"x", counting(stored)}})}, inputs, {}).read(0).feed.at("x").shape();
  };
  EXPECT_EQ(sample_shape({30, 4}, {-1, 4}, {"time", ""}), (Shape{30, 4}));
  EXPECT_EQ(sample_shape({5, 30, 4}, {-1, 4}, {"time", ""}), (Shape{30, 4}));
  EXPECT_EQ(sample_shape({30, 5, 4}, {-1, -1, 4}, {"seq", "N", ""}), (Shape{30, 1, 4}));
}

TEST_F(Arrays, StatesStartAtZeroOrAreStackedOnTheirOwnAxis) {
  TensorMap arrays{{"x", counting({4, 2})}, {"rate", counting({}, 16000, DataType::Int32)}};
  expect_refusal({.path = npz(arrays)}, kStream, {"'state'", "--state"});
  expect_refusal({.path = npz(arrays), .states = {"out:hidden"}}, kStream, {"out:hidden", "'state'"});
  const Sample sample = open_dataset({.path = npz(arrays), .states = {"out:0:state"}}, kStream, {}).read(3);
  EXPECT_EQ(sample.feed.at("state").shape(), (Shape{2, 1, 3}));
  EXPECT_EQ(to_integers(sample.feed.at("rate")), Numbers{16000});

  arrays["state"] = counting({2, 4, 3});
  int batches = 0;
  for_each_batch(open_dataset({.path = npz(arrays)}, kStream, {}), kStream, 4, 1, [&](const Batch& batch) {
    EXPECT_EQ(bytes_of(batch.feed.at("state")), bytes_of(arrays["state"]));
    EXPECT_EQ(batch.feed.at("rate").shape(), Shape{});
    ++batches;
  });
  EXPECT_EQ(batches, 1);
}

TEST_F(Arrays, DipoorletsLayoutHasAFolderForEachInput) {
  const std::vector<TensorSpec> inputs{spec("x", {1, 2}), spec("ids/0", {1, -1}, DataType::Int64)};
  for (int i = 0; i < 11; ++i) {
    put(folder / ("x/" + std::to_string(i) + ".bin"), bytes_of(counting({2}, 2 * i)));
    put(folder / ("ids/0/" + std::to_string(i) + ".bin"), bytes_of(counting({i + 1}, 0, DataType::Int64)));
  }
  const Dataset dataset = open_dataset({.path = folder.path()}, inputs, {});
  EXPECT_EQ(values_of(dataset), to_floats(counting({22})));
  EXPECT_EQ(dataset.read(10).feed.at("ids/0").shape(), (Shape{1, 11}));
  EXPECT_EQ(values_of(open_dataset({.path = folder / "x"}, {inputs[0]}, {})), values_of(dataset));
  put(folder / "x/3.bin", "123456");
  expect_refusal({.path = folder.path()}, inputs, {"3.bin", "6 bytes", "1x2"});
  std::filesystem::remove(folder / "ids/0/10.bin");
  expect_refusal({.path = folder.path()}, inputs, {"ids/0", "10 .bin files"});
}

TEST_F(Arrays, CifarRecordsHoldLabelsAndPlanes) {
  const Tensor planes = random_tensor(DataType::UInt8, {1, 3, 32, 32}, 3, 0, 255);
  const std::vector<TensorSpec> inputs{spec("x", {1, 3, 32, 32})};
  put(folder / "ten.bin", "\x07" + bytes_of(planes) + "\x02" + bytes_of(planes));
  const Dataset ten = open_dataset({.path = folder / "ten.bin"}, inputs, {});
  EXPECT_EQ(labels_of(ten), (Numbers{7, 2}));
  EXPECT_EQ(to_floats(ten.read(1).feed.at("x")), to_floats(planes));
  put(folder / "hundred.bin", "\x07\x63" + bytes_of(planes));
  const Dataset hundred = open_dataset({.path = folder / "hundred.bin"}, {spec("x", {-1, 32, 32, 3})}, {});
  EXPECT_EQ(labels_of(hundred), Numbers{99});
  EXPECT_EQ(values_of(hundred), to_floats(transposed(planes, {0, 2, 3, 1})));
  put(folder / "cut.bin", bytes_of(planes));
  expect_refusal({.path = folder / "cut.bin"}, inputs, {"cut.bin", "whole number of records"});
}

/// Sample i holds the value i.
Dataset numbered(std::int64_t size, const std::function<void(std::int64_t)>& on_read) {
  return {.size = size, .read = [on_read](std::int64_t index) {
            on_read(index);
            return Sample{.feed = {{"x", counting({1, 1}, static_cast<float>(index))}}};
          }};
}

TEST(Batches, AFixedBatchIsPaddedAndEachSampleCountsOnce) {
  std::vector<std::size_t> real;
  Floats fed;
  for_each_batch(numbered(19, [](std::int64_t) {}), {spec("x", {8, 1})}, 1, 3, [&](const Batch& batch) {
    EXPECT_EQ(batch.rows, 8);
    real.push_back(batch.samples.size());
    for (const float value : to_floats(batch.feed.at("x"))) fed.push_back(value);
  });
  Floats expected = to_floats(counting({19}));
  expected.resize(24, 18);
  EXPECT_EQ(real, (std::vector<std::size_t>{8, 8, 3}));
  EXPECT_EQ(fed, expected);
}

TEST(Batches, ReadingRunsAheadButOnlySoFar) {
  std::atomic<std::int64_t> reads = 0;
  std::int64_t consumed = 0;
  for_each_batch(numbered(300, [&](std::int64_t) { ++reads; }), {spec("x", {-1, 1})}, 4, 2, [&](const Batch& batch) {
    consumed += batch.rows;
    while (consumed == 4 && reads < 8) std::this_thread::yield();  // Ends only if reading goes on meanwhile.
    EXPECT_LE(reads, consumed + 8);
  });
  EXPECT_EQ(consumed, 300);
}

TEST(Batches, TheFirstBadSampleEndsTheRun) {
  const Dataset dataset = numbered(100, [](std::int64_t index) {
    if (index >= 40) throw Error(Error::Kind::BadInput, std::to_string(index));
  });
  EXPECT_EQ(error_of([&] { for_each_batch(dataset, {spec("x", {-1, 1})}, 1, 4, [](const Batch&) {}); }), "40");
}

TEST(RandomFeed, TakesItsSizesFromShapesDimsAndBatch) {
  EXPECT_EQ(random_feed({.shapes = {{"x", {2, 9}}}}, kText, {}, 0).at("mask").shape(), (Shape{2, 9}));
  EXPECT_EQ(random_feed({.dims = {{"seq", 5}}}, kText, {}, 3).at("x").shape(), (Shape{3, 5}));
  EXPECT_EQ(to_integers(random_feed({.dims = {{"seq", 2}}}, kText, {}, 0).at("x")), (Numbers{1, 1}));
  EXPECT_EQ(random_feed({}, kStream, {}, 4).at("state").shape(), (Shape{2, 4, 3}));
  const auto values = [](std::uint64_t seed) {
    return to_floats(random_feed({.seed = seed}, kMatrices, {}, 0).at("x"));
  };
  EXPECT_EQ(values(1), values(1));
  EXPECT_NE(values(1), values(2));

  EXPECT_TRUE(contains(error_of([] { random_feed({.dims = {{"len", 5}}}, kText, {}, 0); }), "batch, seq"));
  EXPECT_TRUE(contains(error_of([] { random_feed({.shapes = {{"y", {1}}}}, kText, {}, 0); }), "'mask'"));
  EXPECT_TRUE(contains(error_of([] { random_feed({.shapes = {{"x", {1, 3, 5}}}}, kMatrices, {}, 0); }), "?x3x4"));
  EXPECT_TRUE(contains(error_of([] { random_feed({}, {spec("x", {1, 3})}, {}, 8); }), "batch of 8"));
}

}  // namespace
}  // namespace octile::testing
