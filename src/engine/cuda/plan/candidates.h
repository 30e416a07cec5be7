#pragma once

// Each kernel's candidates for a step; none if the kernel does not apply. Names are stored in engine files, and
// `inspect` shows them:
//
//   wgmma 3x64x128 *1   warpgroups x rows x filters, and blocks to a multiprocessor. With `halo` one load serves all
//                       taps, and with `resident` the weights are loaded once; with `turns` the warpgroups alternate
//   wgmma pair 4x64x64  two layers: warpgroups x rows x the second's filters
//   band 64x64 *2x2x1   a warp's pixels x filters, and warps along the pixels, the filters and the channels
//   mma, fma 128x64     pixels x filters; `fma` is FP32 without tensor cores, and `deep` has more loads under way
//   stem, stem+pool     rows x strips x filters; with `wgmma`, filters x rows
//   depthwise           rows to a thread, or with `sliding` outputs along the longer side of the window; `halves`
//                       is FP16
//   matrix product      warps that share a tile's sum
//   attention           queries to a block (for wgmma: x keys to a tile, and blocks to a multiprocessor), and tiles of
//                       keys under way
//   excitation          blocks to an image
//   stream              elements in a run, and rows to a thread
//   normalization       runs of eight to a thread; `warps` to a multiprocessor; `/8` threads that share a short row
//   packed              bits of the weights, rows of a block, and warps that share a tile of columns
//   recurrence          blocks in a cluster
//   the others          threads that share a window or a line; `x4` windows to a block; `*4` runs of eight to a
//                       thread; `across` lays them across the innermost axis; `tiles` turns operands in shared memory

#include "engine/cuda/plan/task.h"

namespace octile::cuda {

using Candidates = std::vector<Candidate>;

std::optional<std::string> planes_refusal(const Step& step, const Machine& machine);
/// `backwards` starts at the end of the input, which the kernel before has just left in L2.
Candidates warpgroup_candidates(const Step& step, const Machine& machine, bool backwards);
/// The one of that name if it can run, however unpromising it is for these sizes.
std::optional<Candidate> named_warpgroup_candidate(const Step& step, const Machine& machine, bool backwards,
                                                   std::string_view name);
Candidates warp_candidates(const Step& step, const Machine& machine);
Candidates band_candidates(const Step& step, const Machine& machine);
Candidates depthwise_candidates(const Step& step, bool backwards);
Candidates direct_candidates(const Step& step);

/// Two steps, of which the second may read what the first writes.
struct Pair {
  const Step* first = nullptr;
  const Step* second = nullptr;
  bool keeps_middle = true;  ///< Others read that too.
  bool backwards = false;
};
Candidates pair_candidates(const Pair& pair, const Machine& machine);

/// A narrow convolution, with the conversion before it and the pooling after it if they are fused.
struct Stem {
  const Step* conversion = nullptr;
  const Step* convolution = nullptr;
  const Step* pooling = nullptr;
  const Step* rounding = nullptr;  ///< Quantizes a pooled result that is also needed in float.
};
bool is_stem_conversion(const Step& step, const Step& convolution);
bool is_stem_pooling(const Step& step, const Step& convolution);
bool is_stem_rounding(const Step& step, const Step& pooling);
Candidates stem_candidates(const Stem& stem, const Machine& machine);

/// For the steps of a squeeze-and-excitation: its pooling, which may be left out, its two products and its gating.
/// Only the next of them reads what each writes.
Candidates excitation_candidates(std::span<const Step> steps, const Machine& machine);

/// Whether an input of an element-wise step has another innermost axis than its output.
bool turns_an_input(const Step& step);
Candidates elementwise_candidates(const Step& step);
/// For one step, or for as many as `count_bundled_streams` allows.
Candidates stream_candidates(std::span<const Step> steps);
/// For a stream and a copy that rounds its result to 8 bits.
Candidates rounding_stream_candidates(std::span<const Step> steps);
/// Among those; 0 if there are none.
int longest_stream_run(const Step& step);
/// How many of the first `steps` are streams that can share a launch, because none needs another.
int count_bundled_streams(std::span<const Step> steps);
Candidates line_candidates(const Step& step);
Candidates gather_candidates(const Step& step);
Candidates pooling_candidates(const Step& step);
/// Whether one kernel can do both.
bool puts_resampled_in_planes(const Step& resampling, const Step& copy);
/// `output` is the step's own, or that of such a copy.
Candidates resample_candidates(const Step& step, const Operand& output);
Candidates grid_sample_candidates(const Step& step);

std::optional<std::string> ranking_refusal(const Step& step);
/// For Integers, Scan, Ranking and Pick.
Candidates indexing_candidates(const Step& step);

Candidates moments_candidates(const Step& step);
Candidates group_factors_candidates(const Step& step);

std::optional<std::string> transformer_refusal(const Step& step, const Machine& machine);
Candidates normalization_candidates(const Step& step, const Machine& machine);
Candidates product_candidates(const Step& step, const Machine& machine);
std::optional<std::string> attention_refusal(const Step& step, const Machine& machine);
/// If the `wanted` one can run, others may be left out.
Candidates attention_candidates(const Step& step, const Machine& machine, std::string_view wanted);

std::optional<std::string> packed_refusal(const Step& step);
Candidates packed_candidates(const Step& step, const Machine& machine);
Candidates cache_write_candidates(const Step& step);
/// Whether one kernel can do both.
bool attends_to_own_write(const Step& write, const Step& attention);
/// `write` is such a step, or null.
Candidates cached_attention_candidates(const Step& step, const Step* write, const Machine& machine);
Candidates sampling_candidates(const Step& step);

std::optional<std::string> recurrence_refusal(const Step& step, const Machine& machine);
Candidates recurrence_candidates(const Step& step, const Machine& machine);

}  // namespace octile::cuda
