#include "quant/measuring/references.h"

#include <algorithm>
#include <cstring>

#include "core/parallel.h"
#include "core/tensors.h"
#include "quant/model/measurable.h"
#include "quant/statistics/sample_sets.h"

namespace octile {
namespace {

Tensor zero_padded(const Tensor& tensor, const Shape& shape) {
  Tensor padded(tensor.type(), shape);
  const Shape strides = dense_strides(shape);
  const std::int64_t bytes = element_size(tensor.type());
  const std::int64_t run = tensor.shape().back();
  for (std::int64_t first = 0; first < tensor.size(); first += run) {
    std::int64_t offset = 0;
    for (std::int64_t axis = std::ssize(shape) - 1, rest = first; axis >= 0; rest /= tensor.shape()[axis--])
      offset += rest % tensor.shape()[axis] * strides[axis];
    std::memcpy(static_cast<std::byte*>(padded.data()) + offset * bytes,
                static_cast<const std::byte*>(tensor.data()) + first * bytes, run * bytes);
  }
  return padded;
}

}  // namespace

std::vector<Batch> read_batches(const Dataset& dataset, std::span<const std::int64_t> positions, const Model& model,
                                int threads) {
  std::vector<Batch> batches;
  for_each_batch(subset_of(dataset, positions), model.graph.inputs, 1, threads, [&](const Batch& batch) {
    // Only the number of samples is needed from here on.
    batches.push_back({batch.feed, std::vector<Sample>(batch.samples.size()), batch.rows});
  });
  return batches;
}

References run_references(const Testbed& testbed, const Runnable& float_model, std::vector<Batch> batches) {
  std::vector<TensorMap> results(batches.size());
  for_each_in_parallel(std::ssize(batches), testbed.threads, [&](std::int64_t batch, int) {
    // Copies, because the runtime's tensors would keep its whole arena alive.
    for (const auto& [name, value] : float_model(batches[batch].feed)) results[batch][name] = value.clone();
  });
  return {std::move(batches), std::move(results)};
}

std::shared_ptr<const Comparison> variation_in(const Testbed& testbed, const References& references) {
  Comparison all;
  for (std::size_t i = 0; i < references.batches.size(); ++i)
    all.merge(testbed.compare(references.batches[i], references.results[i], references.results[i]));
  return std::make_shared<const Comparison>(std::move(all));
}

std::vector<Batch> padded_copies(std::span<const Batch> batches, std::span<const Batch> others) {
  std::vector<Batch> all(batches.begin(), batches.end());
  all.insert(all.end(), others.begin(), others.end());
  std::map<std::string, Shape> largest;  // Of the inputs that vary.
  for (const Batch& batch : all) {
    for (const auto& [name, tensor] : batch.feed) {
      const Shape& first = all[0].feed.at(name).shape();
      if (tensor.shape() == first) continue;
      if (tensor.shape().size() != first.size() || !is_float(tensor.type()) || first[0] != tensor.shape()[0]) return {};
      Shape& shape = largest.try_emplace(name, first).first->second;
      std::ranges::transform(shape, tensor.shape(), shape.begin(), [](auto a, auto b) { return std::max(a, b); });
    }
  }
  if (largest.size() != 1) return {};
  const auto& [name, shape] = *largest.begin();
  std::vector<Batch> copies;
  for (const Batch& batch : batches) {
    const Tensor& tensor = batch.feed.at(name);
    if (tensor.shape() != shape) copies.emplace_back(batch).feed[name] = zero_padded(tensor, shape);
  }
  return copies;
}

std::vector<Comparison> measure_each(const Testbed& testbed, const References& references, const Runnable& model,
                                     std::vector<TensorMap>* outputs) {
  std::vector<Comparison> parts(references.batches.size());
  if (outputs) outputs->resize(parts.size());
  const auto compare = [&](std::int64_t batch, TensorMap actual) {
    parts[batch] = testbed.compare(references.batches[batch], references.results[batch], actual);
    if (outputs) (*outputs)[batch] = std::move(actual);
  };
  if (references.stream) {
    run_stream(*references.stream, model, compare);
    return parts;
  }
  for_each_in_parallel(std::ssize(parts), testbed.threads, [&](std::int64_t batch, int) {
    compare(batch,
            model(with_pinned_values(references.batches[batch].feed, testbed.pinned, references.results[batch])));
  });
  return parts;
}

}  // namespace octile
