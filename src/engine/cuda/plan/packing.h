#pragma once

// A convolution's weights in the order that each kernel reads them.

#include "engine/cuda/plan/task.h"

namespace octile::cuda {

/// How filters are dealt to a kernel's accumulator columns.
struct Columns {
  int tile = 0;   ///< Columns of one block.
  int count = 0;  ///< The filters, padded to whole tiles.
  int run = 0;    ///< Neighbouring filters that one thread gets; 0 leaves the filters in order.
  int gated = 0;  ///< With a gate, the filters in each of its halves.
};

/// The filters, with any padding that a gate needs.
int columns_needed(const Step& convolution);

Columns columns_of(const Step& convolution, int tile, int run);
/// The filter in a column; past the last filter for padding.
int filter_in(const Columns& columns, int column);

Groups groups_of(const Step& convolution);
/// The most input channels that one tile reads. Where it holds several groups, each filter gets zeros for the channels
/// of the others.
int channel_span(const Step& convolution, int tile);
/// Whether tiles of this width waste so much on padding or on other groups' channels that they are not worth timing.
bool is_wasteful(const Step& convolution, int tile);

/// [column][tap][`tap_bytes` of channels], in the input's type, with rows padded to `row_bytes`.
Bytes pack_rows(const Step& convolution, const Columns& columns, int tap_bytes, int row_bytes);
/// `Runs` is the order in which wgmma takes 8-bit channels from threads that each hold 16 neighbouring ones.
enum class ChannelOrder : std::uint8_t { Plain, Runs };
/// [slice][tap][column][`slice_bytes` of channels], swizzled as wgmma reads shared memory.
Bytes pack_slices(const Step& convolution, const Columns& columns, int slices, int slice_bytes,
                  ChannelOrder order = ChannelOrder::Plain);
/// [tile][kernel row][column][kStemWindowPixels][four channels], swizzled likewise. The taps start at pixel `lead`.
Bytes pack_window_rows(const Step& convolution, const Columns& columns, int lead);
/// [tile][step][16 columns][lane][four words], as mma.sync's registers, with four channels to a tap.
Bytes pack_fragments(const Step& convolution, const Columns& columns, int steps);
/// The same for tiles of `width` columns, as [tile][split][step]... A step is 32 bytes of one tap's channels. The
/// splits take such bytes in turn, and each goes through all taps before it goes on.
Bytes pack_split_fragments(const Step& convolution, const Columns& columns, int width, int steps, int splits);

/// The packed weights on the device, shared by every shape and context. `layout` must determine what `pack` returns.
const std::byte* upload_weights(const Step& convolution, const Columns& columns, const std::string& layout,
                                const std::function<Bytes()>& pack, const Memory& memory);

/// By column: -zero_point * the sum of the weights.
std::vector<std::int32_t> zero_point_corrections(const Step& convolution, const Columns& columns, int zero_point);
/// The same on the device.
const std::int32_t* upload_corrections(const Step& convolution, const Columns& columns, int zero_point,
                                       const Memory& memory);
/// Those for the input's zero point; null if there is nothing to correct.
const std::int32_t* upload_initial_sums(const Step& convolution, const Columns& columns, const Memory& memory);

}  // namespace octile::cuda
