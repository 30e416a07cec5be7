// Collectives over torch.distributed's TCPStore, the service through which torchrun's workers find each other. Gloo
// cannot be used from C++: neither PyTorch's wheels nor LibTorch ship its headers.
//
// In each round a process posts one message under a key of its own and reads those of others. The store does not tell
// when a process has died, so each one keeps counting up a key while it lives.

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/collective.h"
#include "octile/error.h"

namespace octile {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kLongestSilence = 120s;
constexpr std::size_t kChunkBytes = 4 << 20;  // The server refuses values over 8 MB.

[[noreturn]] void fail(const std::string& message) { throw Error(Error::Kind::Machine, message); }

/// LibTorch's own errors carry a stack trace.
template <typename Action>
auto translating_errors(const std::string& address, const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    fail("Lost torch.distributed's store at " + address + ": " + error.what_without_backtrace() +
         ". Check MASTER_ADDR and MASTER_PORT, and look for an earlier error from rank 0.");
  }
}

/// The store would listen on every interface, which a job on one machine does not need.
std::optional<int> loopback_socket(const std::string& host, int port) {
  if (host != "127.0.0.1" && host != "localhost") return std::nullopt;
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(static_cast<std::uint16_t>(port)), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  if (socket < 0 || ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    fail("Cannot listen on port " + std::to_string(port) + ": " + std::strerror(errno) + ". Set another MASTER_PORT.");
  }
  return socket;
}

c10d::TCPStoreOptions store_options(const std::string& host, int port, bool serves) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(port);
  options.isServer = serves;
  options.waitWorkers = false;
  options.timeout = kLongestSilence;
  options.useLibUV = false;  // Not every build has it.
  if (serves) options.masterListenFd = loopback_socket(host, port);
  return options;
}

std::string_view bytes_of(std::span<const float> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

class StoreCollective final : public Collective {
 public:
  StoreCollective(int rank, int size, const std::string& host, int port, bool serves, const std::string& attempt)
      : rank_(rank),
        size_(size),
        serves_(serves),
        address_(host + ':' + std::to_string(port)),
        store_(host, store_options(host, port, serves)),
        prefix_("octile/" + attempt + '/') {
    // torchrun's store outlives this program, which a worker may start more than once.
    prefix_ += std::to_string(store_.add(key("starts", rank_), 1)) + '/';
    pulse_ = std::jthread([this](const std::stop_token& stop) { keep_counting(stop); });
  }
  StoreCollective(const StoreCollective&) = delete;
  StoreCollective& operator=(const StoreCollective&) = delete;

  ~StoreCollective() override {
    pulse_ = {};
    try {
      if (!serves_) store_.set(key("left", rank_), std::vector<std::uint8_t>{1});
      for (int rank = 1; serves_ && rank < size_; ++rank) wait_for(key("left", rank), rank);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the work is done, so nothing is lost.
    }
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::vector<std::string> all_gather(std::string_view bytes) override {
    std::vector<std::string> parts(size_);
    in_round([&] {
      post(bytes);
      for (int rank = 0; rank < size_; ++rank) parts[rank] = rank == rank_ ? std::string(bytes) : fetch(rank);
    });
    return parts;
  }

  /// Rank 0 adds, so that the traffic grows with the number of processes and not with its square.
  void sum(std::span<float> values) override {
    in_round([&] {
      if (rank_ != 0) {
        post(bytes_of(values));
        fetch_floats(0, values);
        return;
      }
      std::vector<float> part(values.size());
      for (int rank = 1; rank < size_; ++rank) {
        fetch_floats(rank, part);
        std::ranges::transform(values, part, values.begin(), std::plus{});
      }
      post(bytes_of(values));
    });
  }

  void abort(int /*status*/) noexcept override {
    pulse_ = {};
    try {
      store_.set(key("failed", rank_), std::vector<std::uint8_t>{1});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): without the store, the others fail anyway.
    }
  }

 private:
  [[nodiscard]] std::string key(const std::string& name, int rank) const {
    return prefix_ + name + '/' + std::to_string(rank);
  }
  [[nodiscard]] std::string message_key(int rank) const { return key(std::to_string(round_), rank); }

  void keep_counting(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    try {
      while (!stop.stop_requested()) {
        store_.add(key("pulse", rank_), 1);
        never.wait_for(lock, stop, 1s, [] { return false; });
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the main thread reports it at its next call.
    }
  }

  /// When a round ends here every process has begun it, so the messages of the round before have been read.
  void in_round(const std::function<void()>& exchange) {
    translating_errors(address_, [&] {
      const std::vector<std::string> earlier = std::exchange(posted_, {});
      exchange();
      for (const std::string& name : earlier) store_.deleteKey(name);
      ++round_;
    });
  }

  /// The chunks, and last their number.
  void post(std::string_view bytes) {
    const auto set = [&](const std::string& name, std::string_view value) {
      store_.set(posted_.emplace_back(name), std::vector<std::uint8_t>(value.begin(), value.end()));
    };
    int chunks = 0;
    for (std::size_t start = 0; start < bytes.size(); start += kChunkBytes) {
      set(message_key(rank_) + '/' + std::to_string(chunks++), bytes.substr(start, kChunkBytes));
    }
    set(message_key(rank_), std::to_string(chunks));
  }

  std::string fetch(int rank) {
    const auto get = [&](const std::string& name) {
      const std::vector<std::uint8_t> value = store_.get(name);
      return std::string(value.begin(), value.end());
    };
    wait_for(message_key(rank), rank);
    std::string bytes;
    const int chunks = std::stoi(get(message_key(rank)));
    for (int chunk = 0; chunk < chunks; ++chunk) bytes += get(message_key(rank) + '/' + std::to_string(chunk));
    return bytes;
  }

  void fetch_floats(int rank, std::span<float> values) {
    const std::string bytes = fetch(rank);
    if (bytes.size() != values.size_bytes()) {
      fail("Rank " + std::to_string(rank) + " is at another step of the job. Give every process the same arguments.");
    }
    std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  }

  /// Waits for as long as `rank` lives.
  void wait_for(const std::string& name, int rank) {
    std::int64_t pulses = 0;
    Clock::time_point heard = Clock::now();
    for (auto pause = 50us; !store_.check({name}); pause = std::min(pause * 5 / 4, 20000us)) {
      if (store_.check({key("failed", rank)})) fail("Rank " + std::to_string(rank) + " has failed: see its error.");
      if (const std::int64_t now = store_.add(key("pulse", rank), 0); std::exchange(pulses, now) != now) {
        heard = Clock::now();
      }
      if (Clock::now() - heard > kLongestSilence) {
        fail("Rank " + std::to_string(rank) +
             " has died or never started. If this process was meant to work alone, set "
             "OCTILE_LAUNCHER=none.");
      }
      std::this_thread::sleep_for(pause);
    }
  }

  int rank_;
  int size_;
  bool serves_;
  std::string address_;
  c10d::TCPStore store_;
  std::string prefix_;
  std::int64_t round_ = 0;
  std::vector<std::string> posted_;  ///< The keys of this process's last message.
  std::jthread pulse_;
};

}  // namespace
}  // namespace octile

extern "C" octile::Collective* octile_join_torch(int rank, int size, const char* host, int port, bool serves,
                                                 const char* attempt) {
  return octile::translating_errors(
      host, [&] { return new octile::StoreCollective(rank, size, host, port, serves, attempt); });
}
