#include "quant/testbed.h"

#include "core/parallel.h"

namespace octile {

Comparison Testbed::compare(const Batch& batch, const TensorMap& reference, const TensorMap& actual) const {
  Comparison comparison;
  for (const std::string& name : judged) {
    comparison.add(name, counted_part(reference.at(name), batch, pad_mask),
                   counted_part(actual.at(name), batch, pad_mask), probabilities.contains(name));
  }
  return comparison;
}

std::vector<Batch> read_batches(const Dataset& dataset, std::span<const std::int64_t> positions, const Model& model,
                                int threads) {
  std::vector<Batch> batches;
  for_each_batch(subset_of(dataset, positions), model.graph.inputs, 1, threads, [&](const Batch& batch) {
    // Only the number of samples is needed from here on.
    batches.push_back({batch.feed, std::vector<Sample>(batch.samples.size()), batch.rows});
  });
  return batches;
}

References run_references(const Testbed& testbed, const Model& float_model, std::vector<Batch> batches) {
  const OrtSession session(float_model, testbed.runtime);
  std::vector<TensorMap> results(batches.size());
  for_each_in_parallel(std::ssize(batches), testbed.threads, [&](std::int64_t batch, int) {
    const TensorMap outputs = session.run(batches[batch].feed);
    // Copies, because the runtime's tensors would keep its whole arena alive.
    for (const std::string& name : testbed.judged) results[batch][name] = outputs.at(name).clone();
  });
  return {std::move(batches), std::move(results)};
}

Comparison measure(const Testbed& testbed, const References& references, const Model& model) {
  const OrtSession session(model, testbed.runtime);
  std::vector<Comparison> parts(references.batches.size());
  for_each_in_parallel(std::ssize(parts), testbed.threads, [&](std::int64_t position, int) {
    const Batch& batch = references.batches[position];
    parts[position] = testbed.compare(batch, references.results[position], session.run(batch.feed));
  });
  Comparison total;
  for (const Comparison& part : parts) total.merge(part);
  return total;
}

}  // namespace octile
