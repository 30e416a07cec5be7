#include "octile/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/error.h"
#include "core/tensors.h"

namespace octile {

Tensor::Tensor(DataType type, Shape shape) : type_(type), shape_(std::move(shape)) {
  if (type == DataType::String) {
    const auto text = std::make_shared<std::vector<std::string>>(size());
    data_ = std::shared_ptr<void>(text, text->data());
    return;
  }
  constexpr std::size_t kAlignment = 64;
  // calloc gets large blocks already zeroed from the system, so untouched pages cost nothing.
  std::size_t space = byte_size() + kAlignment;
  const std::shared_ptr<void> block(std::calloc(space, 1), std::free);
  if (!block) {
    fail_machine("Out of memory for a {} tensor of shape {}. Use a smaller batch.", type_name(type),
                 shape_text(shape_));
  }
  void* start = block.get();
  data_ = std::shared_ptr<void>(block, std::align(kAlignment, byte_size(), start, space));
}

Tensor::Tensor(DataType type, Shape shape, std::shared_ptr<void> data)
    : type_(type), shape_(std::move(shape)), data_(std::move(data)) {}

Tensor Tensor::copy_of(DataType type, Shape shape, std::span<const std::byte> bytes) {
  Tensor tensor(type, std::move(shape));
  if (bytes.size() != tensor.byte_size()) {
    fail_input("A {} tensor of shape {} holds {} bytes, but {} were given.", type_name(type),
               shape_text(tensor.shape()), tensor.byte_size(), bytes.size());
  }
  std::ranges::copy(bytes, static_cast<std::byte*>(tensor.data()));
  return tensor;
}

std::int64_t Tensor::size() const { return type_ == DataType::Unknown ? 0 : element_count(shape_); }

std::size_t Tensor::byte_size() const { return static_cast<std::size_t>(ceil_div(size() * element_bits(type_), 8)); }

Tensor Tensor::clone() const {
  if (type_ != DataType::String) return copy_of(type_, shape_, {static_cast<const std::byte*>(data()), byte_size()});
  Tensor copy(type_, shape_);
  std::copy_n(static_cast<const std::string*>(data()), size(), static_cast<std::string*>(copy.data()));
  return copy;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size()) {
    fail_input("Cannot reshape {} to {}: the sizes differ.", shape_text(shape_), shape_text(shape));
  }
  return {type_, std::move(shape), data_};
}

void Tensor::require_type(DataType wanted) const {
  if (wanted != type_)
    fail_input("The tensor holds {}, not {}. Convert it first.", type_name(type_), type_name(wanted));
}

}  // namespace octile
