#include "train/torch/gpu.h"

namespace octile::train {

std::string open_gpu(int /*number*/) { return ""; }

std::function<void()> capture(const std::function<void()>& work) { return work; }

}  // namespace octile::train
