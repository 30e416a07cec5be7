#pragma once

// The kernels, as cudaLaunchKernel takes them. Each has one parameter, from arguments.h.

namespace octile::cuda {

struct Epilogue;
struct ProductArguments;

/// For Path::Levels and Path::General, for Path::Gated, for the other paths, and for FP8. These and the next two are
/// null in a build without sm_90.
const void* warpgroup_levels_kernel(int tile, const Epilogue& epilogue);
const void* warpgroup_gated_kernel(int tile);
const void* warpgroup_reals_kernel(int tile, const Epilogue& epilogue);
const void* warpgroup_float8_kernel(int tile, const Epilogue& epilogue);
const void* warpgroup_pair_kernel(int tile, const Epilogue& first, const Epilogue& second);
const void* warpgroup_stem_kernel(int columns, const Epilogue& epilogue);
/// `plain`: with only that epilogue, and without Turing's instructions.
const void* warp_convolution_kernel(int tile, bool plain);
const void* band_convolution_kernel(int tile, bool plain);
/// Bit 0: 64 filters instead of 32. Bit 1: with pooling.
const void* stem_kernel(int variant);
/// Bit 0: stride 2. The rest: 0 for the general epilogue, else 1 + an index into kDepthwiseRows.
const void* depthwise_kernel(int side, int variant);
/// `outputs`: 4 or, for Path::Levels, 8.
const void* sliding_depthwise_kernel(int outputs, bool levels);
/// `height`: 3, 5 or 7. `stride`: 1 or 2.
const void* half_depthwise_kernel(int height, int stride);
/// `pixels`: 1 or kDirectPixels.
const void* direct_convolution_kernel(int pixels);
const void* elementwise_kernel();
/// `run`: 4, 8 or 16.
const void* stream_kernel(int run);
const void* stream_bundle_kernel(int run);
/// `rows`: 1, kChainRows or kChainTile.
const void* chain_kernel(int rows);
const void* gather_kernel();
const void* line_kernel(bool runs, bool weighs);
/// `variant`: an IndexingKernel.
const void* indexing_kernel(int variant);
/// `variant`: a PoolingKernel.
const void* pooling_kernel(int variant);
/// `run`: kByteRun or kRun.
const void* excitation_kernel(int run);
/// `raw`: moves aligned pieces of 16 bytes without converting them.
const void* resample_kernel(int raw);
const void* grid_sample_kernel();
const void* normalization_kernel(int runs, bool one_warp, bool rounds_rows);
const void* moments_kernel();
const void* group_factors_kernel();
const void* matrix_product_kernel(const ProductArguments& a);
const void* warp_attention_kernel(int depth);
/// `shape`: an index into kAttentionShapes. Null in a build without sm_90.
const void* warpgroup_attention_kernel(int shape);
const void* recurrence_kernel(int held_steps);
const void* packed_kernel(int bits, int row_tiles);
const void* packed_row_kernel(int bits, bool zero_points);
/// `work`: a CacheArguments::Work.
const void* cache_kernel(int bits, int work);
const void* sampling_kernel();
const void* histogram_kernel();

}  // namespace octile::cuda
