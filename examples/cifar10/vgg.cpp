// Trains a VGG-style network on CIFAR-10 in LibTorch, calibrates it from a data loader, and runs it in INT8.

#include <torch/data/dataloader.h>
#include <torch/data/datasets.h>
#include <torch/data/transforms.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numbers>

#include "octile/torch.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kBatch = 32;
constexpr std::int64_t kCalibrationImages = 512;
constexpr std::int64_t kRecordBytes = 1 + 3 * 32 * 32;

/// Each record is a label byte, then the red, green and blue planes.
torch::Tensor read_records(const std::vector<std::string>& files) {
  std::vector<torch::Tensor> parts;
  for (const std::string& file : files) {
    const auto size = static_cast<std::int64_t>(std::filesystem::file_size(file));
    parts.push_back(torch::empty({size}, torch::kUInt8));
    const bool read =
        std::ifstream(file, std::ios::binary).read(static_cast<char*>(parts.back().data_ptr()), size).good();
    if (!read || size == 0 || size % kRecordBytes != 0)
      throw std::runtime_error(file + " is not a CIFAR-10 binary file");
  }
  return torch::cat(parts).view({-1, kRecordBytes});
}

class Cifar10 : public torch::data::datasets::Dataset<Cifar10> {
 public:
  explicit Cifar10(torch::Tensor records) : records_(std::move(records)) {}

  torch::data::Example<> get(std::size_t index) override {
    const torch::Tensor record = records_[static_cast<std::int64_t>(index)];
    return {(record.slice(0, 1).view({3, 32, 32}) / 255.0 - 0.5) / 0.25, record[0].to(torch::kLong)};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return records_.size(0); }

 private:
  torch::Tensor records_;
};

auto shuffled_batches(const torch::Tensor& records) {
  return torch::data::make_data_loader(Cifar10(records).map(torch::data::transforms::Stack<>()), kBatch);
}

nn::Sequential make_vgg() {
  nn::Sequential network;
  std::int64_t channels = 3;
  for (const std::int64_t width : {16, 32, 64}) {
    for (int i = 0; i < 2; ++i) {
      network->push_back(
          nn::Conv2d(nn::Conv2dOptions(std::exchange(channels, width), width, 3).padding(1).bias(false)));
      network->push_back(nn::BatchNorm2d(width));
      network->push_back(nn::ReLU());
    }
    network->push_back(nn::MaxPool2d(2));
  }
  network->push_back(nn::Flatten());
  network->push_back(nn::Dropout(0.3));
  network->push_back(nn::Linear(channels * 4 * 4, 10));
  return network;
}

void train(nn::Sequential& network, const torch::Tensor& records, int epochs) {
  torch::optim::Adam optimizer(network->parameters());
  const auto batches = shuffled_batches(records);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    optimizer.param_groups().front().options().set_lr(1e-3 * (1 + std::cos(std::numbers::pi * epoch / epochs)));
    double total = 0;
    for (const auto& batch : *batches) {
      const torch::Tensor images = torch::rand({}).item<float>() < 0.5F ? batch.data.flip(3) : batch.data;
      const torch::Tensor loss = torch::cross_entropy_loss(network->forward(images), batch.target);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      total += loss.item<double>() * static_cast<double>(images.size(0));
    }
    std::printf("Epoch %d: loss %.3f\n", epoch + 1, total / static_cast<double>(records.size(0)));
  }
  network->eval();
}

void report(const char* name, octile::CompiledModule* module, nn::Sequential& network, const torch::Tensor& records) {
  const torch::NoGradGuard no_gradients;
  double right = 0;
  double signal = 0;
  double noise = 0;
  const auto batches = shuffled_batches(records);
  for (const auto& batch : *batches) {
    const torch::Tensor expected = network->forward(batch.data);
    const torch::Tensor scores = module ? module->forward(batch.data) : expected;
    right += scores.argmax(1).eq(batch.target).sum().item<double>();
    signal += expected.square().sum().item<double>();
    noise += (scores - expected).square().sum().item<double>();
  }
  std::printf("%s: %.1f%% top-1", name, 100 * right / static_cast<double>(records.size(0)));
  if (module) std::printf(", %.1f dB from LibTorch's scores", 10 * std::log10(signal / noise));
  std::puts("");
}

void run(int epochs, const torch::Tensor& test, const torch::Tensor& training) {
  torch::manual_seed(1);
  nn::Sequential network = make_vgg();
  train(network, training, epochs);
  report("LibTorch FP32", nullptr, network, test);

  octile::CompileSettings settings{.input_shapes = {{kBatch, 3, 32, 32}}, .workspace_limit = 1 << 28};
  octile::CompiledModule fp32 = octile::compile(network, settings);
  report("Octile FP32", &fp32, network, test);

  const auto calibrator =
      octile::make_int8_calibrator(shuffled_batches(training.slice(0, 0, kCalibrationImages)), {.cache = "vgg.cache"});
  settings.precision = octile::Precision::Int8;
  settings.calibrator = calibrator.get();
  octile::CompiledModule int8 = octile::compile(network, settings);
  report("Octile INT8", &int8, network, test);
  int8.engine().save("vgg.engine");
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc < 4) throw std::runtime_error("usage: cifar10-example EPOCHS test_batch.bin data_batch_1.bin ...");
    run(std::stoi(argv[1]), read_records({argv[2]}), read_records({argv + 3, argv + argc}));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
