#pragma once

#include <filesystem>

#include "engine/session.h"

namespace octile {

/// Opens an ONNX model or an engine file, told apart by content.
Session open_session(const std::filesystem::path& path, const EngineOptions& options);

/// Writes the model, the float precision and the kernel choices, atomically. docs/formats.md has the layout.
void save_engine(const Session& session, const std::filesystem::path& path);

}  // namespace octile
