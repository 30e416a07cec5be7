#pragma once

// Rewrites a decoder so that its shapes do not depend on how far a sequence has come. Attention reads caches that stay
// in place, and whatever else depends on the position is looked up in a table. So each sequence of a batch has a length
// of its own and no padding, and one program serves every token.

#include <optional>
#include <string>
#include <vector>

#include "generation/export.h"

namespace octile {

// The inputs and outputs of the models below. B counts sequences and L their new tokens.
constexpr const char* kTokensInput = "generation/tokens";           ///< B x L, Int64.
constexpr const char* kPositionsInput = "generation/positions";     ///< B x L, Int32. For `memory`, of the source.
constexpr const char* kSourceInput = "generation/source";           ///< 1 x its length x its width.
constexpr const char* kSourceEndsInput = "generation/source ends";  ///< B x 1, Int32: the last position of each.
// These are a Sampling's.
constexpr const char* kSuppressedInput = "generation/suppressed";
constexpr const char* kDrawsInput = "generation/draws";
constexpr const char* kRecentInput = "generation/recent";
constexpr const char* kNextTokensOutput = "generation/next tokens";
constexpr const char* kNextPositionsOutput = "generation/next positions";

struct CacheInput {
  std::string name;
  std::int64_t heads = 0;
  std::int64_t entry_bytes = 0;
  bool holds_source = false;
};

/// What a step ends with.
enum class Ending : std::uint8_t { NextToken, AllLogits };

struct Stepping {
  Model step;
  /// Fills the caches that hold one sequence's source. It also takes one token, and its outputs repeat its positions.
  std::optional<Model> memory;
  std::vector<CacheInput> caches;
  std::int64_t context = 0;
  std::int64_t vocabulary = 0;
};

Stepping make_stepping(Model decoder, const ExportSettings& settings, const GeneratorOptions& options, Ending ending);

}  // namespace octile
