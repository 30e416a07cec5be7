#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "octile/tensor.h"

namespace octile {

/// Rows of interleaved 8-bit channels: 1 for grey, 3 for RGB.
struct Image {
  int height = 0;
  int width = 0;
  int channels = 0;
  std::vector<std::uint8_t> pixels;

  [[nodiscard]] std::size_t row_bytes() const { return static_cast<std::size_t>(width) * channels; }
  [[nodiscard]] std::uint8_t* row(int y) { return pixels.data() + y * row_bytes(); }
  [[nodiscard]] const std::uint8_t* row(int y) const { return pixels.data() + y * row_bytes(); }
};

/// Refuses a size past the limits, naming `name` (which has its quotes, here and below).
void check_image_size(std::int64_t height, std::int64_t width, const std::string& name);
/// A black image for the pixels of a file of `file_bytes`. Also refuses a size that so few bytes cannot hold.
Image make_image(std::int64_t height, std::int64_t width, int channels, std::size_t file_bytes,
                 const std::string& name);

/// Decodes a JPEG or PNG file, told apart by content, and turns it upright. As in Pillow's `convert`, alpha is dropped.
Image load_image(const std::filesystem::path& path);

/// One uint8 image: HxW, HxWx3 or 3xHxW, with any dimensions of 1 around it.
Image image_from_array(Tensor array, const std::string& source);

/// Converts between grey and RGB with the weights of ITU-R 601.
Image with_channels(Image image, int channels);

/// Undoes the rotation or mirroring that an EXIF block (from its TIFF header on) records, if it records any.
Image upright(Image image, std::span<const std::uint8_t> exif);

Image decode_jpeg(std::span<const std::byte> bytes, const std::string& name);
Image decode_png(std::span<const std::byte> bytes, const std::string& name);
[[noreturn]] void fail_decoding(const std::string& name, const std::string& cause);

}  // namespace octile
