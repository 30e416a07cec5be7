#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <new>
#include <utility>

#include "data/image.h"

namespace octile {
namespace {

/// libpng reports an error by a long jump, so each of its steps runs inside `attempt`.
class PngDecoder {
 public:
  png_structp png = nullptr;
  png_infop info = nullptr;

  PngDecoder(std::span<const std::byte> bytes, std::string name) : rest_(bytes), name_(std::move(name)) {
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up, [](png_structp, png_const_charp) {});
    if (png == nullptr) throw std::bad_alloc();
    info = png_create_info_struct(png);
    png_set_read_fn(png, this, read_bytes);
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png, &info, nullptr); }

  /// `step` must hold nothing that has a destructor.
  template <typename Step>
  void attempt(const Step& step) {
    if (setjmp(png_jmpbuf(png)) != 0) fail_decoding(name_, message_);
    step();
  }

 private:
  [[noreturn]] static void give_up(png_structp reader, png_const_charp message) {
    static_cast<PngDecoder*>(png_get_error_ptr(reader))->message_ = message;
    png_longjmp(reader, 1);
  }

  static void read_bytes(png_structp reader, png_bytep into, std::size_t count) {
    std::span<const std::byte>& rest = static_cast<PngDecoder*>(png_get_io_ptr(reader))->rest_;
    if (count > rest.size()) png_error(reader, "it is truncated");
    std::copy_n(rest.data(), count, reinterpret_cast<std::byte*>(into));
    rest = rest.subspan(count);
  }

  std::span<const std::byte> rest_;
  std::string name_;
  std::string message_;
};

}  // namespace

AnyImage decode_png(std::span<const std::byte> bytes, const std::string& name) {
  PngDecoder decoder(bytes, name);
  png_structp png = decoder.png;
  png_infop info = decoder.info;
  decoder.attempt([&] { png_read_info(png, info); });
  const bool coloured = (png_get_color_type(png, info) & PNG_COLOR_MASK_COLOR) != 0;
  const bool deep = png_get_bit_depth(png, info) == 16;
  Image image =
      make_image(png_get_image_height(png, info), png_get_image_width(png, info), coloured ? 3 : 1, bytes.size(), name);
  const std::size_t row_bytes = image.row_size() * (deep ? 2 : 1);
  image.pixels.resize(row_bytes * image.height);
  decoder.attempt([&] {
    png_set_expand(png);
    png_set_strip_alpha(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < image.height; ++y) png_read_row(png, &image.pixels[y * row_bytes], nullptr);
    }
    png_read_end(png, info);
  });
  png_bytep exif = nullptr;
  png_uint_32 exif_size = 0;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  if (!deep) return upright(std::move(image), {exif, exif_size});
  DeepImage whole{image.height, image.width, image.channels, std::vector<float>(image.pixels.size() / 2)};
  for (std::size_t i = 0; i < whole.pixels.size(); ++i)
    whole.pixels[i] = static_cast<float>(image.pixels[2 * i] << 8 | image.pixels[2 * i + 1]);
  return upright(std::move(whole), {exif, exif_size});
}

}  // namespace octile
