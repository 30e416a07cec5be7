#include "engine/kernels/test_program.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/tensors.h"

namespace octile::testing {
namespace {

/// A NaN in both float types, and a non-zero level in both 8-bit ones.
constexpr std::uint8_t kInputPoison = 0xFF;
constexpr std::uint8_t kOutputPoison = 0x7B;
constexpr std::int64_t kGuardBytes = 256;

Grid grid_of(const Form& form) {
  if (!has_levels(form.type)) return {};
  return {.scale = form.scale > 0 ? form.scale : (form.type == DataType::Int8 ? 0.0237193F : 0.0191371F),
          .zero_point = form.zero_point};
}

/// One step of an 8-bit grid or of Float16, and for floats the error of adding up values as large as the largest.
double tolerance(DataType type, double expected, double sum_error) {
  if (is_8bit(type)) return 1;
  if (type == DataType::Float8E4M3) return std::max(std::abs(expected) / 7, 0x1p-9) + sum_error;
  constexpr double kSubnormalHalfStep = 0x1p-24;
  if (type == DataType::Float16) return std::max(1e-3 * std::abs(expected), kSubnormalHalfStep) + sum_error;
  return 1e-5 * std::abs(expected) + sum_error;
}

std::string value_faults(const Operand& output, const Memory& expected_memory, const Memory& actual_memory, bool exact,
                         double allowed) {
  const std::vector<double> expected = read_stored(output, expected_memory);
  const std::vector<double> actual = read_stored(output, actual_memory);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);

  std::size_t unequal = 0;
  std::size_t wrong = 0;
  std::string examples;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (expected[i] == actual[i] || (std::isnan(expected[i]) && std::isnan(actual[i]))) continue;
    ++unequal;
    const double error = std::abs(expected[i] - actual[i]);
    if (!exact && std::isfinite(error) && error <= tolerance(output.type, expected[i], allowed * largest)) continue;
    if (++wrong <= 4) examples += formatted(" [{}] is {}, not {};", i, actual[i], expected[i]);
  }
  const std::string name = formatted("{} output {}", type_name(output.type), shape_text(output.shape));
  if (wrong > 0) return formatted("{}: {} of {} are wrong:{}\n", name, wrong, expected.size(), examples);
  if (has_levels(output.type) && unequal > std::max<std::size_t>(1, expected.size() / (allowed > 1e-5 ? 20 : 1000))) {
    return formatted("{}: {} of {} are one step off\n", name, unequal, expected.size());
  }
  return {};
}

std::string stray_writes(Operand output, std::vector<std::uint8_t> bytes) {
  if (output.owns_gaps) output.shape[1] = output.strides[3];
  const std::int64_t size = element_size(output.type);
  for (const std::int64_t at : element_positions(output)) std::fill_n(&bytes[at * size], size, kOutputPoison);
  const auto stray = std::ranges::find_if(bytes, [](std::uint8_t byte) { return byte != kOutputPoison; });
  if (stray == bytes.end()) return {};
  return formatted("byte {} was written, but is outside the {} output\n", stray - bytes.begin(),
                   shape_text(output.shape));
}

/// The buffers in the order that a Program wants: inputs, outputs, the rest.
std::vector<int> program_order(const std::vector<Buffer>& buffers) {
  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int buffer) { return buffers[buffer].kind; });
  return order;
}

Program assemble(const std::vector<Buffer>& buffers, const std::vector<Step>& steps, const Memory& memory) {
  const std::vector<int> order = program_order(buffers);
  Program program{.steps = steps};
  for (const int index : order) {
    Buffer& buffer = program.buffers.emplace_back(buffers[index]);
    if (buffer.kind != Buffer::Kind::Constant) continue;
    buffer.value =
        Tensor::copy_of(DataType::UInt8, {buffer.bytes}, std::as_bytes(std::span(memory[index]).first(buffer.bytes)));
  }
  for (Step& step : program.steps) {
    for (auto* operands : {&step.inputs, &step.outputs}) {
      for (Operand& operand : *operands) {
        operand.buffer = static_cast<int>(std::ranges::find(order, operand.buffer) - order.begin());
      }
    }
  }
  return program;
}

}  // namespace

Form channels_last(Form form, std::int64_t channels) {
  form.order = {0, 2, 3, 1};
  if (form.pitch == 0) form.pitch = round_up(form.offset + channels, 16 / element_size(form.type));
  return form;
}

Operand broadcast(Operand operand, const Shape& shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (operand.shape[axis] != shape[axis]) operand.strides[axis] = 0;
  }
  operand.shape = shape;
  return operand;
}

