#pragma once

// LibTorch's tensors, data loaders and sequential modules for octile/calibrator.h. Header-only, so that it works with
// whichever LibTorch the program has.

#include <torch/data/example.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "octile/calibrator.h"

namespace octile {
namespace detail {

constexpr std::array<std::pair<DataType, c10::ScalarType>, 9> kTorchTypes{{
    {DataType::Float32, c10::kFloat},
    {DataType::Float16, c10::kHalf},
    {DataType::BFloat16, c10::kBFloat16},
    {DataType::Float64, c10::kDouble},
    {DataType::UInt8, c10::kByte},
    {DataType::Int8, c10::kChar},
    {DataType::Int32, c10::kInt},
    {DataType::Int64, c10::kLong},
    {DataType::Bool, c10::kBool},
}};

[[noreturn]] inline void refuse(const std::string& message) { throw Error(Error::Kind::BadInput, message); }

}  // namespace detail

/// Shares the elements of a contiguous CPU tensor, and copies those of any other.
inline Tensor from_torch(const torch::Tensor& tensor) {
  for (const auto& [type, torch_type] : detail::kTorchTypes) {
    if (torch_type != tensor.scalar_type()) continue;
    const auto dense = std::make_shared<torch::Tensor>(tensor.detach().cpu().contiguous());
    return {type, dense->sizes().vec(), std::shared_ptr<void>(dense, dense->data_ptr())};
  }
  detail::refuse("Cannot take a " + tensor.toString() + " tensor. Convert it to float.");
}

/// A copy, on the CPU.
inline torch::Tensor to_torch(const Tensor& tensor) {
  for (const auto& [type, torch_type] : detail::kTorchTypes) {
    if (type != tensor.type()) continue;
    torch::Tensor copy = torch::empty(tensor.shape(), torch_type);
    if (tensor.size() > 0) std::memcpy(copy.data_ptr(), tensor.data(), tensor.byte_size());
    return copy;
  }
  detail::refuse("LibTorch has no type for this tensor. Cast it in the model.");
}

template <>
struct BatchOf<torch::Tensor> {
  static std::vector<Tensor> inputs(const torch::Tensor& batch) { return {from_torch(batch)}; }
};

/// One tensor for each input.
template <>
struct BatchOf<std::vector<torch::Tensor>> {
  static std::vector<Tensor> inputs(const std::vector<torch::Tensor>& batch) {
    std::vector<Tensor> tensors(batch.size());
    std::ranges::transform(batch, tensors.begin(), from_torch);
    return tensors;
  }
};

/// What a data loader gives after the Stack transform,
template <typename Data, typename Label>
struct BatchOf<torch::data::Example<Data, Label>> {
  static std::vector<Tensor> inputs(const torch::data::Example<Data, Label>& batch) {
    return BatchOf<Data>::inputs(batch.data);
  }
};

/// and without it.
template <typename Label>
struct BatchOf<std::vector<torch::data::Example<torch::Tensor, Label>>> {
  static std::vector<Tensor> inputs(const std::vector<torch::data::Example<torch::Tensor, Label>>& examples) {
    std::vector<torch::Tensor> rows;
    rows.reserve(examples.size());
    for (const auto& example : examples) rows.push_back(example.data);
    return {from_torch(torch::stack(rows))};
  }
};

/// An engine that is called like a module, with tensors in the model's own types whatever it computes in. They pass
/// through host memory, and results go to the device of the first input; `Engine::enqueue` avoids those copies.
class CompiledModule {
 public:
  explicit CompiledModule(Engine engine) : engine_(std::move(engine)) {}

  /// Inputs and outputs are in the model's order.
  std::vector<torch::Tensor> forward(const std::vector<torch::Tensor>& inputs) {
    if (inputs.size() != engine_.inputs().size() || inputs.empty()) {
      detail::refuse("The model takes " + std::to_string(engine_.inputs().size()) +
                     " inputs. Give one tensor for each.");
    }
    TensorMap feed;
    for (std::size_t i = 0; i < inputs.size(); ++i) feed[engine_.inputs()[i].name] = from_torch(inputs[i]);
    const TensorMap results = engine_.run(feed);
    std::vector<torch::Tensor> outputs;
    for (const TensorSpec& output : engine_.outputs()) {
      outputs.push_back(to_torch(results.at(output.name)).to(inputs.front().device()));
    }
    return outputs;
  }

  /// The first output of a model with one input.
  torch::Tensor forward(const torch::Tensor& input) { return forward(std::vector{input}).front(); }

