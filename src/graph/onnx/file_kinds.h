#pragma once

#include <string>
#include <string_view>

namespace octile {

/// Why `bytes`, which do not parse as ONNX, are not a model, and what to do: "it is empty. Export it again."
std::string explain_unreadable_model(std::string_view bytes);

}  // namespace octile
