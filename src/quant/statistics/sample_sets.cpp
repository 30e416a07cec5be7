#include "quant/statistics/sample_sets.h"

#include <algorithm>
#include <numeric>

#include "core/collective.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/progress.h"
#include "core/tensors.h"
#include "core/text.h"

namespace octile {
namespace {

constexpr std::int64_t kMostKeptOut = 32;
constexpr std::int64_t kFewestToKeepOut = 16;

Tensor first_rows(const Tensor& tensor, const Batch& batch) {
  Shape shape = tensor.shape();
  if (shape.empty() || shape[0] != batch.rows || batch.rows <= std::ssize(batch.samples)) return tensor;
  shape[0] = std::ssize(batch.samples);
  const std::size_t size = tensor.byte_size() / batch.rows * shape[0];
  return Tensor::copy_of(tensor.type(), shape, {static_cast<const std::byte*>(tensor.data()), size});
}

/// The hash of each input of each sample, sample by sample. Each process reads its share.
std::vector<std::uint64_t> hash_inputs(const Dataset& dataset, const TensorMap& first, int threads) {
  require_agreement(hash_tensors(first, static_cast<std::uint64_t>(dataset.size)), "their samples");

  const Share share = own_share(dataset.size);
  std::vector<std::uint64_t> hashes((share.end - share.begin) * first.size());
  Progress progress("Reading", share.end - share.begin);
  for_each_in_parallel(share.end - share.begin, threads, [&](std::int64_t position, int) {
    for (std::size_t input = 0; const auto& [name, tensor] : dataset.read(share.begin + position).feed) {
      hashes.at(position * first.size() + input++) = hash_tensors({{name, tensor}});
    }
    progress.advance();
  });
  const std::string all = joined(
      world().all_gather({reinterpret_cast<const char*>(hashes.data()), hashes.size() * sizeof(std::uint64_t)}), "");
  hashes.resize(dataset.size * first.size());
  std::ranges::copy(all, reinterpret_cast<char*>(hashes.data()));
  return hashes;
}

}  // namespace

SampleSets survey_samples(Dataset dataset, int threads) {
  const TensorMap first = dataset.read(0).feed;
  const std::vector<std::uint64_t> input_hashes = hash_inputs(dataset, first, threads);
  SampleSets set{.dataset = std::move(dataset)};
  const std::int64_t size = set.dataset.size;
  std::vector<std::uint64_t> hashes(size);
  for (std::size_t input = 0; const auto& [name, tensor] : first) {
    bool varies = false;
    for (std::int64_t position = 0; position < size; ++position) {
      const std::uint64_t& hash = input_hashes[position * first.size() + input];
      hashes[position] = hash_bytes(std::as_bytes(std::span(&hash, 1)), hashes[position]);
      varies = varies || hash != input_hashes[input];
    }
    if (size > 1 && tensor.size() > 1 && !varies) set.constant_inputs.push_back(name);
    ++input;
  }
  std::vector<std::int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t position) { return hashes[position]; });
  const std::int64_t kept_out = size < kFewestToKeepOut ? 0 : std::min(size / 8, kMostKeptOut);
  set.certifying = set.judging = set.fitting = order;
  if (kept_out > 0) {
    set.certifying.resize(kept_out);
    set.judging.assign(order.begin() + kept_out, order.begin() + 2 * kept_out);
    set.fitting.assign(order.begin() + 2 * kept_out, order.end());
  }
  std::ranges::sort(hashes);
  set.hash = hash_bytes(std::as_bytes(std::span(hashes)));
  return set;
}

Dataset subset_of(const Dataset& dataset, std::span<const std::int64_t> positions) {
  return {.source = dataset.source,
          .size = std::ssize(positions),
          .read = [&dataset, chosen = std::vector(positions.begin(), positions.end())](std::int64_t position) {
            return dataset.read(chosen[position]);
          }};
}

Dataset own_share_of(const Dataset& dataset, const std::vector<TensorSpec>& inputs) {
  const std::int64_t batch = batch_size_for(inputs, 1);
  const Share batches = own_share(ceil_div(dataset.size, batch));
  const std::int64_t begin = std::min(batches.begin * batch, dataset.size);
  std::vector<std::int64_t> positions(std::min(batches.end * batch, dataset.size) - begin);
  std::iota(positions.begin(), positions.end(), begin);
  return subset_of(dataset, positions);
}

Tensor without_padding(const Tensor& tensor, const Tensor& mask) {
  const Shape& shape = tensor.shape();
  // One value for each position could as well be a pooled vector whose width happens to equal the length.
  if (mask.size() == 0 || mask.shape().empty() || tensor.size() <= mask.size()) return tensor;
  std::int64_t rows = mask.shape().size() > 1 ? mask.shape()[0] : 1;
  if (shape[0] == mask.size()) rows = 1;  // The batch was flattened into the sequence.
  const std::int64_t length = mask.size() / rows;
  const auto axis = std::find(shape.begin() + (rows > 1 ? 1 : 0), shape.end(), length);
  if (axis == shape.end() || (rows > 1 && shape[0] % rows != 0)) return tensor;

  const std::vector<float> valid = to_floats(mask);
  const std::int64_t outer = element_count(Shape(shape.begin(), axis));
  const std::size_t step = tensor.byte_size() / (outer * length);
  const auto* bytes = static_cast<const std::byte*>(tensor.data());
  std::vector<std::byte> kept;
  for (std::int64_t i = 0; i < outer * length; ++i, bytes += step) {
    const std::int64_t row = i / length / (outer / rows);
    if (valid[row * length + i % length] != 0) kept.insert(kept.end(), bytes, bytes + step);
  }
  Shape kept_shape(axis, shape.end());
  kept_shape[0] = static_cast<std::int64_t>(kept.size() / step);
  return Tensor::copy_of(tensor.type(), kept_shape, kept);
}

Tensor without_padding(const Tensor& tensor, const TensorMap& feed, const std::string& pad_mask) {
  return pad_mask.empty() ? tensor : without_padding(tensor, feed.at(pad_mask));
}

Tensor counted_part(const Tensor& tensor, const Batch& batch, const std::string& pad_mask) {
  const Tensor real = first_rows(tensor, batch);
  return pad_mask.empty() ? real : without_padding(real, first_rows(batch.feed.at(pad_mask), batch));
}

}  // namespace octile
