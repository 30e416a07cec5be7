#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "octile/tensor.h"

namespace octile {

/// Where samples come from and how they become model inputs. docs/data.md lists the forms and the settings.
struct DataOptions {
  std::filesystem::path path;
  /// A preset, settings or both: "imagenet", "imagenet resize=232 filter=bicubic", "color=bgr divide=255". Without a
  /// preset, the settings amend what the model records.
  std::string preprocess;
  std::map<std::string, Shape> shapes;       ///< Sizes of dynamic dimensions, by input; -1 leaves one free.
  std::map<std::string, std::int64_t> dims;  ///< The same by the dimension's name.
  std::string labels;                        ///< The name of an array in the .npz files, or a file of labels.
  std::int64_t label_offset = 0;             ///< Added to every label.
  /// "OUTPUT:INPUT": the samples are steps of one stream, and that input takes the output of the step before.
  std::vector<std::string> states;
  std::int64_t max_samples = 0;       ///< 0: all.
  std::optional<std::uint64_t> seed;  ///< Draws `max_samples` at random instead of taking the first.
};

}  // namespace octile
