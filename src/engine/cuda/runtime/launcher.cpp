#include "engine/cuda/runtime/launcher.h"

#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/error.h"
#include "engine/cuda/kernels/entry_points.h"
#include "engine/cuda/plan/driver.h"

namespace octile::cuda {
namespace {

struct KernelOf {
  int variant;

  const void* operator()(const WarpgroupConvolution& a) const {
    if (a.multiplier == Multiplier::Float8) return warpgroup_float8_kernel(variant, a.epilogue);
    if (a.epilogue.path == Epilogue::Path::Gated) return warpgroup_gated_kernel(variant);
    return (a.epilogue.path > Epilogue::Path::Levels ? warpgroup_reals_kernel : warpgroup_levels_kernel)(variant,
                                                                                                         a.epilogue);
  }
  const void* operator()(const WarpConvolution& a) const {
    return warp_convolution_kernel(variant, is_plain(a.epilogue) && !a.turing);
  }
  const void* operator()(const WarpgroupPair& a) const {
    return warpgroup_pair_kernel(variant, a.layers[0].epilogue, a.layers[1].epilogue);
  }
  const void* operator()(const BandConvolution& a) const {
    return band_convolution_kernel(variant, is_plain(a.epilogue));
  }
  const void* operator()(const WarpgroupStem& a) const { return warpgroup_stem_kernel(variant, a.epilogue); }
  const void* operator()(const StemConvolution& /*a*/) const { return stem_kernel(variant); }
  const void* operator()(const DepthwiseConvolution& a) const { return depthwise_kernel(a.side, variant); }
  const void* operator()(const SlidingDepthwise& a) const {
    return sliding_depthwise_kernel(variant, a.epilogue.path == Epilogue::Path::Levels);
  }
  const void* operator()(const HalfDepthwise& a) const {
    return half_depthwise_kernel(a.taps.kernel.y, a.taps.stride.y);
  }
  const void* operator()(const DirectConvolution& /*a*/) const { return direct_convolution_kernel(variant); }
  const void* operator()(const ElementwiseArguments& a) const {
    return a.link_count > 0 ? chain_kernel(variant) : elementwise_kernel();
  }
  const void* operator()(const ExcitationArguments& /*a*/) const { return excitation_kernel(variant); }
  const void* operator()(const StreamArguments& /*a*/) const { return stream_kernel(variant); }
  const void* operator()(const StreamBundle& /*a*/) const { return stream_bundle_kernel(variant); }
  const void* operator()(const GatherArguments& /*a*/) const { return gather_kernel(); }
  const void* operator()(const LineArguments& a) const { return line_kernel(variant != 0, a.factors.data != nullptr); }
  const void* operator()(const IndexingArguments& /*a*/) const { return indexing_kernel(variant); }
  const void* operator()(const PoolingArguments& /*a*/) const { return pooling_kernel(variant); }
  const void* operator()(const ResampleArguments& /*a*/) const { return resample_kernel(variant); }
  const void* operator()(const GridSampleArguments& /*a*/) const { return grid_sample_kernel(); }
  const void* operator()(const NormalizationArguments& a) const {
    return normalization_kernel(variant, a.lanes > 0, a.row_grids.view.data != nullptr);
  }
  const void* operator()(const ProductArguments& a) const { return matrix_product_kernel(a); }
  const void* operator()(const AttentionArguments& a) const {
    return a.warpgroups ? warpgroup_attention_kernel(variant) : warp_attention_kernel(variant);
  }
  const void* operator()(const RecurrenceArguments& /*a*/) const { return recurrence_kernel(variant); }
  const void* operator()(const MomentsArguments& /*a*/) const { return moments_kernel(); }
  const void* operator()(const GroupFactorsArguments& /*a*/) const { return group_factors_kernel(); }
  const void* operator()(const PackedArguments& a) const {
    return variant > 0 ? packed_kernel(a.bits, variant) : packed_row_kernel(a.bits, a.zero_points != nullptr);
  }
  const void* operator()(const CacheArguments& a) const { return cache_kernel(a.bits, variant); }
  const void* operator()(const SamplingArguments& /*a*/) const { return sampling_kernel(); }
  const void* operator()(const HistogramArguments& /*a*/) const { return histogram_kernel(); }
};

/// Asking the runtime spares the plug-in a link to the driver, which machines without a GPU lack.
template <typename Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), "loading its driver");
  if (address == nullptr) fail_machine("The GPU's driver lacks {}. Update the driver, or use --kernels sm80.", name);
  return reinterpret_cast<Function*>(address);
}

/// Drivers up to 13.1 set a bit in the maps of tensors under 128 KiB with which the copy engine can fault.
void repair_small_map(CUtensorMap& encoded, const InputMap& map, int driver) {
  std::uint64_t bytes = map.lengths[0] * map.element_bytes;
  for (int axis = 0; axis + 1 < map.rank; ++axis) bytes += (map.lengths[axis + 1] - 1) * map.byte_strides[axis];
  if (driver <= 13010 && bytes < (128U << 10U)) encoded.opaque[1] &= ~(std::uint64_t{1} << 21U);
}

