#include <algorithm>
#include <array>
#include <numeric>
#include <string_view>

#include "core/error.h"
#include "core/tensors.h"
#include "core/text.h"
#include "data/numpy.h"

namespace octile {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct TypeCode {
  std::string_view code;
  DataType type;
};
constexpr std::array<TypeCode, 12> kTypeCodes{{{"f4", DataType::Float32},
                                               {"f8", DataType::Float64},
                                               {"f2", DataType::Float16},
                                               {"b1", DataType::Bool},
                                               {"i1", DataType::Int8},
                                               {"i2", DataType::Int16},
                                               {"i4", DataType::Int32},
                                               {"i8", DataType::Int64},
                                               {"u1", DataType::UInt8},
                                               {"u2", DataType::UInt16},
                                               {"u4", DataType::UInt32},
                                               {"u8", DataType::UInt64}}};

[[noreturn]] void fail_header(const Bytes& bytes) {
  fail_input("Cannot read {}: its NumPy header is damaged. Write it again with numpy.save.", bytes.name);
}

/// The header's dictionary from the value of `key` onwards.
std::string_view value_of(std::string_view key, std::string_view header, const Bytes& bytes) {
  const std::size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) fail_header(bytes);
  return trimmed(header.substr(colon + 1));
}

void parse_type(std::string_view header, Array& array) {
  const std::string_view value = value_of("descr", header, array.bytes);
  const std::string_view description = trimmed(value.substr(0, value.find(',')), "'\" }");
  const auto* const known = std::ranges::find(kTypeCodes, trimmed(description, "<>|="), &TypeCode::code);
  if (known != kTypeCodes.end()) {
    array.type = known->type;
    array.big_endian = description.starts_with('>');
  } else if (description == "|O") {
    fail_input(
        "Cannot read {}: it holds pickled Python objects. Save samples of one shape as one array of numbers, "
        "and samples of different shapes as a folder of .npz files.",
        array.bytes.name);
  } else {
    fail_input("Cannot read {}: its elements are of the NumPy type {}, not plain numbers. Convert them with astype.",
               array.bytes.name, value.starts_with('[') ? "of records" : description);
  }
}

Shape parse_shape(std::string_view header, const Bytes& bytes) {
  const std::string_view value = value_of("shape", header, bytes);
  const std::size_t close = value.find(')');
  if (!value.starts_with('(') || close == std::string_view::npos) fail_header(bytes);
  Shape shape;
  for (const std::string& part : split(value.substr(1, close - 1), ',')) {
    const std::string_view digits = trimmed(part, " L");  // Python 2 wrote 3L.
    if (digits.empty()) continue;
    shape.push_back(parse_integer(digits).value_or(-1));
    if (shape.back() < 0) fail_header(bytes);
  }
  return shape;
}

Array from_fortran_order(Array array) {
  std::ranges::reverse(array.shape);
  std::vector<std::int64_t> order(array.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  return array_of(transposed(read_whole(array), order), array.bytes.name);
}

}  // namespace

bool looks_like_npy(std::string_view start) { return start.starts_with(kMagic); }

Array open_npy(const Bytes& bytes) {
  constexpr std::int64_t kLongestHeader = 1 << 16;
  const std::string start = read_text(bytes, 0, 12);
  if (!looks_like_npy(start)) {
    fail_input("Cannot read {}: it is {}. Write it with numpy.save.", bytes.name,
               start.empty() ? "empty" : "not a NumPy array");
  }
  if (start.size() < 12) fail_truncated(bytes.name);
  const int length_bytes = start[6] == 1 ? 2 : 4;
  std::int64_t length = 0;
  for (int i = 0; i < length_bytes; ++i) length |= std::int64_t{static_cast<std::uint8_t>(start[8 + i])} << (8 * i);
  if (length > kLongestHeader) fail_header(bytes);
  const std::string header = read_text(bytes, 8 + length_bytes, length);
  if (std::ssize(header) < length) fail_truncated(bytes.name);

  Array array{.bytes = bytes, .offset = 8 + length_bytes + length};
  parse_type(header, array);
  array.shape = parse_shape(header, bytes);
  array = checked(array);
  return value_of("fortran_order", header, bytes).starts_with("True") ? from_fortran_order(array) : array;
}

std::string npy_header(DataType type, const Shape& shape) {
  const auto* const known = std::ranges::find(kTypeCodes, type, &TypeCode::type);
  if (known == kTypeCodes.end()) {
    fail_input("Cannot write {} values: NumPy has no such type. Add a Cast to the model's output.", type_name(type));
  }
  std::string sizes;
  for (const std::int64_t size : shape) sizes += formatted("{}, ", size);
  std::string text = formatted("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                               element_size(type) == 1 ? '|' : '<', known->code, sizes);
  constexpr std::int64_t kPreambleBytes = 10;
  constexpr std::int64_t kAlignment = 64;
  text.resize(round_up(kPreambleBytes + std::ssize(text) + 1, kAlignment) - kPreambleBytes, ' ');
  text.back() = '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size() & 0xff),
                                       static_cast<char>(text.size() >> 8)};
  return std::string(kMagic) + version_and_length + text;
}

}  // namespace octile
