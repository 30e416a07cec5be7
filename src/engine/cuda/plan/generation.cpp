// Launches of kernels/cache.cu and kernels/sampling.cu. Timing them would write to a cache, so each has one candidate.

#include <algorithm>
#include <bit>

#include "core/tensors.h"
#include "engine/cuda/plan/candidates.h"
#include "engine/cuda/plan/operands.h"

namespace octile::cuda {
namespace {

using Work = CacheArguments::Work;

const float* upload_table(const char* purpose, const Tensor& table, const Memory& memory) {
  if (table.size() == 0) return nullptr;
  return static_cast<const float*>(
      once({purpose}, memory, [&] { return upload_bytes(std::as_bytes(table.values<float>()), memory); }));
}

CacheArguments cache_arguments(const Step& step, const CacheForm& form, const Memory& memory) {
  const Shape& cache = step.inputs[1].shape;
  const Shape& heads = step.inputs[2].shape;
  return {.positions = strided_of(step.inputs[0], memory),
          .cache = view_of(step.inputs[1], memory).data,
          .rotation = upload_table("rotation", form.rotation, memory),
          .bits = form.bits,
          .capacity = static_cast<int>(cache[2]),
          .row_bytes = static_cast<int>(form.row_bytes(heads[3])),
          .entry_bytes = static_cast<int>(cache[3]),
          .last_position = static_cast<int>(last_position(step)),
          .angles = form.rotation.size() > 0 ? static_cast<int>(form.rotation.shape()[1] / 2) : 0,
          .interleaved = form.interleaved,
          .depth = static_cast<int>(heads[3]),
          .tokens = static_cast<int>(heads[2]),
          .cached_heads = static_cast<int>(cache[1]),
          .lane_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(heads[3] - 1) / kRun)),
          .sharing_heads = divisor(heads[1] / cache[1])};
}

Launch bind_write(const Step& step, const Memory& memory) {
  CacheArguments a = cache_arguments(step, std::get<CacheWrite>(step.operation).form, memory);
  a.keys = strided_of(step.inputs[2], memory);
  a.values = strided_of(step.inputs[3], memory);
  a.receipts = strided_of(step.outputs[0], memory);
  a.places = raster(step.inputs[2].shape[0], a.cached_heads, a.tokens);
  return {a, static_cast<int>(Work::Write), blocks_for(std::int64_t{a.places.count} << a.lane_bits)};
}

Launch bind_attention(const Step& step, const Step* write, const Machine& machine, const Memory& memory) {
  const auto& attention = std::get<CachedAttention>(step.operation);
  const Shape& shape = step.inputs[2].shape;
  CacheArguments a = cache_arguments(step, attention.form, memory);
  a.queries = strided_of(step.inputs[2], memory);
  a.output = strided_of(step.outputs[0], memory);
  if (write != nullptr) {
    a.positions = strided_of(write->inputs[0], memory);
    a.keys = strided_of(write->inputs[2], memory);
    a.values = strided_of(write->inputs[3], memory);
  }
  a.biases = upload_table("biases", attention.biases, memory);
  a.distances = a.biases != nullptr ? static_cast<int>(attention.biases.shape()[1]) : 0;
  a.window = static_cast<int>(attention.window > 0 ? std::min<std::int64_t>(attention.window, a.capacity) : a.capacity);
  a.scale = attention.scale;
  a.cap = attention.cap;
  const bool has_many = a.tokens > 1 && shape[0] * shape[1] * shape[2] > std::int64_t{2} * machine.multiprocessors;
  a.places = raster(shape[0], shape[1], ceil_div(a.tokens, has_many ? kCacheQueries : 1));
  const int warps = has_many ? 4 : a.places.count > machine.multiprocessors ? kCacheMaxWarps / 2 : kCacheMaxWarps;
  return {a, static_cast<int>(has_many ? Work::AttendMany : Work::Attend), {1, a.places.count}, 32 * warps};
}

Launch bind_sampling(const Step& step, const Memory& memory) {
  const auto input = [&](int index) { return strided_of(step.inputs[index], memory); };
  const SamplingArguments a{.positions = input(0),
                            .logits = input(1),
                            .draws = input(3),
                            .recent = input(4),
                            .next_tokens = strided_of(step.outputs[0], memory),
                            .next_positions = strided_of(step.outputs[1], memory),
                            .suppressed = reinterpret_cast<const std::uint8_t*>(input(2).view.data),
                            .tokens = static_cast<int>(step.inputs[1].shape[1])};
  return {a, 0, {1, static_cast<int>(step.inputs[1].shape[0])}, kSamplingThreads};
}

}  // namespace

Candidates cache_write_candidates(const Step& step) {
  return {{"cache write", [&step](const Memory& memory) { return bind_write(step, memory); }}};
}

bool attends_to_own_write(const Step& write, const Step& attention) {
  const auto* writes = std::get_if<CacheWrite>(&write.operation);
  const auto* attends = std::get_if<CachedAttention>(&attention.operation);
  return writes != nullptr && attends != nullptr && attention.inputs[2].shape[2] == 1 &&
         attention.inputs[0].buffer == write.outputs[0].buffer && write.inputs[2].shape[2] == 1 &&
         attention.inputs[1].buffer == write.inputs[1].buffer &&
         attends->form.rotation.data() == writes->form.rotation.data();
}

Candidates cached_attention_candidates(const Step& step, const Step* write, const Machine& machine) {
  return {{"cached attention",
           [&step, write, machine](const Memory& memory) { return bind_attention(step, write, machine, memory); }}};
}

Candidates sampling_candidates(const Step& step) {
  return {{"sampling", [&step](const Memory& memory) { return bind_sampling(step, memory); }}};
}

}  // namespace octile::cuda
