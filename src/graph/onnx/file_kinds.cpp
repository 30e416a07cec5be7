#include "graph/onnx/file_kinds.h"

#include <array>
#include <cstdint>
#include <limits>

namespace octile {
namespace {

struct FileKind {
  std::size_t offset;
  std::string_view magic;
  std::string_view explanation;
};

constexpr std::string_view kPickle = "it is a Python pickle, such as a PyTorch checkpoint. Use torch.onnx.export.";

constexpr std::array kKinds{
    FileKind{0, "version https://git-lfs", "it is a Git LFS pointer. Fetch the real file with 'git lfs pull'."},
    FileKind{0, "/annex/", "it is a git-annex pointer. Fetch the real file with 'git annex get'."},
    FileKind{
        0, "PK\x03\x04",
        "it is a ZIP archive, such as a PyTorch checkpoint or a Keras model. Export it to ONNX (torch.onnx.export, "
        "tf2onnx), or unpack it."},
    FileKind{0, "\x80\x02", kPickle},
    FileKind{0, "\x80\x03", kPickle},
    FileKind{0, "\x80\x04", kPickle},
    FileKind{0, "\x80\x05", kPickle},
    FileKind{0, "\x89HDF", "it is an HDF5 file, such as a Keras model. Convert it with tf2onnx."},
    FileKind{4, "TFL3", "it is a TensorFlow Lite model. Convert it with tf2onnx."},
    FileKind{4, "ORTM", "it is in ONNX Runtime's own format. Give the .onnx file that it was made from."},
    FileKind{0, "GGUF", "it is a GGUF file. Export the original model to ONNX."},
    FileKind{0, "ftrt", "it is a TensorRT engine. Give the .onnx file that it was built from."},
    FileKind{0, "\x93NUMPY", "it is a NumPy array. Give the model's .onnx file."},
    FileKind{0, "\x1f\x8b", "it is compressed with gzip. Unpack it first."},
    FileKind{0, "<", "it is a web page or XML. Download the model's raw .onnx file."},
    FileKind{8, "{\"", "it is a safetensors file, which holds weights but no graph. Export the model to ONNX."},
    FileKind{0, "\x08", "it is truncated or damaged. Copy or export it again."},  // ONNX starts with its IR version.
};

}  // namespace

std::string explain_unreadable_model(std::string_view bytes) {
  if (bytes.empty()) return "it is empty. Copy or export it again.";
  for (const FileKind& kind : kKinds) {
    if (bytes.size() < kind.offset || !bytes.substr(kind.offset).starts_with(kind.magic)) continue;
    if (&kind == &kKinds.back() && bytes.size() > std::numeric_limits<std::int32_t>::max()) {
      return "it is over 2 GB, the most that one ONNX file can hold. Export it with external data.";
    }
    return std::string(kind.explanation);
  }
  return "it is not an ONNX file. Export the model to ONNX first.";
}

}  // namespace octile
