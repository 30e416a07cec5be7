// LSTM and GRU.

#include <cmath>

#include "core/error.h"
#include "core/hash.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

struct Sequence {
  std::int64_t length = 1;
  std::int64_t samples = 1;
  std::int64_t units = 1;
};

TestProgram recurrence_of(const Sequence& sequence, std::int64_t gates, bool reverse, const Form& form) {
  const auto [length, samples, units] = sequence;
  TestProgram program;
  Recurrence recurrence{.weights = random_tensor(DataType::Int8, {gates * units, units}, 3, -128, 127),
                        .hidden_scale = 0.0071F,
                        .reverse = reverse};
  recurrence.weights_hash = hash_tensor(recurrence.weights);
  for (std::int64_t row = 0; row < gates * units; ++row) {
    recurrence.weight_scales.push_back(static_cast<float>(program.uniform(0.5, 1.5) / (100 * std::sqrt(units))));
    if (gates == 3 && row < units) recurrence.candidate_bias.push_back(static_cast<float>(program.uniform(-1, 1)));
  }
  const Operand projections = program.input({length, samples, gates * units}, form, -2, 2);
  const Operand hidden = program.input({samples, units}, form, -1, 1);
  const Operand cell = broadcast(program.input({1, units}, kF32, -1, 1), {samples, units});
  const Operand lengths = program.input({samples}, {DataType::Int32});
  const auto whole = static_cast<double>(length);
  program.fill(lengths, {whole, 1, whole - 1, 0, whole + 5});
  program.add(std::move(recurrence), {projections, hidden, cell, lengths},
              {program.output({length + 2, samples, units}, form)});
  // A state that falls on the other side of a tie changes later ones by a fraction of a step.
  program.allow_error(2e-3);
  return program;
}

TEST_P(Kernels, Recurrences) {
  for (const Sequence& sequence : std::vector<Sequence>{{1, 1, 1},
                                                        {9, 3, 48},
                                                        {40, 1, 128},
                                                        {5, 19, 100},
                                                        {3, 53, 70},
                                                        {7, 9, 256},
                                                        {6, 2, 330},
                                                        {12, 1, 512},
                                                        {4, 2, 1024},
                                                        {3, 1, 1500}}) {
    for (const std::int64_t gates : {4, 3}) {
      for (const bool reverse : {false, true}) {
        if (sequence.units > 512 && reverse != (gates == 3)) continue;
        check(formatted("{} steps of {} samples, {} units, {} gates, reverse {}", sequence.length, sequence.samples,
                        sequence.units, gates, reverse),
              recurrence_of(sequence, gates, reverse, reverse ? kF16 : kF32));
      }
    }
  }
}

}  // namespace
}  // namespace octile::testing
