#pragma once

// Sizes above which a file is refused before memory is set aside for it. docs/formats.md states them.

#include <cstdint>

namespace octile {

constexpr std::int64_t kMaxImageSide = 65535;
constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 28;
/// No PNG file packs more, and no JPEG file of a picture.
constexpr std::int64_t kMaxPixelsPerFileByte = 10'000;
/// Each scan of a progressive JPEG passes over the whole image, and encoders write about ten.
constexpr int kMaxJpegScans = 500;
constexpr std::int64_t kMaxArrayRank = 32;
/// What is held in memory at once: one sample's array, or all of an array that cannot be read in parts.
constexpr std::int64_t kMaxLoadedBytes = std::int64_t{2} << 30;
constexpr std::int64_t kMaxDecompressedBytes = std::int64_t{64} << 30;
constexpr std::int64_t kMaxLabelValues = kMaxLoadedBytes / sizeof(double);
constexpr int kMaxFolderDepth = 16;

}  // namespace octile
