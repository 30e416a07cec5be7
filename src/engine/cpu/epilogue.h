#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/cpu/convolution.h"

namespace octile::cpu {

/// A convolution's sums for some channels of some consecutive output pixels. A pixel's sums are readable in whole
/// vectors.
struct Sums {
  const void* data = nullptr;
  std::int64_t pitch = 0;
  std::int64_t first_pixel = 0;  ///< Counted through the whole batch.
  std::int64_t pixels = 0;
  std::int64_t first_channel = 0;
  int channels = 0;  ///< At most kBlockFloats.
};

inline bool only_clips(const Activation& activation) {
  return activation.kind == Activation::Kind::None || activation.kind == Activation::Kind::Clip;
}

/// The part that describes an 8-bit output's levels. Rounding keeps order, so `clip`, if it is one, may come after it.
Requantization rounding_to(const Operand& output, const Activation& clip);

/// All that a convolution does after summing: scales, bias, residual, activation and the outputs' grids.
class Epilogue {
 public:
  Epilogue(const Layer& layer, bool float_sums);

  void finish(const Sums& sums, Workspace& workspace) const;
  /// Whether Multiplier::multiply_and_finish can do the work, given `one_pass_of` some channels of some pixels.
  [[nodiscard]] bool suits_tiles() const;
  [[nodiscard]] Requantization one_pass_of(const Sums& sums, const Workspace& workspace) const;
  /// Where `finish` will write its last output.
  [[nodiscard]] Upcoming destination(const Sums& sums, const Workspace& workspace) const;

 private:
  struct Pixels : Place {
    explicit Pixels(const Operand& operand) : Place(operand), pitch(pixel_pitch(operand)) {}
    [[nodiscard]] Block of(const Sums& sums, const Workspace& workspace) const {
      return block(workspace, sums.first_pixel * pitch + sums.first_channel, sums.pixels, pitch, sums.channels);
    }
    std::int64_t pitch;
  };

  enum class Passes : std::uint8_t { OneToLevels, OneToFloats, Several };

  /// By channel.
  struct Tables {
    std::vector<float> scales, biases, gains, ceilings, slopes, weight_sums;
    CurvePieces pieces;
  };

  void restate_in_levels(const Step& step);
  [[nodiscard]] Tables tables_of(const Layer& layer) const;
  [[nodiscard]] Requantization scaling_of(const Sums& sums, const Workspace& workspace) const;
  void finish_in_floats(const Sums& sums, Workspace& workspace) const;

  const VectorKernels* vectors_;
  std::shared_ptr<const Tables> tables_;
  Activation activation_;  ///< Without its slopes. None if it is the curve of `constants_`.
  std::optional<Pixels> residual_;
  std::optional<Pixels> row_grids_;
  bool residual_after_activation_;
  bool adds_first_ = false;  ///< Whether the residual is the addends of `constants_`.
  std::vector<Pixels> outputs_;
  Passes passes_ = Passes::Several;
  Requantization constants_;
};

}  // namespace octile::cpu
