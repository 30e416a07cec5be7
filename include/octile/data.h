#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "octile/tensor.h"

namespace octile {

/// Where samples come from and how they become model inputs. docs/data.md lists the forms.
struct DataOptions {
  std::filesystem::path path;
  std::string preprocess;               ///< A preset such as "imagenet"; empty: what the model records, if anything.
  std::map<std::string, Shape> shapes;  ///< Sizes for inputs whose dimensions are dynamic.
  std::int64_t max_samples = 0;         ///< 0: all.
};

}  // namespace octile
