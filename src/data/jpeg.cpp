#include <array>
#include <csetjmp>
#include <cstdio>
#include <string_view>
#include <utility>

// libjpeg's headers need FILE, and each other in this order.
#include <jpeglib.h>

#include <jerror.h>

#include "core/error.h"
#include "data/image.h"
#include "data/size_limits.h"

namespace octile {
namespace {

constexpr int kExifMarker = JPEG_APP0 + 1;

/// libjpeg reports an error by a long jump, so each of its steps runs inside `attempt`.
class JpegDecoder {
 public:
  jpeg_decompress_struct jpeg{};
  jpeg_progress_mgr scan_limit{.progress_monitor = [](j_common_ptr common) {
    auto& decoder = *static_cast<JpegDecoder*>(common->client_data);
    if (decoder.jpeg.input_scan_number > kMaxJpegScans) std::longjmp(decoder.on_error_, 1);
  }};

  explicit JpegDecoder(std::string name) : name_(std::move(name)) {
    jpeg.err = jpeg_std_error(&errors_);
    jpeg.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = [](j_common_ptr common, int level) {
      // Stray bytes and odd markers are common and harmless. After these warnings libjpeg would make up pixels.
      const int code = common->err->msg_code;
      const bool pixels_lost =
          code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
      if (level < 0 && pixels_lost) give_up(common);
    };
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg); }

  /// `step` must hold nothing that has a destructor.
  template <typename Step>
  void attempt(const Step& step) {
    if (setjmp(on_error_) != 0) {
      const bool endless = jpeg.input_scan_number > kMaxJpegScans;
      fail_decoding(name_, endless ? formatted("it has more than {} scans", kMaxJpegScans) : message_.data());
    }
    step();
  }

 private:
  [[noreturn]] static void give_up(j_common_ptr common) {
    auto& decoder = *static_cast<JpegDecoder*>(common->client_data);
    common->err->format_message(common, decoder.message_.data());
    std::longjmp(decoder.on_error_, 1);
  }

  std::string name_;
  jpeg_error_mgr errors_{};
  std::jmp_buf on_error_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
};

std::span<const std::uint8_t> exif_block(const jpeg_decompress_struct& jpeg) {
  constexpr std::string_view kPrefix("Exif\0\0", 6);
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    if (std::string_view(reinterpret_cast<const char*>(marker->data), marker->data_length).starts_with(kPrefix)) {
      return {marker->data + kPrefix.size(), marker->data_length - kPrefix.size()};
    }
  }
  return {};
}

/// JPEG stores inks inverted, so each colour is what its ink and the black one both let through.
Image rgb_from_cmyk(Image image) {
  const std::size_t count = image.pixels.size() / 4;
  for (std::size_t i = 0; i < count; ++i) {
    const int black = image.pixels[4 * i + 3];
    for (int c = 0; c < 3; ++c) image.pixels[3 * i + c] = (image.pixels[4 * i + c] * black + 127) / 255;
  }
  image.channels = 3;
  image.pixels.resize(3 * count);
  return image;
}

}  // namespace

Image decode_jpeg(std::span<const std::byte> bytes, const std::string& name) {
  JpegDecoder decoder(name);
  jpeg_decompress_struct& jpeg = decoder.jpeg;
  decoder.attempt([&] {
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg, kExifMarker, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
  });
  if (jpeg.out_color_space == JCS_UNKNOWN) fail_decoding(name, "its colours are not grey, RGB or CMYK");
  Image image = make_image(jpeg.image_height, jpeg.image_width, jpeg.num_components, bytes.size(), name);
  decoder.attempt([&] {
    jpeg.progress = &decoder.scan_limit;
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < jpeg.output_height) {
      JSAMPROW row = image.row(static_cast<int>(jpeg.output_scanline));
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  });
  if (image.channels == 4) image = rgb_from_cmyk(std::move(image));
  return upright(std::move(image), exif_block(jpeg));
}

}  // namespace octile
