// The quantize job: its stages in order.

#include "octile/quantize.h"

#include "pipeline/quantize/decoder_samples.h"
#include "pipeline/quantize/stages.h"

namespace octile {

Candidate search(const Request& request, const Workbench& bench) {
  Candidate first = first_candidate(request, bench);
  // A model that was given as a Plan or a cache must stay as it is.
  if (!request.calibrates()) return first;
  Candidate candidate = refine_grids(request, bench, first);
  candidate = try_wide_activations(request, bench, first, std::move(candidate));
  candidate = meet_default_goals(request, bench, first, std::move(candidate));
  return refine_weights(request, bench, std::move(candidate));
}

QuantizeResult quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options) {
  const Request request = parse_request(model, output, options);
  FedModel loaded = read_float_model(request);
  if (runs_own_steps(request, loaded.model)) return quantize_decoder(request, std::move(loaded.model));
  const Workbench bench = prepare(request, std::move(loaded));
  Candidate candidate = request.packs
                            ? packed_candidate(request, bench)
                            : meet_users_goals(request, bench, choose_tables(request, bench, search(request, bench)));
  candidate = with_records(request, bench, std::move(candidate));
  const Verdict verdict = check(request, bench, candidate);
  return publish(request, bench, candidate, verdict, reporter(bench, candidate, verdict));
}

}  // namespace octile