  [[nodiscard]] Engine& engine() { return engine_; }

 private:
  Engine engine_;
};

namespace detail {

inline Shape sizes_of(const torch::ExpandingArray<2>& sizes) { return {sizes->begin(), sizes->end()}; }
inline Shape pads_of(const torch::ExpandingArray<2>& pads) { return {(*pads)[0], (*pads)[1], (*pads)[0], (*pads)[1]}; }

inline std::vector<Tensor> copies_of(std::initializer_list<torch::Tensor> parameters) {
  std::vector<Tensor> copies;
  for (const torch::Tensor& parameter : parameters) {
    if (parameter.defined()) copies.push_back(from_torch(parameter.to(c10::kFloat)).clone());
  }
  return copies;
}

inline ChainedLayer layer_for(const torch::nn::Conv2dImpl& conv) {
  const auto& options = conv.options;
  const auto* padding = std::get_if<torch::ExpandingArray<2>>(&options.padding());
  if (!padding || !std::holds_alternative<torch::enumtype::kZeros>(options.padding_mode())) {
    refuse("Cannot compile a Conv2d unless it is padded with a given number of zeros. Export the model to ONNX.");
  }
  return {"Conv",
          copies_of({conv.weight, conv.bias}),
          {{"strides", sizes_of(options.stride())},
           {"dilations", sizes_of(options.dilation())},
           {"pads", pads_of(*padding)},
           {"group", options.groups()}}};
}

inline ChainedLayer layer_for(const torch::nn::BatchNorm2dImpl& norm) {
  if (!norm.running_mean.defined()) refuse("Cannot compile a BatchNorm2d that tracks no statistics. Turn tracking on.");
  const torch::Tensor gain = norm.weight.defined() ? norm.weight : torch::ones_like(norm.running_mean);
  const torch::Tensor bias = norm.bias.defined() ? norm.bias : torch::zeros_like(norm.running_mean);
  return {"BatchNormalization",
          copies_of({gain, bias, norm.running_mean, norm.running_var}),
          {{"epsilon", static_cast<float>(norm.options.eps())}}};
}

inline ChainedLayer layer_for(const torch::nn::MaxPool2dImpl& pool) {
  const auto& options = pool.options;
  return {"MaxPool",
          {},
          {{"kernel_shape", sizes_of(options.kernel_size())},
           {"strides", sizes_of(options.stride())},
           {"dilations", sizes_of(options.dilation())},
           {"pads", pads_of(options.padding())},
           {"ceil_mode", std::int64_t{options.ceil_mode() ? 1 : 0}}}};
}

inline ChainedLayer layer_for(const torch::nn::Module& module) {
  namespace nn = torch::nn;
  if (const auto* conv = module.as<nn::Conv2d>()) return layer_for(*conv);
  if (const auto* norm = module.as<nn::BatchNorm2d>()) return layer_for(*norm);
  if (const auto* pool = module.as<nn::MaxPool2d>()) return layer_for(*pool);
  if (module.as<nn::ReLU>()) return {"Relu", {}, {}};
  if (module.as<nn::Dropout>() || module.as<nn::Dropout2d>() || module.as<nn::Identity>()) return {"Identity", {}, {}};
  if (const auto* linear = module.as<nn::Linear>()) {
    return {"Gemm", copies_of({linear->weight, linear->bias}), {{"transB", std::int64_t{1}}}};
  }
  if (const auto* flatten = module.as<nn::Flatten>()) {
    if (flatten->options.start_dim() == 1 && flatten->options.end_dim() == -1) return {"Flatten", {}, {}};
  }
  if (const auto* pool = module.as<nn::AdaptiveAvgPool2d>()) {
    const auto& size = *pool->options.output_size();
    if (size[0] == 1 && size[1] == 1) return {"GlobalAveragePool", {}, {}};
  }
  refuse("Cannot compile this " + module.name() + " from C++. Export the model to ONNX, and compile the file.");
}

}  // namespace detail

/// Compiles, as in evaluation mode, a sequence of Conv2d, BatchNorm2d, ReLU, MaxPool2d, AdaptiveAvgPool2d(1), Flatten,
/// Dropout and Linear. Any other network goes through an ONNX file: `CompiledModule(compile(file, settings))`.
inline CompiledModule compile(const torch::nn::Sequential& network, const CompileSettings& settings) {
  std::vector<ChainedLayer> layers;
  for (const auto& module : network->children()) layers.push_back(detail::layer_for(*module));
  return CompiledModule(compile(layers, settings));
}

}  // namespace octile
