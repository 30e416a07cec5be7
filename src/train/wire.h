#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "train/protocol.h"

namespace octile::train {

/// Typed values over a socket between two processes of one machine. Both ends must agree on the types.
class Wire {
 public:
  /// Thrown if the other process has gone.
  struct Closed : std::exception {};

  explicit Wire(int descriptor) : descriptor_(descriptor) {}

  template <typename... Values>
  void send(const Values&... values) {
    (put(values), ...);
  }

  template <typename Value>
  Value receive() {
    Value value{};
    get(value);
    return value;
  }

 private:
  void write(const void* bytes, std::size_t count) const;
  void read(void* bytes, std::size_t count) const;

  void put(const std::string& text);
  void get(std::string& text);
  void put(const Tensor& tensor);
  void get(Tensor& tensor);
  /// Sub-graphs and opaque values arrive as the number 0: the trainer has no operator that takes them.
  void put(const Attribute& attribute);
  void get(Attribute& attribute);

  template <typename T>
  void put(const std::vector<T>& values) {
    put(values.size());
    for (const T& value : values) put(value);
  }
  template <typename T>
  void get(std::vector<T>& values) {
    values.resize(receive<std::size_t>());
    for (T& value : values) get(value);
  }

  template <typename T, typename Order>
  void put(const std::map<std::string, T, Order>& values) {
    put(values.size());
    for (const auto& [key, value] : values) send(key, value);
  }
  template <typename T, typename Order>
  void get(std::map<std::string, T, Order>& values) {
    for (auto count = receive<std::size_t>(); count > 0; --count) get(values[receive<std::string>()]);
  }

  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      write(&value, sizeof value);
    } else {
      std::apply([this](const auto&... each) { this->send(each...); }, fields(value));
    }
  }
  template <typename T>
  void get(T& value) {
    if constexpr (std::is_scalar_v<T>) {
      read(&value, sizeof value);
    } else {
      std::apply([this](auto&... each) { (this->get(each), ...); }, fields(value));
    }
  }

  int descriptor_;
};

}  // namespace octile::train
