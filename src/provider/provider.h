#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "provider/claims.h"
#include "provider/fused_node.h"

namespace octile::provider {

/// Octile in one session of the host's.
class Provider : public OrtEp {
 public:
  /// `settings` are the provider's options, as docs/onnxruntime.md lists them.
  Provider(const char* name, const std::string& device, const std::map<std::string, std::string>& settings,
           const OrtLogger* logger);

 private:
  void claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support);
  void report(const Model& model, const Claims& claims);

  const char* name_;
  const OrtLogger* logger_;
  Device device_;
  std::filesystem::path report_file_;
  std::vector<std::string> fed_;  ///< The inputs of the main graph.

  struct Verdict {
    std::string op;
    bool taken = false;
    std::string reason;
  };
  /// By node. The host asks again for each sub-graph, and after it has expanded a function.
  std::map<std::string, Verdict> verdicts_;
};

}  // namespace octile::provider