CUtensorMap encode(const InputMap& map, int driver) {
  static auto* const encode_tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  static auto* const encode_im2col = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  const CUtensorMapDataType type =
      map.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const int row_bytes = map.box_channels * map.element_bytes;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
  if (row_bytes > 32) swizzle = row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(map.box_channels),
                                      static_cast<cuuint32_t>(map.box_pixels), 1, 1};
  std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  std::ranges::copy(map.step, steps.begin() + 1);
  CUtensorMap encoded{};
  const CUresult status =
      map.windows ? encode_im2col(&encoded, type, map.rank, map.data, map.lengths.data(), map.byte_strides.data(),
                                  map.lower_corner.data(), map.upper_corner.data(), box[0], box[1], steps.data(),
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
                  : encode_tiled(&encoded, type, map.rank, map.data, map.lengths.data(), map.byte_strides.data(),
                                 box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail_machine("The GPU's driver refused a tensor map (error {}). Use --kernels sm80.", static_cast<int>(status));
  }
  repair_small_map(encoded, map, driver);
  return encoded;
}

/// A multiprocessor must drain before it changes its split of L1 and shared memory, which would keep short kernels
/// from overlapping. Long ones gain more from the cache.
bool wants_most_shared_memory(const Launch& launch, const Machine& machine) {
  return !launch.input_maps.empty() || std::holds_alternative<AttentionArguments>(launch.arguments) ||
         launch.blocks.x * launch.blocks.y <= 4 * machine.multiprocessors;
}

void enqueue_one(Launch launch, const Machine& machine, cudaStream_t stream) {
  const void* kernel = std::visit(KernelOf{launch.variant}, launch.arguments);
  void* argument = std::visit([](auto& arguments) -> void* { return &arguments; }, launch.arguments);
  for (auto* next = static_cast<CUtensorMap*>(argument); const InputMap& map : launch.input_maps) {
    const CUtensorMap encoded = encode(map, machine.driver);
    std::memcpy(next++, &encoded, sizeof encoded);
  }
  if (launch.shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, machine.shared_bytes_per_block),
          "loading a kernel");
  }
  std::vector<cudaLaunchAttribute> attributes;
  const LaunchHints hints = launch_hints(machine);
  if (hints.early_start) {
    attributes.push_back({.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                          .val = {.programmaticStreamSerializationAllowed = 1}});
  }
  if (hints.carveout && wants_most_shared_memory(launch, machine)) {
    attributes.push_back({.id = cudaLaunchAttributePreferredSharedMemoryCarveout, .val = {.sharedMemCarveout = 100}});
  }
  if (launch.cluster > 1) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "loading a kernel");
    attributes.push_back({.id = cudaLaunchAttributeClusterDimension,
                          .val = {.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1}}});
  }
  const cudaLaunchConfig_t configuration{.gridDim = dim3(launch.blocks.x, launch.blocks.y),
                                         .blockDim = dim3(launch.threads),
                                         .dynamicSmemBytes = static_cast<std::size_t>(launch.shared_bytes),
                                         .stream = stream,
                                         .attrs = attributes.data(),
                                         .numAttrs = static_cast<unsigned>(attributes.size())};
  check(cudaLaunchKernelExC(&configuration, kernel, &argument), "starting a kernel");
}

// CUDA 13 dropped the first forms of these two calls, and the suffixes of the later ones.
#if CUDART_VERSION < 13000
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#endif

void record_next_after(std::span<cudaGraphNode_t> nodes, cudaStream_t stream) {
  check(cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nullptr, nodes.size(),
                                            cudaStreamSetCaptureDependencies),
        "recording a graph");
}

cudaGraphNode_t last_recorded(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "recording a graph");
  return nodes[0];
}

}  // namespace

void load_kernel(const Launch& launch) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, std::visit(KernelOf{launch.variant}, launch.arguments)), "loading a kernel");
}

void enqueue(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream) {
  for (const Launch& launch : launches) enqueue_one(launch, machine, stream);
}

Graph record_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream,
                      const Predecessors& predecessors) {
  return record_graph(stream, [&] {
    if (predecessors.empty()) return enqueue(launches, machine, stream);
    std::vector<cudaGraphNode_t> nodes;
    for (const Launch& launch : launches) {
      std::vector<cudaGraphNode_t> earlier;
      for (const int task : predecessors[nodes.size()]) earlier.push_back(nodes[task]);
      record_next_after(earlier, stream);
      enqueue_one(launch, machine, stream);
      nodes.push_back(last_recorded(stream));
    }
  });
}

double time_launches(std::span<const Launch> launches, const Machine& machine, cudaStream_t stream, int rounds,
                     const Predecessors& predecessors) {
  const Graph graph = record_launches(launches, machine, stream, predecessors);
  const auto replay = [&] { check(cudaGraphLaunch(graph.get(), stream), "starting a graph"); };
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < rounds; ++round) {
    replay();  // Warms the caches, and keeps the device busy while the host queues the timed one.
    least = std::min(least, time_on_stream(stream, replay));
  }
  return least;
}

}  // namespace octile::cuda
