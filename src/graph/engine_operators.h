#pragma once

// Operators for steps of the engine that ONNX cannot spell, because they write to an input. No file may have them.
// engine/program.h says what the steps do, and their inputs come first, in its order.

namespace octile {

constexpr const char* kEngineDomain = "octile.engine";

/// Then the optional table of rotations. The attributes are "bits" and "interleaved".
constexpr const char* kCacheWrite = "CacheWrite";
/// Then the optional tables of rotations and of biases. It also has the attributes "scale", "cap" and "window".
constexpr const char* kCachedAttention = "CachedAttention";
constexpr const char* kSample = "Sample";

}  // namespace octile
