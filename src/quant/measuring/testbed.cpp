#include "quant/measuring/testbed.h"

#include <mutex>

#include "engine/devices.h"
#include "quant/statistics/sample_sets.h"

namespace octile {

Comparison Testbed::compare(const Batch& batch, const TensorMap& reference, const TensorMap& actual) const {
  Comparison comparison(background);
  for (const std::string& name : judged) {
    const Tensor expected = counted_part(reference.at(name), batch, pad_mask);
    const Tensor values = counted_part(actual.at(name), batch, pad_mask);
    comparison.add(name, expected, values, probabilities.contains(name));
    if (class_scores.contains(name) && values.shape().size() == 2 && values.shape() == expected.shape())
      comparison.add_class_scores(expected, values);
  }
  return comparison;
}

Session open_untuned(Model model, EngineOptions engine) {
  const std::shared_ptr<Backend> backend = open_backend(engine);
  backend->stop_tuning();
  engine.threads = 1;  // Now only ONNX Runtime's, which orders its sums by their number.
  return {std::move(model), engine, backend, {}};
}

Runnable share_session(std::shared_ptr<Session> session) {
  return [session = std::move(session), mutex = std::make_shared<std::mutex>()](const TensorMap& feed) {
    const std::scoped_lock lock(*mutex);
    return session->run(feed);
  };
}

Runnable share_untuned(Model model, const EngineOptions& engine) {
  return share_session(std::make_shared<Session>(open_untuned(std::move(model), engine)));
}

Runnable open_exact(const Testbed& testbed, const Model& model) {
  if (testbed.floats_on_gpu) return share_untuned(model, in_fp32(testbed.engine));
  OrtOptions options = testbed.runtime;
  options.arena = false;
  return [session = std::make_shared<const OrtSession>(model, options)](const TensorMap& feed) {
    return session->run(feed);
  };
}

}  // namespace octile
