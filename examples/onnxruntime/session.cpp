// Usage: session LIBOCTILE_ORT.so MODEL.onnx
// Runs a model with one FP32 input, on zeros, in ONNX Runtime with Octile's provider.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <string_view>
#include <unordered_map>
#include <vector>

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("Give the provider's library and a model.");
  Ort::Env env;
  env.RegisterExecutionProviderLibrary("OctileExecutionProvider", arguments[1]);
  std::vector<Ort::ConstEpDevice> devices = env.GetEpDevices();
  std::erase_if(devices,
                [](const auto& device) { return device.EpName() != std::string_view("OctileExecutionProvider"); });
  Ort::SessionOptions options;
  options.AppendExecutionProvider_V2(env, devices,
                                     std::unordered_map<std::string, std::string>{{"report", "nodes.json"}});
  options.AddConfigEntry("optimization.disable_specified_optimizers", "WeightBiasQuantization");
  Ort::Session session(env, arguments[2], options);

  std::vector<std::int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::ranges::replace(shape, -1, 1);
  Ort::Value input = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::fill_n(input.GetTensorMutableData<float>(), input.GetTensorTypeAndShapeInfo().GetElementCount(), 0.0F);
  Ort::IoBinding binding(session);
  binding.BindInput(session.GetInputNames().front().c_str(), input);
  binding.BindOutput(session.GetOutputNames().front().c_str(), input.GetTensorMemoryInfo());
  session.Run(Ort::RunOptions(), binding);
  std::cout << *binding.GetOutputValues().front().GetTensorData<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
