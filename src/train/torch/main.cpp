// The trainer: answers the requests of the Octile process that started it, until that closes the socket.

#include <ATen/Parallel.h>
#include <sys/prctl.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "core/error.h"
#include "train/torch/gpu.h"
#include "train/torch/learner.h"
#include "train/wire.h"

namespace octile::train {
namespace {

class Server {
 public:
  void serve() {
    switch (wire_.receive<Request>()) {
      case Request::Open: return answer(*this, &Server::open);
      case Request::Start: return answer(*this, &Server::start);
      case Request::Run: return answer(learner_.value(), &Learner::run);
      case Request::Gradient: return answer(learner_.value(), &Learner::gradient);
      case Request::Update: return answer(learner_.value(), &Learner::update);
      case Request::Hold: return answer(learner_.value(), &Learner::hold);
      case Request::Steps: return answer(learner_.value(), &Learner::steps);
      case Request::State: return answer(learner_.value(), &Learner::state);
      case Request::Restore: return answer(learner_.value(), &Learner::restore);
    }
  }

 private:
  DeviceInfo open(std::int32_t version, std::int32_t gpu, std::int32_t threads) {
    if (version != kProtocolVersion)
      fail_machine("The trainer was built for another release of Octile. Build it again.");
    at::set_num_threads(threads);
    const std::string name = gpu < 0 ? "" : open_gpu(gpu);
    if (name.empty()) return {"the CPU", false};
    device_ = at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
    return {name, true};
  }

  void start(const Task& task) { learner_.emplace(task, device_); }

  /// Receives the method's arguments, and sends its result (a dummy if it has none) or its failure.
  template <typename Owner, typename Result, typename... Parameters>
  void answer(Owner& owner, Result (Owner::*method)(Parameters...)) {
    const std::tuple<Owner&, std::decay_t<Parameters>...> arguments{owner,
                                                                    wire_.receive<std::decay_t<Parameters>>()...};
    std::conditional_t<std::is_void_v<Result>, bool, Result> result{};
    try {
      if constexpr (std::is_void_v<Result>) {
        std::apply(method, arguments);
      } else {
        result = std::apply(method, arguments);
      }
    } catch (const Error& error) {
      return fail(error.kind() == Error::Kind::BadInput ? Reply::BadInput : Reply::MachineFailed, error.what());
    } catch (const c10::OutOfMemoryError&) {
      return fail(Reply::MachineFailed, "The trainer ran out of memory. Lower --batch, or use another --device.");
    } catch (const c10::Error& error) {
      return fail(Reply::MachineFailed, formatted("The trainer failed: {}", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      return fail(Reply::MachineFailed, formatted("The trainer failed: {}", error.what()));
    }
    wire_.send(Reply::Done, result);
  }

  void fail(Reply reply, const std::string& message) { wire_.send(reply, message); }

  Wire wire_{kTrainerDescriptor};
  at::Device device_ = at::kCPU;
  std::optional<Learner> learner_;
};

}  // namespace
}  // namespace octile::train

int main(int argc, char** /*argv*/) {
  if (argc > 1) {
    std::fputs("Octile starts this program itself. See 'octile train --help'.\n", stderr);
    return 2;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // A request can take minutes, during which a closed socket goes unnoticed.
  octile::train::Server server;
  try {
    for (;;) server.serve();
  } catch (const octile::train::Wire::Closed&) {
    std::_Exit(0);  // Nothing is left to save, and LibTorch is slow to take itself down.
  }
}
