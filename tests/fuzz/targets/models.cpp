// The targets for ONNX models and engine files.

#include <algorithm>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "engine/compiler/compiler.h"
#include "engine/cpu/cpu_backend.h"
#include "engine/engine_file.h"
#include "engine/sized_program.h"
#include "fuzz/targets/inputs.h"
#include "fuzz/targets/targets.h"
#include "graph/fused.h"
#include "graph/onnx_io.h"
#include "graph/qlinear.h"
#include "graph/simplify.h"
#include "support/fixtures.h"
#include "support/reference/reference.h"

namespace octile::fuzz {
namespace {

/// Work in proportion to a tensor's size is no fault, but would slow the fuzzer down.
bool is_quick(const TensorSpec& spec) {
  constexpr std::int64_t kMostElements = 1 << 13;
  return !is_static(spec) || element_count(spec.shape) <= kMostElements;
}

bool is_quick(Model model) {
  infer_shapes(model);
  return std::ranges::all_of(model.graph.specs.values(), [](const TensorSpec* spec) { return is_quick(*spec); });
}

/// Stands in for ONNX Runtime, which is not the code under test. Every element is 1.
TensorMap evaluate_as_ones(Model model) {
  infer_shapes(model);
  TensorMap results;
  for (const TensorSpec& output : model.graph.outputs) {
    const TensorSpec* spec = model.graph.spec(output.name);
    if (!spec || !is_static(*spec) || !is_quick(*spec)) fail_input("The stand-in leaves this node.");
    results[output.name] = cast(Tensor::from(spec->shape, std::vector(element_count(spec->shape), 1.0F)), spec->type);
  }
  return results;
}

void run_on_zeros(compiler::PlacedProgram& placed, const std::optional<std::vector<std::int64_t>>& other,
                  Backend& backend) {
  KernelChoices choices;
  SizedProgram sized(placed);
  const std::unique_ptr<Executable> executable = backend.compile(sized.program(), choices);
  if (other && sized.program().varies) {
    sized.resize(*other);
    executable->resize(1);
  }
  std::vector<Tensor> tensors;
  std::vector<void*> addresses;
  for (const Buffer& buffer : std::span(sized.program().buffers).first(placed.inputs.size() + placed.outputs.size()))
    addresses.push_back(tensors.emplace_back(DataType::UInt8, Shape{buffer.bytes}).data());
  executable->run(addresses, nullptr);
}

std::map<std::string, Shape> input_shapes(const Model& model, std::int64_t dynamic) {
  std::map<std::string, Shape> shapes;
  for (const TensorSpec& spec : model.graph.inputs) std::ranges::replace(shapes[spec.name] = spec.shape, -1, dynamic);
  return shapes;
}

/// Runs at other sizes than the sample's if the program serves them. Returns whether a node fell back.
bool compile_and_run(const Model& model, const SampledModel& sampled, bool allow_fallback) {
  // The same kernels on every machine, so that a seeded run repeats.
  const std::unique_ptr<Backend> backend = cpu::make_backend("portable", 1);
  compiler::WeightCache weights;
  compiler::CompiledModel compiled = compiler::compile(sampled, InputSizes(model.graph.inputs, input_shapes(model, 3)),
                                                       *backend, {.allow_fallback = allow_fallback}, weights);
  for (compiler::Segment& segment : compiled.segments) {
    if (segment.native) run_on_zeros(*segment.native, compiled.inputs.bind(input_shapes(model, 2)), *backend);
  }
  return !compiled.fallbacks.empty();
}

void append_number(std::string& bytes, std::uint64_t number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

/// Follows docs/formats.md.
std::string engine_bytes(const std::vector<std::string_view>& keys_and_values) {
  std::string records;
  std::uint64_t checksum = 0;
  for (const std::string_view text : keys_and_values) {
    append_number(records, text.size());
    records += text;
    checksum = hash_text(text, checksum);
  }
  std::string bytes = "\x89OCTILE\n";
  append_number(bytes, 1);
  append_number(bytes, checksum);
  return bytes + records;
}

}  // namespace

/// Goes through every stage of the engine but ONNX Runtime, as far as the model's tensors are small.
void read_model(std::string_view input, const Folder& folder) {
  if (!std::filesystem::exists(folder / "weights")) put_file(folder / "weights", std::string(256, '\1'));
  Model model = load_model(put_file(folder / "model.onnx", input));
  if (!std::ranges::all_of(model.graph.constants, [](const auto& entry) { return entry.second.size() < 1 << 16; }))
    return;
  serialize_model(model);
  expand_quantized_operators(model);
  expand_fused_operators(model);
  simplify(model, evaluate_as_ones);
  const SampledModel sampled = sample_model(model, input_shapes(model, 3), evaluate_as_ones);
  if (!is_quick(sampled.folded) || !compile_and_run(model, sampled, true)) return;
  // Without the fallback the engine also takes the float layers that it would leave to ONNX Runtime.
  read_with_any({[&] { compile_and_run(model, sampled, false); }, [] {}});
}

/// A whole file, or the keys and values of one.
void read_engine(std::string_view input, const Folder& /*folder*/) {
  const std::string bytes = is_engine_file(input) ? std::string(input) : engine_bytes(parts_of(input));
  serialize_model(parse_engine_file(bytes, "fuzz.engine").model);
}

Seeds engine_seeds(const Folder& /*folder*/) {
  const std::string model = testing::onnx_from_text(
      "(float[N,2] x, float[2,2] table, bool[3] mask) => (float y, bool z) { y = MatMul(x, table)  z = Not(mask) }");
  const std::string records = from_parts({"model", model, "weights:table", "sixteen bytes...", "weights:mask", "abc",
                                          "float", "fp16", "kernel:problem", "choice", "later", ""});
  return {records, engine_bytes(parts_of(records))};
}

std::optional<std::string> mutate_engine(std::string_view input, std::uint32_t seed) {
  const std::vector<std::string_view> views = parts_of(input, 2);
  const std::optional<std::string> model = seed % 2 == 0 ? mutate_model(views[1], seed / 2) : std::nullopt;
  if (!model) return std::nullopt;
  std::vector<std::string> parts(views.begin(), views.end());
  parts[1] = *model;
  return from_parts(parts);
}

}  // namespace octile::fuzz