Operand TestProgram::place(Buffer::Kind kind, const Shape& shape, const Form& form) {
  Operand operand{.tensor = formatted("t{}", buffers_.size()),
                  .type = form.type,
                  .shape = shape,
                  .grid = grid_of(form),
                  .buffer = static_cast<int>(buffers_.size()),
                  .offset = form.offset,
                  .strides = Shape(shape.size()),
                  .owns_gaps = form.owns_gaps};
  std::int64_t elements = 1;
  for (std::size_t depth = shape.size(); depth-- > 0;) {
    const std::size_t axis = form.order.empty() ? depth : form.order[depth];
    operand.strides[axis] = elements;
    elements *= shape[axis];
    if (depth + 1 == shape.size()) elements = std::max(elements, form.pitch);
  }
  const std::int64_t bytes = std::max(elements, element_positions(operand).back() + 1) * element_size(form.type);
  buffers_.push_back({.kind = kind, .bytes = bytes});

  // A dense input has no slack, like a caller's, so that sanitizers catch a read past its end. One with gaps stands
  // for a scratch buffer.
  if (kind == Buffer::Kind::Output) {
    memory_.emplace_back(bytes + kGuardBytes, kOutputPoison);
  } else {
    memory_.emplace_back(bytes + (elements == element_count(shape) ? 0 : kBufferSlack), kInputPoison);
  }
  return operand;
}

void TestProgram::randomize(const Operand& operand, double low, double high) {
  if (is_8bit(operand.type)) {
    low = operand.type == DataType::Int8 ? -128.5 : -0.5;
    high = low + 256;
  } else if (operand.type == DataType::Float8E4M3) {
    low = -200;
    high = 200;
  }
  std::vector<double> values(element_count(operand.shape));
  for (double& value : values) value = uniform(low, high);
  write_stored(operand, values, memory_);
}

Operand TestProgram::input(const Shape& shape, const Form& form, double low, double high) {
  Operand operand = place(Buffer::Kind::Input, shape, form);
  randomize(operand, low, high);
  return operand;
}

Operand TestProgram::constant(const Shape& shape, const Form& form) {
  Operand operand = input(shape, form);
  buffers_.back().kind = Buffer::Kind::Constant;
  return operand;
}

Operand TestProgram::output(const Shape& shape, const Form& form) {
  return outputs_.emplace_back(place(Buffer::Kind::Output, shape, form));
}

Operand TestProgram::scratch(const Shape& shape, const Form& form) { return place(Buffer::Kind::Scratch, shape, form); }

void TestProgram::fill(const Operand& operand, const std::vector<double>& pattern) {
  std::vector<double> values(element_count(operand.shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = pattern[i % pattern.size()];
  write_stored(operand, values, memory_);
}

void TestProgram::add(Operation operation, std::vector<Operand> inputs, std::vector<Operand> outputs) {
  const std::string name = formatted("step{}", steps_.size());
  steps_.push_back({name, {name}, std::move(operation), std::move(inputs), std::move(outputs)});
}

void TestProgram::add_gains() {
  Step& step = steps_.back();
  step.gains.resize(step.outputs[0].shape[1]);
  for (float& gain : step.gains) gain = static_cast<float>(std::exp2(uniform(-2, 2)));
}

double TestProgram::uniform(double low, double high) {
  return low + (high - low) * std::ldexp(static_cast<double>(random_()), -32);
}

std::string TestProgram::faults_on(std::span<const std::unique_ptr<Backend>> backends) const {
  Memory expected = memory_;
  for (const Step& step : steps_) run_oracle(step, expected);
  std::string faults;
  for (const std::unique_ptr<Backend>& backend : backends) faults += faults_on(*backend, expected);
  return faults;
}

std::string TestProgram::faults_on(Backend& backend, const Memory& expected) const {
  KernelChoices choices;
  const Program program = assemble(buffers_, steps_, memory_);
  const std::unique_ptr<Executable> executable = backend.compile(program, choices);
  std::vector<int> io_buffers = program_order(buffers_);
  std::erase_if(io_buffers, [&](int buffer) { return buffers_[buffer].kind > Buffer::Kind::Output; });
  std::vector<std::shared_ptr<void>> blocks;
  std::vector<void*> io;
  io.reserve(io_buffers.size());
  for (const int buffer : io_buffers) io.push_back(blocks.emplace_back(backend.allocate(memory_[buffer].size())).get());

  // The second run replays what the first recorded, over the working memory that the first left behind.
  std::string faults;
  for (int run = 0; run < 2 && faults.empty(); ++run) {
    Memory actual = memory_;
    for (std::size_t i = 0; i < io.size(); ++i) {
      backend.upload(io[i], actual[io_buffers[i]].data(), actual[io_buffers[i]].size());
    }
    executable->run(io, nullptr);
    for (std::size_t i = 0; i < io.size(); ++i) {
      const int buffer = io_buffers[i];
      backend.download(actual[buffer].data(), io[i], actual[buffer].size());
      if (buffers_[buffer].kind == Buffer::Kind::Input && actual[buffer] != memory_[buffer]) {
        faults += "an input was written\n";
      }
    }
    for (const Operand& output : outputs_) {
      faults += value_faults(output, expected, actual, exact_, error_) + stray_writes(output, actual[output.buffer]);
    }
  }
  if (faults.empty()) return faults;
  for (const KernelInfo& kernel : executable->kernels()) faults += formatted("kernel: {}\n", kernel.name);
  return faults;
}

}  // namespace octile::testing
