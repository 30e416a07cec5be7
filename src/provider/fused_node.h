#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/session.h"
#include "provider/host.h"

namespace octile::provider {

/// What the nodes of one host session share.
class Device {
 public:
  /// Without a number of threads, it takes that of the host session's pool.
  Device(EngineOptions options, bool has_threads) : options_(std::move(options)), has_threads_(has_threads) {}

  /// Its number, if it is a GPU.
  [[nodiscard]] std::optional<std::uint32_t> gpu() const;

  /// To ask what it can run. That needs no threads.
  [[nodiscard]] std::pair<EngineOptions, std::shared_ptr<Backend>> for_planning();
  [[nodiscard]] std::pair<EngineOptions, std::shared_ptr<Backend>> for_running(const Ort::KernelContext& context);

 private:
  std::mutex mutex_;
  EngineOptions options_;
  bool has_threads_;
  std::shared_ptr<Backend> backend_;
};

/// A group of the host's nodes, which runs in the engine. Several threads may run it at once.
class FusedNode : public OrtNodeComputeInfo {
 public:
  /// `fed` names the tensors whose declared shapes the host has checked.
  FusedNode(Ort::ConstGraph graph, Ort::ConstNode node, const std::vector<std::string>& fed, Device& device);

 private:
  void compute(const Ort::KernelContext& context);
  std::list<Session> take_session(const Ort::KernelContext& context);

  Model model_;
  std::vector<std::string> inputs_;  ///< In the host's order.
  std::vector<std::string> outputs_;
  Device& device_;

  std::mutex mutex_;
  std::optional<Session> origin_;
  std::list<Session> idle_;
};

}  // namespace octile::provider
