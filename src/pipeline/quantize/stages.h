#pragma once

// The stages of the quantize job, in order. Each makes a new value from earlier ones, and changes none of them. Of
// several processes each does them all.

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "graph/defaults.h"
#include "pipeline/quantize/candidate.h"

namespace octile {

/// Refuses options that do not go together and outputs that cannot be written. It does no long work.
Request parse_request(const std::filesystem::path& model, const std::filesystem::path& output,
                      const QuantizeOptions& options, std::optional<Imitation> imitation = {});

/// As the Plan had it, or else as the data feeds it.
FedModel read_float_model(const Request& request);

/// The whole job for a decoder whose samples are not its inputs but tokens, or what its encoder takes.
QuantizeResult quantize_decoder(Request request, Model decoder);

/// Reads the samples, and refuses goals that they do not allow.
Workbench prepare(const Request& request, FedModel loaded);

/// For a request that packs weights, in place of all the stages up to `with_records`.
Candidate packed_candidate(const Request& request, const Workbench& bench);

/// From statistics, a Plan or a calibration cache.
Candidate first_candidate(const Request& request, const Workbench& bench);

/// Tries the methods that choose grids and roundings, with every layer in INT8 that can be.
Candidate refine_grids(const Request& request, const Workbench& bench, Candidate candidate);

/// If `best` is poor, starts again from `first` with 16-bit activations, where the weights' errors show and can be
/// refined. Then as few nodes keep them as reach the aim, or come close to what all of them give.
Candidate try_wide_activations(const Request& request, const Workbench& bench, const Candidate& first, Candidate best);

/// Where an output is poor or has collapsed: rounds weights better, and takes layers to 16 bits or float. `first` has
/// the statistics of all samples.
Candidate meet_default_goals(const Request& request, const Workbench& bench, const Candidate& first,
                             Candidate candidate);

/// Tries the methods that fit each layer to what the layers before it now compute.
Candidate refine_weights(const Request& request, const Workbench& bench, Candidate candidate);

/// The last five in turn.
Candidate search(const Request& request, const Workbench& bench);

/// Stores embedding tables in 8 bits, as far as that does no harm.
Candidate choose_tables(const Request& request, const Workbench& bench, Candidate candidate);

/// Keeps in float the layers that are slower in INT8 and those that a budget needs, if the user asked for either.
Candidate meet_users_goals(const Request& request, const Workbench& bench, Candidate candidate);

/// Has the Plan remember all else that shapes the file or tells how to use it.
Candidate with_records(const Request& request, const Workbench& bench, Candidate candidate);

struct Verdict {
  QuantizeResult result;             ///< All but the files.
  std::vector<LayerReport> kernels;  ///< What the engine ran,
  KernelChoices kernel_choices;      ///< so that it need not be tuned again.
};

constexpr const char* kUncheckedWarning = "The model was not checked, because no samples were given. Add --data.";

/// Counts the layers that `plan` quantizes, and lists the others.
void describe_layers(const Plan& plan, QuantizeResult& result);

/// Measures the model that will be written. Of several processes it returns only when all have got this far.
Verdict check(const Request& request, const Workbench& bench, const Candidate& candidate);

/// Adds files to those that are being written, and remarks to the result. It is given the quantized model.
using WriteMore = std::function<void(const Request&, const Model&, QuantizeResult&)>;

/// The files replace the earlier ones together. A result that failed its check goes beside a good model, not over it.
QuantizeResult publish(const Request& request, const Workbench& bench, const Candidate& candidate,
                       const Verdict& verdict, const WriteMore& write_more = {});

/// Measures the accuracy on the evaluation data and writes the report, as far as the request wants them.
WriteMore reporter(const Workbench& bench, const Candidate& candidate, const Verdict& verdict);

/// What the target's own writer is given.
TargetExport export_of(const Request& request, const Workbench& bench, const Candidate& candidate,
                       const Model& float_model, const Model& quantized);

}  // namespace octile
