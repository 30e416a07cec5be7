// The engine's own operators, each of which is one step.

#include "engine/compiler/rules.h"
#include "graph/engine_operators.h"

namespace octile::compiler {
namespace {

CacheForm read_cache_form(const Lowering& lowering, std::size_t table) {
  const Node& node = lowering.node();
  return {.bits = static_cast<int>(node.integer("bits", 32)),
          .rotation = node.has_input(table) ? lowering.constant(table) : Tensor(),
          .interleaved = node.integer("interleaved", 0) != 0};
}

void lower_cache_write(Lowering& lowering) {
  const Operand positions = lowering.integer(0);
  lowering.define(lowering.flow().add(CacheWrite{read_cache_form(lowering, 4)},
                                      {positions, lowering.number(1), lowering.real(2), lowering.real(3)},
                                      like(positions, positions.shape)));
}

void lower_cached_attention(Lowering& lowering) {
  const Node& node = lowering.node();
  Flow& flow = lowering.flow();
  const Operand queries = lowering.real(2);
  const Operand positions = flow.broadcast(lowering.integer(0), {queries.shape[0], queries.shape[2]});
  CachedAttention attention{.form = read_cache_form(lowering, 3),
                            .scale = node.attribute("scale", 1.0F),
                            .cap = node.attribute("cap", 0.0F),
                            .window = node.integer("window", 0),
                            .biases = node.has_input(4) ? lowering.constant(4) : Tensor()};
  lowering.define(flow.add(std::move(attention), {positions, lowering.number(1), queries},
                           {.type = lowering.float_type(), .shape = queries.shape}));
}

void lower_sample(Lowering& lowering) {
  Flow& flow = lowering.flow();
  const Operand positions = lowering.integer(0);
  const Operand logits = lowering.converted(lowering.real(1), DataType::Float32);
  const Operand tokens =
      flow.add(Sampling{}, {positions, logits, lowering.number(2), lowering.number(3), lowering.integer(4)},
               {.type = DataType::Int64, .shape = positions.shape});
  const Operand next{
      .tensor = flow.take_name(lowering.output(1).name), .type = DataType::Int32, .shape = positions.shape};
  flow.ops.back().outputs.push_back(next);
  lowering.define(tokens);
  lowering.define(next, 1);
}

constexpr std::array kGenerationRules{
    Rule{kCacheWrite, lower_cache_write, kEngineDomain},
    Rule{kCachedAttention, lower_cached_attention, kEngineDomain},
    Rule{kSample, lower_sample, kEngineDomain},
};

}  // namespace

std::span<const Rule> generation_rules() { return kGenerationRules; }

}  // namespace octile::compiler
