// Integers, Scan, Ranking and Pick.

#include <cmath>

#include "core/error.h"
#include "core/tensors.h"
#include "engine/kernels/suite.h"

namespace octile::testing {
namespace {

const Form kI32{.type = DataType::Int32};
const Form kI64{.type = DataType::Int64};
const Form kTurnedI64{.type = DataType::Int64, .order = {2, 0, 1}};
const Form kTruth{.type = DataType::UInt8, .scale = 1};

TEST_P(Kernels, IntegerArithmetic) {
  using enum Integers::Op;
  const Shape shape{3, 5, 37};
  for (const Integers::Op op : {Add, Sub, Mul, Div, Mod, Max, Min, Equal, Less, Choose}) {
    TestProgram program;
    program.require_exact();
    std::vector<Operand> inputs{program.input(shape, kTurnedI64), broadcast(program.input({1, 5, 1}, kI32), shape)};
    program.fill(inputs[0], {0, 7, -7, 3, 0x1p33 + 1, -0x1p40 - 5, 12});
    program.fill(inputs[1], {7, 1, 3, 80, 12});
    if (op == Choose) inputs.push_back(program.input(shape, kTruth));
    program.add(Integers{op}, inputs, {program.output(shape, op == Equal || op == Less ? kTruth : kI64)});
    check(formatted("operation {}", static_cast<int>(op)), program);
  }
  for (const Form& from : {kF32, kI64, kTruth, Form{.type = DataType::Int8, .scale = 1}}) {
    TestProgram program;
    program.require_exact();
    program.add(Integers{}, {program.input(shape, from, -3e7, 3e7)}, {program.output(shape, kI32)});
    check("a copy of " + describe(from), program);
  }
}

TEST_P(Kernels, RunningSums) {
  for (const auto& [from, to] : {std::pair(kI32, kTurnedI64), {kI64, kI32}, {kF32, kF32}, {kShiftedS8, kF16}}) {
    for (const int axis : {0, 1, 2}) {
      TestProgram program;
      program.add(Scan{axis}, {program.input({3, 32, 101}, from)}, {program.output({3, 32, 101}, to)});
      check(formatted("{} along {}", describe(from), axis), program);
    }
  }
}

TEST_P(Kernels, Ranks) {
  struct Case {
    Shape shape;
    int axis;
    std::int64_t count;
  };
  for (const Form& form : {kF32, kF16, kShiftedU8, kI64}) {
    for (auto [shape, axis, count] : std::vector<Case>{
             {{4, 21, 9}, 1, 1}, {{2, 3000}, 1, 1}, {{2, 5000}, 1, 300}, {{7, 3}, 0, 7}, {{1, 1500}, 1, 1400}}) {
      if (form.type == DataType::Int64 && count > 1) continue;
      for (const bool largest : {true, false}) {
        TestProgram program;
        program.require_exact();
        const Operand x = program.input(shape, form, -50, 50);
        if (is_float(form.type) && shape[0] == 7) program.fill(x, {-0.0, 1, NAN, 0, -INFINITY, 1, INFINITY, -2});
        Shape ranks = shape;
        ranks[axis] = count;
        program.add(Ranking{axis, largest}, {x}, {program.output(ranks, kI64)});
        check(formatted("{} of {} {}, largest {}", count, describe(form), shape_text(shape), largest), program);
      }
    }
  }
}

TEST_P(Kernels, Picks) {
  for (const auto& [from, to] :
       {std::pair(kTurnedI64, kI64), {kI32, kI32}, {kF32, kF32}, {kShiftedS8, kF16}, {kF16, kU8}}) {
    for (const int axis : {0, 1, 2}) {
      TestProgram program;
      Shape shape{5, 4, 6};
      shape[axis] = 11;
      const Operand indices = program.input(shape, axis == 1 ? kI32 : kI64);
      program.fill(indices, {0, 4, -1, 3, -5, 2, 2});
      program.add(Pick{axis}, {indices, program.input({5, 7, 6}, from)}, {program.output(shape, to)});
      check(formatted("{} along {}", describe(from), axis), program);
    }
  }
}

}  // namespace
}  // namespace octile::testing
