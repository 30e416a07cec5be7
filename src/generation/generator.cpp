#include "octile/generator.h"

#include "generation/decoding.h"
#include "graph/onnx_io.h"

namespace octile {

Generator::Generator(const std::filesystem::path& model, const GeneratorOptions& options)
    : decoding_(std::make_unique<Decoding>(complete_export(load_model(find_decoder_file(model))), options)) {}
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

std::string Generator::device() const { return decoding_->stepper().session().device(); }

std::int64_t Generator::context() const { return decoding_->stepper().context(); }

std::optional<TensorSpec> Generator::source() const {
  const TensorSpec* spec = decoding_->stepper().source_spec();
  return spec ? std::optional(*spec) : std::nullopt;
}

void Generator::start(const std::vector<Prompt>& prompts, const GenerationOptions& options) {
  decoding_->start(prompts, options);
}

std::optional<NewToken> Generator::next() { return decoding_->next(); }

std::vector<Tokens> Generator::generate(const std::vector<Prompt>& prompts, const GenerationOptions& options) {
  start(prompts, options);
  std::vector<Tokens> sequences(prompts.size());
  while (const std::optional<NewToken> made = next()) sequences[made->sequence].push_back(made->token);
  return sequences;
}

}  // namespace octile
