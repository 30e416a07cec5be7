#include "pipeline/outputs.h"

#include <algorithm>
#include <set>

#include "core/collective.h"
#include "core/error.h"
#include "core/files.h"
#include "data/data_files.h"
#include "graph/model_files.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

void refuse_overwriting_inputs(const std::vector<fs::path>& outputs, const JobInputs& inputs) {
  std::error_code ignored;
  if (std::ranges::none_of(outputs, [&](const fs::path& output) { return fs::exists(output, ignored); })) return;
  refuse_overwriting(outputs, model_files(inputs.model));
  refuse_overwriting(outputs, inputs.engine.operator_libraries);
  refuse_overwriting(outputs, inputs.files);
  for (const DataOptions& data : inputs.data) refuse_overwriting(outputs, data_files(data));
}

}  // namespace

void check_outputs(const std::vector<fs::path>& outputs, const JobInputs& inputs) {
  if (!is_first_rank()) return;
  refuse_overwriting_inputs(outputs, inputs);
  std::set<fs::path> places;
  for (const fs::path& output : outputs) {
    static_cast<void>(AtomicFile(output));
    if (!places.insert(fs::canonical(fs::absolute(output).parent_path()) / output.filename()).second) {
      fail_input("Cannot write '{}': two of the outputs would have that path. Give one of them another.",
                 output.string());
    }
    for (const DataOptions& data : inputs.data) {
      if (!would_be_sample(output, data.path)) continue;
      fail_input("Cannot write '{}': it would be among the samples in '{}'. Choose another output path.",
                 output.string(), data.path.string());
    }
  }
}

std::vector<fs::path> with_external_data(const fs::path& model) { return {model, model.string() + ".data"}; }

}  // namespace octile
