// relay.py runs in a child process, so that no LibTorch or MPI is loaded into this one. A request is a letter, a length
// and so many bytes. A reply is + for success, - for failure or ? for a missing library, then a count, then each part
// after its length.

#include "cluster/relay.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "core/child.h"
#include "core/error.h"
#include "core/plugin.h"

namespace octile {
namespace {

struct RelayReply {
  char kind = '-';
  std::vector<std::string> parts{"its helper in Python has ended"};
};

class Relay final : public Collective {
 public:
  Relay(const Launch& launch, const std::string& script) : rank_(launch.rank) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      fail_machine("Cannot join the other processes: {}.", std::strerror(errno));
    socket_ = ends[0];
    const char* python = std::getenv("OCTILE_PYTHON");
    // The descriptor keeps its number: a fixed one could be that through which the launcher speaks to MPI.
    child_.emplace(
        std::vector<std::string>{"/usr/bin/env", python ? python : "python3", script,
                                 launch.transport == Launch::Transport::Mpi ? "mpi4py" : "torch",
                                 std::to_string(ends[1]), std::to_string(launch.rank), std::to_string(launch.size),
                                 std::to_string(launch.port), launch.serves ? "1" : "0", "--host=" + launch.host,
                                 "--attempt=" + launch.attempt},
        std::vector<Redirection>{{STDERR_FILENO, STDOUT_FILENO}, {ends[1], ends[1]}});
    ::close(ends[1]);
  }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() override { finish('l', ""); }

  /// Why the library is not to be had, or "" once all processes have met.
  std::string await_others() {
    const RelayReply reply = receive();
    if (reply.kind == '?') return reply.parts.at(0);
    size_ = std::stoi(checked(reply).at(0));
    return "";
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::vector<std::string> all_gather(std::string_view bytes) override {
    send('g', bytes);
    return checked(receive());
  }

  void sum(std::span<float> values) override {
    send('s', {reinterpret_cast<const char*>(values.data()), values.size_bytes()});
    std::string total = checked(receive()).at(0);
    total.resize(values.size_bytes());
    std::ranges::copy(total, reinterpret_cast<char*>(values.data()));
  }

  void abort(int status) noexcept override { finish('a', std::to_string(status)); }

 private:
  static std::vector<std::string> checked(RelayReply reply) {
    if (reply.kind == '+') return std::move(reply.parts);
    fail_machine("Lost the other processes: {}. If this one was meant to work alone, set OCTILE_LAUNCHER=none.",
                 reply.parts.at(0));
  }

  /// A failure shows when the reply is read.
  void send(char kind, std::string_view bytes) const {
    const std::uint64_t length = bytes.size();
    const std::string head = kind + std::string(reinterpret_cast<const char*>(&length), sizeof length);
    for (std::string_view rest : {std::string_view(head), bytes}) {
      while (!rest.empty()) {
        const ssize_t sent = ::send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return;
        rest.remove_prefix(std::max<ssize_t>(sent, 0));
      }
    }
  }

  bool read(void* into, std::size_t count) const {
    for (std::span rest(static_cast<char*>(into), count); !rest.empty();) {
      const ssize_t got = ::read(socket_, rest.data(), rest.size());
      if (got == 0 || (got < 0 && errno != EINTR)) return false;
      rest = rest.subspan(std::max<ssize_t>(got, 0));
    }
    return true;
  }

  [[nodiscard]] RelayReply receive() const {
    RelayReply reply;
    std::uint64_t count = 0;
    if (!read(&reply.kind, 1) || !read(&count, sizeof count)) return {};
    reply.parts.resize(count);
    for (std::string& part : reply.parts) {
      if (!read(&count, sizeof count)) return {};
      part.resize(count);
      if (!read(part.data(), count)) return {};
    }
    return reply;
  }

  void finish(char kind, std::string_view message) {
    if (!child_) return;
    send(kind, message);
    ::close(socket_);
    child_.reset();
  }

  int rank_;
  int size_ = 1;
  int socket_ = -1;
  std::optional<Child> child_;
};

}  // namespace

Joined join_through_python(const Launch& launch) {
  const std::filesystem::path script = find_plugin("../share/octile/relay.py");
  if (script.empty()) return {.lack = "this Octile has no share/octile/relay.py"};
  auto relay = std::make_unique<Relay>(launch, script);
  std::string lack = relay->await_others();
  return {lack.empty() ? std::move(relay) : nullptr, std::move(lack)};
}

}  // namespace octile
