#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "core/files.h"
#include "core/tensors.h"
#include "data/dataset.h"
#include "data/numpy.h"
#include "support/fixtures.h"

namespace octile::testing {

using Floats = std::vector<float>;
using Numbers = std::vector<std::int64_t>;

/// A file that fixtures/make.py wrote.
inline std::filesystem::path fixture(const std::string& name) { return source_folder() / "tests/data/fixtures" / name; }

inline std::string content_of(const std::filesystem::path& path) { return std::string(map_file(path, "file").text()); }

/// Writes a file, and the folders that lead to it.
inline void put(const std::filesystem::path& path, const std::string& content) {
  std::filesystem::create_directories(path.parent_path());
  write_file(path, content);
}

inline std::string bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), tensor.byte_size()};
}

inline TensorSpec spec(const std::string& name, const Shape& shape, DataType type = DataType::Float32,
                       const std::vector<std::string>& dim_names = {}) {
  return {name, type, true, shape, dim_names};
}

/// `first`, `first` + 1 and so on.
inline Tensor counting(const Shape& shape, float first = 0, DataType type = DataType::Float32) {
  Tensor tensor(DataType::Float32, shape);
  for (float& value : tensor.values<float>()) value = first++;
  return cast(tensor, type);
}

inline Numbers labels_of(const Dataset& dataset) {
  Numbers labels;
  for (std::int64_t i = 0; i < dataset.size; ++i) {
    for (const std::int64_t label : dataset.read(i).labels) labels.push_back(label);
  }
  return labels;
}

/// Every sample's values of the input "x", end to end.
inline Floats values_of(const Dataset& dataset) {
  Floats values;
  for (std::int64_t i = 0; i < dataset.size; ++i) {
    for (const float value : to_floats(dataset.read(i).feed.at("x"))) values.push_back(value);
  }
  return values;
}

/// Expects that opening and reading the data fails with a message that has all of `parts`.
inline void expect_refusal(const DataOptions& options, const std::vector<TensorSpec>& inputs,
                           const std::vector<std::string>& parts) {
  const std::string message = error_of([&] { labels_of(open_dataset(options, inputs, {})); });
  for (const std::string& part : parts) EXPECT_TRUE(contains(message, part)) << "No '" << part << "' in: " << message;
}

}  // namespace octile::testing
