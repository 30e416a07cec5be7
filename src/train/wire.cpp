#include "train/wire.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

namespace octile::train {
namespace {

/// The alternatives of an Attribute before the sub-graph.
constexpr std::size_t kPlainAttributes = 7;

/// Repeats `transfer(done)` until `count` bytes have passed.
template <typename Transfer>
void transfer_all(std::size_t count, const Transfer& transfer) {
  for (std::size_t done = 0; done < count;) {
    const ssize_t passed = transfer(done);
    if (passed < 0 && errno == EINTR) continue;
    if (passed <= 0) throw Wire::Closed{};
    done += static_cast<std::size_t>(passed);
  }
}

template <typename Visit>
void with_plain_alternative(std::size_t index, const Visit& visit) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((index == kIndex ? visit(std::integral_constant<std::size_t, kIndex>{}) : void()), ...);
  }(std::make_index_sequence<kPlainAttributes>{});
}

}  // namespace

void Wire::write(const void* bytes, std::size_t count) const {
  transfer_all(count, [&](std::size_t done) {
    return ::send(descriptor_, static_cast<const std::byte*>(bytes) + done, count - done, MSG_NOSIGNAL);
  });
}

void Wire::read(void* bytes, std::size_t count) const {
  transfer_all(count, [&](std::size_t done) {
    return recv(descriptor_, static_cast<std::byte*>(bytes) + done, count - done, 0);
  });
}

void Wire::put(const std::string& text) {
  put(text.size());
  write(text.data(), text.size());
}

void Wire::get(std::string& text) {
  text.resize(receive<std::size_t>());
  read(text.data(), text.size());
}

void Wire::put(const Tensor& tensor) {
  send(tensor.type(), tensor.shape());
  write(tensor.data(), tensor.byte_size());
}

void Wire::get(Tensor& tensor) {
  const auto type = receive<DataType>();
  tensor = Tensor(type, receive<Shape>());
  read(tensor.data(), tensor.byte_size());
}

void Wire::put(const Attribute& attribute) {
  put(attribute.index());
  with_plain_alternative(attribute.index(), [&](auto index) { put(std::get<index>(attribute)); });
}

void Wire::get(Attribute& attribute) {
  with_plain_alternative(receive<std::size_t>(), [&](auto index) { get(attribute.emplace<index>()); });
}

}  // namespace octile::train
