#pragma once

// Which ONNX Runtime the fallback is. A binary links one of two answers: Octile's own copy (own/runtime.cpp), or, in
// the execution provider, that of the program which has loaded it.

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <memory>

namespace octile {

/// It must be called before any other use of ONNX Runtime's interface.
std::shared_ptr<const Ort::Env> open_runtime();

}  // namespace octile
